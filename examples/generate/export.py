"""Exports SmolLM2 as a function from tokens to logits, without a cache."""

import sys
from typing import Any

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, attn_implementation="eager"
        )

    def forward(self, tokens: Any) -> Any:
        # A mask computed from the positions lets the streaming analysis prove causality.
        positions = torch.arange(tokens.shape[1])
        mask = torch.where(positions <= positions.unsqueeze(1), 0.0, -torch.inf)
        return self.model(tokens, attention_mask=mask[None, None], use_cache=False).logits


if __name__ == "__main__":
    torch.onnx.export(
        Logits().eval(),
        (torch.zeros(1, 8, dtype=torch.int64),),
        sys.argv[1] if len(sys.argv) > 1 else "smollm2.onnx",
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_axes={"input_ids": {1: "tokens"}, "logits": {1: "tokens"}},
        dynamo=False,
    )
