"""Lets a quantized model's own forward pass use our router and joined projections."""

from typing import Any

import torch

from .. import ops
from .._cuda.linear import LinearPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.checks import activation_dtypes
from ..nn import Experts, Linear
from ..nn._shared import needs_autograd
from .routers import ROUTER_NAMES, FusedRouting, rule_of
from .swaps import Swapped, swap

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _joinable(attention: torch.nn.Module) -> list[Any] | None:
    linears: list[Any] = [attention._modules.get(name) for name in PROJECTIONS]
    if any(type(linear) is not Linear or not linear._is_plain for linear in linears):
        return None
    return linears if linears[0].in_features == linears[1].in_features == linears[2].in_features else None


class JoinedProjections(Swapped):
    """Makes q, k and v in one launch. Each layer is still called, and hands out its part if given that very input."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get("hidden_states")
        linears = _joinable(self)
        if linears is None or not _op_takes(x, linears[0].in_features):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        results = ops.fused_qkv(x, [linear.weight for linear in linears], [linear.bias for linear in linears])
        for linear, result in zip(linears, results, strict=True):
            linear._known = (x, result)
        try:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            for linear in linears:
                linear._known = None

    def _cuda_kernels(self: Any, dtype: torch.dtype, target: Target) -> list[Spec]:
        layouts = tuple(linear.weight.layout for linear in _joinable(self) or ())
        return LinearPlan(target, dtype, layouts, normed=False, settled=False).specs if layouts else []


def _op_takes(x: Any, columns: int) -> bool:
    if not isinstance(x, torch.Tensor) or x.is_meta or x.shape[-1] != columns or needs_autograd(x):
        return False
    return x.dtype in activation_dtypes(x.device) and not torch.is_autocast_enabled(x.device.type)


def fuse_blocks(model: torch.nn.Module) -> None:
    for module in model.modules():
        if not type(module).__module__.startswith("transformers."):
            continue
        if _joinable(module) and "forward" not in vars(module):
            swap(module, JoinedProjections)
        if any(isinstance(child, Experts) for child in module.children()):
            for name in ROUTER_NAMES:
                if (router := module._modules.get(name)) is not None and rule_of(router):
                    swap(router, FusedRouting)
