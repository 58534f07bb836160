"""Prints a table of the output error of each `precision` and each encoding of `compress`.

Usage: python bench/errors.py MODEL.onnx=INPUTS.npz ...
"""

import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np

import pulsenn

PRECISIONS: list[Literal["f16", "bf16", "int8"]] = ["f16", "bf16", "int8"]
ENCODINGS = ["f16", "int8", "int4", *(f"palette{bits}" for bits in range(8, 3, -1))]


def measure_errors(path: Path, inputs: dict[str, Any]) -> list[str]:
    """The relative errors of the model's first output, and the sizes of its compressed files."""
    name, expected = next(iter(pulsenn.load(path).run(inputs).items()))
    cells = []
    for precision in PRECISIONS:
        actual = pulsenn.load(path, precision=precision).run(inputs)[name]
        cells.append(f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.2g}")
    with tempfile.TemporaryDirectory() as directory:
        for encoding in ENCODINGS:
            report = pulsenn.compress(
                path, Path(directory, "m.onnx"), weights=encoding, sample=inputs
            )
            size = report.bytes_after / report.bytes_before
            cells.append(f"{report.errors[name]:.2g} ({size:.0%})")
    return cells


def main() -> None:
    pairs = [argument.rsplit("=", 1) for argument in sys.argv[1:]]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        sys.exit(__doc__)
    columns = [measure_errors(Path(model), dict(np.load(inputs))) for model, inputs in pairs]
    labels = [f'`precision="{name}"`' for name in PRECISIONS]
    labels += [f"`--weights {name}`" for name in ENCODINGS]
    print("| Variant |", " | ".join(Path(model).stem for model, _ in pairs), "|")
    print("|---" * (len(pairs) + 1) + "|")
    for row in zip(labels, *columns, strict=True):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
