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
from ..._weights.layout import TILE_K, parse_layout
from ...meta.layers import EXTRAS, DecodeLayers, Layouts
from ..attention.heads import HeadSettings, PageSettings, PagesParams
from ..fused_moe import ExpertsPlan
from ..gemm.operands import EpilogueSettings, WeightsParams
from ..linear import one_token_kernel
from ..routing.fused_router import FusedRouterKernel
from ..routing.topk_route import RuleParams
from ..tuning import rules
from .shares import MULTIPLIERS, RUN_BYTES, RUN_TILES, FloatShares, FloatsSettings, PackedSettings, PackedShares

# These follow csrc/layers/config.cuh.
MAX_LAYERS = 64
THREADS = 1024
_PIECES = 3 * MULTIPLIERS  # in all rings
_FIXED_SHARED_BYTES = 25 << 10  # all of `Shared` but the rings, and what grows with the settings
_EXTRAS_BYTES = 72 * MAX_LAYERS
_MAX_TOKEN = 8 * 32 * MULTIPLIERS  # columns, of which each multiplier's thread holds eight
_MAX_GROUP = 8
_MAX_EXPERTS = 512


class Sizes(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int
    key_heads: int
    group: int


class LayersShape(NamedTuple):
    """What all layers of a call have in common."""

    layouts: Layouts
    sizes: Sizes
    heads: HeadSettings
    pages: PageSettings
    activation: str
    has_extras: bool
    has_global: bool

    @staticmethod
    def of(call: DecodeLayers) -> "LayersShape":
        """It reads only the shapes of the call's state."""
        _, _, key_heads, _, page_tokens, width = call.pages.shape
        down = parse_layout(call.down_layout)
        group = call.projection("q").rows // (key_heads * width)
        rotated = 0 if call.cos is None else 2 * call.cos.shape[-1]
        return LayersShape(
            layouts=call.layouts,
            sizes=Sizes(down.rows, down.columns, len(call.router[0]), call.top_k, key_heads, group),
            heads=HeadSettings.with_norms(call.x.dtype, width, rotated, *call.q_norm[:1], *call.k_norm[:1]),
            pages=PageSettings(page_tokens, fp8=call.page_scales is not None),
            activation=call.activation,
            has_extras=bool(call.global_layers) or any(getattr(call, name) for name in EXTRAS),
            has_global=bool(call.global_layers),
        )

    @property
    def qkv_rows(self) -> tuple[int, int, int]:
        key_rows = self.sizes.key_heads * self.heads.width
        return self.sizes.group * key_rows, key_rows, key_rows

    @property
    def layer_bytes(self) -> int:
        """That a token reads, the keys aside."""
        rows = (*self.qkv_rows, self.qkv_rows[0])
        projections = (
            2 * count * self.sizes.hidden if layout is None else parse_layout(layout).expert_bytes
            for layout, count in zip(self.layouts, rows, strict=False)
        )
        expert = sum(parse_layout(layout).expert_bytes for layout in (self.layouts.gate_up, self.layouts.down))
        return sum(projections) + self.sizes.top_k * expert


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


class ExtrasParams(NamedTuple):
    q_bias: Reads = None
    k_bias: Reads = None
    v_bias: Reads = None
    out_bias: Reads = None
    router_bias: Reads = None
    gate_up_bias: Reads = None
    down_bias: Reads = None
    sinks: Reads = None
    is_global: bool = False
    place: int = 0


class PoolParams(NamedTuple):
    pages: PagesParams
    window: int
    splits: int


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
    local_pool: PoolParams
    global_pool: PoolParams
    position: Reads
    cos: Reads
    sin: Reads
    layer_count: int
    eps: float
    score_scale: float
    branch_scale: float
    alpha: float
    limit: float
    layers: Annotated[Sequence[LayerParams], Array(LayerParams, MAX_LAYERS)]
    extras: Annotated[Sequence[ExtrasParams], Array(ExtrasParams, MAX_LAYERS)]


@dataclass(frozen=True)
class LayersKernel(Spec):
    source = "layers/decode_layers.cu"
    params = LayersParams
    dynamic_shared = True

    sizes: Sizes
    heads: HeadSettings
    pages: PageSettings
    epilogue: EpilogueSettings
    qkv: PackedSettings | FloatsSettings
    out: PackedSettings | FloatsSettings
    up: PackedSettings
    down: PackedSettings
    router_warps: int
    router_steps: int
    piece_bytes: int
    held_runs: int
    mail_bytes: int
    shared_bytes: int
    has_extras: bool
    has_global: bool
    split: bool = False  # attention splits its keys. Beside global layers, the others may not


def _attention_shares(target: Target, shape: LayersShape) -> list[PackedShares | FloatShares]:
    """Those of q, k and v, and of the output projection."""
    dtype = shape.heads.dtype
    hidden = shape.sizes.hidden

    def shares(
        layouts: Sequence[str | None], rows: Sequence[int], columns: int, normed: bool
    ) -> PackedShares | FloatShares:
        if packed := [layout for layout in layouts if layout is not None]:
            return PackedShares.of(
                target, one_token_kernel(target, dtype, packed, normed), [*map(parse_layout, packed)]
            )
        return FloatShares.of(target, dtype, rows, columns, normed)

    return [
        shares(shape.layouts[:3], shape.qkv_rows, hidden, normed=True),
        shares([shape.layouts.out], [hidden], shape.qkv_rows[0], normed=False),
    ]


def _experts_shares(target: Target, shape: LayersShape) -> list[PackedShares]:
    layouts = shape.layouts
    top_k = shape.sizes.top_k
    experts = ExpertsPlan(target, shape.heads.dtype, layouts.gate_up, layouts.down, shape.activation, None, False)
    up_kernel, down_kernel = experts.one_token_kernels
    return [
        PackedShares.of(target, up_kernel, [parse_layout(layouts.gate_up)] * top_k),
        PackedShares.of(target, down_kernel, [parse_layout(layouts.down)], slots=top_k),
    ]


def _has_known_shape(shape: LayersShape) -> bool:
    heads = shape.heads
    sizes = shape.sizes
    packed = [parse_layout(layout) for layout in shape.layouts if layout is not None]
    qkv_formats = {layout and parse_layout(layout).with_rows(32) for layout in shape.layouts[:3]}
    return all(
        (
            heads.dtype == torch.bfloat16,  # products normalize only such tokens
            heads.width in (32, 64, 96, 128) and heads.rotated % 16 == 0 and heads.head_norm != "token",
            sizes.group <= _MAX_GROUP and len(qkv_formats) == 1,
            sizes.hidden <= _MAX_TOKEN and (shape.layouts.out is not None or shape.qkv_rows[0] <= _MAX_TOKEN),
            sizes.experts <= _MAX_EXPERTS and sizes.top_k <= rules.MAX_FEW_TOP_K,
            all(layout.rows % 32 == 0 and not layout.orders for layout in packed),
            all(layout.k_tiles == ceil_div(layout.columns, TILE_K) for layout in packed),
        )
    )


def _mail_bytes(sizes: Sizes, width: int) -> int:
    query_heads = sizes.key_heads * sizes.group
    halves = ((query_heads + 2 * sizes.key_heads) * width, query_heads * width, sizes.top_k * sizes.inner)
    fields = (*(2 * count for count in (*halves, sizes.hidden, sizes.hidden)), 32 * sizes.experts)
    return sum(ceil_div(field, 128) * 128 for field in fields)


def _holding_columns(target: Target, down: PackedShares, room: int, spare_bytes: int) -> tuple[PackedSettings, int]:
    """The down product's settings, and the runs of columns that a block holds: all, if rounds can share them."""
    settings = down.settings(target, room)
    runs = ceil_div(down.share_tiles, RUN_TILES)
    block_runs = max(MULTIPLIERS, runs * settings.round_tiles * down.tile_items)
    has_one_round = down.tiles <= settings.round_tiles * target.sm_count
    if has_one_round or (block_runs - MULTIPLIERS) * RUN_BYTES > spare_bytes:
        return settings, MULTIPLIERS
    return settings._replace(held_runs=runs), block_runs


@cache
def layers_kernels(target: Target, shape: LayersShape) -> tuple[LayersKernel, ...]:
    """For unsplit keys and for split ones. There are none where the layers must run as their ops in turn."""
    if not rules.takes_layers_at_once(target, shape.layer_bytes) or not _has_known_shape(shape):
        return ()
    dtype = shape.heads.dtype
    sizes = shape.sizes
    rule = RuleParams.of(sizes.experts, sizes.top_k, "softmax", True, 1, None)
    router_weight = torch.empty(sizes.experts, sizes.hidden, dtype=dtype, device="meta")
    router = FusedRouterKernel.of(target, dtype, router_weight, rule, True)
    qkv, out = _attention_shares(target, shape)
    up, down = _experts_shares(target, shape)
    other_bytes = _FIXED_SHARED_BYTES + shape.has_extras * _EXTRAS_BYTES + 6 * sizes.hidden + qkv.token_bytes
    room = (target.shared_bytes - other_bytes) // _PIECES
    piece_bytes = max(each.piece_bytes(room) for each in (qkv, out, up, down))
    if router is None or piece_bytes > room or any(each.tile_items > MULTIPLIERS for each in (qkv, out, up, down)):
        return ()
    down_settings, held_runs = _holding_columns(target, down, room, (room - piece_bytes) * _PIECES)
    kernel = LayersKernel(
        sizes=sizes,
        heads=shape.heads,
        pages=shape.pages,
        epilogue=EpilogueSettings(dtype, shape.activation),
        qkv=qkv.settings(target, room),
        out=out.settings(target, room),
        up=up.settings(target, room),
        down=down_settings,
        router_warps=rules.router_warps(target, router.blocks, sizes.hidden, router.registers, router.steps),
        router_steps=router.steps,
        piece_bytes=piece_bytes,
        held_runs=held_runs,
        mail_bytes=_mail_bytes(sizes, shape.heads.width),
        shared_bytes=target.shared_bytes,
        has_extras=shape.has_extras,
        has_global=shape.has_global,
    )
    return kernel, replace(kernel, split=True)
