/* Filters raw 32-bit float samples from standard input to standard output, in blocks, as a plug-in
 * does for its host. The argument is a model from mono audio to mono audio. */

#include <stdio.h>

#include "pulsenn.h"

enum { BLOCK_SAMPLES = 256 };

int main(int argc, char **argv) {
  PulsennModel *model = NULL;
  PulsennBuilder *builder = NULL;
  PulsennFilter *filter = NULL;
  if (argc != 2) {
    fprintf(stderr, "usage: filter MODEL < input.raw > output.raw\n");
    return 2;
  }

  /* This part allocates, so a plug-in does it before the audio starts. */
  PulsennStatus status = pulsenn_model_load(argv[1], NULL, &model);
  if (!status) status = pulsenn_builder_new(model, &builder);
  if (!status) status = pulsenn_filter_new(builder, BLOCK_SAMPLES, &filter);
  pulsenn_builder_free(builder);
  pulsenn_model_free(model);
  bool is_mono =
      pulsenn_filter_input_channels(filter) == 1 && pulsenn_filter_output_channels(filter) == 1;
  if (is_mono) fprintf(stderr, "delay: %zu samples\n", pulsenn_filter_delay(filter));

  /* This part is safe on an audio thread. */
  float block[BLOCK_SAMPLES];
  const float *inputs[] = {block};
  float *outputs[] = {block};
  size_t sample_count;
  while (is_mono && !status && (sample_count = fread(block, sizeof *block, BLOCK_SAMPLES, stdin))) {
    status = pulsenn_filter_process(filter, inputs, outputs, sample_count);
    if (!status) fwrite(block, sizeof *block, sample_count, stdout);
  }

  if (status || !is_mono) {
    fprintf(stderr, "error: %s\n", status ? pulsenn_last_error() : "the model is not mono");
  }
  pulsenn_filter_free(filter);
  return status || !is_mono;
}
