/* pulsenn: runs ONNX models whole or as a stream, with the same result.
 *
 * Generated from crates/c/src. docs/c.md has the rules that all functions share. */

#ifndef PULSENN_H
#define PULSENN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The result of a call. After a failure, `pulsenn_last_error` names the cause.
typedef enum PulsennStatus {
  // The call succeeded.
  PULSENN_STATUS_OK = 0,
  // The model cannot be read, or it or its data violate the ONNX specification.
  PULSENN_STATUS_INVALID = 1,
  // A feature is not implemented, or a limit is exceeded.
  PULSENN_STATUS_UNSUPPORTED = 2,
  // The arguments do not match the model or the function. A stream stays usable.
  PULSENN_STATUS_INPUT = 3,
  // An output depends on the whole input, so the model cannot be streamed.
  PULSENN_STATUS_NOT_STREAMABLE = 4,
  // Any other error. Free the stream or filter that was passed to the call.
  PULSENN_STATUS_INTERNAL = 5,
} PulsennStatus;

// The type of a tensor's elements, with ONNX's numbers. A bool is a byte that holds 0 or 1.
typedef enum PulsennType {
  PULSENN_TYPE_F32 = 1,
  PULSENN_TYPE_U8 = 2,
  PULSENN_TYPE_I8 = 3,
  PULSENN_TYPE_U16 = 4,
  PULSENN_TYPE_I16 = 5,
  PULSENN_TYPE_I32 = 6,
  PULSENN_TYPE_I64 = 7,
  PULSENN_TYPE_BOOL = 9,
  PULSENN_TYPE_F16 = 10,
  PULSENN_TYPE_F64 = 11,
  PULSENN_TYPE_U32 = 12,
  PULSENN_TYPE_U64 = 13,
  PULSENN_TYPE_BF16 = 16,
} PulsennType;

// The options of a stream or a filter. One builder can create any number of them.
typedef struct PulsennBuilder PulsennBuilder;

// A waveform stream that returns an output block for each input block, with a constant delay.
typedef struct PulsennFilter PulsennFilter;

// An immutable model, which threads can share.
typedef struct PulsennModel PulsennModel;

// The outputs of a run.
typedef struct PulsennResults PulsennResults;

// The state of one signal.
typedef struct PulsennStream PulsennStream;

// A borrowed, contiguous row-major array. An output that a call does not return has `dtype` 0.
typedef struct PulsennTensor {
  // A `PulsennType`.
  int32_t dtype;
  // The number of axes.
  size_t rank;
  // The size of each axis.
  const size_t *shape;
  // The elements.
  const void *data;
} PulsennTensor;

// Options for loading a model. A zero-initialized struct selects the defaults.
typedef struct PulsennOptions {
  // The number of threads for large steps, including the caller's. The default is 1.
  size_t threads;
  // "f32", the default, or "f16", "bf16" or "int8" to allow lower-precision arithmetic.
  const char *precision;
} PulsennOptions;

// An input or output. Its pointers are valid as long as the handle that it came from.
typedef struct PulsennPort {
  // The name in the model's file.
  const char *name;
  // A `PulsennType`.
  int32_t dtype;
  // The number of axes, or -1 if the file does not declare it.
  int32_t rank;
  // The size of each axis, or -1 for a symbolic dim.
  const int64_t *shape;
} PulsennPort;

// An output of a stream. `name` is valid as long as the stream.
typedef struct PulsennStreamOutput {
  // The name in the model's file.
  const char *name;
  // The time axis, or -1 for a stateful model and for an output that only `finish` returns.
  int32_t axis;
  // The latency in frames of the first streamed input, or 0 if there is no time axis.
  int64_t latency;
} PulsennStreamOutput;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Creates a builder for `model`. No option is needed if the roles of its inputs are unambiguous.
enum PulsennStatus pulsenn_builder_new(const struct PulsennModel *model,
                                       struct PulsennBuilder **out);

// Frees a builder, unless it is null.
void pulsenn_builder_free(struct PulsennBuilder *builder);

// Sets `axis` as the time axis of `input`, for a whole-sequence model.
enum PulsennStatus pulsenn_builder_axis(struct PulsennBuilder *builder,
                                        const char *input,
                                        size_t axis);

// Binds `input` to a copy of `value` for the whole stream.
enum PulsennStatus pulsenn_builder_constant(struct PulsennBuilder *builder,
                                            const char *input,
                                            const struct PulsennTensor *value);

// Declares a state of a stateful model: `output` is fed back to `input` on the next push.
enum PulsennStatus pulsenn_builder_state(struct PulsennBuilder *builder,
                                         const char *input,
                                         const char *output);

// Sets the initial value of the state `input` to a copy of `value`. The default is zeros.
enum PulsennStatus pulsenn_builder_initial(struct PulsennBuilder *builder,
                                           const char *input,
                                           const struct PulsennTensor *value);

// Binds the symbolic dim `name`, such as the batch size, which the first push otherwise binds.
enum PulsennStatus pulsenn_builder_dim(struct PulsennBuilder *builder,
                                       const char *name,
                                       size_t size);

// Prepares for pushes of up to `frames`, so that no push allocates, locks or makes a system call.
enum PulsennStatus pulsenn_builder_max_chunk(struct PulsennBuilder *builder, size_t frames);

// Sets the capacity of each growing state, such as a KV cache, to `frames`.
enum PulsennStatus pulsenn_builder_capacity(struct PulsennBuilder *builder, size_t frames);

