"""Denoises a directory of WAV files on a Ray cluster, or on this machine if there is none.

pip install ray soundfile
python examples/ray/denoise_corpus.py examples/denoise/model.onnx NOISY_DIRECTORY CLEAN_DIRECTORY

On a cluster, both directories must be on storage that every node shares. The model need not be.
"""

import argparse
from pathlib import Path

import ray
import soundfile

import pulsenn


class Worker:
    """Keeps one copy of the model, with its packed weights, for many files."""

    def __init__(self, model: pulsenn.Model) -> None:
        self.model = model

    def denoise_file(self, source: Path, output_directory: Path) -> str:
        samples, rate = soundfile.read(source, dtype="float32", always_2d=True)
        if str(rate) != self.model.metadata.get("sample_rate", str(rate)):
            return f"skipped {source}: the model does not take {rate} Hz"
        (clean,) = self.model.run({self.model.inputs[0].name: samples.T}).values()
        soundfile.write(output_directory / source.name, clean.T, rate, subtype="FLOAT")
        return f"wrote {output_directory / source.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Denoises a directory of WAV files through Ray.")
    for name in ("model", "noisy", "clean"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    if args.noisy == args.clean:
        parser.error("the results would overwrite the inputs")
    args.clean.mkdir(parents=True, exist_ok=True)

    ray.init(include_dashboard=False)
    model = ray.put(pulsenn.load(args.model))
    cores = int(ray.cluster_resources()["CPU"])
    pool = ray.util.ActorPool([ray.remote(Worker).remote(model) for _ in range(cores)])
    files = sorted(args.noisy.glob("*.wav"))
    for line in pool.map_unordered(lambda w, file: w.denoise_file.remote(file, args.clean), files):
        print(line)


if __name__ == "__main__":
    main()
