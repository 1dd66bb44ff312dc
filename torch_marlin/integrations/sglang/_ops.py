"""Our ops in place of SGLang's, for the calls in which both give the same results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import torch_marlin as tm

from ._hooks import wrap

_GROUP_SIZES = (16, 32, 64, 128, 256)
_EPS = 1e-10  # the only one that SGLang's kernel takes
_MOST_CANDIDATES = 64


def _group_quant(
    theirs: Callable[..., tuple[Tensor, Tensor]],
    x: Tensor,
    group_size: int,
    eps: float = _EPS,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    *,
    output_q: Tensor | None = None,
    output_s: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Scaling by a power of two is exact. Other scales, and a fused SiLU, round differently in SGLang's kernel."""
    is_exact = scale_ue8m0 and not fuse_silu_and_mul and eps == _EPS and x.dtype in (torch.bfloat16, torch.float16)
    has_layout = group_size in _GROUP_SIZES and x.dim() > 1 and (scale_tma_aligned or not column_major_scales)
    if is_exact and has_layout and all(each is None for each in (masked_m, output_q, output_s)):
        layout = "packed" if column_major_scales else "row"
        return tm.ops.per_token_group_quant(x, group_size, scale_layout=layout, ue8m0=True)
    options = (eps, column_major_scales, scale_tma_aligned, scale_ue8m0, fuse_silu_and_mul, masked_m)
    return theirs(x, group_size, *options, output_q=output_q, output_s=output_s)


def _selector_walk(
    theirs: Callable[..., tuple[Tensor, Tensor]],
    *,
    candidate_ids: Tensor,
    scores: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
) -> tuple[Tensor, Tensor]:
    walk = tm.ops.selector_walk if candidate_ids.shape[-1] <= _MOST_CANDIDATES else theirs
    tokens, probs = walk(
        candidate_ids=candidate_ids,
        scores=scores,
        uniforms=uniforms,
        temperatures=temperatures,
        greedy_mask=greedy_mask,
    )
    return tokens.long(), probs


_HOOKS: dict[str, tuple[str, Callable[..., Any]]] = {
    "group_quant": ("sglang.kernels.ops.quantization.fp8_kernel.sglang_per_token_group_quant_fp8", _group_quant),
    "selector_walk": ("sglang.kernels.ops.speculative.dflash.selector_walk_triton", _selector_walk),
}


def replace_ops(names: Sequence[str]) -> None:
    for name in names:
        if name not in _HOOKS:
            raise ValueError(f"each name must be one of {list(_HOOKS)}, got {name!r}")
        wrap(*_HOOKS[name])
