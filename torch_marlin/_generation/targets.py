"""What the loop asks of a model, whichever way that is run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import Place
from .._hf.experts import require_transformers
from .._weights.formats import ceil_div
from .prompts import Prompts


class Taps(NamedTuple):
    """A drafter's reading of the residual stream."""

    layer_ids: tuple[int, ...]
    take: Callable[[Tensor, Place], None]  # [B, tokens, taps * hidden]


class Sizes(NamedTuple):
    batch: int
    capacity: int
    slots: int


class Target:
    """A model's cache and the passes over it. It keeps no reference to the model."""

    path: str
    in_lockstep = True  # all requests advance by as many tokens

    @property
    def nbytes(self) -> int:
        return 0

    def keep(self, wanted: list[int], held: list[int]) -> list[int]:
        """How many of each request's `held` tokens of the last call can stay, where `wanted` are the same."""
        return [0] * len(wanted)

    def prefill(self, model: Any, prompts: Prompts, kept: list[int], total: int, taps: Taps | None) -> Tensor:
        """Logits [B, 1, V] after the prompts. `total` is the length that the longest request can reach."""
        raise NotImplementedError

    def step(self, model: Any, ids: Tensor, positions: Tensor, taps: Taps | None) -> Tensor:
        """Logits [B, T, V] after each of ids [B, T], of which the first stands at positions [B]."""
        raise NotImplementedError

    def take_back(self, rejected: Tensor) -> None:
        """In lockstep: forgets as many of the last step's tokens."""

    def python_state(self, model: Any) -> Any:
        """What a step may change that its graph would not."""

    def finish(self) -> None:
        """Frees what the next call cannot use."""


def unwrap(model: Any) -> Any:
    """The transformers model inside torch.compile's and PEFT's wrappers."""
    given = model
    while not isinstance(model, require_transformers().PreTrainedModel):
        if "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif hasattr(model, "get_base_model") and hasattr(model, "active_peft_config"):
            config = model.active_peft_config
            # These act in the wrapper's own forward pass.
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(f"model: its adapter must lie in the model's layers, got {config.peft_type}")
            model = model.get_base_model()
        else:
            raise TypeError(f"model: must be a transformers causal language model, got {type(given).__name__}")
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise TypeError(f"model: must be a transformers causal language model, got {type(model).__name__}")
    if model.config.is_encoder_decoder:
        raise ValueError(f"model: must be a decoder alone, got the encoder-decoder {type(model).__name__}")
    return model


def decoder_layers(model: Any) -> Any:
    lists = (module for module in model.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    return max(lists, key=len, default=())


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]


def has_dynamic_rope(config: Any) -> bool:
    return any("dynamic" in each.get("rope_type", "") for each in _rope_settings(config))


def fixed_rope_length(config: Any) -> int | None:
    """The length past which dynamic RoPE or LongRoPE changes its frequencies."""
    long = [each for each in _rope_settings(config) if each.get("rope_type") == "longrope"]
    lengths = [each["original_max_position_embeddings"] for each in long]
    return min([*lengths, config.max_position_embeddings] if has_dynamic_rope(config) else lengths, default=None)


def bucket(length: int, least_step: int) -> int:
    """Rounds up by an eighth at most, or to the least step, so that caches, graphs and cuDNN's plans are used again."""
    step = max(least_step, (1 << length.bit_length()) // 16)
    return ceil_div(length, step) * step
