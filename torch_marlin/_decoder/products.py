"""Norms and linear layers. Where the ops can, they take the norm before a product and the residual after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from .._cuda.gemm.rms_norm import RmsNorm
from .._cuda.linear import LinearPlan
from .._cuda.low_rank.add_low_rank import AddLowRank
from .._cuda.tuning.rules import MAX_FLOAT_TOKENS
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._warm_up import kernels_of
from .._weights.weight import QuantizedWeight
from ..meta.checks import HALF_DTYPES
from ..ops._moe import LowRank
from .streams import SecondStream


def ops_take(x: Tensor) -> bool:
    """A drafter may be in float32 on a GPU, or have any width."""
    return x.is_cpu or (x.dtype in HALF_DTYPES and x.shape[-1] % 8 == 0)


@dataclass(slots=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        """As `ops.rms_norm`."""
        weight = self.weight.to(x.dtype)
        if ops_take(x):
            return ops.rms_norm(x, weight, self.eps, residual=residual, scale=scale)
        y = functional.rms_norm(x, weight.shape, weight, self.eps)
        if residual is not None:
            y = y + residual
        return y if scale is None else (y * scale).to(y.dtype)


def centered(x: Tensor) -> Tensor:
    """An RMS norm of this is a LayerNorm of x."""
    return x - x.mean(-1, keepdim=True)


def norm_options(norm: Norm | None, dtype: torch.dtype) -> dict[str, Any]:
    """As the fused ops take a norm. A cast or a copy of its weight may still be running, so they cannot prefetch it."""
    if norm is None:
        return {"settled": True}
    weight = norm.weight
    is_aligned = not torch.compiler.is_compiling() and weight.is_contiguous() and weight.storage_offset() % 8 == 0
    if is_aligned and weight.dtype == dtype:
        return {"norm_weight": weight, "eps": norm.eps, "settled": True}
    return {"norm_weight": weight.to(dtype), "eps": norm.eps}


@dataclass(slots=True)
class Product:
    """A linear layer that the ops compute."""

    weight: QuantizedWeight | Tensor
    bias: Tensor | None = None
    low_rank: LowRank | None = None

    @property
    def layout(self) -> str | None:
        return self.weight.layout if isinstance(self.weight, QuantizedWeight) else None

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, QuantizedWeight) or is_fused(self, x):
            return ops.fused_linear(x, self.weight, self.bias, low_rank=self.low_rank)
        y = functional.linear(x, self.weight, self.bias)
        return y if self.low_rank is None else y + x @ self.low_rank[0].T @ self.low_rank[1]


# A product, or else a module that is called as it is.
Projection = Callable[[Tensor], Tensor]


def plain_floats(projection: Projection | None, dtype: torch.dtype) -> Tensor | None:
    """Its weight, if that is all there is to it."""
    if not isinstance(projection, Product) or projection.bias is not None or projection.low_rank is not None:
        return None
    weight = projection.weight
    return weight if isinstance(weight, Tensor) and weight.dtype == dtype else None


def is_fused(projection: Projection, x: Tensor) -> bool:
    if not isinstance(projection, Product) or not ops_take(x):
        return False
    return isinstance(projection.weight, QuantizedWeight) or projection.weight.dtype == x.dtype  # autocast parts them


def project(
    projection: Any, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """residual + scale * projection(norm(x))."""
    if is_fused(projection, x):
        options = norm_options(norm, x.dtype) | {"low_rank": projection.low_rank}
        return ops.fused_linear(x, projection.weight, projection.bias, residual=residual, scale=scale, **options)
    y = projection(x if norm is None else norm(x))
    return y if residual is None else torch.add(residual, y, alpha=scale)


def _launches(projections: Sequence[Any]) -> list[Sequence[Any]]:
    """Up to three share a launch."""
    return [projections[first : first + 3] for first in range(0, len(projections), 3)]


def _project_together(projections: Sequence[Any], x: Tensor, norm: Norm | None) -> Sequence[Tensor]:
    if all(is_fused(each, x) for each in projections):
        weights = [each.weight for each in projections]
        biases = [each.bias for each in projections]
        low_rank = [each.low_rank for each in projections]
        return ops.fused_qkv(x, weights, biases, low_rank=low_rank, **norm_options(norm, x.dtype))
    if norm is not None:
        x = norm(x)
    return [projection(x) for projection in projections]


def _are_floats(projections: Sequence[Any]) -> bool:
    return all(isinstance(each, Product) and each.layout is None and each.low_rank is None for each in projections)


def project_all(
    projections: Sequence[Any], x: Tensor, norm: Norm | None, second_stream: SecondStream | None = None
) -> list[Tensor]:
    first, *others = projections
    if second_stream is not None and others and len(x) > MAX_FLOAT_TOKENS and _are_floats(projections):
        if norm is not None:
            x = norm(x)
        rest, own = second_stream.both(partial(project_all, others, x, None), partial(project, first, x))
        return [own, *rest]  # cuBLAS takes a launch for each
    results: list[Tensor] = []
    for some in _launches(projections):
        results += _project_together(some, x, norm) if len(some) > 1 else [project(some[0], x, norm)]
    return results


def module_kernels(module: Any, dtype: torch.dtype, target: Target) -> list[Spec]:
    """Those of a module that is called as it is, with its children."""
    return [spec for part in module.modules() for spec in kernels_of(part, dtype, target)]


@cache
def _plan(
    target: Target, dtype: torch.dtype, layouts: tuple[str | None, ...], normed: bool, settled: bool
) -> list[Spec]:
    return LinearPlan(target, dtype, layouts, normed, settled).specs


def projection_kernels(projections: Sequence[Any], norm: Norm | None, dtype: torch.dtype, target: Target) -> list[Spec]:
    """Those of `project` or `project_all`."""
    return [spec for some in _launches(projections) for spec in _launch_kernels(some, norm, dtype, target)]


def _launch_kernels(projections: Sequence[Any], norm: Norm | None, dtype: torch.dtype, target: Target) -> list[Spec]:
    products = [each for each in projections if isinstance(each, Product)]
    layouts = tuple(each.layout for each in products)
    are_fused = len(products) == len(projections)
    normed = are_fused and norm is not None
    specs: list[Spec] = [RmsNorm(dtype)]
    if are_fused:
        specs += _plan(target, dtype, layouts, normed, norm_options(norm, dtype).get("settled", False))
    else:
        specs += (spec for layout in layouts for spec in _plan(target, dtype, (layout,), False, False))
        specs += (spec for each in projections if each not in products for spec in module_kernels(each, dtype, target))
    if _are_floats(projections):  # on two streams they come after their norm
        specs += _plan(target, dtype, (None,), False, True)
    if any(each.low_rank for each in products):
        specs += [AddLowRank.of(dtype, normed), AddLowRank.of(dtype, normed=False)]
    return specs
