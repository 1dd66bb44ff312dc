"""Saves the multi-token-prediction layers with the values that they came with, in the format of the rest."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._checkpoints.stored import StoredWeight
from .._checkpoints.writers import CompressedTensors, Gptq, Scheme
from .prediction_layers import PredictionLayers, as_floats, fitted_to_vocabulary

_LAYER_INDEX = re.compile(r"^model\.layers\.\d+\.")
_IN_SGLANG = "model.decoder."  # its name for a prediction layer that is stored under a layer's index


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys((name, _LAYER_INDEX.sub(_IN_SGLANG, name))))


def _can_hold(writer: CompressedTensors | Gptq, weight: StoredWeight) -> bool:
    if weight.stacked or weight.shape[0] % 8:
        return False
    return isinstance(writer, CompressedTensors) or writer.holds(weight.matrices[0].format, weight.shape)


class PredictionExport:
    def __init__(self, layers: PredictionLayers, model: Any) -> None:
        self.layers = layers
        self._dtype = model.dtype
        self._schemes: dict[str, Scheme] = {}
        try:
            floats, self._weights = layers.read()
        except ValueError as error:
            raise ValueError(f"{error}. prediction_layers=False saves the model without these layers") from None
        self._floats = {name: fitted_to_vocabulary(model, name, tensor) for name, tensor in floats.items()}
        self._float_matrices = [name for name, tensor in self._floats.items() if tensor.dim() > 1]

    def encode(self, writer: CompressedTensors | Gptq | None) -> Iterator[tuple[str, Tensor]]:
        """Quantized weights that the writer cannot hold become floats, and without a writer all do."""
        yield from self._floats.items()
        for name, weight in self._weights.items():
            if writer is None or not _can_hold(writer, weight):
                self._float_matrices.append(name)
                yield name, as_floats(weight, self._dtype)
                continue
            projection = name.removesuffix(".weight")
            tensors, self._schemes[projection] = writer.encode(weight.plain())
            for suffix, stack in tensors.items():
                yield f"{projection}.{suffix}", stack[0]

    def schemes(self) -> dict[str, Scheme]:
        return {each: scheme for name, scheme in self._schemes.items() for each in _spellings(name)}

    def unquantized(self) -> list[str]:
        """Names and expressions for the settings. The engines ask about each expert, however they are stored."""
        names = []
        wholes = [] if self._schemes else list(self.layers.prefixes)
        for name in self._float_matrices:
            owner, experts, _ = name.partition(".experts.")
            if experts and not any(each.startswith(owner + experts) for each in self._schemes):
                wholes.append(owner + experts)
            else:
                names.append(name.removesuffix(".weight"))
        starts = [each.removesuffix(".") for whole in dict.fromkeys(wholes) for each in _spellings(whole)]
        expressions = [rf"re:(.*\.)?{re.escape(start)}(\..*)?$" for start in starts]
        return [*(each for name in names for each in _spellings(name)), *expressions]
