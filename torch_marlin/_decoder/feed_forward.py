"""The branches in which each token is alone: MLPs, routers and experts."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _activations, ops
from .._cuda.fetch_experts import FETCH_KERNELS
from .._cuda.gate_up import GateUpPlan
from .._cuda.routing.fused_router import router_kernels
from .._cuda.routing.topk_route import RuleParams
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..nn import Experts
from ..nn._low_rank import low_rank_kernels, run_low_rank
from ..nn._mlp import run_shared, shared_kernels, takes_shared
from ..ops._moe import LowRank
from .blocks import Block, Build
from .passes import Pass
from .products import (
    Norm,
    Product,
    Projection,
    is_fused,
    module_kernels,
    norm_options,
    plain_floats,
    project,
    project_all,
    projection_kernels,
)


def _added(residual: Tensor | None, y: Tensor, scale: float) -> Tensor:
    return scale * y if residual is None else torch.add(residual, y, alpha=scale)


@dataclass(slots=True)
class Mlp:
    norm: Norm | None
    gate: Projection | None
    up: Projection
    down: Projection
    scale: float = 1.0
    activation: str = "silu"  # one without settings
    weigher: Projection | None = None  # the sigmoid of its one column scales the branch

    @property
    def _first(self) -> tuple[Any, ...]:
        return (self.up,) if self.gate is None else (self.gate, self.up)

    @staticmethod
    def is_plain(block: Block) -> bool:
        """Whether that is one of these, and calls no module."""
        if not isinstance(block, Mlp):
            return False
        parts = (*block._first, block.down, block.weigher)
        return all(part is None or isinstance(part, Product) for part in parts)

    def _inner(self, x: Tensor, weigher: Tensor | None) -> Tensor:
        *gates, up = self._first
        if not all(is_fused(each, x) for each in self._first) or (x.is_cuda and up.weight.shape[0] % 8):
            products = torch.cat(project_all(self._first, x, self.norm), 1)
            inner = _activations.apply(products, self.activation, 1.0, math.inf)
            return inner if weigher is None else inner * project(self.weigher, x, self.norm).sigmoid()
        gate, gate_bias, gate_low_rank = (gates[0].weight, gates[0].bias, gates[0].low_rank) if gates else (None,) * 3
        return ops.fused_gate_up(
            x,
            gate,
            up.weight,
            gate_bias,
            up.bias,
            activation=self.activation,
            weigher=weigher,
            gate_low_rank=gate_low_rank,
            up_low_rank=up.low_rank,
            **norm_options(self.norm, x.dtype),
        )

    def _early_weigher(self, dtype: torch.dtype) -> Tensor | None:
        """Its weight, where it can come before `down`, which must then be linear."""
        is_linear = isinstance(self.down, Product) and self.down.bias is None
        return plain_floats(self.weigher, dtype) if is_linear else None

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        weigher = self._early_weigher(x.dtype)
        inner = self._inner(x, weigher)
        if self.weigher is not None and weigher is None:
            gains = project(self.weigher, x, self.norm).sigmoid()
            return _added(residual, gains * project(self.down, inner), self.scale)
        if residual is None and self.scale != 1:
            return self.scale * project(self.down, inner)
        return project(self.down, inner, residual=residual, scale=self.scale)

    def kernels(self, build: Build) -> list[Spec]:
        specs = projection_kernels(self._first, self.norm, build.dtype, build.target)
        specs += projection_kernels([self.down], None, build.dtype, build.target)
        weighed = self._early_weigher(build.dtype) is not None
        if self.weigher is not None:
            specs += projection_kernels([self.weigher], self.norm, build.dtype, build.target)
        if all(isinstance(each, Product) for each in self._first):
            settled = norm_options(self.norm, build.dtype).get("settled", False)
            kind = (tuple(each.layout for each in self._first), self.activation, self.norm is not None, weighed)
            specs += _gate_up_kernels(build.target, build.dtype, *kind, settled)
        return specs


@cache
def _gate_up_kernels(*settings: Any) -> list[Spec]:
    return GateUpPlan(*settings).specs


@dataclass(slots=True)
class ModuleCall:
    """A feed-forward module of the model, called as it is."""

    norm: Norm | None
    module: Any
    scale: float = 1.0

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        y = self.module((x if self.norm is None else self.norm(x))[None])
        return _added(residual, (y[0] if isinstance(y, tuple) else y).view(x.shape), self.scale)

    def kernels(self, build: Build) -> list[Spec]:
        return module_kernels(self.module, build.dtype, build.target)


@dataclass(slots=True)
class Router:
    weight: Tensor
    top_k: int
    bias: Tensor | None
    correction_bias: Tensor | None
    scoring: str
    renormalize: bool
    groups: int
    kept_groups: int
    scale: float
    float32_logits: bool

    def route(self, x: Tensor, gain: float = 1.0, **options: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `ops.fused_router`, with the routing weights times `gain`."""
        return ops.fused_router(
            x,
            self.weight,
            self.top_k,
            self.bias,
            scoring=self.scoring,
            renormalize=self.renormalize,
            correction_bias=self.correction_bias,
            groups=self.groups,
            kept_groups=self.kept_groups,
            scale=self.scale * gain,
            float32_logits=self.float32_logits,
            **options,
        )

    def kernels(self, dtype: torch.dtype, target: Target, normed: bool) -> list[Spec]:
        choice = (self.top_k, self.scoring, self.renormalize, self.groups, self.kept_groups)
        return router_kernels(target, dtype, self.weight, RuleParams.of(len(self.weight), *choice), normed)


