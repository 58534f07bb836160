/* Times the C library: loading, the first call and later calls, on inputs of zeros.
 *
 *   calls push MODEL [STATE_IN STATE_OUT]...   a stream, with 1 for each symbolic dim
 *   calls run MODEL SIZE                       whole runs, with SIZE for symbolic non-batch dims
 *   calls filter MODEL SAMPLES                 blocks of a mono signal, as in a plug-in */

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pulsenn.h"

enum { MAX_PORTS = 16, MAX_CALLS = 100000 };

static void check_status(PulsennStatus status) {
  if (!status) return;
  fprintf(stderr, "error: %s\n", pulsenn_last_error());
  exit(1);
}

static double get_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int compare_floats(const void *a, const void *b) {
  return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static PulsennTensor create_zeros(PulsennPort port, size_t symbolic_size) {
  size_t rank = port.rank < 0 ? 0 : port.rank, *shape = calloc(rank + 1, sizeof *shape), count = 1;
  for (size_t axis = 0; axis < rank; axis++) {
    count *= shape[axis] = port.shape[axis] >= 0 ? (size_t)port.shape[axis]
                           : axis                ? symbolic_size
                                                 : 1;
  }
  return (PulsennTensor){port.dtype, rank, shape, calloc(count, sizeof(double))};
}

int main(int argc, char **argv) {
  if (argc < 3) return fprintf(stderr, "usage: calls push|run|filter MODEL ...\n"), 2;
  PulsennModel *model;
  PulsennBuilder *builder;
  PulsennStream *stream = NULL;
  PulsennFilter *filter = NULL;
  PulsennTensor inputs[MAX_PORTS], outputs[MAX_PORTS];
  size_t size = argc == 4 ? strtoul(argv[3], NULL, 10) : 1, input_count = 0, output_count = 0;
  float *block = calloc(size, sizeof *block);

  double start = get_seconds();
  check_status(pulsenn_model_load(argv[2], NULL, &model));
  check_status(pulsenn_builder_new(model, &builder));
  for (int index = 3; index + 1 < argc; index += 2) {
    check_status(pulsenn_builder_state(builder, argv[index], argv[index + 1]));
  }
  if (!strcmp(argv[1], "push")) {
    check_status(pulsenn_stream_new(builder, &stream));
    input_count = pulsenn_stream_input_count(stream),
    output_count = pulsenn_stream_output_count(stream);
  } else if (!strcmp(argv[1], "filter")) {
    check_status(pulsenn_filter_new(builder, size, &filter));
  } else {
    input_count = pulsenn_model_input_count(model);
  }
  if (input_count > MAX_PORTS || output_count > MAX_PORTS)
    return fprintf(stderr, "error: too many ports\n"), 1;
  for (size_t index = 0; index < input_count; index++) {
    PulsennPort port;
    check_status(stream ? pulsenn_stream_input(stream, index, &port)
                        : pulsenn_model_input(model, index, &port));
    inputs[index] = create_zeros(port, size);
  }

  static float times[MAX_CALLS];
  size_t call_count = 0;
  double ready_time = 0;
  for (double call_start;
       call_count < MAX_CALLS && ((call_start = get_seconds()) < ready_time + 2 || call_count < 2);
       call_count++) {
    PulsennResults *results = NULL;
    check_status(stream   ? pulsenn_stream_push(stream, inputs, input_count, outputs, output_count)
                 : filter ? pulsenn_filter_process(filter, &(const float *){block}, &block, size)
                          : pulsenn_model_run(model, inputs, input_count, &results));
    pulsenn_results_free(results);
    times[call_count] = get_seconds() - call_start;
    if (!call_count) ready_time = get_seconds();
  }
  qsort(times, call_count, sizeof *times, compare_floats);
  printf("ready in %.1f ms, median %.1f us\n", (ready_time - start) * 1e3,
         times[call_count / 2] * 1e6);
}
