"""`decode_layers`: one launch where there is a kernel for the layers, and else their ops in turn."""

import torch
from torch import Tensor

from ..._cpu.layers import run_in_turn
from ..._runtime import driver
from ..._runtime.chain import Chain
from ..._runtime.target import Target, target_of
from ..._weights.layout import parse_layout
from ...meta.attention import score_scale, window_of
from ...meta.layers import PRODUCTS, DecodeLayers, Layouts
from ...meta.pages import PagedAttention, reach_of
from ...meta.registry import on_cuda
from ..attention.heads import HeadSettings, PageSettings, PagesParams
from ..gemm.operands import Weights, WeightsParams
from ..tensors import aligned, check_start
from ..tuning import rules
from .plan import MAX_LAYERS, THREADS, LayerParams, LayersKernel, LayersParams, LayersShape, layers_kernels

_ROLL_BYTES = 128
_PART_BYTES = 288  # `Part` of csrc/layers/config.cuh
_MOST_STRIPS = 4  # of a head whose keys are split
_SPARE_PARTS = 8  # csrc/layers/merge.cuh loads as many at a time
_SMALL_TENSORS = ("attention_norm", "experts_norm", "router", "q_norm", "k_norm")


def _layout_params(call: DecodeLayers, name: str) -> WeightsParams:
    layout = parse_layout(getattr(Layouts(*call.layouts), name))
    return Weights(name, getattr(call, name)[0], layout, None).params


def _layer_params(call: DecodeLayers) -> list[LayerParams]:
    for name in PRODUCTS:
        for layer, packed in enumerate(getattr(call, name)):
            check_start(f"{name}[{layer}]", packed)
    columns = (getattr(call, name) or [None] * len(call.q) for name in LayerParams._fields)
    layers = [LayerParams(*tensors) for tensors in zip(*columns, strict=True)]
    return layers + [LayerParams()] * (MAX_LAYERS - len(layers))


def _launch(
    out: Tensor, call: DecodeLayers, attention: PagedAttention, target: Target, kernels: tuple[LayersKernel, ...]
) -> None:
    _, _, heads, _ = attention.q.shape
    splits = rules.key_splits(target, attention.k.shape[2], reach_of(attention))
    kernel = kernels[splits > 1]
    parts_start = _ROLL_BYTES + len(call.q) * kernel.mail_bytes
    parts = heads * _MOST_STRIPS * splits + _SPARE_PARTS if splits > 1 else 0
    scratch = out.new_full((parts_start + parts * _PART_BYTES,), 0xFF, dtype=torch.uint8)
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
        pages=PagesParams.of(attention),
        position=call.positions,
        cos=None if call.cos is None else aligned(call.cos),
        sin=None if call.sin is None else aligned(call.sin),
        window=window_of(attention),
        splits=splits,
        layer_count=len(call.q),
        eps=call.eps,
        score_scale=score_scale(attention),
        branch_scale=call.branch_scale,
        layers=_layer_params(call),
    )
    driver.load(kernels, out.get_device())
    Chain(out.get_device()).launch(kernel, params, (target.sm_count, 1, 1), (THREADS, 1, 1), kernel.shared_bytes)


@on_cuda
def decode_layers(out: Tensor, call: DecodeLayers) -> None:
    call = call._replace(**{name: [aligned(each) for each in getattr(call, name)] for name in _SMALL_TENSORS})  # type: ignore[arg-type]
    layouts = Layouts(*call.layouts)
    q, k = (torch.empty(len(out), parse_layout(each).rows, dtype=out.dtype, device="meta") for each in layouts[:2])
    attention = call.attention(0, q, k, k)
    target = target_of(out.get_device())
    heads = HeadSettings.of(attention)
    shape = LayersShape(layouts, heads, PageSettings.of(attention), len(call.router[0]), call.top_k, call.activation)
    if len(out) == 1 and len(call.q) <= MAX_LAYERS and (kernels := layers_kernels(target, shape)):
        _launch(out, call, attention, target, kernels)
    else:
        out.copy_(run_in_turn(call, is_aligned=True))
