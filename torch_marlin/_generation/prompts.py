"""The prompts of a call, in whatever form they come."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_TEXT = ("input_ids", "attention_mask", "token_type_ids")
_ONLY_BESIDE_IMAGES = ("mm_token_type_ids", "moe_mm_token_type_ids")


@dataclass(frozen=True)
class Prompts:
    """On the CPU."""

    given: Tensor  # [B, T], as they are returned
    mask: Tensor  # bool [B, T], False at padding
    others: dict[str, Any]  # the rest of a processor's output, such as images

    @property
    def rows(self) -> list[list[int]]:
        """Without their padding."""
        if self.mask.all():
            return self.given.tolist()
        return [row.tolist() for row in self.given[self.mask].split(self.mask.sum(1).tolist())]

    @staticmethod
    def read(input_ids: Any, mask: Any, pad: int, masks_pad: bool, table_rows: int) -> "Prompts":
        """masks_pad: whether, in a tensor without a mask, the padding token is padding."""
        others: dict[str, Any] = {}
        if isinstance(input_ids, Mapping):
            others = {name: value for name, value in input_ids.items() if name not in _TEXT and value is not None}
            if others.keys() <= set(_ONLY_BESIDE_IMAGES):
                others = {}
            others = {name: _as_model_takes(name, value) for name, value in others.items()}
            if mask is None:
                mask = input_ids.get("attention_mask")
            input_ids = input_ids.get("input_ids")
        if hasattr(input_ids, "shape"):
            given = _integers(input_ids)
            if given.dim() != 2 or not len(given):
                raise ValueError(f"input_ids: must be integers [batch, tokens], got shape {list(given.shape)}")
            rows = list(given)
            is_real = torch.ones_like(given, dtype=torch.bool)
            if mask is None and masks_pad:
                is_real = (given != pad) | (given == pad).all(1, keepdim=True)
        else:
            rows = [_integers(row) for row in input_ids] if isinstance(input_ids, list | tuple) else []
            if not rows or any(row.dim() != 1 for row in rows):
                raise ValueError(f"input_ids: must be a tensor, or lists of ids, got {input_ids!r:.80}")
            given = pad_sequence(rows, True, pad, "left")
            lengths = torch.tensor([len(row) for row in rows], device="cpu")
            is_real = torch.arange(given.shape[1], 0, -1, device="cpu") <= lengths[:, None]
        if mask is not None:
            is_real = _read_mask(mask, rows)
        is_bad = ~is_real.any(1) | (is_real & ((given < 0) | (given >= table_rows))).any(1)
        if is_bad.any():
            index = int(is_bad.int().argmax())
            got = given[index, is_real[index]].tolist()
            raise ValueError(f"input_ids: prompt {index} must have tokens, all in 0..{table_rows - 1}, got {got!r:.80}")
        return Prompts(given, is_real, others)


def _as_model_takes(name: str, value: Any) -> Any:
    """A processor gives lists and arrays unless it is asked for tensors."""
    if name in _ONLY_BESIDE_IMAGES and isinstance(value, list | tuple):
        return pad_sequence([_integers(row) for row in value], True, 0, "left")
    if hasattr(value, "__array__") and not isinstance(value, Tensor):
        return torch.as_tensor(value, device="cpu")
    return value


def _integers(values: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"input_ids: must be a tensor, or lists of ids, got {values!r:.80}") from None
    if tensor.numel() and tensor.is_floating_point():
        raise ValueError(f"input_ids: must be integers [batch, tokens], got {tensor.dtype} {list(tensor.shape)}")
    return tensor.long()


def _read_mask(mask: Any, rows: list[Tensor]) -> Tensor:
    masks = [torch.as_tensor(each, device="cpu") for each in (mask.cpu() if isinstance(mask, Tensor) else mask)]
    wanted, got = ([list(each.shape) for each in some] for some in (rows, masks))
    if wanted != got:
        raise ValueError(f"attention_mask: its rows must have the shapes {wanted!r:.80} of input_ids', got {got!r:.80}")
    return pad_sequence([each != 0 for each in masks], True, False, "left")
