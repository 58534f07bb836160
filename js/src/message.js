// Requests and replies, in the format that `crates/wasm/src/message.rs` describes.

/**
 * @typedef {Float32Array | Float64Array | Int8Array | Int16Array | Int32Array | BigInt64Array
 *   | Uint8Array | Uint16Array | Uint32Array | BigUint64Array} Elements
 */

/**
 * Elements in row-major order. `float16` and `bfloat16` are their bits in a `Uint16Array`, and
 * `bool` is a `Uint8Array`; only those need `dtype` as inputs.
 * @typedef {{ data: Elements, shape: readonly number[], dtype?: string }} Tensor
 */

/** An error, whose message names the cause. */
export class PulsennError extends Error {
  /**
   * @param {"input" | "not-streamable" | "unsupported" | "invalid"} kind
   * @param {string} message
   */
  constructor(kind, message) {
    super(message);
    this.name = "PulsennError";
    /** After an `input` error, a stream's state is unchanged. */
    this.kind = kind;
  }
}

/** @type {Map<string, new (buffer: ArrayBuffer) => Elements>} */
const ARRAY_CLASSES = new Map(
  Object.entries({
    float32: Float32Array,
    float64: Float64Array,
    int8: Int8Array,
    int16: Int16Array,
    int32: Int32Array,
    int64: BigInt64Array,
    uint8: Uint8Array,
    uint16: Uint16Array,
    uint32: Uint32Array,
    uint64: BigUint64Array,
    float16: Uint16Array,
    bfloat16: Uint16Array,
    bool: Uint8Array,
  }),
);
/** The default dtype of each typed array class. */
const DTYPES = new Map([...ARRAY_CLASSES].reverse().map(([dtype, array]) => [array.name, dtype]));

/** Builds a request. Byte arrays are copied only once, by `copyTo`. */
export class Request {
  /** @type {number[]} */
  #words = [];
  /** @type {{ wordIndex: number, bytes: Uint8Array }[]} */
  #blocks = [];
  /** The size so far, in 32-bit words. */
  length = 0;

  /**
   * @param {number} value
   * @param {string} label
   */
  writeNumber(value, label) {
    if (typeof value !== "number" || value !== value >>> 0) {
      throw new PulsennError("input", `${label} must be a non-negative integer, got ${value}`);
    }
    this.#words.push(value);
    this.length += 1;
  }

  /** @param {string} text */
  writeString(text) {
    const position = this.#words.length;
    this.#words.push(0);
    for (const character of String(text)) this.#words.push(character.codePointAt(0) ?? 0);
    this.#words[position] = this.#words.length - position - 1;
    this.length += this.#words.length - position;
  }

  /**
   * @param {readonly number[]} numbers
   * @param {string} label
   */
  writeNumbers(numbers, label) {
    this.writeNumber(numbers.length, label);
    for (const number of numbers) this.writeNumber(number, label);
  }

  /**
   * @template T
   * @param {Record<string, T> | undefined} values
   * @param {(value: T, name: string) => void} write
   */
  writeNamed(values, write) {
    const entries = Object.entries(values ?? {});
    this.writeNumber(entries.length, "a count");
    for (const [name, value] of entries) {
      this.writeString(name);
      write(value, name);
    }
  }

  /** @param {ArrayBufferView} view */
  writeBytes({ buffer, byteOffset, byteLength }) {
    this.writeNumber(byteLength, "a size in bytes");
    const bytes = new Uint8Array(buffer, byteOffset, byteLength);
    this.#blocks.push({ wordIndex: this.#words.length, bytes });
    this.length += (this.length % 2) + Math.ceil(byteLength / 4);
  }

  /** @param {Record<string, Tensor> | undefined} tensors */
  writeTensors(tensors) {
    this.writeNamed(tensors, (tensor, name) => {
      const className = tensor?.data?.[Symbol.toStringTag];
      const dtype = tensor?.dtype ?? DTYPES.get(className) ?? "";
      if (
        !className ||
        ARRAY_CLASSES.get(dtype)?.name !== className ||
        !Array.isArray(tensor.shape)
      ) {
        const expected =
          "{ data: a typed array, shape: an array }, with any dtype matching the data";
        throw new PulsennError("input", `input "${name}" must be ${expected}`);
      }
      this.writeString(dtype);
      this.writeNumbers(tensor.shape, "each size of a shape");
      this.writeBytes(tensor.data);
    });
  }

  /**
   * @param {Uint32Array} words The module's memory as 32-bit words.
   * @param {Uint8Array} memory
   * @param {number} position An even index into `words`.
   */
  copyTo(words, memory, position) {
    let next = 0;
    for (const { wordIndex, bytes } of this.#blocks) {
      while (next < wordIndex) words[position++] = this.#words[next++];
      position += position % 2;
      memory.set(bytes, 4 * position);
      position += Math.ceil(bytes.length / 4);
    }
    while (next < this.#words.length) words[position++] = this.#words[next++];
  }
}

/** Reads a reply. What it returns is copied out of the module's memory. */
export class Reply {
  #words;
  #start;
  #position;

  /**
   * @param {Uint32Array} words The module's memory as 32-bit words.
   * @param {number} start
   */
  constructor(words, start) {
    this.#words = words;
    this.#start = this.#position = start;
  }

  readNumber() {
    return this.#words[this.#position++];
  }

  /**
   * @template T
   * @param {() => T} readItem
   * @returns {T[]}
   */
  readList(readItem) {
    const items = [];
    for (let count = this.readNumber(); count > 0; count--) items.push(readItem());
    return items;
  }

  readString() {
    let text = "";
    for (let count = this.readNumber(); count > 0; count--)
      text += String.fromCodePoint(this.readNumber());
    return text;
  }

  /** @returns {Record<string, Required<Tensor>>} */
  readTensors() {
    const readEntry = () => {
      const [name, dtype] = [this.readString(), this.readString()];
      const [shape, length] = [this.readList(() => this.readNumber()), this.readNumber()];
      this.#position += (this.#position - this.#start) % 2;
      const { buffer } = new Uint8Array(this.#words.buffer, 4 * this.#position, length).slice();
      this.#position += Math.ceil(length / 4);
      return [name, { data: new (ARRAY_CLASSES.get(dtype) ?? Uint8Array)(buffer), shape, dtype }];
    };
    return Object.fromEntries(this.readList(readEntry));
  }
}
