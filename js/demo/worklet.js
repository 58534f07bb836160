// The denoiser on the audio thread. It posts each input and output block to the page.

import { Model } from "../src/index.js";

/** Samples in a block of Web Audio, which is also the model's hop. */
const BLOCK_SAMPLES = 128;

class Denoiser extends AudioWorkletProcessor {
  constructor({ processorOptions: { engine, file } }) {
    super();
    this.stream = new Model(engine, file).stream({ maxChunk: BLOCK_SAMPLES });
    this.hasStarted = false;
    this.port.postMessage({ latency: this.stream.outputs[0].latency });
  }

  process([[noisy]], [[output]]) {
    if (!noisy) {
      // The source has ended, or is yet to start.
      if (this.hasStarted) this.port.postMessage({ clean: this.stream.finish().clean.data });
      return !this.hasStarted;
    }
    this.hasStarted = true;
    const clean = this.stream.push({ noisy: { data: noisy, shape: [1, noisy.length] } }).clean.data;
    output.set(clean);
    this.port.postMessage({ noisy, clean });
    return true;
  }
}

registerProcessor("denoiser", Denoiser);
