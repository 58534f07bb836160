"""Batches whose members start and reset separately."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pulsenn


@pytest.mark.parametrize(("name", "shape"), [("smooth", (1, 1, 2)), ("total", (1, 4))])
def test_each_member_matches_a_separate_stream(
    models: dict[str, Path], name: str, shape: tuple[int, ...]
) -> None:
    rng, prototype = np.random.default_rng(0), pulsenn.load(models[name]).stream()
    batch, separate_streams = prototype.batch(40), [prototype.clone() for _ in range(40)]
    for step in range(30):
        active = [member for member in range(len(batch)) if rng.random() < 0.9]
        chunks = {m: {"x": rng.integers(-9, 9, shape).astype(np.float32)} for m in active}
        for member, ready in batch.push(chunks).items():
            assert isinstance(ready, dict)
            assert_array_equal(ready["y"], separate_streams[member].push(chunks[member])["y"])
        assert batch.shared > 20 or step < 2
        finished_member, copied_member = active[:2]
        for actual, expected in zip(
            batch.finish(finished_member).values(),
            separate_streams[finished_member].finish().values(),
            strict=True,
        ):
            assert_array_equal(actual, expected)
        batch.reset(finished_member)
        separate_streams[finished_member].reset()
        batch[active[-1]], separate_streams[active[-1]] = (
            batch[copied_member],
            separate_streams[copied_member].clone(),
        )


def test_error_in_one_member_does_not_affect_others(models: dict[str, Path]) -> None:
    batch = pulsenn.load(models["lookup"]).stream().batch(4)
    for _ in range(3):
        batch.push({member: {"i": [[0]]} for member in range(4)})
    ready = batch.push({0: {"i": [[1]]}, 1: {"i": [[3]]}, 2: {"j": [[0]]}, 3: {"i": [[2]]}})
    assert isinstance(ready[1], pulsenn.Invalid) and "pick" in str(ready[1])
    assert isinstance(ready[2], pulsenn.InputError)
    for member, value in [(0, 6), (3, 7)]:
        outputs = ready[member]
        assert isinstance(outputs, dict) and outputs["y"] == value
    assert "reset" in str(batch.push({1: {"i": [[0]]}})[1])
    with pytest.raises(pulsenn.InputError, match="no member 4"):
        batch.push({4: {"i": [[0]]}})
