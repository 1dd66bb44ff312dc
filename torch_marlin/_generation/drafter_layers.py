"""The block drafter's layers, named as in its checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, RMSNorm
from torch.nn.functional import pad, silu

from .._attention import Heads, LayerCache, Place, Rotation
from .drafter_config import DrafterConfig
from .products import normalize, project, project_three


class Attention(Module):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        self.head_dim, self.eps, self.value_scale = config.head_dim, config.rms_norm_eps, config.attention_value_scale
        self.causal = config.windows[index] is not None if config.is_causal is None else config.is_causal
        hidden, bias = config.hidden_size, config.attention_bias
        self.q_proj = Linear(hidden, config.heads * self.head_dim, bias)
        self.k_proj = Linear(hidden, config.key_value_heads * self.head_dim, bias)
        self.v_proj = Linear(hidden, config.key_value_heads * self.head_dim, bias)
        self.o_proj = Linear(config.heads * self.head_dim, hidden, bias)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps)

    def _split(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.head_dim))

    def _heads(self, rotation: Rotation) -> Heads:
        return Heads(*rotation, self.q_norm.weight, self.k_norm.weight, self.eps)

    def store(self, context: Tensor, rotation: Rotation, cache: LayerCache, place: Place) -> None:
        k, v = (self._split(project(linear, context)) for linear in (self.k_proj, self.v_proj))
        cache.store(k[:, :, :0], k, v, place, self._heads(rotation))

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        cache: LayerCache,
        positions: Tensor,
        norm: Any = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        q, k, v = map(self._split, project_three((self.q_proj, self.k_proj, self.v_proj), x, norm))
        attended = cache.decode(q, k, v, positions, self._heads(rotation), self.causal).flatten(2)
        attended = attended if self.value_scale == 1 else attended * self.value_scale
        return project(self.o_proj, attended, residual=residual)


class Mlp(Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        inner = silu(project(self.gate_proj, x, norm)) * project(self.up_proj, x, norm)
        return project(self.down_proj, inner, residual=residual)


class Convolution(Module):
    """DFlash2's causal convolutions over the block's rows, before and after a sublayer, with kernels from its input."""

    def __init__(self, hidden_size: int, kernel_size: int, group_size: int) -> None:
        super().__init__()
        self.kernel_size, self.group_size = kernel_size, group_size
        self.base_kernel = torch.nn.Parameter(pad(torch.ones(2, 1, hidden_size), (0, 0, 0, kernel_size - 1)))
        self.kernel_projection = Linear(hidden_size, 2 * kernel_size * hidden_size // group_size, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        changes = self.kernel_projection(x).unflatten(-1, (2, self.kernel_size, -1))
        kernels = self.base_kernel + changes.repeat_interleave(self.group_size, -1)

        def convolve(rows: Tensor, which: int) -> Tensor:
            earlier = [pad(rows, (0, 0, lag, 0))[:, : rows.shape[1]] for lag in range(self.kernel_size)]
            return (kernels[:, :, which] * torch.stack(earlier, 2)).sum(2)

        return convolve(sublayer(convolve(x, 0)), 1)


class DrafterLayer(Module):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, index)
        self.mlp = Mlp(config)
        self.attention_conv = Convolution(config.hidden_size, *config.conv) if config.conv else None
        self.mlp_conv = Convolution(config.hidden_size, *config.conv) if config.conv else None

    def forward(self, x: Tensor, rotation: Rotation, cache: LayerCache, positions: Tensor) -> Tensor:
        attention = partial(self.self_attn, rotation=rotation, cache=cache, positions=positions)
        sublayers: tuple[tuple[Any, RMSNorm, Convolution | None], ...] = (
            (attention, self.input_layernorm, self.attention_conv),
            (self.mlp, self.post_attention_layernorm, self.mlp_conv),
        )
        for sublayer, norm, conv in sublayers:
            x = sublayer(x, norm=norm, residual=x) if conv is None else x + conv(normalize(norm, x), sublayer)
        return x
