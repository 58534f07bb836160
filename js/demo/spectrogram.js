// A spectrogram that grows to the right, and then scrolls.

const WINDOW = 256;
const HOP = 128;
/** The levels of black and of white, in decibels below full scale. */
const [FLOOR, CEILING] = [-70, -20];
const COLORS = [
  [0, 0, 0],
  [60, 20, 110],
  [190, 55, 95],
  [250, 150, 40],
  [255, 250, 200],
];

const COSINES = Float32Array.from({ length: WINDOW }, (_, i) =>
  Math.cos((2 * Math.PI * i) / WINDOW),
);

/** Returns the level in decibels of DFT `bin` of the Hann-windowed `frame`. */
function computeLevel(frame, bin) {
  let [real, imaginary] = [0, 0];
  for (let i = 0; i < WINDOW; i++) {
    real += frame[i] * COSINES[(i * bin) % WINDOW];
    imaginary += frame[i] * COSINES[(i * bin + WINDOW / 4) % WINDOW];
  }
  return 20 * Math.log10(Math.hypot(real, imaginary) / (WINDOW / 4));
}

function mapToColor(level) {
  const fraction = Math.min(Math.max((level - FLOOR) / (CEILING - FLOOR), 0), 0.999) || 0;
  const position = fraction * (COLORS.length - 1);
  const [low, high] = COLORS.slice(Math.floor(position));
  return low.map((value, channel) => value + (high[channel] - value) * (position % 1));
}

export class Spectrogram {
  #samples = [];
  #column = 0;

  constructor(canvas) {
    this.context = canvas.getContext("2d");
    this.context.clearRect(0, 0, canvas.width, canvas.height);
  }

  addSamples(samples) {
    this.#samples.push(...samples);
    for (; this.#samples.length >= WINDOW; this.#samples.splice(0, HOP)) {
      this.#drawColumn(COSINES.map((cosine, i) => (this.#samples[i] * (1 - cosine)) / 2));
    }
  }

  #drawColumn(frame) {
    const { canvas } = this.context;
    const column = new ImageData(1, canvas.height);
    for (let row = 0; row < canvas.height; row++) {
      column.data.set([...mapToColor(computeLevel(frame, canvas.height - 1 - row)), 255], 4 * row);
    }
    if (this.#column === canvas.width) this.context.drawImage(canvas, -1, 0);
    else this.#column++;
    this.context.putImageData(column, this.#column - 1, 0);
  }
}
