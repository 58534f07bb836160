// Times a stateful model under Node, beside onnxruntime-web on one thread:
//
//   npm install --prefix js --no-save onnxruntime-web
//   node bench/web.mjs MODEL.onnx

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

import { load } from "../js/src/index.js";

const ort = createRequire(new URL("../js/", import.meta.url))("onnxruntime-web");
const [ROUNDS, FRAMES] = [8, 100];

const file = readFileSync(process.argv[2]);
const model = await load(file);
const stream = model.stream();
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(file);

function fillTensors(ports, value) {
  const createTensor = ({ shape }) => ({
    shape,
    data: Float32Array.from({ length: shape.reduce((a, b) => a * b, 1) }, (_, index) =>
      value(index),
    ),
  });
  return Object.fromEntries(ports.map((port) => [port.name, createTensor(port)]));
}

// States are the ports that the stream does not expose, paired in the file's order.
const findStatePorts = (all, visible) =>
  all.filter(({ name }) => !visible.some((port) => port.name === name));
const [states, nextStates] = [
  findStatePorts(model.inputs, stream.inputs),
  findStatePorts(model.outputs, stream.outputs),
];
const frame = fillTensors(stream.inputs, (index) => Math.sin(index * index));
const feeds = { ...frame, ...fillTensors(states, () => 0) };
for (const [name, { data, shape }] of Object.entries(feeds))
  feeds[name] = new ort.Tensor(data, shape);

const engines = {
  pulsenn: () => stream.push(frame),
  async "onnxruntime-web"() {
    const outputs = await session.run(feeds);
    states.forEach(({ name }, index) => (feeds[name] = outputs[nextStates[index].name]));
    return outputs;
  },
};

// Rounds are interleaved. The lowest median counts, which excludes the JIT's warm-up.
const [best, last] = [{}, {}];
for (let round = 0; round < ROUNDS; round++) {
  for (const [name, call] of Object.entries(engines)) {
    const times = [];
    while (times.length < FRAMES) {
      const start = performance.now();
      last[name] = (await call())[stream.outputs[0].name].data;
      times.push(performance.now() - start);
    }
    best[name] = Math.min(best[name] ?? Infinity, times.sort((a, b) => a - b)[FRAMES / 2]);
  }
}
const [actual, expected] = Object.values(last);
const error =
  Math.hypot(...actual.map((x, index) => x - expected[index])) / Math.hypot(...expected);
for (const name in best) console.log(`${name}: ${(best[name] * 1e3).toFixed(1)} µs a frame`);
console.log(`relative difference of the last frame: ${error.toExponential(1)}`);
if (!(error < 1e-4)) process.exitCode = 1;
