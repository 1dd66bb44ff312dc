"""Layers that keep a state of fixed size for each request."""

import torch
from torch import Tensor


def causal_conv(
    x: Tensor,
    weight: Tensor,
    inputs: Tensor,
    slots: Tensor,
    positions: Tensor,
    ends: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = False,
    settled: bool = False,
) -> Tensor:
    """A short convolution of each channel over a request's tokens, for runs of tokens of any requests.

    x: [T, channels]. weight: [channels, taps], with the newest token's tap last. bias: [channels].
    inputs: [slots, capacity, channels], in which each request keeps its last inputs. A later run may start up to
        capacity - taps + 1 positions before the end of the last one, which takes those tokens back.
    slots, positions, ends: int64 [runs]. Run r is the tokens from ends[r - 1] to ends[r], of the request in slots[r],
        from positions[r] on. No two runs have one slot. Position 0 starts a slot anew. A run at a negative position,
        and tokens after the last run, are padding and get 0. A run whose slot does not exist gets NaN.
        The ends lie in 0..T and do not decrease. The CPU refuses others. CUDA cannot: it cuts an end to that range,
        and after one that decreases, the results and the state of the call's runs are undefined.
    settled: as in `fused_linear`, for the weights and those three.
    """
    return torch.ops.marlin.causal_conv.default(x, weight, inputs, slots, positions, ends, bias, silu, settled)


def gated_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    log: Tensor,
    folded: Tensor,
    slots: Tensor,
    positions: Tensor,
    ends: Tensor,
    *,
    beta: Tensor | None = None,
    skip: Tensor | None = None,
    settled: bool = False,
) -> Tensor:
    """The gated delta rule, or without `beta` Mamba-2's scan, for runs as in `causal_conv`. Returns v's shape.

    For each token and head, with step = softplus(dt + dt_bias) and a state S [V, K] in float32:

        S *= exp(-exp(a_log) * step)
        d = sigmoid(beta) * (v - S k), or without `beta`, d = step * v
        S += d k^T
        out = S q + skip * v

    With `beta`, q and k are first scaled to length 1, and q then by K^-0.5.

    q, k: [T, key heads, K]. v: [T, heads, V]. beta: [T, heads]. a_log, skip: [heads].
    dt, dt_bias: [T, heads] and [heads]; or, for a decay of each key channel as in KDA, [T, heads, K] and [heads, K].
    states, log, folded: float32 [slots, heads, V, K], float32 [slots, heads, rows, K + V + the decays of a head], and
        int32 [slots, heads, V]. A run of up to rows / 2 tokens only goes to the log, so the next run may start anywhere
        within it, which takes the rest back. After a longer run, the next must start at its end.
    settled: as in `fused_linear`, for the state and the runs.
    """
    state = (states, log, folded)
    return torch.ops.marlin.gated_recurrence.default(
        q, k, v, dt, a_log, dt_bias, *state, slots, positions, ends, beta, skip, settled
    )


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    gate_first: bool = False,
) -> Tensor:
    """rms_norm(x) * activation(gate), or with `gate_first` rms_norm(x * activation(gate)), over each group.

    x, gate: [T, groups, width]. weight: [width] or [groups, width]; without one there is no norm.
    activation: "silu" or "sigmoid".
    """
    return torch.ops.marlin.gated_norm.default(x, gate, weight, eps, activation, gate_first)
