"""RoPE's angles, from the model's own rotary module."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .vocabulary import table_like
from .wrappers import text_decoder

Rotations = Mapping[str | None, int]  # the number of angles for each kind of layer, or under None for all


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


def rotary_of(model: Any) -> Any:
    """Granite may have a list of them, whose indices then stand for the kinds of layers."""
    children = text_decoder(model)._modules
    return next((children[name] for name in ("rotary_embs", "rotary_emb", "pos_emb") if name in children), None)


def _all_angles(rotary: Any, positions: Tensor, kind: str | None) -> Tensor:
    if kind is not None and isinstance(rotary, torch.nn.ModuleList):
        return _all_angles(rotary[int(kind)], positions, None)
    if positions.dim() == 1 and hasattr(rotary, "mrope_section"):  # transformers 5.17 needs all three axes
        positions = positions.expand(3, -1)
    given = rotary(positions.new_empty(0, dtype=torch.float32), positions[..., None, :], *([kind] if kind else []))
    cos, sin = (given.real, given.imag) if isinstance(given, Tensor) else given
    gives_each_twice = type(rotary).__name__.startswith(("Cohere2", "Ernie4_5_VL"))  # in a row
    step = 2 if gives_each_twice else 1
    return torch.stack((cos[0], sin[0]))[..., ::step]


def rotations_of(model: Any, positions: Tensor, rotary: Any = None) -> Rotations:
    """Most models give each angle twice, which shows at these positions. rotary: in place of the model's own."""
    if rotary is None:
        rotary = rotary_of(model)
    if rotary is None:
        return {}
    kinds: list[str | None] = [None]
    if isinstance(rotary, torch.nn.ModuleList):
        kinds = [*map(str, range(len(rotary)))]
    elif "layer_type" in inspect.signature(rotary.forward).parameters:
        config = model.config.get_text_config()
        kinds = [kind for kind in dict.fromkeys(config.layer_types) if config.rope_parameters.get(kind)]
    cosines = {kind: _all_angles(rotary, positions, kind)[0] for kind in kinds}
    return {kind: cos.shape[1] // (1 + torch.equal(*cos.tensor_split(2, 1))) for kind, cos in cosines.items()}


def angles_at(rotary: Any, positions: Tensor, rotations: Rotations) -> Tensor:
    """Float32 [cosines and sines, tokens, angles of all kinds], for positions [tokens] or [axes, tokens]."""
    parts = [_all_angles(rotary, positions, kind)[..., :count] for kind, count in rotations.items()]
    return torch.cat(parts, 2) if parts else positions.new_empty(2, positions.shape[-1], 0, dtype=torch.float32)


class Rotation:
    """Dynamic RoPE and LongRoPE turn a token by the length that its request had when the token was first run.

    For a new token that follows from its position. A prompt past their fixed length has angles of its own.
    """

    def __init__(self, model: Any, rotations: Rotations) -> None:
        config = model.config.get_text_config()
        self._rotary = rotary_of(model)
        self._rotations = rotations
        self._device = table_like(model).device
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
        return angles_at(rotary, torch.arange(start, end, device=self._device), self._rotations)

    def of_prompt(self, length: int) -> Tensor:
        return self._between(self._as_new(), 0, length)

    def at(self, positions: Tensor) -> Tensor:
        return angles_at(self._as_new(), positions, self._rotations)

    def fill_all(self, table: Tensor) -> None:
        """For a drafter. Past the fixed length it takes the frequencies of the table's, since it need not be exact."""
        rotary = self._as_new()
        end = table.shape[1] if self.fixed_length is None else min(table.shape[1], self.fixed_length)
        table[:, :end] = self._between(rotary, 0, end)
        if end < table.shape[1]:
            table[:, end:] = self._between(rotary, end, table.shape[1])

    def fill(self, table: Tensor, longest: int) -> None:
        """longest: the length of the longest request, past which a row may be left as it is."""
        rotary = self._as_new()
        end = table.shape[1] if self.fixed_length is None else min(table.shape[1], self.fixed_length)
        table[:, :end] = self._between(rotary, 0, end)
        while end < longest:
            start = end
            end = start + 1 if self._is_dynamic else longest
            table[:, start:end] = self._between(rotary, start, end)
