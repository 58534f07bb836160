import assert from "node:assert/strict";
import { readFileSync, statSync } from "node:fs";
import { test } from "node:test";

import { load, PulsennError } from "pulsenn";

const readExample = (name) =>
  readFileSync(new URL(`../../examples/denoise/${name}`, import.meta.url));

/** The samples of a 16-bit WAV file with the shortest header. */
function readSamples(name) {
  const pcm = new Int16Array(Uint8Array.from(readExample(name).subarray(44)).buffer);
  return Float32Array.from(pcm, (sample) => sample / 32768);
}

const [noisy, denoised] = [readSamples("noisy.wav"), readSamples("denoised.wav")];
const toInputs = (data) => ({ noisy: { data, shape: [1, data.length] } });
const model = await load(readExample("model.onnx"));

/** `toleranceSteps` is in 16-bit steps. The default is just above the file's rounding error. */
function assertDenoised(clean, toleranceSteps = 0.55) {
  assert.equal(clean.length, denoised.length);
  const maxError = denoised.reduce((max, x, index) => Math.max(max, Math.abs(x - clean[index])), 0);
  assert.ok(maxError * 32768 < toleranceSteps, `off by ${maxError * 32768} steps`);
}

const assertRejects = (call, kind, pattern) =>
  assert.rejects(
    async () => call(),
    (error) => error instanceof PulsennError && error.kind === kind && pattern.test(error.message),
  );

test("the module is under 2 MB and uses SIMD", () => {
  assert.ok(statSync(new URL("../dist/pulsenn.wasm", import.meta.url)).size < 2e6);
  assert.equal(model.instructionSet, "simd128");
});

test("a model and its stream report their ports", () => {
  assert.deepEqual(model.inputs, [{ name: "noisy", dtype: "float32", shape: [1, "samples"] }]);
  assert.equal(model.metadata.sample_rate, "16000");
  const { hop, outputs } = model.stream({ axes: { noisy: 1 } });
  assert.deepEqual([hop, outputs], [[128], [{ name: "clean", axis: 1, latency: 255 }]]);
});

test("a whole run matches the stored audio", () => {
  assertDenoised(model.run(toInputs(noisy)).clean.data);
});

test("lower precisions stay close to the stored audio", async () => {
  for (const [precision, toleranceSteps] of Object.entries({ f16: 8, int8: 300 })) {
    const lowPrecision = await load(readExample("model.onnx"), { precision });
    assertDenoised(lowPrecision.run(toInputs(noisy)).clean.data, toleranceSteps);
  }
});

test("a stream matches the stored audio for any chunking, also after a reset", () => {
  const stream = model.stream({ maxChunk: 512 });
  for (const lengths of [[128], [1, 0, 100, 5000]]) {
    const parts = [];
    for (
      let index = 0, pushCount = 0;
      index < noisy.length;
      index += lengths[pushCount++ % lengths.length]
    ) {
      parts.push(
        stream.push(toInputs(noisy.subarray(index, index + lengths[pushCount % lengths.length]))),
      );
    }
    assertDenoised([...parts, stream.finish()].flatMap(({ clean }) => [...clean.data]));
    stream.reset();
  }
});

test("a clone is independent and outlives the original", async () => {
  const [stream, next] = [model.stream(), toInputs(noisy.subarray(1000, 2000))];
  stream.push(toInputs(noisy.subarray(0, 1000)));
  const [clone, expected] = [stream.clone(), stream.push(next)];
  stream.free();
  stream.free();
  assert.deepEqual(clone.push(next), expected);
  await assertRejects(() => stream.push(next), "input", /freed/);
});

test("invalid arguments are reported, and leave the stream usable", async () => {
  const [stream, data] = [model.stream(), noisy.subarray(0, 512)];
  for (const [inputs, pattern] of [
    [{}, /"noisy".*missing/],
    [{ nösy: toInputs(data).noisy }, /"nösy" is not one of/],
    [{ noisy: data }, /"noisy" must be \{ data/],
    [toInputs([1, 2]), /typed array/],
    [toInputs(Float64Array.from(data)), /float64/],
    [{ noisy: { data, shape: [1, 500] } }, /"noisy"/],
    [{ noisy: { data, shape: [1, -1] } }, /got -1/],
    [{ noisy: { data: data.subarray(0, 0), shape: [65536, 65536] } }, /"noisy"/],
  ]) {
    await assertRejects(() => stream.push(inputs), "input", pattern);
  }
  assert.deepEqual(stream.push(toInputs(data)), model.stream().push(toInputs(data)));
  await assertRejects(() => model.stream({ max_chunk: 1 }), "input", /"max_chunk".*maxChunk/);
  await assertRejects(() => load("model.onnx"), "input", /bytes/);
  await assertRejects(() => load(readExample("model.onnx"), { precision: "f8" }), "input", /f8/);
  await assertRejects(() => load(readExample("model.onnx").subarray(0, 5000)), "invalid", /cut/);
});
