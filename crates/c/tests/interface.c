/* A whole run, a stream, its clone and a filter agree, and invalid calls are errors.
 * The argument is the example denoiser. */

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "pulsenn.h"

enum { SAMPLES = 1024, BLOCK = 100 };

#define ASSERT_OK(call) assert((call) == PULSENN_STATUS_OK)
#define ASSERT_FAILS(call, status, substring) \
  assert((call) == (status) && strstr(pulsenn_last_error(), substring))

static float noisy[SAMPLES];

static void assert_close(const float *actual, const float *expected, size_t count) {
  for (size_t i = 0; i < count; i++) assert(fabsf(actual[i] - expected[i]) < 1e-5f);
}

/* Pushes samples `start` to `end`, and checks the output against `expected` from `position` on.
 * Returns the new output position. */
static size_t push_and_check(PulsennStream *stream, size_t start, size_t end, const float *expected,
                             size_t position) {
  size_t shape[] = {1, end - start};
  PulsennTensor input = {PULSENN_TYPE_F32, 2, shape, noisy + start}, output;
  ASSERT_OK(pulsenn_stream_push(stream, &input, 1, &output, 1));
  assert_close(output.data, expected + position, output.shape[1]);
  return position + output.shape[1];
}

static void test_stream(PulsennBuilder *builder, const float *expected) {
  PulsennStream *streams[2];
  PulsennStreamOutput output_info;
  PulsennTensor tail;
  ASSERT_OK(pulsenn_stream_new(builder, &streams[0]));
  ASSERT_OK(pulsenn_stream_output(streams[0], 0, &output_info));
  assert(!strcmp(output_info.name, "clean") && output_info.axis == 1 && output_info.latency > 0);
  size_t first_position = push_and_check(streams[0], 0, 500, expected, 0);
  ASSERT_OK(pulsenn_stream_clone(streams[0], &streams[1]));
  for (int i = 0; i < 2; i++) {
    ASSERT_FAILS(pulsenn_stream_push(streams[i], NULL, 0, &tail, 1), PULSENN_STATUS_INPUT, "noisy");
    size_t position = push_and_check(streams[i], 500, SAMPLES, expected, first_position);
    ASSERT_OK(pulsenn_stream_finish(streams[i], &tail, 1));
    assert(position + tail.shape[1] == SAMPLES);
    assert_close(tail.data, expected + position, tail.shape[1]);
    ASSERT_FAILS(pulsenn_stream_finish(streams[i], &tail, 1), PULSENN_STATUS_INPUT, "reset");
    ASSERT_OK(pulsenn_stream_reset(streams[i]));
    pulsenn_stream_free(streams[i]);
  }
}

static void test_filter(PulsennBuilder *builder, const float *expected) {
  PulsennFilter *filter;
  float signal[SAMPLES];
  memcpy(signal, noisy, sizeof signal);
  ASSERT_OK(pulsenn_filter_new(builder, BLOCK, &filter));
  float *channels[] = {signal}, *remainder[] = {signal + 7}, *null_channels[] = {NULL};
  ASSERT_FAILS(pulsenn_filter_process(filter, (const float **)null_channels, channels, 7),
               PULSENN_STATUS_INPUT, "null");
  ASSERT_OK(pulsenn_filter_process(filter, (const float **)channels, channels, 7));
  ASSERT_OK(pulsenn_filter_process(filter, (const float **)remainder, remainder, SAMPLES - 7));
  size_t delay = pulsenn_filter_delay(filter);
  assert(delay > 0 && delay < SAMPLES / 2 && signal[0] == 0);
  assert_close(signal + delay, expected, SAMPLES - delay);
  pulsenn_filter_free(filter);
}

int main(int count, char **arguments) {
  PulsennModel *model;
  PulsennResults *results;
  PulsennBuilder *builder;
  PulsennPort port;
  assert(count == 2);
  for (int i = 0; i < SAMPLES; i++) noisy[i] = 0.2f * sinf(0.001f * i * i);

  ASSERT_FAILS(pulsenn_model_load("absent.onnx", NULL, &model), PULSENN_STATUS_INVALID,
               "absent.onnx");
  ASSERT_FAILS(pulsenn_model_load_bytes("<html>", 6, NULL, &model), PULSENN_STATUS_INVALID, "HTML");
  ASSERT_FAILS(pulsenn_model_load(NULL, NULL, &model), PULSENN_STATUS_INPUT, "path is null");
  PulsennOptions options = {.precision = "f8"};
  ASSERT_FAILS(pulsenn_model_load(arguments[1], &options, &model), PULSENN_STATUS_INPUT, "f8");
  assert(model == NULL);
  ASSERT_OK(pulsenn_model_load(arguments[1], NULL, &model));
  ASSERT_OK(pulsenn_model_input(model, 0, &port));
  assert(!strcmp(port.name, "noisy") && port.rank == 2 && port.shape[1] == -1);
  ASSERT_FAILS(pulsenn_model_output(model, 1, &port), PULSENN_STATUS_INPUT, "no output 1");
  assert(!strcmp(pulsenn_model_metadata(model, "sample_rate"), "16000"));

  size_t shape[] = {1, SAMPLES};
  PulsennTensor input = {99, 2, shape, noisy}, clean;
  ASSERT_FAILS(pulsenn_model_run(model, &input, 1, &results), PULSENN_STATUS_INPUT, "99");
  input.dtype = PULSENN_TYPE_F32;
  ASSERT_OK(pulsenn_model_run(model, &input, 1, &results));
  ASSERT_OK(pulsenn_results_get(results, 0, &clean));
  assert(clean.rank == 2 && clean.shape[1] == SAMPLES);

  ASSERT_OK(pulsenn_builder_new(model, &builder));
  pulsenn_model_free(model);
  ASSERT_OK(pulsenn_builder_axis(builder, "noisy", 1));
  test_stream(builder, clean.data);
  test_filter(builder, clean.data);
  pulsenn_builder_free(builder);
  pulsenn_results_free(results);
  return 0;
}
