"""Whole ops for a few tokens, each one call into csrc/cpu. False means that the call was not taken."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from .. import _activations
from .._runtime import host
from ..meta.attention import DecodeAttention, norms_whole_tokens, score_scale, window_of
from ..meta.decoder import FusedRouter
from ..meta.experts import FusedMoe
from ..meta.pages import PagedAttention
from ..meta.recurrent import GatedNorm
from ..meta.screening import ScreenedLinear
from . import native

_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.int64,
    torch.float64,
    torch.bool,
    torch.uint8,
)
_TYPES = {dtype: number for number, dtype in enumerate(_DTYPES)}  # `Tensor::Type` of csrc/cpu/floats.h
_MAX_NORM_ELEMENTS = 1 << 16  # for one thread


def _struct(tensors: str, integers: str, floats: str) -> Any:
    fields = [(f"{name}_{part}", ctypes.c_int64) for name in tensors.split() for part in ("data", "type")]
    fields += [(name, ctypes.c_int64) for name in integers.split()]
    return type(
        "Call", (ctypes.Structure,), {"_fields_": fields + [(name, ctypes.c_double) for name in floats.split()]}
    )


_DenseCall = _struct("out x bias residual", "tokens", "scale")
_FloatsCall = _struct("out x matrix bias residual", "tokens rows columns", "scale")
_RefineCall = _struct(
    "out x matrix estimates errors", "tokens rows columns estimate_columns valid_rows top_k", "cap eps tie"
)
_ExpertsCall = _struct(
    "out x ids gains expert_map first_bias second_bias residual",
    "tokens top_k global_experts gains_on_input activation",
    "alpha limit",
)
_RouterCall = _struct(
    "ids weights logits x matrix bias correction expert_scales",
    "tokens experts columns top_k is_softmax renormalizes",
    "scale",
)
_GreedyCall = _struct("accepted bonus tokens drafts logits verify_lens", "requests slots columns valid_columns", "")
_COMMIT_STRIDES = (
    "anchor_stride counter_stride position_stride report_request_stride report_slot_stride report_score_stride"
)
_CommitCall = _struct(
    "anchors positions report tokens scores active", f"requests slots columns counters {_COMMIT_STRIDES}", ""
)
_ChecksumCall = _struct("out data", "bytes", "")
_NormCall = _struct("out x weight", "tokens columns", "eps")
_GatedNormCall = _struct("out x gate weight", "rows width weight_rows is_silu gates_first", "eps")
_AttentionCall = _struct(
    "out q k v key_cache value_cache positions cos sin q_norm k_norm sinks page_table",
    "requests tokens heads key_heads width capacity pages table_columns tables table_rows angles norms_whole_tokens "
    "window is_causal",
    "eps scale",
)


class Call(NamedTuple):
    """It holds the tensors that its structs point to."""

    function: Any
    structs: tuple[Any, ...]
    outputs: tuple[Tensor, ...]
    inputs: tuple[Tensor | None, ...]

    def run(self) -> None:
        self.function(*self.structs, torch.get_num_threads())


class _Recorded(ctypes.Structure):
    _fields_ = (("function", ctypes.c_void_p), ("structs", ctypes.c_void_p * 3))


class _ThreadState(threading.local):
    made: list[Call] | None = None
    is_plain = False


_thread = _ThreadState()


@contextmanager
def listening() -> Iterator[list[Call]]:
    """Lists the calls that this thread makes."""
    before, _thread.made = _thread.made, []
    try:
        yield _thread.made
    finally:
        _thread.made = before


@contextmanager
def in_plain_pytorch() -> Iterator[None]:
    """This thread's ops on floats then build no library, which would take longer than a trial does."""
    before = _thread.is_plain
    _thread.is_plain = True
    try:
        yield
    finally:
        _thread.is_plain = before


def _run(
    function: Any,
    kind: Any,
    outputs: tuple[Tensor, ...],
    inputs: tuple[Tensor | None, ...],
    weights: tuple[tuple[native.Product, Tensor], ...] = (),
    **numbers: Any,
) -> bool:
    """`function` takes a matrix for each of the packed `weights`, then the struct `kind`, then the threads."""
    inputs = tuple(None if tensor is None else tensor.contiguous() for tensor in inputs)
    words: list[int] = []
    for tensor in (*outputs, *inputs):
        words += (0, 0) if tensor is None else (tensor.data_ptr(), _TYPES[tensor.dtype])
    structs = (*(product.matrix_of(packed) for product, packed in weights), kind(*words, **numbers))
    call = Call(function, tuple(map(ctypes.byref, structs)), outputs, (*inputs, *(packed for _, packed in weights)))
    call.run()
    if _thread.made is not None:
        _thread.made.append(call)
    return True


