"""Turns a transformers model into a decoder of typed blocks. A description only proposes; `trial.py` decides."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from ..._decoder.decoder import Decoder, Layer
from ..wrappers import lm_head, text_decoder
from . import gemma, granite, inkling, others, usual
from .parts import Parts, centers, require

# By the text config's `model_type`. Any other is tried as the usual kind.
FAMILIES: dict[str, Callable[[Any, Parts], Layer]] = {
    "afmoe": others.afmoe,
    "cohere2": others.cohere,
    "cohere2_moe": others.cohere,
    "ernie4_5": others.ernie,
    "ernie4_5_moe": others.ernie,
    "ernie4_5_vl_moe_text": others.ernie,
    "exaone4": others.exaone4,
    "exaone_moe": others.exaone,
    "flex_olmo": others.flex_olmo,
    "flint": others.flint,
    "gemma3_text": gemma.layer_of_gemma3,
    "gemma4_text": gemma.layer,
    "granite_swa": granite.dense_layer,
    "granitemoe_swa": granite.layer,
    "granitemoehybrid": granite.layer,
    "granitemoeshared": granite.layer,
    "hunyuan_v1_dense": others.hunyuan,
    "hunyuan_v1_moe": others.hunyuan,
    "inkling_text": inkling.layer,
    "kolibri1": others.kolibri,
    "laguna": others.laguna,
    "lara_mini": others.lara,
    "lfm2": others.lfm2,
    "lfm2_moe": others.lfm2,
    "llama4_text": others.llama4,
    "longcat_flash": others.longcat,
    "mimo_v2_flash": others.mimo,
    "nemotron_h": others.nemotron,
    "olmo2": others.flex_olmo,
    "olmo3": others.flex_olmo,
    "smollm3": others.smollm3,
}
_LAST_NORM_NAMES = ("norm", "norm_f", "embedding_norm")


class _LazyLayers(Sequence[Layer]):
    """Describes each layer when it is first asked for, and so after all that come before it."""

    def __init__(self, coming: Iterator[Layer], count: int) -> None:
        self._coming = coming
        self._count = count
        self._layers: list[Layer] = []

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        index = range(self._count)[index]
        self._layers += islice(self._coming, max(0, index + 1 - len(self._layers)))
        return self._layers[index]


def layer_kinds(model: Any) -> list[str]:
    config = model.config.get_text_config()
    everywhere = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [everywhere] * len(text_decoder(model).layers)


def describe_layer(module: Any, index: int, kind: str, config: Any, parts: Parts) -> Layer:
    parts.begin_layer(index, kind, config)
    return FAMILIES.get(config.model_type, usual.layer)(module, parts)


def _layers(modules: Any, kinds: list[str], config: Any, parts: Parts) -> Iterator[Layer]:
    for index, (module, kind) in enumerate(zip(modules, kinds, strict=True)):
        yield describe_layer(module, index, kind, config, parts)


def last_norm(model: Any) -> Any:
    """Or None."""
    children = text_decoder(model)._modules
    return next((children[name] for name in _LAST_NORM_NAMES if name in children), None)


def _replaced_tokens(config: Any) -> dict[int, int]:
    """Some models embed another token wherever the placeholder of an image stands without one."""
    if config.model_type == "gemma4":
        placeholders = [config.image_token_id, config.video_token_id, config.audio_token_id]
        other = config.text_config.pad_token_id
    elif config.model_type == "kimi_k25":
        placeholders = [config.image_token_id, config.video_token_id]
        other = 0
    else:
        return {}
    return {token: other for token in placeholders if token is not None}


def describe(model: Any, parts: Parts, lazily: bool = False) -> Decoder:
    """Raises `Unfit` for a model that has other parts than its description knows.

    lazily: a pass describes each layer as it reaches it, while a GPU still runs the earlier ones.
    """
    config = model.config.get_text_config()
    decoder = text_decoder(model)
    norm = last_norm(model)
    is_known = "layers" in decoder._modules and norm is not None
    require(is_known, f"its decoder has the parts {', '.join(decoder._modules)}")
    layers = _layers(decoder.layers, layer_kinds(model), config, parts)
    table = model.get_input_embeddings()
    if "embed_norm" in decoder._modules:  # transformers 5.17 keeps Inkling's apart from its table
        table = torch.nn.Sequential(table, decoder.embed_norm)
    divisor = getattr(config, "logits_scaling", 1) * getattr(config, "logits_mup_width_multiplier", 1)
    return Decoder(
        embedding=parts.embedding(table, _replaced_tokens(model.config)),
        head=parts.projection(lm_head(model)),
        layers=_LazyLayers(layers, len(decoder.layers)) if lazily else list(layers),
        norm=parts.norm(norm),
        embedding_scale=getattr(decoder, "embedding_multiplier", 1),
        logits_divisor=divisor / getattr(model, "logit_scale", 1),
        logits_cap=getattr(config, "final_logit_softcapping", None),
        centers=centers(norm),
    )
