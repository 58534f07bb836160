// Runs an ONNX model whole or as a stream, with the same result.

import { Instance } from "./instance.js";
import { PulsennError, Request } from "./message.js";

export { PulsennError };

/** @typedef {import("./message.js").Tensor} Tensor */

/**
 * An input or output. A symbolic size is a string, and `shape` is null if the file declares no rank.
 * @typedef {{ name: string, dtype: string, shape: (number | string)[] | null }} Port
 */

/** @typedef {{ precision?: "f32" | "f16" | "bf16" | "int8" }} ModelOptions */

/**
 * @typedef {object} StreamOptions
 * @property {Record<string, number>} [axes] The time axis of each streamed input.
 * @property {Record<string, Tensor>} [constants] Inputs that are constant for the whole stream.
 * @property {Record<string, string>} [state] For a stateful model, the output that feeds each input.
 * @property {Record<string, Tensor>} [initial] The initial value of each state. The default is zeros.
 * @property {Record<string, number>} [dims] Symbolic sizes that the first push would otherwise bind.
 * @property {number} [maxChunk] Plans pushes of up to this many frames in advance.
 * @property {number} [capacity] The capacity in frames of a growing state, such as a KV cache.
 */

const STREAM_OPTIONS = ["axes", "constants", "state", "initial", "dims", "maxChunk", "capacity"];

/** @type {WebAssembly.Module | undefined} */
let compiled;

/**
 * The compiled WebAssembly module. It can be posted to a worker or an `AudioWorklet`.
 * @returns {Promise<WebAssembly.Module>}
 */
export async function compile() {
  if (compiled) return compiled;
  const url = new URL("../dist/pulsenn.wasm", import.meta.url);
  if (url.protocol === "file:") {
    // A name in a variable keeps bundlers for browsers from looking for the module.
    const name = "node:fs/promises";
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ name);
    return (compiled = await WebAssembly.compile(await readFile(url)));
  }
  const response = await fetch(url);
  if (!response.ok) throw new PulsennError("invalid", `cannot fetch ${url}: ${response.status}`);
  return (compiled = await WebAssembly.compile(await response.arrayBuffer()));
}

/**
 * Loads the contents of an ONNX file without external weights.
 * @param {ArrayBuffer | ArrayBufferView} file
 * @param {ModelOptions} [options]
 */
export async function load(file, options) {
  return new Model(await compile(), file, options);
}

/**
 * @param {object} options
 * @param {string[]} validKeys
 */
function checkOptions(options, validKeys) {
  const unknown = Object.keys(options).find((key) => !validKeys.includes(key));
  if (unknown !== undefined) {
    throw new PulsennError("input", `option "${unknown}" is not one of ${validKeys.join(", ")}`);
  }
}

/**
 * @param {import("./message.js").Reply} reply
 * @returns {Port[]}
 */
function readPorts(reply) {
  const readSize = () => (reply.readNumber() ? Number(reply.readString()) : reply.readString());
  return reply.readList(() => ({
    name: reply.readString(),
    dtype: reply.readString(),
    shape: reply.readList(() => reply.readList(readSize))[0] ?? null,
  }));
}

/** An immutable model. Its memory is freed with the last reference to it or to a stream of it. */
export class Model {
  #instance;

  /**
   * Loads synchronously, for contexts that cannot await or fetch. Elsewhere, call `load`.
   * @param {WebAssembly.Module} engine The result of `compile`.
   * @param {ArrayBuffer | ArrayBufferView} file
   * @param {ModelOptions} [options]
   */
  constructor(engine, file, options = {}) {
    checkOptions(options, ["precision"]);
    if (typeof file?.byteLength !== "number") {
      throw new PulsennError("input", "a model must be the bytes of an ONNX file");
    }
    const request = new Request();
    request.writeString(options.precision ?? "f32");
    request.writeBytes(ArrayBuffer.isView(file) ? file : new Uint8Array(file));
    this.#instance = new Instance(engine);
    const reply = this.#instance.callExport("load_model", request);
    /** @readonly */
    this.inputs = readPorts(reply);
    /** @readonly */
    this.outputs = readPorts(reply);
    /**
     * @readonly
     * @type {Record<string, string>}
     */
    this.metadata = Object.fromEntries(
      reply.readList(() => [reply.readString(), reply.readString()]),
    );
    /** @readonly */
    this.instructionSet = reply.readString();
  }