// Wraps a spectrum model in a short-time Fourier transform and its inverse. `window`, such as
// "sqrt-hann", and `layout`, such as "bftc", may be null. With `mask`, the model's output multiplies
// the spectrum.
enum PulsennStatus pulsenn_builder_stft(struct PulsennBuilder *builder,
                                        size_t size,
                                        size_t hop,
                                        const char *window,
                                        const char *layout,
                                        bool mask);

// Creates a filter. Blocks of up to `max_block` samples run as one push, and longer ones are split.
enum PulsennStatus pulsenn_filter_new(const struct PulsennBuilder *builder,
                                      size_t max_block,
                                      struct PulsennFilter **out);

// Frees a filter, unless it is null.
void pulsenn_filter_free(struct PulsennFilter *filter);

// The delay of the output in samples, which a plug-in reports to its host.
size_t pulsenn_filter_delay(const struct PulsennFilter *filter);

// The number of input channels.
size_t pulsenn_filter_input_channels(const struct PulsennFilter *filter);

// The number of output channels.
size_t pulsenn_filter_output_channels(const struct PulsennFilter *filter);

// Reads `samples` from each input channel, and writes as many to each output channel, which may be
// the same memory. A call that succeeds allocates nothing, takes no lock and makes no system call.
enum PulsennStatus pulsenn_filter_process(struct PulsennFilter *filter,
                                          const float *const *inputs,
                                          float *const *outputs,
                                          size_t samples);

// Resets the state, to start a new signal.
enum PulsennStatus pulsenn_filter_reset(struct PulsennFilter *filter);

// Loads the ONNX file at `path`, which is UTF-8. `options` may be null.
enum PulsennStatus pulsenn_model_load(const char *path,
                                      const struct PulsennOptions *options,
                                      struct PulsennModel **out);

// Loads an ONNX file without external weights from `len` `bytes`, which may be freed afterwards.
enum PulsennStatus pulsenn_model_load_bytes(const void *bytes,
                                            size_t len,
                                            const struct PulsennOptions *options,
                                            struct PulsennModel **out);

// Frees a model, unless it is null. Its streams and filters stay usable.
void pulsenn_model_free(struct PulsennModel *model);

// The number of inputs.
size_t pulsenn_model_input_count(const struct PulsennModel *model);

// The number of outputs.
size_t pulsenn_model_output_count(const struct PulsennModel *model);

// Writes the name, type and shape of input `index` to `out`.
enum PulsennStatus pulsenn_model_input(const struct PulsennModel *model,
                                       size_t index,
                                       struct PulsennPort *out);

// Writes the name, type and shape of output `index` to `out`.
enum PulsennStatus pulsenn_model_output(const struct PulsennModel *model,
                                        size_t index,
                                        struct PulsennPort *out);

// The metadata value for `key`, such as "sample_rate", or null. It is valid as long as the model.
const char *pulsenn_model_metadata(const struct PulsennModel *model, const char *key);

// Runs the model on `count` whole `inputs`, in the order of its input ports.
enum PulsennStatus pulsenn_model_run(const struct PulsennModel *model,
                                     const struct PulsennTensor *inputs,
                                     size_t count,
                                     struct PulsennResults **out);

// Writes a view of output `index` to `out`. It is valid as long as `results`.
enum PulsennStatus pulsenn_results_get(const struct PulsennResults *results,
                                       size_t index,
                                       struct PulsennTensor *out);

// Frees results, unless they are null.
void pulsenn_results_free(struct PulsennResults *results);

// The message of this thread's last failure, in UTF-8. It is valid until the next failure.
const char *pulsenn_last_error(void);

// The library's version, such as "0.1.0".
const char *pulsenn_version(void);

// Creates a stream with the options of `builder`.
enum PulsennStatus pulsenn_stream_new(const struct PulsennBuilder *builder,
                                      struct PulsennStream **out);

// Creates an independent copy of `stream`, including its current state.
enum PulsennStatus pulsenn_stream_clone(const struct PulsennStream *stream,
                                        struct PulsennStream **out);

// Frees a stream, unless it is null.
void pulsenn_stream_free(struct PulsennStream *stream);

// The number of inputs that a push takes.
size_t pulsenn_stream_input_count(const struct PulsennStream *stream);

// The number of outputs that are not state.
size_t pulsenn_stream_output_count(const struct PulsennStream *stream);

// Writes the name, type and shape of pushed input `index` to `out`.
enum PulsennStatus pulsenn_stream_input(const struct PulsennStream *stream,
                                        size_t index,
                                        struct PulsennPort *out);

// Writes the name, time axis and latency of output `index` to `out`.
enum PulsennStatus pulsenn_stream_output(const struct PulsennStream *stream,
                                         size_t index,
                                         struct PulsennStreamOutput *out);

// Pushes one chunk per input, and writes the frames that are now final, possibly none. They are
// valid until the stream's next call, so they cannot be that call's inputs.
enum PulsennStatus pulsenn_stream_push(struct PulsennStream *stream,
                                       const struct PulsennTensor *inputs,
                                       size_t input_count,
                                       struct PulsennTensor *outputs,
                                       size_t output_count);

// Ends the input, and writes the remaining frames and the outputs that have no time axis.
enum PulsennStatus pulsenn_stream_finish(struct PulsennStream *stream,
                                         struct PulsennTensor *outputs,
                                         size_t output_count);

// Resets the state, to start a new signal.
enum PulsennStatus pulsenn_stream_reset(struct PulsennStream *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PULSENN_H */
