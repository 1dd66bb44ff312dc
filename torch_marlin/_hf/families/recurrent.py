"""The recurrent mixers: gated delta-nets, Kimi's delta attention and Mamba-2."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._decoder.products import Product, Projection, plain_floats, project
from ..._decoder.recurrent import Convolution, OutputNorm, Projected, Recurrent
from ...meta.recurrent import MAX_TAPS
from .parts import Parts, eps_of, require, require_children

_DELTA_NET = {"conv1d", "norm", "out_proj"}
_SPLIT = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
_JOINED = ("in_proj_qkvz", "in_proj_ba")
_LINEAR_RANGE = 2.0**30  # softplus(x * this) / this is x to within 1e-9, for x >= 0


def convolution(module: Any, parts: Parts, silu: bool = True, rounds: bool = False) -> Convolution:
    """rounds: a weight in another dtype is brought into the model's."""
    require(type(module) is torch.nn.Conv1d, f"its convolution is a {type(module).__name__}")
    require(2 <= module.weight.shape[2] <= MAX_TAPS, f"its convolution has {module.weight.shape[2]} taps")
    weight = module.weight.flatten(1)
    if weight.dtype != parts.dtype:
        require(rounds and module.bias is None, f"its convolution is in {weight.dtype}")
        weight = parts.prepared(weight.shape, weight.device, partial(module.weight.flatten, 1))
    return Convolution(weight, module.bias, silu)


def _by_key_head(module: Any, qkvz: Tensor, ba: Tensor) -> Projected:
    """Qwen3-Next keeps each key head's columns together."""
    values = module.value_dim // module.num_k_heads
    widths = (module.head_k_dim, module.head_k_dim, values, values)
    q, k, v, z = qkvz.unflatten(1, (module.num_k_heads, -1)).split(widths, 2)
    b, a = ba.unflatten(1, (module.num_k_heads, 2, -1)).unbind(2)
    return Projected(torch.cat([each.flatten(1) for each in (q, k, v)], 1), z, a.flatten(1), b.flatten(1))


def _with_gates_together(mixed: Tensor, gate: Tensor, dt_and_beta: Tensor) -> Projected:
    return Projected(mixed, gate, *dt_and_beta.chunk(2, 1))


def _join_gates(mixer: Recurrent, parts: Parts) -> None:
    """The last two of its four projections are so narrow that a copy costs nothing, and three are one launch."""
    dt, beta = (plain_floats(each, parts.dtype) for each in mixer.projections[2:])
    if dt is not None and beta is not None:
        both = parts.prepared((2 * len(dt), dt.shape[1]), dt.device, partial(torch.cat, (dt, beta)))
        mixer.projections = (*mixer.projections[:2], Product(both))
        mixer.arrange = _with_gates_together


def delta_net(module: Any, norm: Any, parts: Parts) -> Recurrent:
    names = _JOINED if _JOINED[0] in module._modules else _SPLIT
    require_children(module, {*_DELTA_NET, *names, *module._modules.keys() & {"act"}}, "its delta-net has")
    mixer = Recurrent(
        index=parts.next_state(),
        norm=parts.norm(norm),
        projections=tuple(parts.projection(module._modules[name]) for name in names),
        arrange=partial(_by_key_head, module) if names == _JOINED else Projected,
        convolution=convolution(module.conv1d, parts),
        key_width=module.head_k_dim,
        value_width=module.head_v_dim,
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        output_norm=OutputNorm(module.norm.weight, eps_of(module.norm), getattr(module.norm, "activation", "silu")),
        out=parts.projection(module.out_proj),
    )
    if names == _SPLIT:
        _join_gates(mixer, parts)
    return mixer


def _through_low_ranks(inner: tuple[Projection, ...], *projected: Tensor) -> Projected:
    q, k, v, forget, gate, beta = projected
    dt = project(inner[0], forget).unflatten(1, (beta.shape[1], -1))
    return Projected(torch.cat((q, k, v), 1), project(inner[1], gate), dt, beta)


def kimi_delta(module: Any, norm: Any, parts: Parts) -> Recurrent:
    """The delta-net with a decay for each key channel."""
    forget = module.forget_gate
    known = {"conv1d", "forget_gate", "o_norm", *(f"{name}_proj" for name in ("q", "k", "v", "b", "g_a", "g_b", "o"))}
    require_children(module, known, "its delta attention has")
    require_children(forget, {"f_a_proj", "f_b_proj"}, "its forget gate has")
    first = (module.q_proj, module.k_proj, module.v_proj, forget.f_a_proj, module.g_a_proj, module.b_proj)
    inner = (parts.projection(forget.f_b_proj), parts.projection(module.g_b_proj))
    return Recurrent(
        index=parts.next_state(),
        norm=parts.norm(norm),
        projections=tuple(map(parts.projection, first)),
        arrange=partial(_through_low_ranks, inner),
        convolution=convolution(module.conv1d, parts),
        key_width=module.head_dim,
        value_width=module.head_dim,
        a_log=forget.A_log.flatten(),
        dt_bias=forget.dt_bias.view(module.num_heads, -1),
        output_norm=OutputNorm(module.o_norm.weight, eps_of(module.o_norm), "sigmoid"),
        out=parts.projection(module.o_proj),
        inner_projections=inner,
    )


