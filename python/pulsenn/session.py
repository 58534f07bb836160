"""ONNX Runtime's session API, so that `import pulsenn as ort` ports a program."""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._native import InputError, Port, load

_PROVIDER = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and without effect: all graph optimizations always apply."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and without effect: steps run in order, with intra-op parallelism only."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """Only `intra_op_num_threads` is used, where 0 means all cores. Any attribute may be set."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = 2
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepts a tuning hint, which has no effect."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is like `"tensor(float)"`."""

    name: str
    type: str
    shape: list[int | str]


@dataclass(frozen=True)
class ModelMetadata:
    """The model's metadata entries."""

    custom_metadata_map: dict[str, str]


def _to_node_arg(port: Port) -> NodeArg:
    element = _TYPE_NAMES.get(port.dtype.name, port.dtype.name)
    return NodeArg(port.name, f"tensor({element})", list(port.shape or ()))


def get_available_providers() -> list[str]:
    """The one provider that sessions run on."""
    return [_PROVIDER]


class InferenceSession:
    """Runs a model on the CPU, whatever the `providers`. `model` is the `pulsenn.Model`."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
    ) -> None:
        threads = sess_options.intra_op_num_threads if sess_options else 0
        self.model = load(path_or_bytes, threads=threads or os.cpu_count() or 1)
        ports = self.model.inputs + self.model.optional_inputs
        self._input_dtypes = {port.name: port.dtype for port in ports}

    def get_inputs(self) -> list[NodeArg]:
        """The inputs, in the file's order."""
        return [_to_node_arg(port) for port in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the file's order."""
        return [_to_node_arg(port) for port in self.model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """The model's metadata entries."""
        return ModelMetadata(self.model.metadata)

    def get_providers(self) -> list[str]:
        """The one provider that sessions run on."""
        return get_available_providers()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Returns the named outputs, or all. Lists of numbers get the input's dtype."""
        outputs = self.model.run(
            {name: self._convert_feed(name, x) for name, x in input_feed.items()}
        )
        if unknown := [name for name in output_names or () if name not in outputs]:
            raise InputError(f"outputs {unknown} are not among {list(outputs)}")
        return [outputs[name] for name in output_names or outputs]

    def _convert_feed(self, name: str, value: Any) -> Any:
        is_number_list = isinstance(value, list) and value and not isinstance(value[0], np.ndarray)
        return np.asarray(value, self._input_dtypes.get(name)) if is_number_list else value

    def __repr__(self) -> str:
        return f"<InferenceSession of {self.model!r}>"
