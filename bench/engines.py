"""Each engine, prepared to compute one frame on one thread in f32.

pulsenn streams through its ordinary interface and carries all state. The other engines get fixed
shapes and bound buffers, and repeat one call without carrying any state, which spares them work.
"""

import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from models import Model
from numpy.typing import NDArray

import pulsenn

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class PreparedCall:
    call: Callable[[], object]
    """The timed call."""
    get_results: Callable[[], list[NDArray[Any]]]
    """The outputs of such a call, in the model's order."""


def create_ort_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def prepare_onnx_runtime(path: Path, inputs: Arrays) -> PreparedCall:
    session = create_ort_session(path)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    buffers = session.run(None, inputs)
    for port, buffer in zip(session.get_outputs(), buffers, strict=True):
        buffer.fill(0)
        binding.bind_output(port.name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
    call = partial(session.run_with_iobinding, binding)

    def get_results() -> list[NDArray[Any]]:
        call()
        return list(buffers)

    return PreparedCall(call, get_results)


def prepare_openvino(path: Path, inputs: Arrays) -> PreparedCall:
    try:
        importlib.metadata.version("openvino-telemetry")
    except importlib.metadata.PackageNotFoundError:
        import openvino as ov
    else:
        raise RuntimeError("it would report usage: run `pip uninstall openvino-telemetry`")

    core = ov.Core()
    graph = core.read_model(path)
    graph.reshape({name: ov.PartialShape(list(array.shape)) for name, array in inputs.items()})
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(graph, "CPU", config).create_infer_request()
    request.infer(inputs)
    # The native base class skips the wrapper's conversion of inputs and copy of outputs.
    call = partial(ov._pyopenvino.InferRequest.infer, request, {}, True, False)
    return PreparedCall(call, lambda: list(call().values()))


def prepare_tract(path: Path, inputs: Arrays) -> PreparedCall:
    import tract as library

    graph = library.onnx().load(str(path))
    arrays = [inputs[graph.input_name(index)] for index in range(graph.input_count())]
    for index, array in enumerate(arrays):
        element = array.dtype.name.replace("float", "f").replace("int", "i")
        graph.set_input_fact(index, "".join(f"{size}," for size in array.shape) + element)
    for index in range(graph.output_count()):
        graph.set_output_fact(index, None)
    runner = graph.into_model().into_runnable().spawn_state()
    call = partial(runner.run, [library.Tensor.from_numpy(array) for array in arrays])
    return PreparedCall(call, lambda: [tensor.to_numpy().copy() for tensor in call()])


PEERS: dict[str, Callable[[Path, Arrays], PreparedCall]] = {
    "ONNX Runtime": prepare_onnx_runtime,
    "OpenVINO": prepare_openvino,
    "tract": prepare_tract,
}


def open_stream(loaded: pulsenn.Model, model: Model, inputs: Arrays) -> pulsenn.Stream:
    constants = {name: inputs[name] for name in model.constants}
    return loaded.stream(axes=model.axes, state=model.state, constants=constants)


def select_chunk(stream: pulsenn.Stream, inputs: Arrays) -> Arrays:
    return {port.name: inputs[port.name] for port in stream.inputs}


def format_versions() -> str:
    names = ("pulsenn", "onnxruntime", "openvino", "tract")
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    installed["pulsenn"] = pulsenn.__version__
    return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
