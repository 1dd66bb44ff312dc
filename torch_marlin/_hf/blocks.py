"""The families whose experts do not follow transformers' experts interface, but can be brought to it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..nn import Experts

# Whether each stores its matrices transposed. All three have a gate, with its rows first, and no bias.
_WITHOUT_FLAGS = {"Llama4TextExperts": True, "LongcatFlashExperts": False, "Step3p7Experts": False}


def add_interface_flags(module: torch.nn.Module) -> None:
    kind = type(module)
    if kind.__name__ in _WITHOUT_FLAGS and not hasattr(module, "has_gate") and module.down_proj is not None:
        flags = {"has_gate": True, "has_bias": False, "is_concatenated": True}
        for flag, value in (flags | {"is_transposed": _WITHOUT_FLAGS[kind.__name__]}).items():
            setattr(module, flag, value)


def weights_the_input(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


class WithIdentityExperts(Experts):
    """LongCat in transformers 5.17: an id past the experts returns the token itself."""

    identity_experts: int

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:  # type: ignore[override]
        routed = self.num_experts if self.expert_map is None else len(self.expert_map)
        passed = (topk_weights * (topk_ids >= routed)).sum(-1, keepdim=True)
        return super().forward(x, topk_ids, topk_weights) + (x * passed).to(x.dtype)

    def _as_share(self, share: Experts) -> Experts:
        return _with_identities(share, self.identity_experts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """In the shapes of the module that it replaces, which holds an unused gate_up for each identity expert."""
        gate_up, down = super().dequantize(dtype)
        return pad(gate_up, (0, 0, 0, 0, 0, self.identity_experts)), down


def _with_identities(layer: Any, count: int) -> Experts:
    layer.__class__, layer.identity_experts = WithIdentityExperts, count
    return layer


def route_tokens(block: Any, floats: Any) -> bool:
    """Makes a block that would run all of its experts, `floats`, call them with ids and weights. Says if it had to."""
    if weights_the_input(floats):
        from .llama4 import PackedLlama4TextMoe

        block.__class__ = PackedLlama4TextMoe
    return weights_the_input(floats)


def fit_in(block: Any, floats: Any, layer: Experts) -> None:
    """Adapts `layer`, or the `block` that calls it, so that it can take the place of the module `floats`."""
    route_tokens(block, floats)
    if identities := getattr(floats, "zero_expert_num", 0):
        _with_identities(layer, identities)
