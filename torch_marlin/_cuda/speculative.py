"""Launches the kernels that draft and verify."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._weights.formats import ceil_div
from . import specs
from .arguments import FLOAT_TYPES, contiguous, pointer
from .compiler import Spec
from .driver import kernel
from .target import target_of

Verdict = tuple[Tensor, Tensor, Tensor]
_THREADS = 256  # kThreads of csrc/choosing.cuh
_CHUNK_COLUMNS = 4096
_MARKOV_CHUNK_COLUMNS = 128  # kChunk of csrc/markov_scores.cu


def _launch(spec: Spec, like: Tensor, grid: tuple[int, int], *params: float) -> None:
    """Loads the kernel even if there is nothing to do, so that any call warms the op up."""
    loaded = kernel(spec, like.get_device())
    if grid[0] and grid[1]:
        loaded.launch((*grid, 1), (_THREADS, 1, 1), 0, *params)


def _rows(tensor: Tensor | None) -> tuple[int, ...]:
    """`Rows` of csrc/choosing.cuh, for two or three dimensions."""
    if tensor is None:
        return (0, 0, 0, 0, 1, 0)
    inner, inner_stride = (tensor.shape[1], tensor.stride(1)) if tensor.dim() == 3 else (1, 0)
    return tensor.data_ptr(), tensor.stride(0), inner_stride, tensor.stride(-1), inner, FLOAT_TYPES[tensor.dtype]


class _Chunks(NamedTuple):
    columns: int
    size: int
    number: int

    @staticmethod
    def of(columns: int) -> "_Chunks":
        size = _CHUNK_COLUMNS * ceil_div(columns, _CHUNK_COLUMNS * _THREADS)
        return _Chunks(columns, size, ceil_div(columns, size))


def _summarize(scores: Tensor, chunks: _Chunks, with_mass: bool) -> Tensor:
    rows = scores.shape[:-1].numel()
    summaries = scores.new_empty(rows, chunks.number, 2, dtype=torch.int64)
    params = (*_rows(scores), summaries.data_ptr(), chunks.columns, chunks.size, with_mass)
    _launch(specs.SUMMARIZE_ROWS, scores, (rows, chunks.number), *params)
    return summaries


def selector_walk(
    out: tuple[Tensor, Tensor],
    candidate_ids: Tensor,
    scores: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
) -> None:
    walker = kernel(specs.SELECTOR_WALK, scores.get_device())
    requests, slots, k = candidate_ids.shape
    if not (requests and slots):
        return
    inputs = [tensor.contiguous() for tensor in (candidate_ids, scores, uniforms, temperatures, greedy_mask)]
    quads = ceil_div(k, 4)
    slot_bytes = k * (16 * (quads | 1) + 8)
    pass_slots = min(slots, 1024 // k, (96 << 10) // slot_bytes)
    width = 1 << (quads - 1).bit_length()
    block = (width, 32 * ceil_div(pass_slots * k, 32) // width, 1)
    params = (*map(pointer, (*inputs, *out)), FLOAT_TYPES[scores.dtype], slots, k, pass_slots)
    # With more than half of an SM's shared memory each, few blocks cannot crowd on the SMs that fall free first.
    target = target_of(scores.get_device())
    least_bytes = target.shared_bytes // 2 + 1024 if 2 * requests <= target.sm_count else 0
    walker.launch((requests, 1, 1), block, max(pass_slots * slot_bytes, least_bytes), *params)


def topk_lse(out: tuple[Tensor, Tensor, Tensor], logits: Tensor, k: int, valid_vocab: int | None = None) -> None:
    logits = logits if logits.dim() == 3 else logits.reshape(-1, logits.shape[-1])
    chunks = _Chunks.of(valid_vocab or logits.shape[-1])
    summaries = _summarize(logits, chunks, with_mass=True)
    kept = summaries.new_empty(len(summaries), chunks.number, k)
    params = (*_rows(logits), *map(pointer, (summaries, kept, *out)), *chunks, k)
    _launch(specs.TOPK_LSE, logits, (len(kept), chunks.number), *params, False)
    _launch(specs.TOPK_LSE, logits, (len(kept), 1), *params, True)


def markov_spec(w1: Tensor, w2: Tensor) -> Spec:
    aligned = all(table.stride(1) == 1 and table.stride(0) % 8 == table.data_ptr() % 16 == 0 for table in (w1, w2))
    fits = aligned and w1.dtype == w2.dtype != torch.float32 and w1.shape[1] % 32 == 0
    return specs.markov_scores(w1.dtype if fits else None)


def markov_walk(
    out: tuple[Tensor, Tensor],
    base_logits: Tensor,
    anchor_ids: Tensor,
    w1: Tensor,
    w2: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
    valid_vocab: int | None = None,
    return_q: bool = True,
) -> None:
    tokens, q = out
    requests, slots, columns = base_logits.shape
    valid = valid_vocab or columns
    chunks = _Chunks(valid, _MARKOV_CHUNK_COLUMNS, ceil_div(valid, _MARKOV_CHUNK_COLUMNS))
    uniforms, temperatures, greedy_mask = (tensor.contiguous() for tensor in (uniforms, temperatures, greedy_mask))
    scores, summaries = uniforms.new_empty(requests, valid), tokens.new_empty(requests, chunks.number, 2)
    scoring, previous = markov_spec(w1, w2), anchor_ids
    for slot in range(slots):
        _launch(
            scoring,
            scores,
            (ceil_div(requests, 32), chunks.number),
            *(*_rows(base_logits[:, slot]), *_rows(w1), *_rows(w2), previous.data_ptr(), previous.stride(0)),
            *(*map(pointer, (temperatures, scores, summaries)), requests, valid, w1.shape[1], len(w1)),
            slot,
        )
        previous, law = tokens[:, slot], q[:, slot] if return_q else None
        _launch(
            specs.DRAW_TOKENS,
            scores,
            (requests, 1 + return_q * ceil_div(columns, 8 * _THREADS)),
            *map(pointer, (scores, summaries, uniforms[:, slot], temperatures, greedy_mask, previous, law)),
            *(slots, *chunks, columns),
        )


def schedule_verify_lens(out: Tensor, confidence: Tensor, budget: Tensor, survival_eps: float = 1e-6) -> None:
    params = (
        *_rows(confidence),
        budget.data_ptr(),
        out.data_ptr(),
        budget.itemsize == 8,
        *confidence.shape,
        survival_eps,
    )
    _launch(specs.SCHEDULE_VERIFY_LENS, out, (len(out), 1), *params)


def verify_greedy(
    out: Verdict,
    draft_tokens: Tensor,
    target_logits: Tensor,
    verify_lens: Tensor | None = None,
    valid_vocab: int | None = None,
) -> None:
    inputs, (requests, slots) = (draft_tokens.contiguous(), contiguous(verify_lens)), draft_tokens.shape
    chunks = _Chunks.of(valid_vocab or target_logits.shape[2])
    summaries = _summarize(target_logits, chunks, with_mass=False)
    params = (*map(pointer, (*inputs, *out)), slots, summaries.data_ptr(), chunks.number)
    _launch(specs.VERIFY_GREEDY, summaries, (requests, 1), *params)


def verify_sampling(
    out: Verdict,
    draft_tokens: Tensor,
    target_probs: Tensor,
    uniforms: Tensor,
    bonus_uniforms: Tensor,
    draft_probs: Tensor | None = None,
    draft_ids: Tensor | None = None,
    verify_lens: Tensor | None = None,
) -> None:
    inputs, (requests, slots) = (draft_tokens.contiguous(), contiguous(verify_lens)), draft_tokens.shape
    others = [contiguous(tensor) for tensor in (draft_ids, uniforms, bonus_uniforms)]
    chunks = _Chunks.of(target_probs.shape[2])
    masses = uniforms.new_empty(requests, chunks.number, 2)
    params = (*map(pointer, (*inputs, *out)), slots, *_rows(target_probs), *_rows(draft_probs))
    params += (*map(pointer, (*others, masses)), *chunks, 0 if draft_ids is None else draft_ids.shape[2])
    _launch(specs.VERIFY_SAMPLING, masses, (requests, chunks.number), *params, False)
    _launch(specs.VERIFY_SAMPLING, masses, (requests, 1), *params, True)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def capture_hidden(out: None, buffer: Tensor, slot: int, hidden: Tensor, residual: Tensor | None = None) -> None:
    tokens, width = hidden.shape
    # A part of the buffer itself could be written before it is read.
    hidden = hidden.clone() if _share_memory(hidden, buffer) else hidden
    residual = residual.clone() if residual is not None and _share_memory(residual, buffer) else residual
    params = (*_rows(hidden), *_rows(residual), *_rows(buffer[:, slot * width :]), width)
    _launch(specs.CAPTURE_HIDDEN, buffer, (tokens, ceil_div(width, 4 * _THREADS)), *params)
    torch.autograd.graph.increment_version(buffer)