def _at_full_rank(*projected: Tensor) -> Projected:
    q, k, v, forget, gate, beta = projected
    return Projected(torch.cat((q, k, v), 1), gate, forget.unflatten(1, (beta.shape[1], -1)), beta)


def _with_bounded_decay(rates: Tensor, shifts: Tensor, *projected: Tensor) -> Projected:
    """The op takes the softplus of dt, so the sigmoid goes in where that is linear, and `a_log` scales it back."""
    mixed, gate, forget, beta = _at_full_rank(*projected)
    dt = torch.addcmul(shifts, forget, rates).sigmoid() * _LINEAR_RANGE
    return Projected(mixed, gate, dt.to(forget.dtype), beta)


def _bound_decay(mixer: Recurrent, lower_bound: float, parts: Parts) -> None:
    """Makes the log of its decay lower_bound * sigmoid(exp(a_log) * (dt + dt_bias))."""
    require(parts.dtype != torch.float16, "its bounded decay needs more range than float16 has")
    require(lower_bound < 0, f"its decay has the lower bound {lower_bound}")
    a_log = mixer.a_log
    dt_bias = mixer.dt_bias
    prepared = partial(parts.prepared, device=a_log.device, dtype=torch.float32)
    rates = prepared((len(a_log), 1), derive=lambda: a_log.float().exp()[:, None])
    shifts = prepared(dt_bias.shape, derive=lambda: rates * dt_bias)
    mixer.arrange = partial(_with_bounded_decay, rates, shifts)
    level = math.log(-lower_bound / _LINEAR_RANGE)
    mixer.a_log = prepared(a_log.shape, derive=partial(torch.full_like, a_log, level, dtype=torch.float32))
    mixer.dt_bias = prepared(dt_bias.shape, derive=partial(torch.zeros_like, dt_bias))


def bailing_delta(module: Any, norm: Any, parts: Parts) -> Recurrent:
    """Kimi's, with gates of full rank, and perhaps with a bound on the decay."""
    forget = module.forget_gate
    known = {"conv1d", "forget_gate", "o_norm", *(f"{name}_proj" for name in "qkvbgo")}
    require_children(module, known, "its delta attention has")
    require_children(forget, {"f_proj"}, "its forget gate has")
    first = (module.q_proj, module.k_proj, module.v_proj, forget.f_proj, module.g_proj, module.b_proj)
    mixer = Recurrent(
        index=parts.next_state(),
        norm=parts.norm(norm),
        projections=tuple(map(parts.projection, first)),
        arrange=_at_full_rank,
        convolution=convolution(module.conv1d, parts, rounds=True),
        key_width=module.head_dim,
        value_width=module.head_dim,
        a_log=forget.A_log,
        dt_bias=forget.dt_bias.view(module.num_heads, -1),
        output_norm=OutputNorm(module.o_norm.weight, eps_of(module.o_norm), "sigmoid"),
        out=parts.projection(module.o_proj),
    )
    if forget.safe_gate:
        _bound_decay(mixer, forget.lower_bound, parts)
    return mixer


def _mamba_columns(module: Any, projected: Tensor) -> Projected:
    gate, mixed, dt = projected.split((module.intermediate_size, module.conv_dim, module.num_heads), 1)
    return Projected(mixed, gate, dt)


def mamba(module: Any, norm: Any, parts: Parts, scale: float = 1.0) -> Recurrent:
    require_children(module, {"act", "conv1d", "in_proj", "norm", "out_proj"}, "its Mamba layer has")
    # transformers 5.17 holds Nemotron's to `time_step_min`, though only in a prompt.
    unlimited = {(0, math.inf), (getattr(parts.config, "time_step_min", 0), math.inf)}
    for owner, allowed in ((parts.config, {(0, math.inf)}), (module, unlimited)):
        limits = getattr(owner, "time_step_limit", None) or (0, math.inf)
        require(tuple(limits) in allowed, f"its time steps are held to {limits}")
    group_size = getattr(module.norm, "group_size", None) or module.intermediate_size
    return Recurrent(
        index=parts.next_state(),
        norm=parts.norm(norm),
        projections=(parts.projection(module.in_proj),),
        arrange=partial(_mamba_columns, module),
        convolution=convolution(module.conv1d, parts),
        key_width=module.ssm_state_size,
        value_width=module.head_dim,
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        output_norm=OutputNorm(module.norm.weight.view(-1, group_size), eps_of(module.norm), gate_first=True),
        out=parts.projection(module.out_proj),
        skip=module.D,
        scale=scale,
    )
