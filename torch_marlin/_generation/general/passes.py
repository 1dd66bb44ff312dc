"""What the two ways to run a model's own code share."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..._attention import Place
from ..._taps import tapped
from ..prompts import Prompts
from ..targets import Taps, decoder_layers

_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # by version of transformers and kind of model
_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


def keywords(model: Any) -> frozenset[str]:
    return frozenset(inspect.signature(type(model).forward).parameters)


def cache_keyword(model: Any) -> str | None:
    taken = keywords(model)
    return next((name for name in _CACHE_KEYWORDS if name in taken), None)


def forward_options(model: Any) -> dict[str, Any]:
    """They undo what a config may keep from training."""
    configs = (model.config, model.config.get_text_config())
    outputs = {name: False for name in _OUTPUTS if any(getattr(config, name, False) for config in configs)}
    return outputs | {"use_cache": True, "return_dict": True}


def left_padded(prompts: Prompts, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, their mask and their positions."""
    mask = pad_sequence([torch.ones_like(row) for row in prompts.rows], True, 0, "left")
    # The caller's padding, as in transformers: a few models let it leak through the mask.
    padding = prompts.given[:, -mask.shape[1] :].clamp(0, prompts.table_rows - 1)
    ids = torch.where(mask == 1, pad_sequence(prompts.rows, True, 0, "left"), padding)
    return ids.to(device), mask.to(device), (mask.cumsum(1) - 1).clamp(min=0).to(device)


def rollback_error(model: Any) -> ValueError:
    return ValueError(f"drafter: needs a cache that can be rolled back, got {type(model).__name__} with other state")


class Tapping:
    """Collects the residual stream while the model runs, and hands it to the drafter."""

    def __init__(self) -> None:
        self._taken: list[Tensor] = []

    def attached(self, model: Any, layer_ids: tuple[int, ...]) -> AbstractContextManager[None]:
        return tapped(decoder_layers(model), layer_ids, self._take)

    def _take(self, layer_id: int, hidden: Tensor) -> None:
        self._taken.append(hidden.clone())

    def hand_over(self, taps: Taps | None, positions: Tensor, mask: Tensor | None = None) -> None:
        """positions: [B, T]. With a mask [B, T] of left padding, the real tokens move to the front."""
        if taps is None:
            return
        hidden = torch.cat(self._taken, -1)
        self._taken.clear()
        if hidden.dim() != 3:
            raise ValueError(f"drafter: needs one residual stream, got the shape {list(hidden.shape)}")
        if mask is None:
            taps.take(hidden, Place(positions[:, 0]))
            return
        width, lengths = mask.shape[1], mask.sum(1)
        columns = (torch.arange(width, device=mask.device) + (width - lengths)[:, None]).clamp(max=width - 1)
        taps.take(hidden.take_along_dim(columns[..., None], 1), Place(positions[:, 0].contiguous(), lengths))
