"""Typed functions over `torch.ops.marlin.*`.

Activations are float16 or bfloat16 on CUDA devices; the CPU also takes float32. Sums are float32.
No op waits for the device, the same call gives the same bits, and no argument changes but a cache or a capture buffer.
"""

from .. import _library  # noqa: F401  (registers the ops)
from ._checksum import checksum
from ._decoder import decode_attention, fused_linear, fused_qkv, fused_router, prepare_attention, rms_norm
from ._layers import decode_layers
from ._mlp import fused_gate_up, shared_moe
from ._moe import fused_moe, low_rank_moe, marlin_gemm, moe_align_block_size, moe_wna16_marlin_gemm, topk_route
from ._pages import attend_latents, attend_pages, paged_attention, store_latents, store_pages
from ._quantization import per_token_group_quant
from ._recurrent import causal_conv, gated_norm, gated_recurrence
from ._screening import screened_linear
from ._speculative import (
    capture_hidden,
    commit_tokens,
    lookup_drafts,
    markov_walk,
    schedule_verify_lens,
    selector_walk,
    topk_lse,
    verify_greedy,
    verify_sampling,
)

__all__ = [
    "attend_latents",
    "attend_pages",
    "capture_hidden",
    "causal_conv",
    "checksum",
    "commit_tokens",
    "decode_attention",
    "decode_layers",
    "fused_gate_up",
    "fused_linear",
    "fused_moe",
    "fused_qkv",
    "fused_router",
    "gated_norm",
    "gated_recurrence",
    "lookup_drafts",
    "low_rank_moe",
    "markov_walk",
    "marlin_gemm",
    "moe_align_block_size",
    "moe_wna16_marlin_gemm",
    "paged_attention",
    "per_token_group_quant",
    "prepare_attention",
    "rms_norm",
    "schedule_verify_lens",
    "screened_linear",
    "selector_walk",
    "shared_moe",
    "store_latents",
    "store_pages",
    "topk_lse",
    "topk_route",
    "verify_greedy",
    "verify_sampling",
]
