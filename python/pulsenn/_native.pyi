import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Never, Self, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "Attention",
    "Batch",
    "Compressed",
    "DeviceError",
    "Error",
    "Filter",
    "InputError",
    "Invalid",
    "Model",
    "NotStreamable",
    "Port",
    "Stft",
    "Stream",
    "Unsupported",
    "__version__",
    "_command",
    "compress",
    "load",
]

__version__: str

class Error(Exception): ...
class Invalid(Error): ...
class Unsupported(Error): ...
class InputError(Error): ...
class NotStreamable(Error): ...
class DeviceError(Error): ...

@final
class Port:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int | str, ...] | None: ...

@final
class Model:
    @property
    def inputs(self) -> list[Port]: ...
    @property
    def optional_inputs(self) -> list[Port]: ...
    @property
    def outputs(self) -> list[Port]: ...
    @property
    def metadata(self) -> dict[str, str]: ...
    @property
    def instruction_set(self) -> str: ...
    # An output is an array, unless the model makes it a sequence or an optional.
    def run(self, inputs: Mapping[str, ArrayLike | None]) -> dict[str, NDArray[Any] | Any]: ...
    def stream(
        self,
        *,
        axes: Mapping[str, int] | None = None,
        constants: Mapping[str, ArrayLike] | None = None,
        state: Mapping[str, str] | None = None,
        initial: Mapping[str, ArrayLike] | None = None,
        dims: Mapping[str, int] | None = None,
        max_chunk: int | None = None,
        capacity: int | None = None,
        stft: Stft | None = None,
    ) -> Stream: ...

@final
class Stream:
    @property
    def inputs(self) -> list[Port]: ...
    @property
    def input_axes(self) -> dict[str, int | None]: ...
    @property
    def output_axes(self) -> dict[str, int | None]: ...
    @property
    def latency(self) -> dict[str, int | None]: ...
    @property
    def state_bytes(self) -> int: ...
    def push(self, chunks: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]: ...
    def finish(self) -> dict[str, NDArray[Any]]: ...
    def reset(self) -> None: ...
    def clone(self) -> Stream: ...
    def batch(self, members: int) -> Batch: ...
    def filter(self, max_block: int) -> Filter: ...

@final
class Batch:
    @property
    def shared(self) -> int: ...
    def push(
        self, chunks: Mapping[int, Mapping[str, ArrayLike]]
    ) -> dict[int, dict[str, NDArray[Any]] | Error]: ...
    def finish(self, member: int) -> dict[str, NDArray[Any]]: ...
    def reset(self, member: int) -> None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, member: int, /) -> Stream: ...
    def __setitem__(self, member: int, stream: Stream, /) -> None: ...
    def __delitem__(self, member: Never, /) -> Never: ...

@final
class Stft:
    def __new__(
        cls,
        size: int,
        hop: int,
        *,
        window: str | ArrayLike | None = None,
        layout: str | None = None,
        mask: bool = False,
    ) -> Self: ...

@final
class Filter:
    @property
    def delay(self) -> int: ...
    def process(self, block: ArrayLike) -> NDArray[np.float32]: ...
    def reset(self) -> None: ...

@final
class Attention:
    def __new__(
        cls,
        *,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        precision: Literal["f32", "f16", "bf16", "int8"] = "f32",
        threads: int = 1,
        device: Literal["cpu", "gpu"] = "cpu",
    ) -> Attention: ...
    def forward(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, *, mask: ArrayLike | None = None
    ) -> tuple[NDArray[Any], NDArray[np.float32]]: ...
    def backward(
        self,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        output: ArrayLike,
        log_sum_exp: ArrayLike,
        gradient: ArrayLike,
        *,
        mask: ArrayLike | None = None,
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]: ...

@final
class Compressed:
    @property
    def bytes_before(self) -> int: ...
    @property
    def bytes_after(self) -> int: ...
    @property
    def data_file(self) -> Path | None: ...
    @property
    def weights(self) -> list[tuple[str, str, float]]: ...
    @property
    def errors(self) -> dict[str, float]: ...

def _command(arguments: list[str]) -> int: ...
def compress(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    weights: str,
    sample: Mapping[str, ArrayLike] | None = None,
    keep: Sequence[str] = ...,
    external_data: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Compressed: ...
def load(
    source: str | os.PathLike[str] | bytes | bytearray,
    *,
    threads: int = 1,
    precision: Literal["f32", "f16", "bf16", "int8"] = "f32",
    device: Literal["cpu", "gpu"] = "cpu",
) -> Model: ...
