"""Variants of the `com.microsoft` operators, against ONNX Runtime."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.typing import NDArray
from onnx import helper

import pulsenn

Array = NDArray[Any]
HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM = 4, 2, 16


class Sampler:
    """Seeded random tensors."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def __call__(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape).astype(np.float32)


def build_model(
    op_type: str,
    inputs: list[Array | None],
    output_count: int,
    attributes: dict[str, Any],
    is_symbolic: bool = False,
) -> onnx.ModelProto:
    """One node. With `is_symbolic`, each sequence axis has a separate dim name."""
    ports = []
    for index, x in enumerate(inputs):
        if x is not None:
            shape: list[int | str] = list(x.shape)
            if is_symbolic and x.ndim >= 3:
                shape[-2] = f"length{index}"
            dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
            ports.append(helper.make_tensor_value_info(f"x{index}", dtype, shape))
    input_names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    output_names = [f"y{index}" for index in range(output_count)]
    node = helper.make_node(
        op_type, input_names, output_names, domain="com.microsoft", **attributes
    )
    outputs = [helper.make_empty_tensor_value_info(name) for name in output_names]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "test", ports, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_model(engine: Any, model: onnx.ModelProto, inputs: list[Array | None]) -> list[Array]:
    feed = {f"x{index}": x for index, x in enumerate(inputs) if x is not None}
    return list(engine.InferenceSession(model.SerializeToString()).run(None, feed))


def assert_matches_onnxruntime(
    op_type: str,
    inputs: list[Array | None],
    output_count: int = 1,
    key_counts: list[int] | None = None,
    **attributes: Any,
) -> None:
    """`key_counts` is the number of specified rows of outputs 1 and 2, for each batch entry."""
    for is_symbolic in (False, True):
        model = build_model(op_type, inputs, output_count, attributes, is_symbolic)
        actual, expected = (run_model(engine, model, inputs) for engine in (pulsenn, onnxruntime))
        for batch_index, key_count in enumerate(key_counts or []):
            for cache in actual[1:3] + expected[1:3]:
                cache[batch_index, :, key_count:] = 0
        for actual_output, expected_output in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_output, expected_output, atol=1e-5, strict=True)


@pytest.mark.parametrize("past_len", [0, 3])
@pytest.mark.parametrize(("query_count", "key_count"), [(1, 1), (1, 4), (3, 3), (3, 5), (4, 2)])
def test_causal_multi_head_attention(query_count: int, key_count: int, past_len: int) -> None:
    sample = Sampler()
    inputs: list[Array | None] = [sample(2, count, 8) for count in (query_count, *[key_count] * 2)]
    inputs += [sample(24), None, sample(1, 2, query_count, past_len + key_count)]
    if past_len:
        inputs += [sample(2, 2, past_len, 4), sample(2, 2, past_len, 4)]
    assert_matches_onnxruntime("MultiHeadAttention", inputs, 3, num_heads=2, unidirectional=1)


@pytest.mark.parametrize(
    "mask",
    [
        [2, 3],
        [2, 3, 0, 2, 4, 0, 3, 6],
        [[1, 0, 1], [2, -1, 1]],
        [[[1, 0, 0], [1, 1, 0]], [[0, 1, 1], [1, 1, 1]]],
    ],
)
def test_multi_head_attention_padding_masks(mask: list[Any]) -> None:
    sample = Sampler()
    inputs = [sample(2, 2, 8), sample(2, 3, 8), sample(2, 3, 8), None, np.array(mask, np.int32)]
    assert_matches_onnxruntime("MultiHeadAttention", inputs, num_heads=2, scale=0.0)


