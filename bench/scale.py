"""Time and peak memory from a file to a first result, as graphs and weights grow. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

WIDTH = 8
LARGE_WIDTH = 2048


def save_model(
    path: Path, nodes: list[str], weights: dict[str, int], output_name: str, width: int
) -> None:
    """A graph from `x` to `output_name`, with a random square matrix of each size in `weights`."""
    import onnx

    ports = f"(float[T,{width}] x) => (float[T,{width}] {output_name})"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 19]> g {ports} {{ {" ".join(nodes)} }}'
    )
    rng = np.random.default_rng(0)
    matrices = {
        n: (rng.standard_normal((n, n)) / n**0.5).astype("<f4") for n in {*weights.values()}
    }
    with path.with_suffix(".data").open("wb") as data:
        for name, size in weights.items():
            matrices[size] *= 1.000001  # An engine may keep equal weights only once.
            tensor = model.graph.initializer.add(name=name, dims=[size, size], data_type=1)
            if size == WIDTH:
                tensor.raw_data = matrices[size].tobytes()
                continue
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=Path(data.name).name)
            tensor.external_data.add(key="offset", value=str(data.tell()))
            tensor.external_data.add(key="length", value=str(data.write(matrices[size].tobytes())))
    path.write_bytes(model.SerializeToString())


def save_deep_model(path: Path, count: int) -> None:
    """Residual layers with shape arithmetic, of seven nodes each."""
    layer = """s{i} = Shape(v{i}) f{i} = Flatten(v{i}) m{i} = MatMul(f{i}, w{i}) t{i} = Tanh(m{i})
        r{i} = Reshape(t{i}, s{i}) a{i} = Add(r{i}, v{i}) v{next} = Sigmoid(a{i})"""
    layers = range(count // 7)
    nodes = ["v0 = Neg(x)"] + [layer.format(i=i, next=i + 1) for i in layers]
    save_model(path, nodes, {f"w{i}": WIDTH for i in layers}, f"v{len(layers)}", WIDTH)


def save_wide_model(path: Path, count: int) -> None:
    """Branches of four nodes that all read the input and are joined at the end."""
    branch = """c{i} = Constant<value_float = {i}.5>() a{i} = Add(x, c{i})
        m{i} = MatMul(a{i}, w) s{i} = Softmax(m{i})"""
    branches = range(count // 4)
    join = f"y = Concat<axis = 0>({', '.join(f's{i}' for i in branches)})"
    save_model(path, [*(branch.format(i=i) for i in branches), join], {"w": WIDTH}, "y", WIDTH)


def save_large_model(path: Path, mebibytes: int) -> None:
    """Large linear layers, whose weights are external data."""
    layers = range((mebibytes << 20) // (4 * LARGE_WIDTH**2))
    nodes = [f"m{i} = MatMul(v{i}, w{i}) v{i + 1} = Tanh(m{i})" for i in layers]
    weights = {f"w{i}": LARGE_WIDTH for i in layers}
    save_model(path, ["v0 = Neg(x)", *nodes], weights, f"v{len(layers)}", LARGE_WIDTH)


class Family(NamedTuple):
    save_model: Callable[[Path, int], None]
    sizes: list[int]
    unit: str
    width: int


FAMILIES = {
    "deep": Family(save_deep_model, [17_500, 35_000, 70_000], "nodes", WIDTH),
    "wide": Family(save_wide_model, [17_500, 35_000, 70_000], "nodes", WIDTH),
    "heavy": Family(save_large_model, [640, 1280, 2560], "MiB", LARGE_WIDTH),
}


def measure_first_result(engine: str, path: str, width: str) -> None:
    """Prints processor seconds and peak MiB, as cells of a table."""
    inputs = {"x": np.ones((2, int(width)), np.float32)}
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module, start = __import__(engine), time.process_time()
    if engine == "pulsenn":
        module.load(path).run(inputs)
    else:
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        module.InferenceSession(path, options).run(None, inputs)
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(f"{time.process_time() - start:.2f} s, {int(peak) >> 10} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--engines", nargs="+", default=["pulsenn", "onnxruntime"])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure_first_result(*args.child)
    print("| Model |", " | ".join(args.engines), "|\n|---|" + "---|" * len(args.engines))
    for name in args.families:
        save_family_model, sizes, unit, width = FAMILIES[name]
        for size in sizes:
            with tempfile.TemporaryDirectory() as directory:
                save_family_model(path := Path(directory, "model.onnx"), size)
                child = [sys.executable, __file__, "--child"]
                calls = ([*child, engine, str(path), str(width)] for engine in args.engines)
                cells = [subprocess.check_output(call, text=True).strip() for call in calls]
            print(f"| {name}, {size:,} {unit} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
