"""Times GEMMs, attention and ResNet-50 on an NVIDIA GPU, beside PyTorch.

    python bench/gpu.py target/release/pulsenn [FILTER...]

It needs PyTorch with CUDA, torchvision and onnx. docs/gpu.md says what the columns mean.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import torch
import torch.fx.experimental.optimization
import torchvision

REPEAT_COUNT = 30


@dataclass
class Workload:
    """One model, as an ONNX file and as a PyTorch function."""

    name: str
    write_model: Callable[[Path], object]
    inputs: dict[str, Any]
    # Returns the PyTorch function, with any weights in the given dtype.
    make_function: Callable[[Any], Callable[..., Any]]
    is_fp16: bool


def make_operator_workload(
    name: str, text: str, shapes: list[list[int]], call: Any, is_fp16: bool
) -> Workload:
    """A graph of the one ONNX node `text`. All its operands are graph inputs."""
    dtype, onnx_type = (torch.half, "float16") if is_fp16 else (torch.float, "float")
    inputs = {key: torch.randn(shape).to(dtype) for key, shape in zip("abc", shapes, strict=False)}
    ports = ", ".join(f"{onnx_type}{list(x.shape)} {key}" for key, x in inputs.items())
    graph = f"g ({ports}) => ({onnx_type}{shapes[0]} y) {{ y = {text}({', '.join(inputs)}) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {graph}')
    return Workload(name, lambda path: onnx.save(model, path), inputs, lambda _: call, is_fp16)


def make_resnet_workload(batch: int, is_fp16: bool) -> Workload:
    torch.manual_seed(0)
    network, x = torchvision.models.resnet50().eval(), torch.randn(batch, 3, 224, 224)

    def write_model(path: Path) -> None:
        torch.onnx.export(network, (x,), path, input_names=["a"], dynamo=False)

    def make_function(dtype: Any) -> Any:
        layout = torch.channels_last if dtype == torch.half else torch.contiguous_format
        fused = torch.fx.experimental.optimization.fuse(network)
        gpu_network = fused.to("cuda", dtype, memory_format=layout)
        return lambda x: gpu_network(x.to(dtype, memory_format=layout))

    return Workload(f"ResNet-50, batch {batch}", write_model, {"a": x}, make_function, is_fp16)


def list_workloads() -> Iterator[Workload]:
    attention = torch.nn.functional.scaled_dot_product_attention
    for is_fp16 in (False, True):
        for n in (1024, 4096):
            yield make_operator_workload(f"GEMM {n}", "MatMul", [[n, n]] * 2, torch.matmul, is_fp16)
        for n, head_dim in ((1024, 64), (4096, 64), (4096, 128)):
            yield make_operator_workload(
                f"Causal attention 16 x {n} x {head_dim}",
                "Attention<is_causal=1>",
                [[1, 16, n, head_dim]] * 3,
                lambda *operands: attention(*operands, is_causal=True),
                is_fp16,
            )
        for batch in (1, 32):
            yield make_resnet_workload(batch, is_fp16)


def measure_median(call: Callable[[], object]) -> float:
    def time_call() -> float:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median([time_call() for _ in range(2 * REPEAT_COUNT)][REPEAT_COUNT:])


def measure_pytorch(workload: Workload) -> tuple[float, float]:
    """Seconds for a CUDA graph replay on device tensors, and for an eager host-to-host call."""
    function = workload.make_function(torch.half if workload.is_fp16 else torch.float)
    eager_seconds = measure_median(
        lambda: function(*(x.cuda() for x in workload.inputs.values())).cpu()
    )
    device_inputs, graph = [x.cuda() for x in workload.inputs.values()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPEAT_COUNT):
            function(*device_inputs)
    return measure_median(graph.replay) / REPEAT_COUNT, eager_seconds


def measure_workload(
    executable: str, workload: Workload, directory: Path, shows_steps: bool
) -> str:
    workload.write_model(directory / "model.onnx")
    precision = "f16" if workload.is_fp16 else "f32"
    options = [str(directory / "model.onnx"), "--device", "gpu", "--precision", precision]
    for key, x in workload.inputs.items():
        np.save(directory / f"{key}.npy", x.numpy())
        options += ["-i", f"{key}={directory / key}.npy"]
    subprocess.check_output([executable, "run", *options, "-o", str(directory / "y.npy")])
    expected = workload.make_function(torch.double)(
        *(x.cuda().double() for x in workload.inputs.values())
    ).cpu()
    error = (torch.from_numpy(np.load(directory / "y.npy")) - expected).norm() / expected.norm()

    bench_command = [
        executable,
        "bench",
        *options,
        "--whole",
        "--profile",
        "--json",
        "--seconds",
        "0.7",
    ]
    report = json.loads(subprocess.check_output(bench_command))
    for step in report["steps"] if shows_steps else []:
        rate = step["flops"] / step["seconds"] / 1e12
        print(f"  {step['seconds'] * 1e6:8.1f} us {rate:6.1f} TFLOP/s  {step['kernel']}")
    graph_seconds, eager_seconds = measure_pytorch(workload)
    times = (
        sum(s["seconds"] for s in report["steps"]),
        graph_seconds,
        report["median_seconds"],
        eager_seconds,
    )
    cells = [
        workload.name,
        precision,
        *(f"{seconds * 1e3:.3g}" for seconds in times),
        f"{error:.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="the pulsenn executable")
    parser.add_argument("filters", nargs="*", help="substrings of the workload names to run")
    parser.add_argument("--steps", action="store_true", help="show the time of each kernel")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, milliseconds")
    print("| Workload | Type | Kernels | PyTorch graph | Call | PyTorch eager | Error |")
    for workload in list_workloads():
        if any(part in workload.name for part in arguments.filters or [""]):
            with tempfile.TemporaryDirectory() as directory:
                print(
                    measure_workload(
                        arguments.executable, workload, Path(directory), arguments.steps
                    ),
                    flush=True,
                )


if __name__ == "__main__":
    main()