# The query count, the new key count, the cache capacity, and the key count of each batch entry.
CACHE_LAYOUTS: dict[str, tuple[int, int, int | None, list[int]]] = {
    "prompt": (4, 4, None, [4, 4]),
    "padded prompt": (5, 5, None, [5, 2]),
    "padded prompt into a preallocated cache": (5, 5, 9, [2, 5]),
    "growing cache": (1, 1, 5, [6, 6]),
    "preallocated cache": (1, 1, 16, [6, 3]),
    "chunk into a preallocated cache": (3, 3, 16, [7]),
    "shared cache": (1, 0, 6, [6, 4]),
    "chunk on a shared preallocated cache": (3, 0, 9, [7]),
    "prompt on a shared cache": (4, 0, 4, [4, 3]),
}
DEFAULT_ATTRIBUTES = {
    "causal": 1,
    "do_rotary": 0,
    "k_quant_type": "NONE",
    "kv_cache_bit_width": 0,
    "local_window_size": -1,
    "qk_norm_epsilon": 1e-6,
    "qk_output": 0,
    "rotary_interleaved": 0,
    "scale": 0.0,
    "sliding_window_cache": 0,
    "smooth_softmax": -1,
    "softcap": 0.0,
    "v_quant_type": "NONE",
}
# The attributes, and the indices of the optional inputs.
GROUPED_VARIANTS: dict[str, tuple[dict[str, Any], list[int]]] = {
    "defaults": (DEFAULT_ATTRIBUTES, []),
    "bidirectional": ({"causal": 0}, [10]),
    "bias": ({"softcap": 2.0, "qk_output": 1}, [10]),
    "window": ({"local_window_size": 2}, []),
    "rotary": ({"do_rotary": 1, "rotary_interleaved": 1, "qk_output": 2}, [7, 8]),
    "position ids": ({"do_rotary": 1}, [7, 8, 9]),
    "smooth softmax": ({"smooth_softmax": 1}, []),
    "head sink": ({}, [11]),
}


def build_grouped_inputs(layout: str, optional_indices: list[int]) -> list[Array | None]:
    query_count, new_key_count, capacity, key_counts = CACHE_LAYOUTS[layout]
    sample, batch_size, total_len = Sampler(), len(key_counts), max(key_counts)
    inputs: list[Array | None] = [sample(batch_size, query_count, HEAD_COUNT * HEAD_DIM)]
    inputs += [sample(batch_size, new_key_count, KV_HEAD_COUNT * HEAD_DIM) for _ in range(2)]
    for _ in range(2):
        inputs.append(sample(batch_size, KV_HEAD_COUNT, capacity, HEAD_DIM) if capacity else None)
    inputs += [np.array(key_counts, np.int32) - 1, np.array(total_len, np.int32)]
    angles = sample(32, HEAD_DIM // 2)
    optional_inputs = {
        7: np.cos(angles),
        8: np.sin(angles),
        9: sample.rng.integers(0, 20, (batch_size, query_count)),
        10: sample(1, HEAD_COUNT, query_count, total_len),
        11: sample(HEAD_COUNT),
        14: sample(HEAD_DIM),
        15: sample(HEAD_DIM),
    }
    for index in range(7, max(optional_indices, default=0) + 1):
        inputs.append(optional_inputs[index] if index in optional_indices else None)
    return inputs


@pytest.mark.parametrize("variant", GROUPED_VARIANTS)
@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_group_query_attention(layout: str, variant: str) -> None:
    attributes, optional_indices = GROUPED_VARIANTS[variant]
    assert_matches_onnxruntime(
        "GroupQueryAttention",
        build_grouped_inputs(layout, optional_indices),
        4 if attributes.get("qk_output") else 3,
        CACHE_LAYOUTS[layout][3],
        num_heads=HEAD_COUNT,
        kv_num_heads=KV_HEAD_COUNT,
        **attributes,
    )


def test_group_query_attention_on_a_padded_chunk() -> None:
    inputs = build_grouped_inputs("chunk into a preallocated cache", [])
    inputs += [None] * 9 + [np.array([2], np.int32)]
    attributes = {"num_heads": HEAD_COUNT, "kv_num_heads": KV_HEAD_COUNT}
    model = build_model("GroupQueryAttention", inputs, 3, attributes)
    actual, expected = (run_model(engine, model, inputs) for engine in (pulsenn, onnxruntime))
    np.testing.assert_allclose(actual[0][:, :2], expected[0][:, :2], atol=1e-5)
    np.testing.assert_array_equal(actual[1][:, :, :7], expected[1][:, :, :7])


def test_group_query_attention_normalizes_queries_and_keys() -> None:
    inputs = build_grouped_inputs("growing cache", [14, 15])
    attributes = {"num_heads": HEAD_COUNT, "kv_num_heads": KV_HEAD_COUNT}
    model = build_model("GroupQueryAttention", inputs, 3, attributes | {"k_norm_epsilon": 0.5})
    actual = run_model(pulsenn, model, inputs)
    # ONNX Runtime's CPU kernel lacks these inputs, so it receives normalized operands.
    for index, epsilon in enumerate([1e-6, 0.5]):
        x, weight = inputs[index], inputs[14 + index]
        assert x is not None and weight is not None
        heads = x.reshape(-1, HEAD_DIM)
        rms = np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon)
        inputs[index] = (heads / rms * weight).reshape(x.shape)
    model = build_model("GroupQueryAttention", inputs[:7], 3, attributes)
    np.testing.assert_allclose(actual[0], run_model(onnxruntime, model, inputs[:7])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("sliding_window_cache", 1), ("kv_cache_bit_width", 8), ("k_quant_type", "PER_TENSOR")],
)
def test_unimplemented_cache_formats_are_rejected(name: str, value: int | str) -> None:
    inputs = build_grouped_inputs("growing cache", [])
    attributes = {"num_heads": HEAD_COUNT, "kv_num_heads": KV_HEAD_COUNT, name: value}
    with pytest.raises(pulsenn.Error, match=name):
        run_model(pulsenn, build_model("GroupQueryAttention", inputs, 3, attributes), inputs)