  /**
   * Runs the model on whole inputs.
   * @param {Record<string, Tensor>} inputs
   */
  run(inputs) {
    const request = new Request();
    request.writeTensors(inputs);
    return this.#instance.callExport("run_model", request).readTensors();
  }

  /**
   * Creates a stream. No options are needed if the model's time axis or state is unambiguous.
   * @param {StreamOptions} [options]
   */
  stream(options = {}) {
    checkOptions(options, STREAM_OPTIONS);
    const request = new Request();
    request.writeNamed(options.axes, (axis, name) =>
      request.writeNumber(axis, `the axis of "${name}"`),
    );
    request.writeTensors(options.constants);
    request.writeNamed(options.state, (output) => request.writeString(output));
    request.writeTensors(options.initial);
    request.writeNamed(options.dims, (size, name) =>
      request.writeNumber(size, `the dim "${name}"`),
    );
    for (const name of /** @type {const} */ (["maxChunk", "capacity"])) {
      const frames = options[name];
      request.writeNumbers(frames === undefined ? [] : [frames], name);
    }
    const reply = this.#instance.callExport("create_stream", request);
    const [inputs, hop] = [readPorts(reply), reply.readList(() => reply.readNumber())];
    const outputs = reply.readList(() => ({
      name: reply.readString(),
      axis: reply.readList(() => reply.readNumber()).at(0) ?? null,
      latency: reply.readList(() => Number(reply.readString())).at(0) ?? null,
    }));
    return new Stream(this.#instance, reply.readNumber(), { inputs, hop, outputs });
  }
}

/** @type {FinalizationRegistry<[Instance, number]>} */
const streamFinalizer = new FinalizationRegistry(([instance, address]) =>
  instance.dropStream(address),
);

/** The state of a model for one signal. `Model.stream` creates it. */
export class Stream {
  #instance;
  #address;

  /**
   * @param {Instance} instance
   * @param {number} address
   * @param {{ inputs: Port[], hop: number[],
   *   outputs: { name: string, axis: number | null, latency: number | null }[] }} layout
   */
  constructor(instance, address, { inputs, hop, outputs }) {
    this.#instance = instance;
    this.#address = address;
    /** The inputs that `push` takes. @readonly */
    this.inputs = inputs;
    /** The frames of each input in the smallest whole step. @readonly */
    this.hop = hop;
    /** Each output's time axis, and its latency in frames of the first input. @readonly */
    this.outputs = outputs;
    streamFinalizer.register(this, [instance, address], this);
  }

  /**
   * Takes a chunk of each input, and returns the frames that are now final.
   * @param {Record<string, Tensor>} chunks
   */
  push(chunks) {
    const request = new Request();
    request.writeTensors(chunks);
    return this.#callExport("push_chunks", request).readTensors();
  }

  /** Ends the input, and returns the remaining frames and the outputs that have no time axis. */
  finish() {
    return this.#callExport("finish_stream").readTensors();
  }

  /** Resets the state, to start a new signal. */
  reset() {
    this.#callExport("reset_stream");
  }

  /**
   * Returns an independent copy, including the current state.
   * @returns {Stream}
   */
  clone() {
    return new Stream(this.#instance, this.#callExport("clone_stream").readNumber(), this);
  }

  /** Frees the stream's memory now, which the garbage collector would otherwise do. */
  free() {
    if (streamFinalizer.unregister(this)) this.#instance.dropStream(this.#address);
    this.#address = 0;
  }

  /**
   * @param {string} name
   * @param {Request} [request]
   */
  #callExport(name, request) {
    if (!this.#address) throw new PulsennError("input", "the stream has been freed");
    return this.#instance.callExport(name, request, this.#address);
  }
}