def _takes(product: native.Product | None, out: Tensor, tokens: int, row_by_row: bool) -> TypeGuard[native.Product]:
    return (
        product is not None and out.dtype != torch.float16 and (row_by_row or product.takes_whole_op(tokens, out.dtype))
    )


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
    product = native.product_for(layout)
    if not _takes(product, out, tokens, row_by_row):
        return False
    inputs, weights = (x, bias, residual), ((product, packed),)
    return _run(product.library.dense, _DenseCall, (out,), inputs, weights, tokens=tokens, scale=scale)


def experts(out: Tensor, call: FusedMoe) -> bool:
    tokens, top_k = call.topk_ids.shape
    first, second = native.product_for(call.gate_up_layout), native.product_for(call.down_layout)
    if not _takes(first, out, tokens, call.batch_invariant) or second is None or first.library is not second.library:
        return False
    alpha, limit = _activations.resolve(call.activation, call.alpha, call.limit)
    biases = call.gate_up_bias, call.down_bias
    return _run(
        first.library.experts,
        _ExpertsCall,
        (out,),
        (call.x, call.topk_ids, call.topk_weights, call.expert_map, *biases, call.residual),
        ((first, call.gate_up), (second, call.down)),
        tokens=tokens,
        top_k=top_k,
        global_experts=0 if call.expert_map is None else call.expert_map.shape[0],
        gains_on_input=call.apply_router_weight_on_input,
        activation=_activations.NAMES.index(call.activation),
        alpha=alpha,
        limit=limit,
    )


@functools.cache
def _decoder_library() -> Any:
    return host.library("decoder.cpp", "", host.instruction_set())


def _decoder() -> Any:
    return None if _thread.is_plain else _decoder_library()


def in_sequence(calls: Sequence[Call]) -> Callable[[], None]:
    """A function that makes these calls again, and holds their tensors."""
    library = _decoder()
    recorded = (_Recorded * len(calls))()
    for entry, call in zip(recorded, calls, strict=True):
        entry.function = ctypes.cast(call.function, ctypes.c_void_p)
        entry.structs[: len(call.structs)] = [ctypes.cast(each, ctypes.c_void_p) for each in call.structs]

    def run() -> None:
        if library is not None:
            library.run_sequence(recorded, len(calls), torch.get_num_threads())
            return
        for call in calls:
            call.run()

    return run


def takes_floats(dtype: torch.dtype) -> bool:
    """Whether `floats` takes a handful of such tokens."""
    return dtype != torch.float16 and _decoder() is not None


def floats(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, residual: Tensor | None, scale: float) -> bool:
    (rows, columns), tokens = matrix.shape, x.numel() // x.shape[-1]
    is_slow_in_torch = matrix.dtype == torch.bfloat16 and host.instruction_set() == "AVX2"  # by six times
    is_faster = tokens <= native.FEW_TOKENS // 2 or is_slow_in_torch
    if not is_faster or matrix.dtype == torch.float16 or not takes_floats(out.dtype):
        return False
    sizes = {"tokens": tokens, "rows": rows, "columns": columns}
    return _run(_decoder().float_product, _FloatsCall, (out,), (x, matrix, bias, residual), (), **sizes, scale=scale)


