// One instance of the WebAssembly module, and calls into it.

import { PulsennError, Reply } from "./message.js";

/** @type {readonly PulsennError["kind"][]} */
const ERROR_KINDS = ["input", "not-streamable", "unsupported", "invalid"];
/** The minimum capacity of the request buffer, in 32-bit words. */
const MIN_REQUEST_WORDS = 1 << 14;

export class Instance {
  #exports;
  #memory;
  #words = new Uint32Array();
  #bytes = new Uint8Array();
  /** The offset and capacity of the request buffer, in 32-bit words. */
  #requestBuffer = { start: 0, length: 0 };
  #hasTrapped = false;

  /** @param {WebAssembly.Module} engine */
  constructor(engine) {
    const { exports } = new WebAssembly.Instance(engine);
    this.#exports = /** @type {Record<string, (argument?: number) => number>} */ (exports);
    this.#memory = /** @type {WebAssembly.Memory} */ (exports.memory);
  }

  /**
   * @param {string} name
   * @param {import("./message.js").Request} [request]
   * @param {number} [stream]
   */
  callExport(name, request, stream) {
    if (request) {
      const length = Math.max(request.length, MIN_REQUEST_WORDS);
      if (length > this.#requestBuffer.length || 4 * length < this.#requestBuffer.length) {
        const bytes = 4 * length;
        const start = length < 2 ** 29 ? this.#invokeExport("reserve_request", bytes) / 4 : 0;
        if (!start) throw new PulsennError("unsupported", `${bytes} bytes do not fit in memory`);
        this.#requestBuffer = { start, length };
      }
      request.copyTo(this.#words, this.#bytes, this.#requestBuffer.start);
    }
    const start = this.#invokeExport(name, stream) / 4;
    const reply = new Reply(this.#words, start);
    const code = reply.readNumber();
    if (code) throw new PulsennError(ERROR_KINDS[code - 1], reply.readString());
    return reply;
  }

  /** @param {number} stream */
  dropStream(stream) {
    if (!this.#hasTrapped) this.#invokeExport("drop_stream", stream);
  }

  /**
   * A trap leaves the memory in an undefined state, so nothing runs after one.
   * @param {string} name
   * @param {number} [argument]
   */
  #invokeExport(name, argument) {
    if (!this.#hasTrapped) {
      try {
        const address = this.#exports[name](argument) >>> 0;
        // Growing the memory detaches the old views.
        if (this.#words.length === 0) {
          this.#words = new Uint32Array(this.#memory.buffer);
          this.#bytes = new Uint8Array(this.#memory.buffer);
        }
        return address;
      } catch {
        this.#hasTrapped = true;
      }
    }
    const message =
      "the engine has trapped, most likely because it is out of memory: load the model again";
    throw new PulsennError("unsupported", message);
  }
}
