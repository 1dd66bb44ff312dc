"""The branches of a decoder layer. Each reads the residual stream [tokens, hidden] through its own norm."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from .. import ops
from .._cuda.attention.heads import HeadSettings, PageSettings
from .._cuda.attention.paged_attention import paged_kernels
from .._cuda.host.fetch_experts import FetchExperts
from .._cuda.routing.fused_router import router_kernels
from .._cuda.routing.topk_route import RuleParams
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.attention import kernels_take
from ..nn import Experts
from ..nn._low_rank import low_rank_kernels, run_low_rank
from ..ops._moe import LowRank
from .cache import PAGE_TOKENS, KeyShape
from .passes import Heads, Pass
from .products import Norm, Projection, module_kernels, norm_options, product_kernels, project, project_three


@dataclass(frozen=True, slots=True)
class Build:
    """What the choice of a block's kernels depends on."""

    dtype: torch.dtype
    target: Target
    angles: int
    step_tokens: tuple[int, ...]  # of each request
    fp8_cache: bool = False


class Block(Protocol):
    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        """The branch's result for x, added to the residual if there is one."""

    def kernels(self, build: Build) -> list[Spec]: ...


class Mixer(Block, Protocol):
    """A block through which tokens see earlier ones.

    Its state is by position, so writing a position again takes a rejected draft back.
    """

    @property
    def state(self) -> KeyShape: ...


def _added(residual: Tensor | None, y: Tensor, scale: float) -> Tensor:
    return scale * y if residual is None else torch.add(residual, y, alpha=scale)


@dataclass(slots=True)
class Attention:
    index: int  # among the cache's layers
    norm: Norm | None
    qkv: tuple[Projection, Projection, Projection]
    out: Projection
    query_heads: int
    key_heads: int
    width: int
    heads: Heads
    scale: float = 1.0  # of the branch
    value_scale: float = 1.0

    @property
    def state(self) -> KeyShape:
        return KeyShape(self.key_heads, self.width, self.heads.window)

    def _split(self, projected: Tensor) -> Tensor:
        return projected.unflatten(1, (-1, self.width))

    def _heads_in(self, dtype: torch.dtype) -> Heads:
        q_norm, k_norm = (None if norm is None else norm.to(dtype) for norm in (self.heads.q_norm, self.heads.k_norm))
        return Heads(q_norm, k_norm, *self.heads[2:])

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        heads = self._heads_in(x.dtype)
        q, k, v = map(self._split, project_three(self.qkv, x, self.norm))
        attended = tokens.attend(self.index, heads, q, k, v).flatten(1)
        if self.value_scale != 1:
            attended = attended * self.value_scale
        return project(self.out, attended, residual=residual, scale=self.scale)

    def store(self, context: Tensor, tokens: Pass) -> None:
        """Adds the keys and values of tokens that ask nothing themselves."""
        k, v = (self._split(project(projection, context)) for projection in self.qkv[1:])
        tokens.store(self.index, self._heads_in(k.dtype), k[:, :0], k, v)

    def kernels(self, build: Build) -> list[Spec]:
        specs = product_kernels(self.qkv, self.norm, build.dtype, build.target)
        specs += product_kernels([self.out], None, build.dtype, build.target)
        if kernels_take(self.width, 2 * build.angles):
            norms = (self.heads.q_norm, self.heads.k_norm)
            heads = HeadSettings.with_norms(build.dtype, self.width, 2 * build.angles, *norms)
            pages = PageSettings(PAGE_TOKENS, build.fp8_cache)
            specs += paged_kernels(build.target, heads, self.query_heads // self.key_heads, pages, build.step_tokens)
        return specs


@dataclass(slots=True)
class GatedMlp:
    norm: Norm | None
    gate: Projection
    up: Projection
    down: Projection
    scale: float = 1.0

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        inner = silu(project(self.gate, x, self.norm)) * project(self.up, x, self.norm)
        return project(self.down, inner, residual=residual, scale=self.scale)

    def kernels(self, build: Build) -> list[Spec]:
        parts = ((self.gate, self.norm), (self.up, self.norm), (self.down, None))
        return [spec for part, norm in parts for spec in product_kernels([part], norm, build.dtype, build.target)]


@dataclass(slots=True)
class ModuleCall:
    """A feed-forward module of the model, called as it is."""

    norm: Norm
    module: Any
    scale: float = 1.0

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        y = self.module(self.norm(x)[None])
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
class SharedExpert:
    """A module that takes every token, with another whose sigmoid weighs it."""

    module: Any
    gate: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.module(x)
        return y if self.gate is None else self.gate(x).sigmoid() * y


@dataclass(slots=True)
class Moe:
    norm: Norm
    router: Router
    experts: Any  # `nn.Experts`, or a module with transformers' interface
    low_rank: tuple[LowRank | None, LowRank | None] | None = None  # of gate_up and of down
    shared: tuple[SharedExpert, ...] = ()
    scale: float = 1.0

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        ids, weights, _, x = self.router.route(x, self.scale, **norm_options(self.norm, x.dtype))
        for shared in self.shared:
            residual = _added(residual, shared(x), self.scale)
        if self.low_rank is not None:
            return run_low_rank(self.experts, *self.low_rank, x, ids, weights, residual)
        if type(self.experts) is Experts:
            return self.experts(x, ids, weights, residual=residual)
        return _added(residual, self.experts(x, ids.long(), weights.to(x.dtype)), 1.0)

    def kernels(self, build: Build) -> list[Spec]:
        specs = self.router.kernels(build.dtype, build.target, normed=True)
        modules = [module for shared in self.shared for module in (shared.module, shared.gate) if module is not None]
        if self.low_rank is None:
            modules.append(self.experts)
        else:
            specs += [*low_rank_kernels(self.experts, build.dtype, build.target), FetchExperts()]
        return specs + [spec for module in modules for spec in module_kernels(module, build.dtype, build.target)]
