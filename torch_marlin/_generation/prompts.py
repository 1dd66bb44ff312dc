"""The prompts of a call, in whatever form they come."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Prompts:
    """On the CPU."""

    given: Tensor  # [B, T], as they are returned
    rows: list[Tensor]  # without their padding
    table_rows: int  # of the model's embedding

    @property
    def lengths(self) -> list[int]:
        return [len(row) for row in self.rows]

    @staticmethod
    def read(input_ids: Any, mask: Any, pad: int, masks_pad: bool, table_rows: int) -> "Prompts":
        """masks_pad: whether, in a tensor without a mask, the padding token is padding."""
        if isinstance(input_ids, Mapping):
            if others := sorted(set(input_ids) - {"input_ids", "attention_mask", "token_type_ids"}):
                raise ValueError(f"input_ids: must hold only text, as input_ids and attention_mask, got {others}")
            input_ids, mask = input_ids.get("input_ids"), input_ids.get("attention_mask") if mask is None else mask
        if hasattr(input_ids, "shape"):
            given = _integers(input_ids)
            if given.dim() != 2:
                raise ValueError(f"input_ids: must be integers [batch, tokens], got shape {list(given.shape)}")
            if mask is None and masks_pad:
                mask = (given != pad) | (given == pad).all(1, keepdim=True)
            rows = list(given)
        else:
            rows = [_integers(row) for row in input_ids] if isinstance(input_ids, list | tuple) else []
            if not rows or any(row.dim() != 1 for row in rows):
                raise ValueError(f"input_ids: must be a tensor, or lists of ids, got {input_ids!r:.80}")
            given = pad_sequence(rows, True, pad, "left")
        if mask is not None:
            rows = _without_padding(rows, mask)
        for index, row in enumerate(rows):
            if not len(row) or row.min() < 0 or row.max() >= table_rows:
                raise ValueError(
                    f"input_ids: prompt {index} must have tokens, all in 0..{table_rows - 1}, got {row.tolist()!r:.80}"
                )
        return Prompts(given, rows, table_rows)


def _integers(values: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"input_ids: must be a tensor, or lists of ids, got {values!r:.80}") from None
    if tensor.numel() and tensor.is_floating_point():
        raise ValueError(f"input_ids: must be integers [batch, tokens], got {tensor.dtype} {list(tensor.shape)}")
    return tensor.long()


def _without_padding(rows: list[Tensor], mask: Any) -> list[Tensor]:
    masks = [torch.as_tensor(each, device="cpu") for each in (mask.cpu() if isinstance(mask, Tensor) else mask)]
    wanted, got = ([list(each.shape) for each in some] for some in (rows, masks))
    if wanted != got:
        raise ValueError(f"attention_mask: its rows must have the shapes {wanted!r:.80} of input_ids', got {got!r:.80}")
    return [row if real.all() else row[real != 0] for row, real in zip(rows, masks, strict=True)]
