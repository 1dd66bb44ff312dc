"""Layers that keep a state of fixed size for each request: delta-nets, Mamba-2, and their short convolutions."""

from typing import NamedTuple

import torch
from torch import Tensor

from .checks import FLOAT_DTYPES, activation_dtypes, check_tensor
from .decoder import check_eps
from .registry import op

MAX_TAPS = 8
MAX_KEY_WIDTH = 256
GATES = ("silu", "sigmoid")
_RUNS = "Tensor slots, Tensor positions, Tensor ends"


class CausalConv(NamedTuple):
    x: Tensor
    weight: Tensor
    inputs: Tensor
    slots: Tensor
    positions: Tensor
    ends: Tensor
    bias: Tensor | None = None
    silu: bool = False
    settled: bool = False


class GatedRecurrence(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    dt: Tensor
    a_log: Tensor
    dt_bias: Tensor
    states: Tensor
    log: Tensor
    folded: Tensor
    slots: Tensor
    positions: Tensor
    ends: Tensor
    beta: Tensor | None = None
    skip: Tensor | None = None
    settled: bool = False


class GatedNorm(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None = None
    eps: float = 1e-6
    activation: str = "silu"
    gate_first: bool = False


def kernel_takes_heads(key_width: int, value_width: int) -> bool:
    return key_width % 4 == 0 and key_width <= MAX_KEY_WIDTH and value_width % 2 == 0


def log_rows(step_tokens: int) -> int:
    """So that steps of one token write the state only every fourth time."""
    return 2 * max(4, step_tokens)


def log_width(key_width: int, value_width: int, decays_by_channel: bool) -> int:
    """A row of the log holds a token's key, what it added, and its decay."""
    return key_width + value_width + (key_width if decays_by_channel else 1)


def _check_runs(call: CausalConv | GatedRecurrence, device: torch.device) -> None:
    check_tensor("slots", call.slots, (torch.int64,), ("runs",), device)
    for name, tensor in (("positions", call.positions), ("ends", call.ends)):
        check_tensor(name, tensor, (torch.int64,), call.slots.shape, device)


def _check_state(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int | str, ...], device: torch.device
) -> None:
    check_tensor(name, tensor, (dtype,), shape, device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name}: must be contiguous, got strides {tensor.stride()}")


def _check_columns(name: str, x: Tensor) -> None:
    if x.shape[-1] == 0 or (x.is_cuda and x.shape[-1] % 8):
        raise ValueError(f"{name}: last dimension must be positive, and a multiple of 8 on CUDA, got {x.shape[-1]}")


@op(
    f"(Tensor x, Tensor weight, Tensor(a!) inputs, {_RUNS}, Tensor? bias=None, bool silu=False, bool settled=False) "
    "-> Tensor",
    record=CausalConv,
)
def causal_conv(call: CausalConv) -> Tensor:
    x = call.x
    check_tensor("x", x, activation_dtypes(x.device), ("tokens", "channels"), x.device)
    _check_columns("x", x)
    check_tensor("weight", call.weight, (x.dtype,), (x.shape[1], "taps"), x.device)
    taps = call.weight.shape[1]
    if not 2 <= taps <= MAX_TAPS:
        raise ValueError(f"weight: must have 2..{MAX_TAPS} taps, got {taps}")
    _check_state("inputs", call.inputs, x.dtype, ("slots", "capacity", x.shape[1]), x.device)
    if call.inputs.shape[1] < taps - 1:
        raise ValueError(f"inputs: a slot must hold at least {taps - 1} tokens, got {call.inputs.shape[1]}")
    _check_runs(call, x.device)
    if call.bias is not None:
        check_tensor("bias", call.bias, (x.dtype,), x.shape[1:], x.device)
    return x.new_empty(x.shape)


def _check_gates(call: GatedRecurrence) -> None:
    q = call.q
    tokens, heads, _ = call.v.shape
    by_channel = (q.shape[2],) if call.dt.dim() == 3 else ()
    check_tensor("dt", call.dt, (q.dtype,), (tokens, heads, *by_channel), q.device)
    check_tensor("a_log", call.a_log, FLOAT_DTYPES, (heads,), q.device)
    check_tensor("dt_bias", call.dt_bias, FLOAT_DTYPES, (heads, *by_channel), q.device)
    if call.beta is not None:
        check_tensor("beta", call.beta, (q.dtype,), (tokens, heads), q.device)
    elif by_channel:
        raise ValueError(f"dt: must be [tokens, heads] without beta, got shape {list(call.dt.shape)}")
    if call.skip is not None:
        check_tensor("skip", call.skip, FLOAT_DTYPES, (heads,), q.device)


@op(
    "(Tensor q, Tensor k, Tensor v, Tensor dt, Tensor a_log, Tensor dt_bias, Tensor(a!) states, Tensor(b!) log, "
    f"Tensor(c!) folded, {_RUNS}, Tensor? beta=None, Tensor? skip=None, bool settled=False) -> Tensor",
    record=GatedRecurrence,
)
def gated_recurrence(call: GatedRecurrence) -> Tensor:
    q = call.q
    check_tensor("q", q, activation_dtypes(q.device), ("tokens", "key heads", "key width"), q.device)
    check_tensor("k", call.k, (q.dtype,), q.shape, q.device)
    check_tensor("v", call.v, (q.dtype,), (q.shape[0], "heads", "value width"), q.device)
    _, key_heads, key_width = q.shape
    _, heads, value_width = call.v.shape
    if min(key_heads, key_width, heads, value_width) < 1 or heads % key_heads:
        raise ValueError(f"q: its heads must divide those of v, got {list(q.shape)} and {list(call.v.shape)}")
    if q.is_cuda and not kernel_takes_heads(key_width, value_width):
        raise ValueError(
            f"q: on CUDA its width must be a multiple of 4 up to {MAX_KEY_WIDTH}, and that of v even, "
            f"got {key_width} and {value_width}"
        )
    _check_gates(call)
    _check_state("states", call.states, torch.float32, ("slots", heads, value_width, key_width), q.device)
    row = log_width(key_width, value_width, call.dt.dim() == 3)
    _check_state("log", call.log, torch.float32, (call.states.shape[0], heads, "rows", row), q.device)
    _check_state("folded", call.folded, torch.int32, call.states.shape[:3], q.device)
    _check_runs(call, q.device)
    return q.new_empty(call.v.shape)


@op(
    "(Tensor x, Tensor gate, Tensor? weight=None, float eps=1e-06, str activation='silu', bool gate_first=False) "
    "-> Tensor",
    record=GatedNorm,
)
def gated_norm(call: GatedNorm) -> Tensor:
    x = call.x
    check_tensor("x", x, activation_dtypes(x.device), ("tokens", "groups", "width"), x.device)
    _check_columns("x", x)
    check_tensor("gate", call.gate, (x.dtype,), x.shape, x.device)
    if call.weight is not None:
        check_tensor("weight", call.weight, FLOAT_DTYPES, x.shape[1 if call.weight.dim() == 2 else 2 :], x.device)
    check_eps(call.eps)
    if call.activation not in GATES:
        raise ValueError(f"activation: must be one of {GATES}, got {call.activation!r}")
    return x.new_empty(x.shape)