def refine_best(out: Tensor, x: Tensor, estimates: Tensor, call: ScreenedLinear) -> bool:
    rows, columns = call.weight.shape
    return _run(
        _decoder().refine_best,
        _RefineCall,
        (out,),
        (x, call.weight, estimates, call.errors),
        tokens=x.numel() // columns,
        rows=rows,
        columns=columns,
        estimate_columns=estimates.shape[-1],
        valid_rows=call.rows,
        top_k=call.top_k,
        cap=call.cap or 0.0,
        eps=torch.finfo(out.dtype).eps,
        tie=call.tie,
    )


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> bool:
    if x.dtype == torch.float16 or x.numel() > _MAX_NORM_ELEMENTS or (library := _decoder()) is None:
        return False
    columns = x.shape[-1]
    return _run(library.rms_norm, _NormCall, (out,), (x, weight), tokens=x.numel() // columns, columns=columns, eps=eps)


def gated_norm(out: Tensor, call: GatedNorm) -> bool:
    if out.dtype == torch.float16 or out.numel() > _MAX_NORM_ELEMENTS or (library := _decoder()) is None:
        return False
    tokens, groups, width = out.shape
    return _run(
        library.gated_norm,
        _GatedNormCall,
        (out,),
        (call.x, call.gate, call.weight),
        rows=tokens * groups,
        width=width,
        weight_rows=1 if call.weight is None else call.weight.numel() // width,
        is_silu=call.activation == "silu",
        gates_first=call.gate_first,
        eps=call.eps,
    )


def _attention(
    out: Tensor, call: DecodeAttention | PagedAttention, caches: tuple[Tensor, Tensor], table: Tensor | None
) -> bool:
    if out.dtype == torch.float16 or (library := _decoder()) is None:
        return False
    requests, tokens, heads, width = out.shape
    tables, table_rows, angles = (1, 0, 0) if call.cos is None else (1, *call.cos.shape)[-3:]
    return _run(
        library.decode_attention,
        _AttentionCall,
        (out,),
        (
            call.q,
            call.k,
            call.v,
            *caches,
            call.positions,
            call.cos,
            call.sin,
            call.q_norm,
            call.k_norm,
            call.sinks,
            table,
        ),
        requests=requests,
        tokens=tokens,
        heads=heads,
        key_heads=call.k.shape[2],
        width=width,
        capacity=caches[0].shape[-2],
        pages=len(caches[0]),
        table_columns=0 if table is None else table.shape[1],
        tables=tables,
        table_rows=table_rows,
        angles=angles,
        norms_whole_tokens=norms_whole_tokens(call),
        window=window_of(call),
        is_causal=call.causal,
        eps=call.eps,
        scale=score_scale(call),
    )


def decode_attention(out: Tensor, call: DecodeAttention) -> bool:
    return _attention(out, call, (call.key_cache, call.value_cache), None)


def paged_attention(out: Tensor, call: PagedAttention) -> bool:
    return call.page_scales is None and _attention(out, call, (call.pages, call.pages), call.page_table)


def router(out: tuple[Tensor, ...], x: Tensor, call: FusedRouter) -> bool:
    has_groups = call.kept_groups is not None and call.kept_groups < call.groups
    if out[2].dtype == torch.float16 or len(x) > native.FEW_TOKENS or has_groups or (library := _decoder()) is None:
        return False
    (count, columns), is_softmax = call.weight.shape, call.scoring == "softmax"
    inputs = (x, call.weight, call.bias, call.correction_bias, call.expert_scales)
    sizes = {"tokens": x.shape[0], "experts": count, "columns": columns, "top_k": call.top_k}
    rule = {"is_softmax": is_softmax, "renormalizes": call.renormalize, "scale": call.scale}
    return _run(library.route, _RouterCall, out[:3], inputs, (), **sizes, **rule)


def verify_greedy(
    out: tuple[Tensor, ...], drafts: Tensor, logits: Tensor, verify_lens: Tensor | None, valid_vocab: int | None
) -> bool:
    if logits.dtype == torch.float16 or not logits.is_contiguous() or (library := _decoder()) is None:
        return False
    requests, slots = drafts.shape
    columns = logits.shape[2]
    sizes = {"requests": requests, "slots": slots, "columns": columns, "valid_columns": valid_vocab or columns}
    return _run(library.verify_greedy, _GreedyCall, out, (drafts, logits, verify_lens), (), **sizes)


def commit_tokens(
    anchors: Tensor, positions: Tensor, report: Tensor, tokens: Tensor, scores: Tensor, active: Tensor | None
) -> bool:
    if scores.dtype == torch.float16 or not scores.is_contiguous() or (library := _decoder()) is None:
        return False
    written = (anchors, positions, report)
    requests, slots, columns = scores.shape
    sizes = {"requests": requests, "slots": slots, "columns": columns, "counters": positions.shape[0]}
    strides = (stride for tensor in written for stride in tensor.stride())
    sizes |= dict(zip(_COMMIT_STRIDES.split(), strides, strict=True))
    torch.autograd.graph.increment_version(written)
    return _run(library.commit_tokens, _CommitCall, written, (tokens, scores, active), (), **sizes)


def checksum(out: Tensor, data: Tensor) -> bool:
    library = _decoder()
    return library is not None and _run(library.checksum, _ChecksumCall, (out,), (data,), (), bytes=len(data))
