"""What a save's config.json notes of the packed layers, besides their weights."""

from typing import Any

from .._checkpoints.settings import Settings
from ..meta.experts import check_activation_format
from ..nn import Embedding, Experts, Linear

CONFIG_KEY = "torch_marlin"
PACKED_EMBEDDINGS = "packed_embeddings"  # without it, a stored table is expanded, and a head of odd rows too


def has_packed_vocabulary(model: Any) -> bool:
    """Whether it has a packed table, or a packed head whose rows are no multiple of 8. Only we load those."""
    return any(
        isinstance(module, Embedding) or (isinstance(module, Linear) and module.out_features % 8)
        for module in model.modules()
    )


def was_saved_with_packed_vocabulary(config: Any) -> bool:
    saved = getattr(config, CONFIG_KEY, None)
    return isinstance(saved, dict) and bool(saved.get(PACKED_EMBEDDINGS))


def layer_options(model: Any) -> dict[str, Any]:
    return _activation_formats(model) | ({PACKED_EMBEDDINGS: True} if has_packed_vocabulary(model) else {})


def _activation_formats(model: Any) -> dict[str, Any]:
    """One activation format if all the layers share it, or else one for each layer's name."""
    formats = {name: layer.activation_format for name, layer in model.named_modules() if isinstance(layer, Experts)}
    if not any(formats.values()):
        return {}
    return {"activation_format": next(iter(formats.values())) if len(set(formats.values())) == 1 else formats}


def restore_layer_options(model: Any, requantized: set[str]) -> None:
    """Layers keep a format that the caller chose, and those with new weights get none."""
    saved = Settings(f"config.json: {CONFIG_KEY}", vars(model.config).pop(CONFIG_KEY, None) or {})
    saved.refuse_others({"activation_format", PACKED_EMBEDDINGS})
    formats = saved.values.get("activation_format")
    for name, layer in model.named_modules():
        if not isinstance(layer, Experts) or layer.activation_format is not None or name in requantized:
            continue
        own = formats
        if isinstance(formats, dict):  # a bare decoder lacks the names' prefix
            own = formats.get(name, formats.get(f"{model.base_model_prefix}.{name}"))
        for weight in (layer.gate_up, layer.down):
            check_activation_format(own, weight._layout)
        layer.activation_format = own