@dataclass(slots=True)
class WeighedCall:
    """A module that is called as it is, with another whose sigmoid weighs it."""

    module: Any
    gate: Any
    scale: float = 1.0

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        y = self.module(x)
        return _added(residual, y if self.gate is None else self.gate(x).sigmoid() * y, self.scale)

    def kernels(self, build: Build) -> list[Spec]:
        modules = (module for module in (self.module, self.gate) if module is not None)
        return [spec for module in modules for spec in module_kernels(module, build.dtype, build.target)]


@dataclass(slots=True)
class Moe:
    norm: Norm | None
    router: Router
    experts: Any  # `nn.Experts`, or a module with transformers' interface
    low_rank: tuple[LowRank | None, LowRank | None] | None = None  # of gate_up and of down
    shared: tuple[Block, ...] = ()  # experts that take every token, after the norm
    scale: float = 1.0
    router_norm: Norm | None = None  # where the router has another than the experts
    expert_scales: Tensor | None = None

    def _joined(self, dtype: torch.dtype) -> dict[str, Any] | None:
        """The arguments of `ops.shared_moe` for the last shared expert, if that op computes the same."""
        experts = self.experts
        mlp = self.shared[-1] if self.shared else None
        if not isinstance(mlp, Mlp) or mlp.norm is not None or self.low_rank is not None or not takes_shared(experts):
            return None
        is_hooked = experts._forward_hooks or experts._forward_pre_hooks
        if is_hooked or experts.gate_up._is_in_host or experts.activation != mlp.activation:
            return None
        parts = (mlp.gate, mlp.up, mlp.down, mlp.weigher)
        gate, up, down, weigher = weights = [plain_floats(part, dtype) for part in parts]
        are_plain = all(part is None or weight is not None for part, weight in zip(parts, weights, strict=True))
        if not are_plain or up is None or up.shape[0] % 8:
            return None
        return {"shared": (gate, up, down), "shared_weigher": weigher, "shared_scale": mlp.scale}

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        if tokens.second_stream is None or not self.shared or not all(map(Mlp.is_plain, self.shared)):
            return self._run(x, residual, tokens, self.shared)
        routed = partial(self._run, x, residual, tokens, ())
        return torch.add(*tokens.second_stream.both(partial(self._run_shared, x, tokens), routed))

    def _run_shared(self, x: Tensor, tokens: Pass) -> Tensor:
        if self.norm is not None:
            x = self.norm(x)
        first, *others = self.shared
        y = first.run(x, None, tokens)
        for shared in others:
            y = shared.run(x, y, tokens)
        return y

    def _run(self, x: Tensor, residual: Tensor | None, tokens: Pass, shared: tuple[Block, ...]) -> Tensor:
        options = norm_options(self.router_norm or self.norm, x.dtype)
        ids, weights, _, normed = self.router.route(x, self.scale, expert_scales=self.expert_scales, **options)
        if self.norm is not None:
            x = normed if self.router_norm is None else self.norm(x)
        joined = None if residual is None or not shared else self._joined(x.dtype)
        for block in shared[:-1] if joined else shared:
            residual = block.run(x, residual, tokens)
        if self.low_rank is not None:
            return run_low_rank(self.experts, *self.low_rank, x, ids, weights, residual)
        if type(self.experts) is not Experts:
            return _added(residual, self.experts(x, ids.long(), weights.to(x.dtype)), 1.0)
        if tokens.unverified is not None:
            ids = ids.masked_fill(tokens.unverified, -1)
        if joined:
            return run_shared(self.experts, x, ids, weights, residual=residual, **joined)
        return self.experts(x, ids, weights, residual=residual)

    def kernels(self, build: Build) -> list[Spec]:
        specs = self.router.kernels(build.dtype, build.target, normed=self.norm is not None)
        specs += (spec for shared in self.shared for spec in shared.kernels(build))
        if self.low_rank is not None:
            return [*specs, *low_rank_kernels(self.experts, build.dtype, build.target), *FETCH_KERNELS]
        if self._joined(build.dtype):
            specs += shared_kernels(self.experts, build.dtype, build.target)
        return specs + module_kernels(self.experts, build.dtype, build.target)
