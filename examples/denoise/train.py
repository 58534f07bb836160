"""Train a small speech denoiser on whole clips and export it to ONNX.

Writes model.onnx, noisy.wav and speech.wav beside this file.
"""

import io
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

EXAMPLE_DIRECTORY = Path(__file__).parent
LIBRIVOX = Path("/usr/share/pocketsphinx/test/data/librivox")
HELD_OUT = LIBRIVOX / "sense_and_sensibility_01_austen_64kb-0930.wav"
VOICES = ("m1", "m3", "m7", "f1", "f2", "f4")
TEXT = (
    "The ferry leaves just after six, whether the fog has lifted or not. "
    "She packed three yellow peaches, a map and a thick woollen jumper. "
    "Would you measure the garage before choosing which shelves to buy?"
)

RATE = 16_000
WINDOW, HOP = 256, 128
BINS, BANDS, WIDTH = WINDOW // 2, 16, 48
STEPS, BATCH, CLIP = 6000, 4, 128 * HOP

Audio = NDArray[np.float64]


class Denoiser(nn.Module):
    """Frame, estimate a mask with a dual-path GRU, overlap and add."""

    def __init__(self) -> None:
        super().__init__()
        # A sine-windowed DFT at half-integer frequencies is undone by its own
        # transpose, so one basis serves for both framing and overlap-add.
        n = torch.arange(WINDOW, dtype=torch.float64) + 0.5
        phase = 2 * torch.pi / WINDOW * torch.outer(n[:BINS], n)
        window = torch.sin(torch.pi / WINDOW * n) / BINS**0.5
        basis = torch.cat([phase.cos(), phase.sin()]) * window
        self.basis = nn.Buffer(basis.float().unsqueeze(1))

        self.encode = nn.Linear(BINS // BANDS, WIDTH)
        self.band = nn.Parameter(0.1 * torch.randn(BANDS, WIDTH))
        self.across = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.along = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.across_norm = nn.LayerNorm(WIDTH)
        self.along_norm = nn.LayerNorm(WIDTH)
        self.decode = nn.Linear(WIDTH, BINS // BANDS)

    def forward(self, noisy: Tensor) -> Tensor:
        """Map [batch, samples] to [batch, samples rounded down to whole hops]."""
        batch = noisy.shape[0]
        spectrum = F.conv1d(noisy.unsqueeze(1), self.basis, stride=HOP, padding=HOP)
        power = spectrum[:, :BINS] ** 2 + spectrum[:, BINS:] ** 2
        level = torch.log(power + 1e-8) / 3 + 2

        # Across the bands of one frame, with time folded into the batch axis.
        x = level.transpose(1, 2).reshape(-1, BANDS, BINS // BANDS)
        x = self.encode(x) + self.band
        x = x + self.across_norm(self.across(x)[0])

        # Forwards along time, with the bands folded into the batch axis.
        x = x.reshape(batch, -1, BANDS, WIDTH).transpose(1, 2)
        x = x.reshape(batch * BANDS, -1, WIDTH)
        x = x + self.along_norm(self.along(x)[0])

        mask = torch.sigmoid(self.decode(x)).transpose(1, 2).reshape(batch, BINS, -1)
        masked = spectrum * torch.cat([mask, mask], dim=1)
        clean = F.conv_transpose1d(masked, self.basis, stride=HOP, padding=HOP)
        return clean.flatten(1)


def resample_audio(audio: Audio, ratio: float) -> Audio:
    length = round(len(audio) * ratio)
    return np.fft.irfft(np.fft.rfft(audio), length) * ratio


def read_wav(data: bytes) -> Audio:
    with wave.open(io.BytesIO(data)) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        return resample_audio(audio, RATE / file.getframerate())


def to_pcm(audio: Audio) -> NDArray[np.int16]:
    return np.rint(audio * 32768).clip(-32768, 32767).astype("<i2")


def write_wav(path: Path, audio: Audio) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(to_pcm(audio).tobytes())


def standardize_audio(audio: Audio) -> Audio:
    return (audio - float(audio.mean())) / float(audio.std())


def load_training_speech() -> list[Audio]:
    """Recorded and synthesised speech, each at several speeds."""
    files = [p.read_bytes() for p in sorted(LIBRIVOX.glob("*.wav")) if p != HELD_OUT]
    for voice in VOICES:
        command = ["espeak-ng", "--stdout", "-v", f"en-us+{voice}", TEXT]
        files.append(subprocess.check_output(command))
    clips = [standardize_audio(read_wav(data)) for data in files]
    return [resample_audio(clip, r) for clip in clips for r in (0.8, 0.9, 1.0, 1.1, 1.2)]


def make_noise(rng: np.random.Generator, length: int) -> Audio:
    """Noise of unit power with a random colour and a drifting level."""

    def generate_curve(points: int, knots: int, spread_db: float) -> Audio:
        knots_db = rng.normal(0, spread_db, knots)
        positions = np.linspace(0, knots - 1, points)
        return np.power(10.0, np.interp(positions, np.arange(knots), knots_db) / 20)

    frequencies = np.fft.rfftfreq(length, 1 / RATE)
    spectrum_shape = generate_curve(len(frequencies), 12, 4) * (frequencies + 200) ** rng.uniform(
        -0.8, 0.1
    )
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * spectrum_shape, length)
    return standardize_audio(noise * generate_curve(length, 2 + 2 * length // RATE, 2))


def make_batch(rng: np.random.Generator, speech: list[Audio]) -> tuple[Tensor, Tensor]:
    """Noisy and clean clips at random levels and signal-to-noise ratios."""
    pairs = []
    for index in rng.integers(len(speech), size=BATCH):
        start = rng.integers(len(speech[index]) - CLIP)
        clean = speech[index][start : start + CLIP]
        noisy = clean + make_noise(rng, CLIP) * 10 ** (-rng.uniform(-5, 15) / 20)
        pairs.append(np.stack([noisy, clean]) * 10 ** (rng.uniform(-38, -16) / 20))
    both = torch.tensor(np.stack(pairs), dtype=torch.float32)
    return both[:, 0], both[:, 1]


def train_model(model: Denoiser, rng: np.random.Generator) -> None:
    speech = load_training_speech()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, STEPS, pct_start=0.1)
    for step in range(1, STEPS + 1):
        noisy, clean = make_batch(rng, speech)
        error = (model(noisy) - clean).square().mean(dim=1)
        loss = 10 * torch.log10(error / (noisy - clean).square().mean(dim=1)).mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: SNR gain {-loss.item():.1f} dB", flush=True)


def export_model(model: Denoiser, path: Path) -> None:
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, CLIP),),
        path,
        input_names=["noisy"],
        output_names=["clean"],
        dynamic_axes={"noisy": {1: "samples"}, "clean": {1: "clean_samples"}},
        opset_version=17,
        dynamo=False,
    )
    proto = onnx.load(path)
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.helper.set_model_props(proto, {"sample_rate": str(RATE)})
    onnx.save(proto, path)