def test_attributes_at_their_default_values() -> None:
    sample = Sampler()
    packed = sample.rng.integers(0, 256, (3, 2, 8), np.uint8)
    assert_matches_onnxruntime(
        "MatMulNBits",
        [sample(2, 32), packed, sample(3, 2) / 8],
        K=32,
        N=3,
        block_size=16,
        bits=4,
        accuracy_level=0,
        weight_prepacked=0,
    )
    assert_matches_onnxruntime(
        "RotaryEmbedding",
        [sample(2, 3, 16), np.array([2]), sample(9, 4), sample(9, 4)],
        interleaved=0,
        is_packed_batching=0,
        num_heads=0,
        rotary_embedding_dim=0,
        scale=1.0,
    )
    assert_matches_onnxruntime(
        "FusedConv", [sample(1, 2, 5, 5), sample(3, 2, 3, 3)], auto_pad="NOTSET", group=1
    )
    assert_matches_onnxruntime(
        "FusedMatMul",
        [sample(2, 3, 4), sample(4, 5)],
        alpha=1.0,
        transA=0,
        transB=0,
        transBatchA=0,
        transBatchB=0,
    )


def test_fused_gemm_passes_gamma_to_selu() -> None:
    sample = Sampler()
    assert_matches_onnxruntime(
        "FusedGemm",
        [sample(2, 3), sample(3, 4), sample(4)],
        activation="Selu",
        activation_alpha=1.5,
        activation_gamma=0.75,
    )


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_layer_normalization_statistics(op_type: str) -> None:
    sample = Sampler()
    inputs: list[Array | None] = [sample(2, 3, 8), sample(1, 3, 8), sample(8), sample(8)]
    assert_matches_onnxruntime(op_type, inputs, 4, epsilon=1e-3)


def test_the_opset_import_is_optional() -> None:
    inputs: list[Array | None] = [Sampler()(5)]
    model = build_model("Gelu", inputs, 1, {})
    del model.opset_import[1]
    actual, expected = (run_model(engine, model, inputs) for engine in (pulsenn, onnxruntime))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
