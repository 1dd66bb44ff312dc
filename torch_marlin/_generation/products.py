"""Linear layers with the norm before and the residual after: one launch for those that we know, a call for others."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.gemm.rms_norm import RmsNorm
from .._cuda.linear import LinearPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._warm_up import kernels_of
from ..meta.checks import activation_dtypes
from ..nn import Linear


def eps_of(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def _ops_take(x: Tensor) -> bool:
    return x.dtype in activation_dtypes(x.device) and x.shape[-1] % 8 == 0


def _is_known(linear: Any, dtype: torch.dtype) -> bool:
    if linear._forward_hooks or linear._forward_pre_hooks:
        return False
    if type(linear) is Linear:
        return linear._is_plain
    is_plain = type(linear) is torch.nn.Linear and type(linear.weight) is torch.nn.Parameter
    return is_plain and linear.weight.dtype == dtype and linear.weight.is_contiguous()


def norm_options(norm: Any, dtype: torch.dtype) -> dict[str, Any]:
    """As the fused ops take them. A weight that was cast just now is not settled."""
    if norm is None:
        return {"settled": True}
    weight = norm.weight
    is_aligned = not torch.compiler.is_compiling() and weight.is_contiguous() and weight.storage_offset() % 8 == 0
    is_ready = is_aligned and weight.dtype == dtype
    return {"norm_weight": weight if is_ready else weight.to(dtype), "eps": eps_of(norm), "settled": is_ready}


def normalize(norm: Any, x: Tensor) -> Tensor:
    if norm is None:
        return x
    return ops.rms_norm(x, norm.weight.to(x.dtype), eps_of(norm)) if _ops_take(x) else norm(x)


def project(linear: Any, x: Tensor, norm: Any = None, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    if _ops_take(x) and _is_known(linear, x.dtype):
        options = norm_options(norm, x.dtype)
        return ops.fused_linear(x, linear.weight, linear.bias, residual=residual, scale=scale, **options)
    y = linear(normalize(norm, x))
    return y if residual is None else torch.add(residual, y, alpha=scale)


def project_three(linears: Sequence[Any], x: Tensor, norm: Any) -> Sequence[Tensor]:
    if _ops_take(x) and all(_is_known(linear, x.dtype) for linear in linears):
        weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
        return ops.fused_qkv(x, weights, biases, **norm_options(norm, x.dtype))
    x = normalize(norm, x)
    return [linear(x) for linear in linears]


@functools.cache
def _plan(
    target: Target, dtype: torch.dtype, layouts: tuple[str | None, ...], normed: bool, settled: bool
) -> list[Spec]:
    return LinearPlan(target, dtype, layouts, normed, settled).specs


def product_kernels(linears: Sequence[Any], norm: Any, dtype: torch.dtype, target: Target) -> list[Spec]:
    """For `project` or `project_three`."""
    if not all(_is_known(linear, dtype) for linear in linears):
        inner = (module for linear in linears for module in linear.modules())
        return [RmsNorm(dtype), *(spec for module in inner for spec in kernels_of(module, dtype, target))]
    layouts = tuple(linear.weight.layout if type(linear) is Linear else None for linear in linears)
    return _plan(target, dtype, layouts, norm is not None, norm_options(norm, dtype)["settled"])
