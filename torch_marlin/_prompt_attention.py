"""Attention of long prompts on keys that lie side by side, through PyTorch's cuDNN and FlashAttention kernels."""

import torch
from torch import Tensor

from ._cpu.attention import attend_causally

MAX_PROMPT_WIDTH = 256  # FlashAttention's
# cuDNN is up to twice as fast as FlashAttention on Hopper, but plans for some 60 ms at each new shape.
_LEAST_CUDNN_LENGTH = 512
_LEAST_CUDNN_TOKENS = 4096


def is_long(requests: int, length: int) -> bool:
    return length >= _LEAST_CUDNN_LENGTH and requests * length >= _LEAST_CUDNN_TOKENS


def attend_prompt(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """Causal attention of q [B, T, heads, width], which are the last T of k and v [B, keys, key heads, width]."""
    requests, tokens, heads, width = q.shape
    keys = k.shape[1]
    if scale is None:
        scale = width**-0.5
    if window is not None and window >= keys:
        window = None
    if q.is_cpu:
        return torch.stack([attend_causally(*each, window or keys, scale, sinks) for each in zip(q, k, v, strict=True)])
    if window is None and tokens == keys and _cudnn_pays(q, k, v):
        out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *(each.transpose(1, 2) for each in (q, k, v)), None, sinks is not None, is_causal=True, scale=scale
        )[:2]
        out = out.transpose(1, 2)
    else:
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        out, lse = torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, tokens, keys, 0.0, True, False, scale=scale, **sides
        )[:2]
    if sinks is None:
        return out
    share_of_keys = (lse.reshape(requests, heads, tokens).mT - sinks).sigmoid()
    return out.mul_(share_of_keys.to(out.dtype, memory_format=torch.contiguous_format)[..., None])


def _cudnn_pays(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not is_long(q.shape[0], q.shape[1]):
        return False
    if torch.compiler.is_compiling() or torch.cuda.get_device_capability(q.device) < (9, 0):
        return False
    params = torch.backends.cuda.SDPAParams(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, 0, True, True
    )
    return torch.backends.cuda.can_use_cudnn_attention(params)
