"""RoPE's angles, from the model's own rotary module."""

import copy
from typing import Any

import torch
from torch import Tensor


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]


def has_dynamic_rope(config: Any) -> bool:
    return any("dynamic" in each.get("rope_type", "") for each in _rope_settings(config))


def fixed_rope_length(config: Any) -> int | None:
    """The length past which dynamic RoPE or LongRoPE changes its frequencies."""
    long = [each for each in _rope_settings(config) if each.get("rope_type") == "longrope"]
    lengths = [each["original_max_position_embeddings"] for each in long]
    if has_dynamic_rope(config):
        lengths.append(config.max_position_embeddings)
    return min(lengths, default=None)


def position_limit(config: Any) -> int | None:
    """The longest text that the model is made for. YaRN extends that, also where the config does not say so."""
    limit = getattr(config, "max_position_embeddings", None)
    if has_dynamic_rope(config) or limit is None or limit <= 0:
        return None
    for rope in _rope_settings(config):
        if rope.get("rope_type") in ("yarn", "linear") and rope.get("factor"):
            limit = max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return int(limit)


def angles_at(rotary: Any, positions: Tensor, count: int | None = None) -> Tensor:
    """Float32 [cosines and sines, tokens, angles], for positions [tokens] or [axes, tokens].

    count: the first so many angles, since most models give each twice.
    """
    if positions.dim() == 1 and hasattr(rotary, "mrope_section"):  # transformers 5.17 needs all three axes
        positions = positions.expand(3, -1)
    cos, sin = rotary(positions.new_empty(0, dtype=torch.float32), positions[..., None, :])
    return torch.stack((cos[0, :, :count], sin[0, :, :count]))


class Rotation:
    """Dynamic RoPE and LongRoPE turn a token by the length that its request had when the token was first run.

    For a new token that follows from its position. A prompt past their fixed length has angles of its own.
    """

    def __init__(self, model: Any, angles: int) -> None:
        config = model.config.get_text_config()
        self._rotary = model.get_decoder().rotary_emb
        self._angles = angles
        self._device = model.get_input_embeddings().weight.device
        self._is_dynamic = has_dynamic_rope(config)
        self.fixed_length = fixed_rope_length(config)

    def _as_new(self) -> Any:
        """Such a module remembers the longest sequence that it has seen, until it sees a short one."""
        if self.fixed_length is None:
            return self._rotary
        rotary = copy.deepcopy(self._rotary)
        self._between(rotary, 0, 1)
        return rotary

    def _between(self, rotary: Any, start: int, end: int) -> Tensor:
        return angles_at(rotary, torch.arange(start, end, device=self._device), self._angles)

    def of_prompt(self, length: int) -> Tensor:
        return self._between(self._as_new(), 0, length)

    def at(self, positions: Tensor) -> Tensor:
        return angles_at(self._as_new(), positions, self._angles)

    def fill(self, table: Tensor, longest: int) -> None:
        """longest: the length of the longest request, past which a row may be left as it is."""
        rotary = self._as_new()
        end = table.shape[1] if self.fixed_length is None else min(table.shape[1], self.fixed_length)
        table[:, :end] = self._between(rotary, 0, end)
        while end < longest:
            start = end
            end = start + 1 if self._is_dynamic else longest
            table[:, start:end] = self._between(rotary, start, end)
