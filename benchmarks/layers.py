"""The layers that are timed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x, topk_ids, topk_weights) -> y


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str = "int4"
    group_size: int = 128
    dtype: torch.dtype = torch.bfloat16
    activations: str | None = None

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def expert_bytes(self) -> float:
        """As a checkpoint holds them."""
        code, scale = {"mxfp4": (0.5, 1), "fp8": (1, 4 / 128)}.get(self.format) or (int(self.format[3:]) / 8, 2)
        return self.expert_weights * (code + scale / self.group_size)


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "mixtral": Shape(8, 2, 4096, 14336, dtype=torch.float16),
    "kimi-k2-tp8": Shape(384, 8, 7168, 256, group_size=32),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, "mxfp4", 32),
    "square-4096": Shape(8, 2, 4096, 4096, dtype=torch.float16),
    "deepseek-v3-tp8-w8a8": Shape(256, 8, 7168, 256, "fp8", activations="fp8"),
    "qwen3-30b-w4a8": Shape(128, 8, 2048, 768, activations="fp8"),
    "gpt-oss-20b-token": Shape(32, 4, 2880, 2880, "mxfp4", 32, activations="fp8_token"),
    "qwen3-30b-token": Shape(128, 8, 2048, 768, activations="fp8_token"),
    "mixtral-token": Shape(8, 2, 4096, 14336, dtype=torch.float16, activations="fp8_token"),
    **{f"qwen3-30b-int{bits}": Shape(128, 8, 2048, 768, f"int{bits}") for bits in (2, 3, 5, 6)},
    "qwen3.5-35b": Shape(256, 8, 2048, 512),
    "glm-4.7-flash": Shape(64, 4, 2048, 1536),
    # No rule was tuned on these.
    "granite-1b": Shape(32, 8, 1024, 512),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
}
