// Connects a source to the denoiser, and draws the spectrograms of its input and output.

import { compile } from "../src/index.js";
import { Spectrogram } from "./spectrogram.js";

const SAMPLE_RATE = 16000;
const getElement = (id) => document.getElementById(id);

async function fetchExample(name) {
  const response = await fetch(`../../examples/denoise/${name}`);
  if (!response.ok) throw new Error(`cannot fetch ${name}: ${response.status}`);
  return response.arrayBuffer();
}

/** Each source returns an audio node, with functions that start and stop it. */
const SOURCES = {
  async clip(context) {
    const buffer = await context.decodeAudioData(await fetchExample("noisy.wav"));
    const node = new AudioBufferSourceNode(context, { buffer });
    node.onended = () => node.disconnect();
    return { node, start: () => node.start(), stop() {} };
  },
  async microphone(context) {
    const audio = { noiseSuppression: false, autoGainControl: false };
    const media = await navigator.mediaDevices.getUserMedia({ audio });
    const stop = () => media.getTracks().forEach((track) => track.stop());
    return { node: context.createMediaStreamSource(media), start() {}, stop };
  },
};

function showStatus(isPlaying, status) {
  for (const id of Object.keys(SOURCES)) getElement(id).disabled = isPlaying;
  getElement("stop").disabled = !isPlaying;
  getElement("status").textContent = status;
}

async function playSource(createSource) {
  const context = new AudioContext({ sampleRate: SAMPLE_RATE });
  let source;
  const stop = (status) => {
    source?.stop();
    if (context.state !== "closed") context.close();
    showStatus(false, status);
  };
  showStatus(true, "Loading…");
  getElement("stop").onclick = () => stop("Stopped.");
  try {
    const [engine, file] = await Promise.all([compile(), fetchExample("model.onnx")]);
    await context.audioWorklet.addModule("worklet.js");
    source = await createSource(context);
    if (context.state === "closed") return source.stop();
    const options = { channelCount: 1, channelCountMode: "explicit", outputChannelCount: [1] };
    const processorOptions = { engine, file };
    const denoiser = new AudioWorkletNode(context, "denoiser", { ...options, processorOptions });
    denoiser.onprocessorerror = (event) => stop(`Failed: ${event.message}`);

    const [wet, dry] = [new GainNode(context), new GainNode(context)];
    const updateGains = () => {
      wet.gain.value = Number(getElement("denoise").checked);
      dry.gain.value = Number(!getElement("denoise").checked);
    };
    getElement("denoise").onchange = updateGains;
    updateGains();

    const [before, after] = ["noisy", "clean"].map((id) => new Spectrogram(getElement(id)));
    denoiser.port.onmessage = ({ data: { latency, noisy, clean } }) => {
      if (context.state === "closed") return;
      if (latency !== undefined) {
        showStatus(
          true,
          `Playing, with a latency of ${((latency / SAMPLE_RATE) * 1e3).toFixed(1)} ms.`,
        );
        source.node.connect(denoiser).connect(wet).connect(context.destination);
        source.node.connect(dry).connect(context.destination);
        return source.start();
      }
      before.addSamples(noisy ?? []);
      after.addSamples(clean);
      dispatchEvent(new CustomEvent("block", { detail: { noisy, clean } }));
      if (!noisy) stop("Finished.");
    };
  } catch (error) {
    stop(`Failed: ${error.message}`);
  }
}

for (const [id, createSource] of Object.entries(SOURCES))
  getElement(id).onclick = () => playSource(createSource);
