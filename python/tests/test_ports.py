"""Ports that are sequences, optionals or sub-byte integers."""

from typing import Any

import ml_dtypes
import numpy as np
import pytest
from conftest import parse_model

import pulsenn

APPEND = """(seq(float) all, optional(float[N]) extra) => (seq(float) longer, bool given) {
    given = OptionalHasElement(extra)
    longer = If(given) <
        then_branch = yes () => (seq(float) a) {
            one = OptionalGetElement(extra)
            a = SequenceInsert(all, one)
        },
        else_branch = no () => (seq(float) b) { b = Identity(all) }
    >
}"""


def load_model(graph: str) -> pulsenn.Model:
    model = parse_model(graph)
    model.opset_import[0].version = 23
    return pulsenn.load(model.SerializeToString())


def create_ones(size: int) -> Any:
    return np.ones(size, np.float32)


def test_sequences_are_lists_and_absent_is_none() -> None:
    model = load_model(APPEND)
    # The second and third calls have the same tensors, in another nesting.
    for sizes, extra in [
        ([], None),
        ([2], create_ones(3)),
        ([2, 3], None),
        ([], create_ones(1)),
    ] * 2:
        results = model.run({"all": [create_ones(size) for size in sizes], "extra": extra})
        assert results["given"] == (extra is not None)
        assert [len(x) for x in results["longer"]] == sizes + (
            [] if extra is None else [len(extra)]
        )


@pytest.mark.parametrize(
    ("value", "description"),
    [(create_ones(2), "a tensor"), (None, "nothing"), ([np.ones(2)], "float64")],
)
def test_invalid_sequence_is_reported(value: Any, description: str) -> None:
    with pytest.raises(
        pulsenn.InputError, match=f'"all" must be sequence of float32.*{description}'
    ):
        load_model(APPEND).run({"all": value, "extra": None})


def test_four_bit_arrays_use_ml_dtypes() -> None:
    model = load_model("(int4[N] x) => (uint4[N] y) { y = Cast<to = 21>(x) }")
    assert model.inputs[0].dtype == ml_dtypes.int4
    y = model.run({"x": np.array([-8, -1, 7]).astype(ml_dtypes.int4)})["y"]
    assert y.dtype == ml_dtypes.uint4 and y.astype(int).tolist() == [8, 15, 7]
    with pytest.raises(pulsenn.InputError, match="must hold int4, got int8"):
        model.run({"x": np.zeros(3, np.int8)})