def compute_si_sdr(estimate: Audio, speech: Audio) -> float:
    """Scale-invariant signal-to-distortion ratio in dB, with the means removed."""
    estimate, speech = standardize_audio(estimate), standardize_audio(speech)
    target = speech * (estimate @ speech) / (speech @ speech)
    return float(10 * np.log10(np.sum(target**2) / np.sum((estimate - target) ** 2)))


def evaluate_model(path: Path, rng: np.random.Generator) -> None:
    """Mix the held-out sentence with new noise at 0 dB, save it and denoise it."""
    speech = read_wav(HELD_OUT.read_bytes())
    speech = 0.06 * standardize_audio(speech[: len(speech) // HOP * HOP])
    speech = to_pcm(speech) / 32768
    noisy = to_pcm(speech + 0.06 * make_noise(rng, len(speech))) / 32768
    write_wav(EXAMPLE_DIRECTORY / "speech.wav", speech)
    write_wav(EXAMPLE_DIRECTORY / "noisy.wav", noisy)

    runtime = onnxruntime.InferenceSession(path)
    clean = runtime.run(None, {"noisy": noisy[None].astype(np.float32)})[0][0]
    write_wav(EXAMPLE_DIRECTORY / "denoised.wav", clean)
    results = {"noisy": noisy, "clean": clean, "clean, 16-bit": to_pcm(clean) / 32768}
    for name, audio in results.items():
        print(f"{name}: SI-SDR {compute_si_sdr(audio, speech):.2f} dB")


def main() -> None:
    if not HELD_OUT.exists():
        raise SystemExit(f"{HELD_OUT} is missing: install pocketsphinx-testdata")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Denoiser()
    train_model(model, np.random.default_rng(0))
    export_model(model, EXAMPLE_DIRECTORY / "model.onnx")
    evaluate_model(EXAMPLE_DIRECTORY / "model.onnx", np.random.default_rng(1))


if __name__ == "__main__":
    main()
