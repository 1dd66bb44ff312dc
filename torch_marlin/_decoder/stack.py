"""A decoder's layers as one call of the op `decode_layers`, where that is one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import GATED
from .._cuda.layers.plan import MAX_LAYERS, LayersShape, layers_kernels
from .._runtime.spec import Spec
from .._runtime.target import target_of
from ..meta.layers import DecodeLayers, Pool
from ..nn._mlp import takes_shared
from ..ops._layers import LayerWeights, weight_arguments
from .blocks import Attention, Block, Build, Mixer
from .cache import PAGE_TOKENS, KeyShape, Window
from .feed_forward import Moe, Router
from .passes import Heads, Pass
from .products import Product


class _Kind(NamedTuple):
    """What must be the same in all layers."""

    layouts: tuple[str | None, ...]
    shapes: tuple[tuple[int, ...] | None, ...]  # of all that `LayerWeights` has
    width: int
    top_k: int
    eps: float
    scale: float | None
    activation: str
    alpha: float | None
    limit: float | None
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
    plain_heads = Heads(heads.q_norm, heads.k_norm, heads.eps, heads.sinks, heads.window, heads.scale)
    if not (_equals(block, plain) and _equals(heads, plain_heads)) or block.norm is None or len(block.qkv) != 3:
        return False
    head_norms = [norm for norm in (heads.q_norm, heads.k_norm) if norm is not None]
    if any(norm.shape != (block.width,) or heads.eps != block.norm.eps for norm in head_norms):
        return False
    return all(
        type(each) is Product and _equals(each, Product(each.weight, each.bias)) for each in (*block.qkv, block.out)
    )


def _is_plain_moe(block: Moe) -> bool:
    router = block.router
    experts = block.experts
    plain_router = Router(router.weight, router.top_k, router.bias, None, "softmax", True, 1, 1, 1.0, False)
    if not (_equals(block, Moe(block.norm, router, experts, scale=block.scale)) and _equals(router, plain_router)):
        return False
    if block.norm is None or not takes_shared(experts) or experts._forward_hooks or experts._forward_pre_hooks:
        return False
    is_in_host = experts.gate_up._is_in_host or experts.down._is_in_host
    is_unusual = experts.expert_map is not None or is_in_host or experts.apply_router_weight_on_input
    return not is_unusual and experts.activation in GATED


def _described(index: int, mixer: Mixer | None, moe: Block | None) -> tuple[LayerWeights, _Kind] | None:
    """None unless the op computes the same as these blocks."""
    if type(mixer) is not Attention or type(moe) is not Moe or not (_is_plain_attention(mixer) and _is_plain_moe(moe)):
        return None
    assert mixer.norm is not None and moe.norm is not None
    if (mixer.index, mixer.norm.eps, mixer.scale) != (index, moe.norm.eps, moe.scale):
        return None
    products: Any = (*mixer.qkv, mixer.out)
    heads = mixer.heads
    experts = moe.experts
    required = (mixer.norm.weight, *(each.weight for each in products), moe.norm.weight, moe.router.weight)
    biases = (*(each.bias for each in products), moe.router.bias, experts.gate_up_bias, experts.down_bias)
    weights = LayerWeights._make(
        (*required, experts.gate_up, experts.down, heads.q_norm, heads.k_norm, *biases, heads.sinks)
    )
    return weights, _Kind(
        layouts=(*(each.layout for each in products), experts.gate_up.layout, experts.down.layout),
        shapes=tuple(None if each is None else tuple(each.shape) for each in weights),
        width=mixer.width,
        top_k=moe.router.top_k,
        eps=mixer.norm.eps,
        scale=heads.scale,
        activation=experts.activation,
        alpha=experts.alpha,
        limit=experts.limit,
        branch_scale=mixer.scale,
    )


def _is_ready(tensor: Tensor, dtype: torch.dtype) -> bool:
    """The op would copy it in each step if it were not contiguous."""
    return tensor.dtype == dtype and tensor.is_contiguous()


class Stack(NamedTuple):
    layers: list[LayerWeights]
    kind: _Kind
    window: Window
    global_layers: list[int]  # which see all keys in spite of it

    @staticmethod
    def of(blocks: Sequence[tuple[Mixer | None, Block | None]], dtype: torch.dtype) -> "Stack | None":
        """blocks: each layer's mixer and feed-forward block."""
        layers = []
        kinds = set()
        windows = []
        for index, (mixer, moe) in enumerate(blocks):
            if mixer is None or (described := _described(index, mixer, moe)) is None:
                return None
            layers.append(described[0])
            kinds.add(described[1])
            windows.append(mixer.state.window)
        window, *others = set(windows) - {None} or {None}
        are_ready = all(_is_ready(each, dtype) for layer in layers for each in layer if isinstance(each, Tensor))
        if len(kinds) != 1 or others or not are_ready or len(layers) > MAX_LAYERS:
            return None
        return Stack(layers, kinds.pop(), window, [index for index, own in enumerate(windows) if own != window])

    def _state(self, window: Window) -> KeyShape:
        return KeyShape(self.layers[0].k.shape[0] // self.kind.width, self.kind.width, window)

    def _call(
        self, x: Tensor, pools: Sequence[Pool], positions: Tensor, cos: Tensor | None, sin: Tensor | None
    ) -> DecodeLayers:
        """pools: the local one, and the global one if there is one."""
        kind = self.kind
        local, *others = pools
        state = (local.pages, local.table, positions, cos, sin, local.scales)
        settings = (kind.eps, self.window, kind.scale, kind.activation, kind.alpha, kind.limit, kind.branch_scale)
        global_pool = others[0][:3] if others else (None,) * 3
        weights = weight_arguments(self.layers)
        return DecodeLayers._make((x, *weights, kind.top_k, *state, *settings, self.global_layers, *global_pool))

    def kernels(self, build: Build) -> list[Spec]:
        state = self._state(self.window)
        pages = torch.empty(0, 0, state.key_heads, 2, PAGE_TOKENS, state.width, dtype=build.dtype, device="meta")
        angles = pages.new_empty(0, build.angles) if build.angles else None
        pool = Pool(pages, pages, pages if build.fp8_cache else None, self.window)
        return [*layers_kernels(build.target, LayersShape.of(self._call(pages, [pool], pages, angles, angles)))]

    def run(self, x: Tensor, tokens: Pass) -> Tensor | None:
        """For a step of one token. None where the layers' own blocks are as fast."""
        assert tokens.steps is not None
        pools = []
        for window in (self.window, None) if self.global_layers else (self.window,):
            pages, scales = tokens.cache.stacked(self._state(window))
            pools.append(Pool(pages, tokens.tables[window][:1, : tokens.steps.columns], scales, window))
        call = self._call(x, pools, tokens.steps.positions, *tokens.cos_and_sin(slice(1)))
        has_all_pages = sum(len(pool.pages) for pool in pools) == len(self.layers)
        if not has_all_pages or not layers_kernels(target_of(x.get_device()), LayersShape.of(call)):
            return None
        return torch.ops.marlin.decode_layers.default(*call)
