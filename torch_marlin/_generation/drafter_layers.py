"""The block drafter's layers, named as in its checkpoints."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Linear, Module, RMSNorm
from torch.nn.functional import pad, silu

from .attention import PositionCache, attend
from .drafter_config import DrafterConfig

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [B, 1, tokens, head_dim]


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    first, second = heads.chunk(2, -1)
    return (heads * rotation[0] + torch.cat((-second, first), -1) * rotation[1]).to(heads.dtype)


class Attention(Module):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        self.index, self.head_dim = index, config.head_dim
        hidden, bias = config.hidden_size, config.attention_bias
        self.q_proj = Linear(hidden, config.heads * self.head_dim, bias)
        self.k_proj = Linear(hidden, config.key_value_heads * self.head_dim, bias)
        self.v_proj = Linear(hidden, config.key_value_heads * self.head_dim, bias)
        self.o_proj = Linear(config.heads * self.head_dim, hidden, bias)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps)

    def _heads(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def store(self, x: Tensor, rotation: Rotation, cache: PositionCache) -> tuple[Tensor, ...]:
        keys = _rotate(self.k_norm(self._heads(self.k_proj(x))), rotation)
        return cache.update(keys, self._heads(self.v_proj(x)), self.index)

    def forward(self, x: Tensor, rotation: Rotation, cache: PositionCache, mask: Tensor) -> Tensor:
        keys, values = self.store(x, rotation, cache)
        queries = _rotate(self.q_norm(self._heads(self.q_proj(x))), rotation)
        return self.o_proj(attend(queries, keys, values, mask, None).flatten(2))


class Mlp(Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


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

    def forward(self, x: Tensor, rotation: Rotation, cache: PositionCache, mask: Tensor) -> Tensor:
        def attention(rows: Tensor) -> Tensor:
            return self.self_attn(rows, rotation, cache, mask)

        rows = self.input_layernorm(x)
        x = x + (attention(rows) if self.attention_conv is None else self.attention_conv(rows, attention))
        rows = self.post_attention_layernorm(x)
        return x + (self.mlp(rows) if self.mlp_conv is None else self.mlp_conv(rows, self.mlp))
