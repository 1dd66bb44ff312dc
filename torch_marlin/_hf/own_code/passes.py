"""What the two ways to run a model's own code share."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..._engine.request import Request
from ..._engine.transfer import as_tensor
from ..wrappers import decoder_layers, text_decoder

_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # by version of transformers and kind of model
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


def keywords(model: Any) -> frozenset[str]:
    return frozenset(inspect.signature(type(model).forward).parameters)


def cache_keyword(model: Any) -> str | None:
    taken = keywords(model)
    return next((name for name in _CACHE_KEYWORDS if name in taken), None)


def _attentions(model: Any) -> list[Any]:
    """One that is used twice comes twice."""
    children = (child for layer in decoder_layers(model) for child in layer._modules.values())
    return [child for child in children if "is_causal" in getattr(child, "__dict__", ())]


def is_causal(model: Any) -> bool:
    holders = (model.config.get_text_config(), *_attentions(model))
    return all(getattr(holder, "is_causal", True) is not False for holder in holders)


def shared_layer_index(model: Any) -> int | None:
    """Of a layer that is used twice, or was copied."""
    places = Counter((type(each), getattr(each, "layer_idx", None)) for each in _attentions(model))
    return next((index for (_, index), count in places.items() if count > 1 and index is not None), None)


def needs_growing_cache(model: Any) -> str | None:
    """Why the model's tokens depend on the very cache that transformers gives it."""
    if not is_causal(model):  # it would attend to a static cache's empty slots
        return "its attention is not causal"
    return None if shared_layer_index(model) is None else "two of its layers share one place in the cache"


def masks_windows(model: Any) -> bool:
    """Otherwise a window in its config acts only through the cache, which drops the older keys."""
    sources = (sys.modules.get(kind.__module__) for kind in type(text_decoder(model)).__mro__)
    return any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS)


def forward_options(model: Any) -> dict[str, Any]:
    """They undo what a config may keep from training."""
    configs = (model.config, model.config.get_text_config())
    outputs = {name: False for name in _OUTPUTS if any(getattr(config, name, False) for config in configs)}
    return outputs | {"use_cache": True, "return_dict": True}


class Padded(NamedTuple):
    """Prompts that are padded on the left, [requests, tokens]."""

    ids: Tensor
    mask: Tensor
    positions: Tensor

    @staticmethod
    def of(requests: Sequence[Request], model: Any) -> "Padded":
        rows = [as_tensor(request.tokens[:]) for request in requests]
        mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left")
        # The caller's padding, as in transformers: a few models let it leak through the mask.
        given = torch.stack([request.given[-mask.shape[1] :] for request in requests])
        padding = given.clamp(0, model.get_input_embeddings().weight.shape[0] - 1)
        ids = torch.where(mask == 1, pad_sequence(rows, True, 0, "left"), padding)
        return Padded(*(each.to(model.device) for each in (ids, mask, (mask.cumsum(1) - 1).clamp(min=0))))


# Is told of each pass: its tokens' positions [requests, tokens], and their mask if any is padding.
AfterPass = Callable[[Tensor, Tensor | None], None]


class OwnCache:
    """A model's own cache, and the passes over it. All its requests advance together. It holds no model."""

    path: str

    @property
    def nbytes(self) -> int:
        return 0

    def can_reuse(self, requests: int) -> bool:
        return False

    def prefill(
        self, model: Any, prompts: Padded, kept: int, total: int, drafts: bool, after_pass: AfterPass
    ) -> Tensor:
        """Logits [B, 1, V] after the prompts.

        kept: the first tokens, which the cache still holds. total: the length that the longest request can reach.
        """
        raise NotImplementedError

    def step(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        """Logits [B, T, V] after each of ids [B, T] at positions [B, T]."""
        raise NotImplementedError

    def take_back(self, rejected: Tensor) -> None:
        """Forgets as many of the last step's tokens."""
        raise NotImplementedError

    def python_state(self, model: Any) -> Any:
        """What a step may change that its graph would not."""

    def finish(self) -> None:
        """Frees what the next call cannot use."""


def rollback_error(model: Any) -> ValueError:
    return ValueError(f"drafter: needs a cache that can be rolled back, got {type(model).__name__} with other state")
