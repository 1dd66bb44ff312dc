"""The block drafter's tensors, named as in its checkpoints. `Drafter` makes the decoder's blocks of them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Linear, Module, RMSNorm
from torch.nn.functional import pad

from .config import DrafterConfig


class Attention(Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.q_proj = Linear(hidden, config.heads * config.head_dim, config.attention_bias)
        self.k_proj = Linear(hidden, config.key_value_heads * config.head_dim, config.attention_bias)
        self.v_proj = Linear(hidden, config.key_value_heads * config.head_dim, config.attention_bias)
        self.o_proj = Linear(config.heads * config.head_dim, hidden, config.attention_bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)


class Mlp(Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=False)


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
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.mlp = Mlp(config)
        self.attention_conv = Convolution(config.hidden_size, *config.conv) if config.conv else None
        self.mlp_conv = Convolution(config.hidden_size, *config.conv) if config.conv else None
