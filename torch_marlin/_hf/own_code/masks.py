"""The mask of prompts that cannot run in parts. Attention builds it for a block of queries at a time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .parts import LEAST_BLOCK_TOKENS, block_tokens


class MaskByRows(Tensor):
    """bool [requests, 1, queries, keys]. Any op on it builds it whole, so a model may also use it as a plain one."""

    rows: Callable[[int, int], Tensor]  # from the first query and their count
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda mask: mask.whole, (args, kwargs or {}))
        return op(*args, **kwargs)

    @cached_property
    def whole(self) -> Tensor:
        return self.rows(0, self.shape[2])


def _is_plainly_causal(q_offset: Any, kv_length: int, options: dict[str, Any]) -> bool:
    if not options.get("allow_is_causal_skip", True) or q_offset != 0 or options.get("kv_offset"):
        return False
    window = options.get("local_size")
    padding = options.get("attention_mask")
    return (window is None or kv_length < window) and (padding is None or bool(padding.all()))


def sdpa_mask(batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, **options: Any) -> Tensor | None:
    """As transformers' own, it gives None where SDPA's causal flag does the same."""
    # torch 2.11 cannot compile an import from the top of transformers.
    from transformers.masking_utils import sdpa_mask as plain_mask

    if q_length <= LEAST_BLOCK_TOKENS or q_length <= block_tokens(batch_size):
        return plain_mask(batch_size, q_length, kv_length, q_offset, **options)
    if _is_plainly_causal(q_offset, kv_length, options):
        return None
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    shape = (batch_size, 1, q_length, kv_length)
    mask = Tensor._make_wrapper_subclass(MaskByRows, shape, dtype=torch.bool, device=options.get("device", "cpu"))
    mask.rows = lambda first, count: plain_mask(batch_size, count, kv_length, q_offset + first, **options)
    return mask
