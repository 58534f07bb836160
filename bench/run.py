"""Measures streamed frames and whole runs in pulsenn, ONNX Runtime, OpenVINO and tract."""

import argparse
import hashlib
import platform
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import engines
import numpy as np
import report
import verify
from models import MODELS, Model, locate_model

import pulsenn

BENCH_DIRECTORY = Path(__file__).resolve().parent
CHECKED_FRAMES = 40
# Rounds are short, so that a drift in the machine's speed affects all engines equally.
ROUND_SECONDS = 0.05
# Untimed calls at the start of a round bring the engine's weights back into the caches.
WARM_UP_SECONDS = 0.005

Call = Callable[[], object]


def generate_frame(loaded: pulsenn.Model, model: Model, rng: np.random.Generator) -> engines.Arrays:
    """Every input of one call: noise, the constants, and zeros for the state."""
    inputs: engines.Arrays = {}
    for port in loaded.inputs:
        declared = tuple(size if isinstance(size, int) else 1 for size in port.shape or ())
        shape = model.shapes.get(port.name, declared)
        if port.name in model.constants or port.name in model.state:
            inputs[port.name] = np.full(shape, model.constants.get(port.name, 0), port.dtype)
        else:
            inputs[port.name] = rng.normal(0, 0.3, shape).astype(port.dtype)
    return inputs


def measure_medians(calls: dict[str, Call], seconds: float) -> dict[str, float]:
    """Returns each engine's median call time, from interleaved rounds that total `seconds` each."""
    clock = time.perf_counter
    samples: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(max(1, round(seconds / ROUND_SECONDS))):
        for engine, call in calls.items():
            warm_up_end = clock() + WARM_UP_SECONDS
            while clock() < warm_up_end:
                call()
            times, now = samples[engine], clock()
            end = now + ROUND_SECONDS
            while now < end:
                start = clock()
                call()
                now = clock()
                times.append(now - start)
    return {engine: statistics.median(times) for engine, times in samples.items()}


def measure_model(model: Model, path: Path, seconds: float) -> tuple[report.Row, str]:
    """The model's row, and the instruction set that pulsenn used."""
    row = report.Row(model.title, hashlib.sha256(path.read_bytes()).hexdigest()[:8])
    loaded, oracle = pulsenn.load(path), engines.create_ort_session(path)
    rng = np.random.default_rng(0)
    frames = [
        generate_frame(loaded, model, rng) for _ in range(CHECKED_FRAMES if model.streams else 1)
    ]

    def prepare_pulsenn() -> Call:
        if not model.streams:
            results = list(loaded.run(frames[0]).values())
            verify.assert_close(results, oracle.run(None, frames[0]), model.tolerance)
            return partial(loaded.run, frames[0])
        stream = engines.open_stream(loaded, model, frames[0])
        verify.check_stream(stream, oracle, model, frames)
        return partial(stream.push, engines.select_chunk(stream, frames[0]))

    prepared = {}

    def prepare_peer(engine: str) -> Call:
        # Kept, because it owns the buffers that the call writes to.
        prepared[engine] = engines.PEERS[engine](path, frames[0])
        verify.assert_close(
            prepared[engine].get_results(), oracle.run(None, frames[0]), model.tolerance
        )
        return prepared[engine].call

    calls = {}
    for engine in [report.PULSENN, *engines.PEERS]:
        try:
            calls[engine] = prepare_pulsenn() if engine == report.PULSENN else prepare_peer(engine)
        except Exception as error:  # Each engine has its own exceptions.
            row.failures[engine] = " ".join(str(error).split())[:200]
    row.seconds = measure_medians(calls, seconds)
    return row, loaded.instruction_set


def get_cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def main() -> int:
    names = list(dict.fromkeys(model.name for model in MODELS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument(
        "--models",
        type=Path,
        action="append",
        metavar="DIRECTORY",
        help="holds NAME.onnx; may be repeated (default: bench/models)",
    )
    parser.add_argument("--download", action="store_true", help="fetch missing models")
    parser.add_argument("--seconds", type=float, default=2, help="for each engine and model")
    parser.add_argument(
        "--out", type=Path, default=BENCH_DIRECTORY / "results", metavar="DIRECTORY"
    )
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(names)):
        parser.error(f"{unknown} are not among {names}")

    rows: dict[str, list[report.Row]] = {}
    instructions = ""
    for model in MODELS:
        if args.names and model.name not in args.names:
            continue
        try:
            path = locate_model(model, args.models or [BENCH_DIRECTORY / "models"], args.download)
        except OSError as error:
            print(f"skipping {model.name}: cannot download {model.url}: {error}", file=sys.stderr)
            continue
        if path is None:
            print(f"skipping {model.name}: no directory has {model.name}.onnx", file=sys.stderr)
            continue
        print(f"measuring {model.name}", file=sys.stderr)
        row, instructions = measure_model(model, path, args.seconds)
        rows.setdefault("streaming" if model.streams else "whole", []).append(row)
    if not rows:
        print("no model was found: pass --download or --models", file=sys.stderr)
        return 1

    columns = [report.PULSENN, *engines.PEERS]
    environment = f"{get_cpu_name()} ({instructions}); {engines.format_versions()}."
    args.out.mkdir(parents=True, exist_ok=True)
    for kind, group in rows.items():
        table = report.format_table(group, columns, environment)
        print(table)
        (args.out / f"{kind}.md").write_text(table, encoding="utf-8")
        report.write_chart(group, columns, args.out / f"{kind}.svg")
    return int(any(report.PULSENN in row.failures for group in rows.values() for row in group))


if __name__ == "__main__":
    sys.exit(main())
