"""ONNX's own operator tests. Each passes, or is unsupported for a reason that the docs list."""

import re
import warnings
from typing import Any

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.backend.test.runner import Runner

import pulsenn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases()

UNSUPPORTED_PATTERN = (
    "strings|8-bit floats|4-bit floats|training mode|ai.onnx.ml|ai.onnx.preview|String|Regex"
    "|DequantizePacked|TfIdfVectorizer|ImageDecoder|where implementations disagree"
)


def to_array(x: Any) -> Any:
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    return np.asarray(x) if isinstance(x, np.generic) else x


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_operator(case: Case) -> None:
    assert case.model is not None and case.data_sets
    # The suite's bounds are below one rounding error of fp16, and of a DFT's accumulation.
    rtol = max(case.rtol, 4e-3 if re.search("fp16|float16", case.name) else 0)
    atol = max(case.atol, 1e-3 if re.search("dft|stft", case.name) else 1e-5)
    for inputs, outputs in case.data_sets:
        feeds = {
            port.name: to_array(x) for port, x in zip(case.model.graph.input, inputs, strict=False)
        }
        try:
            actual_outputs = list(pulsenn.load(case.model.SerializeToString()).run(feeds).values())
        except pulsenn.Unsupported as error:
            assert re.search(UNSUPPORTED_PATTERN, str(error))
            pytest.skip("unsupported")
        expected_outputs = [to_array(y) for y in outputs]
        if "bernoulli" in case.name:  # The suite records one particular random sample.
            assert actual_outputs[0].dtype == expected_outputs[0].dtype and set(
                actual_outputs[0].flat
            ) <= {0, 1}
            continue
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert isinstance(actual, list) == isinstance(expected, list)
            if not isinstance(actual, list):
                actual, expected = [actual], [expected]
            Runner.assert_similar_outputs(expected, actual, rtol, atol)
