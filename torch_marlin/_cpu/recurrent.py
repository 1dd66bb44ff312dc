"""The recurrent layers, in PyTorch operations.

Tokens go through a state in chunks, by the formulas of Yang, Kautz and Hatamizadeh's "Gated Delta Networks".
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..meta.recurrent import CausalConv, GatedNorm, GatedRecurrence
from ..meta.registry import on_cpu
from . import calls

_CHUNK_TOKENS = 64
_DUE_TOKENS = 4  # in the log, however large that is
_CHANNEL_CHUNK_TOKENS = 16  # each pair of tokens then has a decay for each channel
_LAST_POSITION = 1 << 30


def _runs(out: Tensor, call: CausalConv | GatedRecurrence, slots: int) -> Iterator[tuple[slice, int, int]]:
    """The tokens, slot and position of each run that has work. The others' results are written here."""
    bounds = list(pairwise([0, *call.ends.tolist()]))
    for run, (start, end) in enumerate(bounds):  # before any state changes
        if not start <= end <= len(out):
            raise ValueError(
                f"ends: must not decrease or pass the {len(out)} tokens, got {end} after {start} for run {run}"
            )
    out.zero_()
    for slot, position, (start, end) in zip(call.slots.tolist(), call.positions.tolist(), bounds, strict=True):
        if position < 0 or start == end:
            continue
        if 0 <= slot < slots:
            yield slice(start, end), slot, min(position, _LAST_POSITION)
        else:
            out[start:end] = torch.nan


@on_cpu
def causal_conv(out: Tensor, call: CausalConv) -> None:
    taps = call.weight.shape[1]
    capacity = call.inputs.shape[1]
    weight = call.weight.float()
    for tokens, slot, position in _runs(out, call, len(call.inputs)):
        x = call.x[tokens]
        earlier = torch.arange(position - taps + 1, position, device="cpu")
        held = call.inputs[slot, earlier % capacity].where(earlier[:, None] >= 0, 0)
        window = torch.cat((held, x)).float()
        y = window[: len(x)] * weight[:, 0]
        for tap in range(1, taps):
            y.addcmul_(window[tap : tap + len(x)], weight[:, tap])
        if call.bias is not None:
            y += call.bias
        out[tokens] = functional.silu(y) if call.silu else y
        kept = torch.arange(position, position + len(x), device="cpu")[-capacity:]
        call.inputs[slot, kept % capacity] = x[-capacity:]


class _Tokens(NamedTuple):
    """Each is float32 [heads, tokens, columns]."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decays: Tensor
    gains: Tensor


def _tokens_of(call: GatedRecurrence, tokens: slice) -> _Tokens:
    q, k, v = (each[tokens].float().transpose(0, 1) for each in (call.q, call.k, call.v))
    heads = len(v)
    steps = functional.softplus(call.dt[tokens].float() + call.dt_bias.float()).transpose(0, 1)
    steps = steps.reshape(heads, v.shape[1], -1)
    gains = steps
    if call.beta is not None:
        q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        q = q * q.shape[2] ** -0.5
        gains = call.beta[tokens].float().sigmoid().T[..., None]
    q, k = (each.repeat_interleave(heads // len(each), 0) for each in (q, k))
    return _Tokens(q, k, v, -call.a_log.float().exp()[:, None, None] * steps, gains)


def _attend(state: Tensor, tokens: _Tokens, corrects: bool) -> tuple[Tensor, Tensor]:
    """The results of a chunk, and what each of its tokens adds to the state."""
    q, k, v, log_decays, gains = tokens
    totals = log_decays.clamp(min=-200).double().cumsum(1)
    is_later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device="cpu").triu(1)
    between = (totals[:, :, None] - totals[:, None]).float().masked_fill(is_later[..., None], -torch.inf).exp()
    since_start = totals.float().exp()

    def scores(rows: Tensor) -> Tensor:
        if between.shape[3] == 1:
            return rows @ k.mT * between[..., 0]
        return (rows[:, :, None] * k[:, None] * between).sum(3)

    if corrects:
        errors = gains * (v - (k * since_start) @ state.mT)
        added = torch.linalg.solve_triangular(gains * scores(k), errors, upper=False, unitriangular=True)
    else:
        added = gains * v
    return (q * since_start) @ state.mT + scores(q) @ added, added


def _folded(state: Tensor, k: Tensor, added: Tensor, decays: Tensor) -> Tensor:
    from_each = functional.pad(decays.flip(1).cumprod(1).flip(1), (0, 0, 0, 1), value=1.0)
    return torch.baddbmm(state * from_each[:, :1], added.mT, k * from_each[:, 1:])


def _state_at(call: GatedRecurrence, slot: int, position: int) -> tuple[Tensor, int] | None:
    """It and the tokens that came from the log, unless the slot does not hold that position."""
    state = call.states[slot]
    if position == 0:
        return torch.zeros_like(state), 0
    rows = call.log.shape[2]
    pending = position - int(call.folded[slot, 0, 0])
    if not 0 <= pending <= rows // 2:
        return None
    if pending:
        logged = call.log[slot, :, torch.arange(position - pending, position, device="cpu") % rows]
        state = _folded(state, *logged.tensor_split((state.shape[2], state.shape[2] + state.shape[1]), 2))
    return state, pending


def _recur(out: Tensor, call: GatedRecurrence, tokens: slice, slot: int, position: int) -> None:
    found = _state_at(call, slot, position)
    if found is None:
        out[tokens] = torch.nan
        return
    state, pending = found
    rows = call.log.shape[2]
    length = tokens.stop - tokens.start
    is_logged = length <= rows // 2
    if is_logged and (position == 0 or pending >= _DUE_TOKENS or pending + length > rows // 2):
        call.states[slot] = state
        call.folded[slot] = position
    chunk = _CHANNEL_CHUNK_TOKENS if call.dt.dim() == 3 else _CHUNK_TOKENS
    for first in range(0, length, chunk):
        own = slice(tokens.start + first, min(tokens.start + first + chunk, tokens.stop))
        prepared = _tokens_of(call, own)
        results, added = _attend(state, prepared, corrects=call.beta is not None)
        if call.skip is not None:
            results += call.skip.float()[:, None, None] * prepared.v
        out[own] = results.transpose(0, 1)
        row = (prepared.k, added, prepared.log_decays.exp())
        if is_logged:
            places = torch.arange(position + first, position + first + added.shape[1], device="cpu")
            call.log[slot, :, places % rows] = torch.cat(row, 2)
        if not is_logged or own.stop < tokens.stop:
            state = _folded(state, *row)
    if not is_logged:
        call.states[slot] = state
        call.folded[slot] = position + length


@on_cpu
def gated_recurrence(out: Tensor, call: GatedRecurrence) -> None:
    for tokens, slot, position in _runs(out, call, len(call.states)):
        _recur(out, call, tokens, slot, position)


@on_cpu
def gated_norm(out: Tensor, call: GatedNorm) -> None:
    if calls.gated_norm(out, call):
        return
    gate = call.gate.float()
    gate = functional.silu(gate) if call.activation == "silu" else gate.sigmoid()
    x = call.x.float() * gate if call.gate_first else call.x.float()
    if call.weight is not None:
        x = functional.rms_norm(x, x.shape[2:], eps=call.eps) * call.weight.float()
    out.copy_(x if call.gate_first else x * gate)
