"""Turns a transformers model into a decoder of typed blocks. A description only proposes; `trial.py` decides."""

from collections.abc import Callable
from typing import Any

from ..._decoder.decoder import Decoder, Layer
from . import granite_shared, usual
from .parts import Parts, require

# By the text config's `model_type`. Any other is tried as the usual kind.
FAMILIES: dict[str, Callable[[Any, Parts], Layer]] = {"granitemoeshared": granite_shared.layer}


def describe(model: Any, parts: Parts) -> Decoder:
    """Raises `Unfit` for a model that has other parts than its description knows."""
    config = model.config.get_text_config()
    decoder = model.get_decoder()
    require({"layers", "norm", "rotary_emb"} <= set(decoder._modules), "it is no decoder with RoPE")
    describe_layer = FAMILIES.get(config.model_type, usual.layer)
    everywhere = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [everywhere] * len(decoder.layers)
    layers = []
    for index, (module, kind) in enumerate(zip(decoder.layers, kinds, strict=True)):
        require(kind in ("full_attention", "sliding_attention"), f"it has {kind} layers")
        parts.begin_layer(index, config.sliding_window if kind == "sliding_attention" else None)
        layers.append(describe_layer(module, parts))
    return Decoder(
        embedding=parts.embedding(model.get_input_embeddings()),
        layers=layers,
        norm=parts.norm(decoder.norm),
        head=parts.projection(model.get_output_embeddings()),
        embedding_scale=getattr(decoder, "embedding_multiplier", 1),
        logits_divisor=getattr(config, "logits_scaling", 1),
        preparations=parts.preparations,
        calls_modules=parts.calls_modules,
    )
