"""A decoder's layers as one call of `ops.decode_layers`, where that is one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._cuda.attention.heads import HeadSettings, PageSettings
from .._cuda.layers.plan import MAX_LAYERS, LayersShape, layers_kernels
from .._runtime.spec import Spec
from .._runtime.target import target_of
from .._weights.weight import QuantizedWeight
from ..meta.layers import ACTIVATIONS, PRODUCTS, Layouts
from ..nn._mlp import takes_shared
from ..ops._layers import LayerWeights
from .blocks import Attention, Block, Build, Mixer
from .cache import PAGE_TOKENS
from .feed_forward import Moe, Router
from .passes import Heads, Pass
from .products import Product


class _Kind(NamedTuple):
    """What must be the same in all layers."""

    layouts: Layouts
    width: int
    norms: tuple[bool, bool]  # of q and of k
    top_k: int
    experts: int
    eps: float
    window: int | None
    scale: float | None
    activation: str
    branch_scale: float


def _equals(block: Any, plain: Any) -> bool:
    """Whether a block has no setting beyond those of a plain one that was made from its own fields."""
    names = getattr(block, "_fields", block.__slots__)
    pairs = [(getattr(block, name), getattr(plain, name)) for name in names]
    return all(own is other or (isinstance(own, int | float | str | tuple) and own == other) for own, other in pairs)


def _is_plain_attention(block: Attention) -> bool:
    heads = block.heads
    sizes = (block.query_heads, block.key_heads, block.width)
    plain = Attention(block.index, block.norm, block.qkv, block.out, *sizes, heads, block.scale)
    plain_heads = Heads(heads.q_norm, heads.k_norm, heads.eps, window=heads.window, scale=heads.scale)
    if not (_equals(block, plain) and _equals(heads, plain_heads)) or block.norm is None or len(block.qkv) != 3:
        return False
    head_norms = [norm for norm in (heads.q_norm, heads.k_norm) if norm is not None]
    if any(norm.shape != (block.width,) or heads.eps != block.norm.eps for norm in head_norms):
        return False
    return all(
        type(each) is Product and each.layout is not None and _equals(each, Product(each.weight))
        for each in (*block.qkv, block.out)
    )


def _is_plain_moe(block: Moe) -> bool:
    router = block.router
    experts = block.experts
    plain_router = Router(router.weight, router.top_k, None, None, "softmax", True, 1, 1, 1.0, False)
    if not (_equals(block, Moe(block.norm, router, experts, scale=block.scale)) and _equals(router, plain_router)):
        return False
    if block.norm is None or not takes_shared(experts) or experts._forward_hooks or experts._forward_pre_hooks:
        return False
    has_extras = any(each is not None for each in (experts.gate_up_bias, experts.down_bias, experts.expert_map))
    is_in_host = experts.gate_up._is_in_host or experts.down._is_in_host
    return not (has_extras or is_in_host or experts.apply_router_weight_on_input) and experts.activation in ACTIVATIONS


def _described(index: int, mixer: Mixer | None, moe: Block | None) -> tuple[LayerWeights, _Kind] | None:
    """None unless the op computes the same as these blocks."""
    if type(mixer) is not Attention or type(moe) is not Moe or not (_is_plain_attention(mixer) and _is_plain_moe(moe)):
        return None
    assert mixer.norm is not None and moe.norm is not None
    if (mixer.index, mixer.norm.eps, mixer.scale) != (index, moe.norm.eps, moe.scale):
        return None
    products: Any = (*mixer.qkv, mixer.out)
    packed: list[QuantizedWeight] = [product.weight for product in products]
    heads = mixer.heads
    experts = moe.experts
    feed_forward = (moe.norm.weight, moe.router.weight, experts.gate_up, experts.down)
    weights = LayerWeights._make((mixer.norm.weight, *packed, *feed_forward, heads.q_norm, heads.k_norm))
    return weights, _Kind(
        layouts=Layouts(*(getattr(weights, name).layout for name in PRODUCTS)),
        width=mixer.width,
        norms=(heads.q_norm is not None, heads.k_norm is not None),
        top_k=moe.router.top_k,
        experts=len(moe.router.weight),
        eps=mixer.norm.eps,
        window=heads.window,
        scale=heads.scale,
        activation=experts.activation,
        branch_scale=mixer.scale,
    )


class Stack(NamedTuple):
    layers: list[LayerWeights]
    kind: _Kind

    @staticmethod
    def of(blocks: Sequence[tuple[Mixer | None, Block | None]], dtype: torch.dtype) -> "Stack | None":
        """blocks: each layer's mixer and feed-forward block."""
        layers = []
        kinds = set()
        for index, (mixer, moe) in enumerate(blocks):
            if (described := _described(index, mixer, moe)) is None:
                return None
            layers.append(described[0])
            kinds.add(described[1])
        has_one_dtype = all(each.dtype == dtype for layer in layers for each in layer if isinstance(each, Tensor))
        return Stack(layers, kinds.pop()) if len(kinds) == 1 and has_one_dtype and len(layers) <= MAX_LAYERS else None

    def kernels(self, build: Build) -> list[Spec]:
        kind = self.kind
        first = self.layers[0]
        heads = HeadSettings.with_norms(build.dtype, kind.width, 2 * build.angles, first.q_norm, first.k_norm)
        pages = PageSettings(PAGE_TOKENS, build.fp8_cache)
        shape = LayersShape(kind.layouts, heads, pages, kind.experts, kind.top_k, kind.activation)
        return [*layers_kernels(build.target, shape)]

    def run(self, x: Tensor, tokens: Pass) -> Tensor | None:
        """For a step of one token. None where the layers' own blocks are as fast."""
        assert tokens.steps is not None
        kind = self.kind
        pages, scales = tokens.cache.stacked
        build = Build(x.dtype, target_of(x.get_device()), tokens.angles.shape[2], (), fp8_cache=scales is not None)
        if len(pages) != len(self.layers) or not self.kernels(build):
            return None
        table = tokens.tables[kind.window][:1, : tokens.steps.columns]
        return ops.decode_layers(
            x,
            self.layers,
            kind.top_k,
            pages,
            table,
            tokens.steps.positions,
            *tokens.cos_and_sin(slice(1)),
            page_scales=scales,
            eps=kind.eps,
            window=kind.window,
            scale=kind.scale,
            activation=kind.activation,
            branch_scale=kind.branch_scale,
        )
