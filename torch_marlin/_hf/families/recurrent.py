"""The recurrent mixers: gated delta-nets, Kimi's delta attention and Mamba-2."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._decoder.products import Projection, project
from ..._decoder.recurrent import Convolution, OutputNorm, Projected, Recurrent
from ...meta.recurrent import MAX_TAPS
from .parts import Parts, eps_of, require, require_children

_DELTA_NET = {"conv1d", "norm", "out_proj"}
_SPLIT = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
_JOINED = ("in_proj_qkvz", "in_proj_ba")


def convolution(module: Any, parts: Parts, silu: bool = True) -> Convolution:
    require(type(module) is torch.nn.Conv1d, f"its convolution is a {type(module).__name__}")
    require(module.weight.dtype == parts.dtype, f"its convolution is in {module.weight.dtype}")
    require(2 <= module.weight.shape[2] <= MAX_TAPS, f"its convolution has {module.weight.shape[2]} taps")
    return Convolution(module.weight.flatten(1), module.bias, silu)


def _by_key_head(module: Any, qkvz: Tensor, ba: Tensor) -> Projected:
    """Qwen3-Next keeps each key head's columns together."""
    values = module.value_dim // module.num_k_heads
    widths = (module.head_k_dim, module.head_k_dim, values, values)
    q, k, v, z = qkvz.unflatten(1, (module.num_k_heads, -1)).split(widths, 2)
    b, a = ba.unflatten(1, (module.num_k_heads, 2, -1)).unbind(2)
    return Projected(torch.cat([each.flatten(1) for each in (q, k, v)], 1), z, a.flatten(1), b.flatten(1))


def delta_net(module: Any, norm: Any, parts: Parts) -> Recurrent:
    names = _JOINED if _JOINED[0] in module._modules else _SPLIT
    require_children(module, {*_DELTA_NET, *names, *module._modules.keys() & {"act"}}, "its delta-net has")
    return Recurrent(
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
