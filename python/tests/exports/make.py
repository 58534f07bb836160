"""Writes the small PyTorch exports in this directory, with their inputs and PyTorch's results.

Needs torch, onnx and onnxscript.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional as F


def build_vision() -> tuple[list[Any], Any]:
    stem = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.Hardswish(),
        nn.Conv2d(4, 4, 3, padding="same", groups=4),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
    )
    up = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.InstanceNorm2d(4), nn.PixelShuffle(2)
    )

    def forward(x: Any) -> Any:
        features = stem(x.reshape(1, 3, 8, -1))
        coarse_features = F.interpolate(
            F.max_pool2d(features, 2, ceil_mode=True), features.shape[2:], mode="bilinear"
        )
        return up(features * F.adaptive_avg_pool2d(coarse_features, 1).sigmoid() + coarse_features)

    return [stem, up], forward


def build_text() -> tuple[list[Any], Any]:
    table, mix, norm = nn.Embedding(5, 8), nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(x: Any) -> Any:
        h, steps = table(x.argmax(-1) % 5), torch.arange(x.shape[1])
        q, k, v = mix(norm(h)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind(0)
        angles = steps[:, None] * torch.tensor([1.0, 0.1, 1.0, 0.1])
        k = k * angles.cos() + torch.cat([-k[..., 2:], k[..., :2]], -1) * angles.sin()
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.gelu(h + y).masked_fill(steps[:, None] == 1, 0).log_softmax(-1).topk(3).values

    return [table, mix, norm], forward


def build_speech() -> tuple[list[Any], Any]:
    conv, gru, out = (
        nn.Conv1d(24, 8, 3, dilation=2),
        nn.GRU(4, 3, bidirectional=True),
        nn.Linear(6, 2),
    )

    def forward(x: Any) -> Any:
        h = F.glu(conv(F.pad(x.transpose(1, 2), (4, 0))), 1)
        y = out(gru(h.permute(2, 0, 1))[0]).transpose(0, 1)
        return torch.einsum("btc,btd->btcd", F.softplus(y).cumsum(1), y.flip(1).roll(1, 2))

    return [conv, gru, out], forward


def build_filters() -> tuple[list[Any], Any]:
    first, norm = nn.Conv1d(24, 4, 3, dilation=2), nn.BatchNorm1d(4)
    down, up = nn.Conv1d(4, 6, 3, 2, 1), nn.ConvTranspose1d(6, 4, 4, 2, 1)
    last = nn.Conv1d(4, 4, 3, padding=1, padding_mode="replicate", groups=2)

    def forward(x: Any) -> Any:
        features = F.elu(norm(first(F.pad(x.transpose(1, 2), (4, 0)))))
        coarse_features = up(down(features).tanh())[..., : features.shape[2]]
        return last(features + coarse_features).transpose(1, 2)

    return [first, norm, down, up, last], forward


def build_windows() -> tuple[list[Any], Any]:
    embed, mix, layer = nn.Linear(24, 8), nn.Linear(8, 24), nn.MultiheadAttention(8, 2)

    def forward(x: Any) -> Any:
        h, steps = embed(x), torch.arange(x.shape[1])
        q, k, v = mix(h).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind(0)
        distance = steps[:, None] - steps
        sliding = F.scaled_dot_product_attention(q, k, v, (distance >= -1) & (distance < 3))
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = (h + (sliding + causal).transpose(1, 2).flatten(2)).transpose(0, 1)
        later_block = steps // 4 > steps[:, None] // 4
        return layer(h, h, h, attn_mask=later_block)[0].transpose(0, 1)

    return [embed, mix, layer], forward


def main() -> None:
    directory, arrays = Path(__file__).parent, {}
    torch.manual_seed(0)
    for build_model in (build_vision, build_text, build_speech, build_filters, build_windows):
        layers, forward = build_model()
        name = build_model.__name__.removeprefix("build_")
        module = nn.ModuleList(layers).eval()
        module.forward = forward
        for length in (6, 11):
            x = torch.randn(1, length, 24)
            arrays[f"{name} x {length}"] = x.numpy()
            arrays[f"{name} y {length}"] = module(x).detach().numpy()
        exporters = {
            "torchscript": {"dynamo": False, "dynamic_axes": {"x": {1: "T"}}},
            "dynamo": {"dynamic_shapes": [{1: torch.export.Dim.AUTO}], "external_data": False},
        }
        # The older exporter freezes the length in `nn.MultiheadAttention`.
        if build_model is build_windows:
            del exporters["torchscript"]
        for exporter, options in exporters.items():
            path = directory / f"{name}.{exporter}.onnx"
            torch.onnx.export(module, (x,), path, input_names=["x"], output_names=["y"], **options)
            # The exporters record stack traces, with their paths.
            model = onnx.load(path)
            for part in [model.graph, *model.graph.node, *model.graph.value_info]:
                part.ClearField("metadata_props")
                part.ClearField("doc_string")
            onnx.save(model, path)
    np.savez(directory / "arrays.npz", **arrays)


if __name__ == "__main__":
    main()
