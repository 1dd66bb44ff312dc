"""`decode_layers`: one launch where there is a kernel for the layers, and else their ops in turn."""

import torch
from torch import Tensor

from ... import _activations
from ..._cpu.layers import run_in_turn
from ..._runtime import driver
from ..._runtime.chain import Chain
from ..._runtime.target import Target, target_of
from ..._weights.layout import parse_layout
from ...meta.attention import score_scale, window_of
from ...meta.layers import EXTRAS, FLOATS, PRODUCTS, PROJECTIONS, DecodeLayers
from ...meta.pages import PagedAttention, reach_of
from ...meta.registry import on_cuda
from ..attention.heads import PagesParams
from ..gemm.operands import Weights, WeightsParams
from ..tensors import aligned, check_start
from ..tuning import rules
from .plan import (
    MAX_LAYERS,
    THREADS,
    ExtrasParams,
    LayerParams,
    LayersKernel,
    LayersParams,
    LayersShape,
    PoolParams,
    layers_kernels,
)

_ROLL_BYTES = 128
_PART_BYTES = 288  # `Part` of csrc/layers/config.cuh
_MOST_STRIPS = 4  # of a head whose keys are split
_SPARE_PARTS = 8  # csrc/layers/merge.cuh loads as many at a time


def _layout_params(call: DecodeLayers, name: str) -> WeightsParams:
    layout = getattr(call.layouts, name)
    return (
        WeightsParams() if layout is None else Weights(name, getattr(call, name)[0], parse_layout(layout), None).params
    )


def _layer_params(call: DecodeLayers) -> list[LayerParams]:
    for name in PRODUCTS:
        for layer, weight in enumerate(getattr(call, name)):
            check_start(f"{name}[{layer}]", weight)
    layers = [
        LayerParams(*(call.optional(name, layer) for name in LayerParams._fields)) for layer in range(len(call.q))
    ]
    return layers + [LayerParams()] * (MAX_LAYERS - len(layers))


def _extras_params(call: DecodeLayers) -> list[ExtrasParams]:
    layers = [
        ExtrasParams._make((*(call.optional(name, layer) for name in EXTRAS), *call.place(layer)))
        for layer in range(len(call.q))
    ]
    return layers + [ExtrasParams()] * (MAX_LAYERS - len(layers))


def _pool_params(target: Target, first: PagedAttention) -> PoolParams:
    splits = rules.key_splits(target, first.k.shape[2], reach_of(first))
    return PoolParams(PagesParams.of(first), window_of(first), splits)


def _launch(out: Tensor, call: DecodeLayers, target: Target, kernels: tuple[LayersKernel, ...]) -> None:
    attention = call.attention_in(is_global=False)
    local_pool = _pool_params(target, attention)
    global_pool = _pool_params(target, call.attention_in(is_global=True)) if call.global_layers else local_pool
    splits = max(local_pool.splits, global_pool.splits)
    kernel = kernels[splits > 1]
    parts_start = _ROLL_BYTES + len(call.q) * kernel.mail_bytes
    parts = attention.q.shape[2] * _MOST_STRIPS * splits + _SPARE_PARTS if splits > 1 else 0
    scratch = out.new_full((parts_start + parts * _PART_BYTES,), 0xFF, dtype=torch.uint8)
    alpha, limit = _activations.resolve(call.activation, call.alpha, call.limit)
    params = LayersParams(
        x=aligned(call.x),
        out=out,
        roll=scratch,
        mail=scratch[_ROLL_BYTES:],
        parts=scratch[parts_start:],
        q=_layout_params(call, "q"),
        kv=_layout_params(call, "k"),
        projection=_layout_params(call, "out"),
        gate_up=_layout_params(call, "gate_up"),
        down=_layout_params(call, "down"),
        local_pool=local_pool,
        global_pool=global_pool,
        position=call.positions,
        cos=None if call.cos is None else aligned(call.cos),
        sin=None if call.sin is None else aligned(call.sin),
        layer_count=len(call.q),
        eps=call.eps,
        score_scale=score_scale(attention),
        branch_scale=call.branch_scale,
        alpha=alpha,
        limit=limit,
        layers=_layer_params(call),
        extras=_extras_params(call),
    )
    driver.load(kernels, out.get_device())
    Chain(out.get_device()).launch(kernel, params, (target.sm_count, 1, 1), (THREADS, 1, 1), kernel.shared_bytes)


@on_cuda
def decode_layers(out: Tensor, call: DecodeLayers) -> None:
    floats = (*FLOATS, *(name for name in PROJECTIONS if getattr(call.layouts, name) is None))
    call = call._replace(**{name: [aligned(each) for each in getattr(call, name)] for name in floats})  # type: ignore[arg-type]
    target = target_of(out.get_device())
    if len(out) == 1 and len(call.q) <= MAX_LAYERS and (kernels := layers_kernels(target, LayersShape.of(call))):
        _launch(out, call, target, kernels)
    else:
        out.copy_(run_in_turn(call, is_aligned=True))
