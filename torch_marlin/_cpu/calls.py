"""Whole ops for a few tokens, each one call into csrc/cpu. False means that the call was not taken."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from .. import _activations
from .._runtime import host
from ..meta.attention import DecodeAttention, norms_whole_tokens
from ..meta.decoder import FusedRouter
from ..meta.experts import FusedMoe
from . import native

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}
_MAX_NORM_ELEMENTS = 1 << 16  # for one thread


def _struct(tensors: str, integers: str, floats: str) -> Any:
    fields = [(f"{name}_{part}", ctypes.c_int64) for name in tensors.split() for part in ("data", "type")]
    fields += [(name, ctypes.c_int64) for name in integers.split()]
    return type(
        "Call", (ctypes.Structure,), {"_fields_": fields + [(name, ctypes.c_double) for name in floats.split()]}
    )


_DenseCall = _struct("out x bias residual", "tokens", "scale")
_ExpertsCall = _struct(
    "out x ids gains expert_map first_bias second_bias residual",
    "tokens top_k global_experts gains_on_input activation",
    "alpha limit",
)
_RouterCall = _struct(
    "ids weights logits x matrix bias correction", "tokens experts columns top_k is_softmax renormalizes", "scale"
)
_NormCall = _struct("out x weight", "tokens columns", "eps")
_AttentionCall = _struct(
    "out q k v key_cache value_cache positions cos sin q_norm k_norm sinks",
    "requests tokens heads key_heads width capacity tables table_rows angles norms_whole_tokens reach is_causal",
    "eps scale",
)


def _filled(kind: Any, tensors: tuple[Tensor | None, ...], **numbers: Any) -> Any:
    held = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    words: list[int] = []
    for tensor in held:
        words += (0, 0) if tensor is None else (tensor.data_ptr(), _TYPES[tensor.dtype])
    call = kind(*words, **numbers)
    call.held = held
    return ctypes.byref(call)


def _takes(out: Tensor, tokens: int, row_by_row: bool) -> bool:
    return out.dtype != torch.float16 and (tokens <= native.MAX_ROUTES_AN_EXPERT or row_by_row)


def dense(
    out: Tensor,
    x: Tensor,
    packed: Tensor,
    layout: str,
    bias: Tensor | None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    row_by_row: bool = False,
) -> bool:
    tokens = x.numel() // x.shape[-1]
    if not _takes(out, tokens, row_by_row) or (product := native.product_for(layout)) is None:
        return False
    call = _filled(_DenseCall, (out, x, bias, residual), tokens=tokens, scale=scale)
    product.library.dense(ctypes.byref(product.matrix_of(packed)), call, torch.get_num_threads())
    return True


def experts(out: Tensor, call: FusedMoe) -> bool:
    tokens, top_k = call.topk_ids.shape
    if not _takes(out, tokens, call.batch_invariant):
        return False
    first, second = native.product_for(call.gate_up_layout), native.product_for(call.down_layout)
    if first is None or second is None or first.library is not second.library:
        return False
    alpha, limit = _activations.resolve(call.activation, call.alpha, call.limit)
    biases = call.gate_up_bias, call.down_bias
    packed = _filled(
        _ExpertsCall,
        (out, call.x, call.topk_ids, call.topk_weights, call.expert_map, *biases, call.residual),
        tokens=tokens,
        top_k=top_k,
        global_experts=0 if call.expert_map is None else call.expert_map.shape[0],
        gains_on_input=call.apply_router_weight_on_input,
        activation=_activations.NAMES.index(call.activation),
        alpha=alpha,
        limit=limit,
    )
    matrices = ctypes.byref(first.matrix_of(call.gate_up)), ctypes.byref(second.matrix_of(call.down))
    first.library.experts(*matrices, packed, torch.get_num_threads())
    return True


@functools.cache
def _decoder() -> Any:
    return host.library("decoder.cpp", "", host.instruction_set())


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> bool:
    if x.dtype == torch.float16 or x.numel() > _MAX_NORM_ELEMENTS or (library := _decoder()) is None:
        return False
    columns = x.shape[-1]
    library.rms_norm(_filled(_NormCall, (out, x, weight), tokens=x.numel() // columns, columns=columns, eps=eps))
    return True


def decode_attention(out: Tensor, call: DecodeAttention) -> bool:
    if out.dtype == torch.float16 or (library := _decoder()) is None:
        return False
    (requests, tokens, heads, width), (_, key_heads, capacity, _) = out.shape, call.key_cache.shape
    tables, table_rows, angles = (1, 0, 0) if call.cos is None else (1, *call.cos.shape)[-3:]
    new, rotation = (call.q, call.k, call.v, call.key_cache, call.value_cache, call.positions), (call.cos, call.sin)
    packed = _filled(
        _AttentionCall,
        (out, *new, *rotation, call.q_norm, call.k_norm, call.sinks),
        requests=requests,
        tokens=tokens,
        heads=heads,
        key_heads=key_heads,
        width=width,
        capacity=capacity,
        tables=tables,
        table_rows=table_rows,
        angles=angles,
        norms_whole_tokens=norms_whole_tokens(call),
        reach=call.reach,
        is_causal=call.causal,
        eps=call.eps,
        scale=call.score_scale,
    )
    library.decode_attention(packed, torch.get_num_threads())
    return True


def router(out: tuple[Tensor, ...], x: Tensor, call: FusedRouter) -> bool:
    has_groups = call.kept_groups is not None and call.kept_groups < call.groups
    if not _takes(out[2], x.shape[0], row_by_row=False) or has_groups or (library := _decoder()) is None:
        return False
    (count, columns), is_softmax = call.weight.shape, call.scoring == "softmax"
    tensors = (*out[:3], x, call.weight, call.bias, call.correction_bias)
    sizes = {"tokens": x.shape[0], "experts": count, "columns": columns, "top_k": call.top_k}
    rule = {"is_softmax": is_softmax, "renormalizes": call.renormalize, "scale": call.scale}
    library.route(_filled(_RouterCall, tensors, **sizes, **rule))
    return True
