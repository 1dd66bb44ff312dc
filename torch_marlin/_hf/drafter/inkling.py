"""The first of Inkling's multi-token-prediction layers, which is a dense one of its own kind under other names."""

import copy
from typing import Any

import torch

from ..._checkpoints.files import Tensors
from ..families import last_norm
from ..prediction_layers import PredictionLayers, as_floats
from ..swaps import original_class
from ..vocabulary import table_like
from ..wrappers import decoder_layers

_FIRST = "layers.0."
_STATE_NORM = f"{_FIRST}hidden_norm.weight"


def prefix_of(kept: PredictionLayers) -> str | None:
    """Or None, if these are not Inkling's layers."""
    return next((name.removesuffix(_STATE_NORM) for name in kept.stored if name.endswith(_STATE_NORM)), None)


class InklingPrediction(torch.nn.Module):
    """Its parts have their stored names, so the model's own conversions lead from the checkpoint to them."""

    base_model_prefix = ""

    def __init__(self, model: Any, kept: PredictionLayers, prefix: str) -> None:
        super().__init__()
        if not model.config.get_text_config().num_mtp_layers:
            raise ValueError("drafter: 'mtp' needs num_mtp_layers in Inkling's config, got none")
        self.config = model.config.get_mtp_config()
        norm = last_norm(model)
        self.embed_norm = copy.deepcopy(norm)
        self.hidden_norm = copy.deepcopy(norm)
        self.chain_norm = copy.deepcopy(norm) if self.config.chain_hidden_post_norm else None
        with torch.device("meta"):
            self.input_proj = torch.nn.Linear(2 * self.config.hidden_size, self.config.hidden_size, bias=False)
            self.transformer_block = original_class(decoder_layers(model)[0])(self.config, 0)
        self._load(model, kept, prefix)
        self.eval().requires_grad_(False)

    def _load(self, model: Any, kept: PredictionLayers, prefix: str) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        from ..sources import Sources

        table = table_like(model)
        floats, weights = kept.read()
        stored = {}
        for name in (*floats, *weights):
            if name.startswith((prefix + _FIRST, f"{prefix}chain_norm.")):
                values = floats[name] if name in floats else as_floats(weights[name], table.dtype)
                stored[name.removeprefix(prefix).removeprefix(_FIRST)] = values
        sources = Sources(self, Tensors.of(stored), get_model_conversion_mapping(model, add_legacy=False))
        state: dict[str, torch.Tensor] = {}
        for source in sources.by_target.values():
            state |= source.convert(stored.__getitem__, self)
        for key, empty in sources.wanted.items():
            if key not in state or state[key].shape != empty.shape:
                given = list(state[key].shape) if key in state else "none"
                raise ValueError(f"drafter: 'mtp' needs {key} of the shape {list(empty.shape)}, got {given}")
        state = {key: state[key].to(table.device, table.dtype, copy=True).contiguous() for key in sources.wanted}
        self.load_state_dict(state, assign=True)
