"""transformers' `generate(use_mtp=True)`, which reads the layers as floats from the folder that the config names."""

import copy
import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

from .prediction_layers import prediction_layers_of


def with_readable_prediction_layers(model: Any) -> Any:
    """A view of the model whose config names a folder of its kept layers. The source may be quantized, or gone."""
    if (kept := prediction_layers_of(model)) is None:
        raise ValueError(
            f"use_mtp: needs multi-token-prediction layers, got a model without any from {model.name_or_path!r}. "
            "They are not kept for a model that is split over ranks"
        )
    if not getattr(model.config.get_text_config(), "num_mtp_layers", None):
        raise ValueError(
            "use_mtp: transformers runs these layers only for a config with num_mtp_layers, "
            f"got a {model.config.model_type} config without it. Our own engine runs them unless the call needs "
            "transformers' loop, as return_dict_in_generate does, or has logits processors beyond sampling and the "
            "repetition penalty, such as min_new_tokens, no_repeat_ngram_size or suppress_tokens"
        )
    patterns = getattr(model, "_keys_shared_with_mtp", ())
    shared = {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if any(re.search(pattern, name) for pattern in patterns)
    }
    view = copy.copy(model)
    view.config = copy.deepcopy(model.config)
    view.config.name_or_path = kept.folder_of_floats(model.dtype, shared)
    view.config.dtype = model.dtype
    view._weight_conversions = get_model_conversion_mapping(model)  # loading left out those of packed layers
    view._keys_to_ignore_on_load_unexpected = [re.escape(prefix) for prefix in kept.prefixes]
    return view
