"""Prompts with images: the model's own code embeds them, up to the point where it would call its text decoder."""

import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._decoder.decoder import Addition
from .._engine.request import PromptInputs
from .families.parts import require
from .own_code.passes import forward_options
from .rotation import Rotation

_UNDERSTOOD = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}
_WITHOUT_EFFECT = {"use_cache", "return_dict", "logits_to_keep"}


class _ReachedDecoder(Exception):
    pass


def _decoder_arguments(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    thread = threading.get_ident()

    def stop(module: Any, args: Any, kwargs: Any = None) -> None:
        """While a hook is added or removed, torch may call it for another thread without `kwargs`."""
        if threading.get_ident() != thread:  # the hook also sees the passes of other threads
            return
        require(not args, "it passes its text decoder's arguments by position")
        given.update(kwargs)
        raise _ReachedDecoder

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), suppress(_ReachedDecoder):
        model(**inputs, **forward_options(model) | {"use_cache": False})
    return {name: value for name, value in given.items() if value is not None and value is not False}


def embed_prompts(
    model: Any, rotation: Rotation, ids: Tensor, mask: Tensor, others: Mapping[str, Any]
) -> list[PromptInputs]:
    """ids, mask: [prompts, tokens]. others: the rest of a processor's output. Raises `Unfit`."""
    inputs = {"input_ids": ids, "attention_mask": mask.long(), **others}
    inputs = {name: value.to(model.device) if isinstance(value, Tensor) else value for name, value in inputs.items()}
    given = _decoder_arguments(model, inputs)
    unknown = sorted(given.keys() - _UNDERSTOOD - _WITHOUT_EFFECT - inputs.keys())
    require("inputs_embeds" in given, "it does not embed them before its text decoder")
    require("moe_mm_token_type_ids" not in given, "its images take experts of their own")
    require(not unknown, f"its text decoder also takes {unknown}")
    require(given.get("attention_mask") is inputs["attention_mask"], "its images attend through a mask of their own")
    require(rotation.fixed_length is None, "its RoPE changes with the length")

    is_real = inputs["attention_mask"] != 0
    positions = given.get("position_ids", is_real.cumsum(1) - 1)
    if positions.dim() == 3:
        positions = positions[-3:]  # a fourth axis comes first, and only counts the tokens
    positions = positions.expand(*positions.shape[:-2], *ids.shape)
    layers = given.get("deepstack_visual_embeds", ())
    is_visual = given["visual_pos_masks"].reshape(*ids.shape, -1)[..., 0] if len(layers) else torch.zeros_like(is_real)
    by_row = [values.to(given["inputs_embeds"]).split(is_visual.sum(1).tolist()) for values in layers]
    prompts = []
    for row, real in enumerate(is_real):
        own = positions[..., row, real]
        last = own[..., -1].unique().tolist()
        require(len(last) == 1, f"prompt {row} ends within an image")
        # Qwen3-Omni's positions are floats, and a video's frames can fall between two whole ones.
        require(last[0] == int(last[0]), f"prompt {row} ends between two positions, at {last[0]}")
        visual = is_visual[row, real].nonzero()[:, 0].cpu()
        prompts.append(
            PromptInputs(
                identity=secrets.token_bytes(16),
                angles=rotation.at(own),
                embeddings=given["inputs_embeds"][row, real],
                additions={layer: Addition(visual, values[row]) for layer, values in enumerate(by_row)},
                rotary_offset=int(last[0]) + 1 - own.shape[-1],
            )
        )
    return prompts
