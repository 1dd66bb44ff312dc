"""A drafter's tensors, named as in its checkpoints. Its description makes the decoder's blocks of them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Linear, Module, RMSNorm
from torch.nn.functional import pad

from .config import AttentionShape, DrafterConfig


class Attention(Module):
    def __init__(self, inputs: int, hidden: int, shape: AttentionShape, eps: float) -> None:
        super().__init__()
        self.q_proj = Linear(inputs, shape.heads * shape.width, shape.has_bias)
        self.k_proj = Linear(inputs, shape.key_heads * shape.width, shape.has_bias)
        self.v_proj = Linear(inputs, shape.key_heads * shape.width, shape.has_bias)
        self.o_proj = Linear(shape.heads * shape.width, hidden, shape.has_bias)
        self.q_norm = RMSNorm(shape.width, eps) if shape.has_norms else None
        self.k_norm = RMSNorm(shape.width, eps) if shape.has_norms else None
        self.attention_sink_bias = torch.nn.Parameter(torch.zeros(shape.heads)) if shape.has_sinks else None

    def norm_weights(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        return (None, None) if self.q_norm is None or self.k_norm is None else (self.q_norm.weight, self.k_norm.weight)


class Mlp(Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, inner, bias=False)
        self.up_proj = Linear(hidden, inner, bias=False)
        self.down_proj = Linear(inner, hidden, bias=False)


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
        self.self_attn = Attention(config.hidden_size, config.hidden_size, config.attention, config.rms_norm_eps)
        self.mlp = Mlp(config.hidden_size, config.intermediate_size)
        self.attention_conv = Convolution(config.hidden_size, *config.conv) if config.conv else None
        self.mlp_conv = Convolution(config.hidden_size, *config.conv) if config.conv else None
