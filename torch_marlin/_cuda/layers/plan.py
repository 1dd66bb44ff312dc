"""Whether layers can run in one launch, and that kernel's settings. See csrc/layers/decode_layers.cu."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, NamedTuple

import torch

from ..._runtime.params import Array, Reads, Writes
from ..._runtime.spec import Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..._weights.layout import TILE_K, TILE_ROWS, Layout, parse_layout
from ...meta.layers import Layouts
from ..attention.heads import HeadSettings, PageSettings, PagesParams
from ..fused_moe import ExpertsPlan
from ..gemm.few_tokens import FewTokens
from ..gemm.operands import EpilogueSettings, FormatSettings, WeightsParams
from ..linear import one_token_kernel
from ..routing.fused_router import FusedRouterKernel
from ..routing.topk_route import RuleParams
from ..tuning import rules
from ..tuning.tiles import early_steps

# These follow csrc/layers/config.cuh.
MAX_LAYERS = 64
THREADS = 1024
_MULTIPLIERS = 24
_RING_PIECES = 3
_FIXED_SHARED_BYTES = 25 << 10  # all of `Shared` but the rings, and what grows with the hidden size or with K's shares
_MAX_GROUP = 8
_MAX_EXPERTS = 512


class LayersShape(NamedTuple):
    """What all layers of a call have in common."""

    layouts: Layouts
    heads: HeadSettings
    pages: PageSettings
    experts: int
    top_k: int
    activation: str


class LayerParams(NamedTuple):
    q: Reads = None
    k: Reads = None
    v: Reads = None
    out: Reads = None
    gate_up: Reads = None
    down: Reads = None
    attention_norm: Reads = None
    q_norm: Reads = None
    k_norm: Reads = None
    experts_norm: Reads = None
    router: Reads = None


class LayersParams(NamedTuple):
    x: Reads
    out: Writes
    roll: Writes
    mail: Writes
    parts: Writes
    q: WeightsParams
    kv: WeightsParams
    projection: WeightsParams
    gate_up: WeightsParams
    down: WeightsParams
    pages: PagesParams
    position: Reads
    cos: Reads
    sin: Reads
    window: int
    splits: int
    layer_count: int
    eps: float
    score_scale: float
    branch_scale: float
    layers: Annotated[Sequence[LayerParams], Array(LayerParams, MAX_LAYERS)]


class Sizes(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int
    key_heads: int
    group: int


class ProductSettings(NamedTuple):
    format: FormatSettings
    share_tiles: int
    round_tiles: int
    piece_tiles: int
    early_steps: int


@dataclass(frozen=True)
class LayersKernel(Spec):
    source = "layers/decode_layers.cu"
    params = LayersParams
    dynamic_shared = True

    sizes: Sizes
    heads: HeadSettings
    pages: PageSettings
    epilogue: EpilogueSettings
    qkv: ProductSettings
    out: ProductSettings
    up: ProductSettings
    down: ProductSettings
    router_warps: int
    router_steps: int
    piece_bytes: int
    mail_bytes: int
    shared_bytes: int
    split: bool = False  # attention splits its keys


class _Product(NamedTuple):
    """How `few_tokens` shares out one product for one token, which sets the order of its sums."""

    layout: Layout
    format: FormatSettings
    tiles: int
    share_tiles: int
    tile_items: int

    @staticmethod
    def of(target: Target, kernel: FewTokens, layout: Layout, matrices: Sequence[Layout], slots: int = 1) -> "_Product":
        """matrices: those whose rows the product has."""
        share = kernel.warp_k_tiles(layout, target, sum(map(kernel.tile.row_blocks, matrices)), slots)
        tiles = sum(matrix.rows for matrix in matrices) // TILE_ROWS
        return _Product(layout, kernel.format, tiles, share, slots * ceil_div(layout.k_tiles, share))

    def piece_bytes(self, k_tiles: int) -> int:
        layout = self.layout
        side_bytes = k_tiles * TILE_K // layout.span * layout.tile_side_bytes
        return ceil_div(k_tiles * layout.tile_code_bytes + side_bytes + 2 * TILE_ROWS * 4, 128) * 128

    def settings(self, target: Target, most_piece_bytes: int, waits: bool = True) -> ProductSettings:
        """waits: its weights are there before its token."""
        round_tiles = min(_MULTIPLIERS // self.tile_items, ceil_div(self.tiles, target.sm_count))
        piece_tiles = 4 if self.piece_bytes(4) <= most_piece_bytes else 2
        steps = early_steps(self.layout) if waits else 0
        return ProductSettings(self.format, self.share_tiles, round_tiles, piece_tiles, steps)


def _products(target: Target, shape: LayersShape) -> tuple[_Product, ...]:
    dtype = shape.heads.dtype
    q, k, v, out, gate_up, down = map(parse_layout, shape.layouts)
    experts = ExpertsPlan(target, dtype, shape.layouts.gate_up, shape.layouts.down, shape.activation, None, False)
    up_kernel, down_kernel = experts.one_token_kernels
    return (
        _Product.of(target, one_token_kernel(target, dtype, shape.layouts[:3], normed=True), q, (q, k, v)),
        _Product.of(target, one_token_kernel(target, dtype, [shape.layouts.out], normed=False), out, [out]),
        _Product.of(target, up_kernel, gate_up, [gate_up] * shape.top_k),
        _Product.of(target, down_kernel, down, [down], slots=shape.top_k),
    )


def _has_known_shape(shape: LayersShape) -> bool:
    layouts = q, k, v, *_ = [parse_layout(layout) for layout in shape.layouts]
    heads = shape.heads
    return all(
        (
            heads.dtype == torch.bfloat16,  # products normalize only such tokens
            heads.width in (32, 64, 96, 128) and heads.rotated % 16 == 0 and heads.head_norm != "token",
            q.rows <= _MAX_GROUP * k.rows and k == v == q.with_rows(k.rows),
            q.columns <= 8 * 32 * _MULTIPLIERS,
            shape.experts <= _MAX_EXPERTS and shape.top_k <= rules.MAX_FEW_TOP_K,
            all(layout.rows % 32 == 0 and not layout.orders for layout in layouts),
            all(layout.k_tiles == ceil_div(layout.columns, TILE_K) for layout in layouts),
        )
    )


def _mail_bytes(sizes: Sizes, width: int) -> int:
    query_heads = sizes.key_heads * sizes.group
    halves = ((query_heads + 2 * sizes.key_heads) * width, query_heads * width, sizes.top_k * sizes.inner)
    fields = (*(2 * count for count in (*halves, sizes.hidden, sizes.hidden)), 32 * sizes.experts)
    return sum(ceil_div(field, 128) * 128 for field in fields)


@cache
def layers_kernels(target: Target, shape: LayersShape) -> tuple[LayersKernel, ...]:
    """For unsplit keys and for split ones. There are none where the layers must run as their ops in turn."""
    q, k, v, out, gate_up, down = map(parse_layout, shape.layouts)
    layer_bytes = sum(each.expert_bytes for each in (q, k, v, out, *[gate_up, down] * shape.top_k))
    if not rules.takes_layers_at_once(target, layer_bytes) or not _has_known_shape(shape):
        return ()
    dtype = shape.heads.dtype
    hidden = q.columns
    rule = RuleParams.of(shape.experts, shape.top_k, "softmax", True, 1, None)
    router = FusedRouterKernel.of(
        target, dtype, torch.empty(shape.experts, hidden, dtype=dtype, device="meta"), rule, True
    )
    products = _products(target, shape)
    other_bytes = _FIXED_SHARED_BYTES + 6 * hidden + 512 * products[0].tile_items
    most_piece_bytes = (target.shared_bytes - other_bytes) // (_MULTIPLIERS * _RING_PIECES)
    if router is None or any(
        each.tile_items > _MULTIPLIERS or each.piece_bytes(2) > most_piece_bytes for each in products
    ):
        return ()
    settings = [each.settings(target, most_piece_bytes, waits=each is not products[2]) for each in products]
    sizes = Sizes(hidden, down.columns, shape.experts, shape.top_k, k.rows // shape.heads.width, q.rows // k.rows)
    qkv_settings, out_settings, up_settings, down_settings = settings
    kernel = LayersKernel(
        sizes=sizes,
        heads=shape.heads,
        pages=shape.pages,
        epilogue=EpilogueSettings(dtype, shape.activation),
        qkv=qkv_settings,
        out=out_settings,
        up=up_settings,
        down=down_settings,
        router_warps=rules.router_warps(target, router.blocks, hidden, router.registers, router.steps),
        router_steps=router.steps,
        piece_bytes=max(each.piece_bytes(own.piece_tiles) for each, own in zip(products, settings, strict=True)),
        mail_bytes=_mail_bytes(sizes, shape.heads.width),
        shared_bytes=target.shared_bytes,
    )
    return kernel, replace(kernel, split=True)
