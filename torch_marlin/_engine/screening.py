"""When a step's LM head goes through `ops.screened_linear`. Its tokens are the same either way."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._cpu import calls
from .._decoder.decoder import Decoder, Screen
from .._decoder.products import plain_floats
from .._runtime import host
from .._weights.checksum import checksum
from .._weights.sketch import Sketch, sketch
from .batch import BatchKind

# Measured on two cores of an AMD EPYC with Granite's head, in AVX2 and AVX-512.
STEPS_BEFORE_SKETCH = 200  # making one takes as long as it saves in so many
LEAST_VALUES = 1 << 24  # a smaller head stays in the caches
_MOST_TOKENS = 2  # from four on, arithmetic is the limit


@dataclass
class KeptSketch:
    """What serves a model's later calls. It holds nothing of the model."""

    steps: int = 0  # that could have used a sketch, since the head was last seen to change
    sketch: Sketch | None = None
    checksum: int = 0  # of the weight that it was made from


def _is_worth_screening(weight: Tensor) -> bool:
    if weight.numel() < LEAST_VALUES or weight.shape[1] % 16 or not weight.is_contiguous():
        return False
    return host.instruction_set() != "portable" and calls.takes_floats(weight.dtype)


class Screening:
    """For one call on the CPU, in which nothing may write to the head."""

    def __init__(self, kept: KeptSketch, kind: BatchKind, dtype: torch.dtype) -> None:
        self._kept = kept
        self._dtype = dtype
        self._valid_rows = kind.sampler.vocab
        self._top_k = None if kind.is_processed or kind.logprobs is not None else kind.sampler.best_needed
        self._is_checked = False

    def for_step(self, decoder: Decoder, tokens: int) -> Screen | None:
        if self._top_k is None or tokens > _MOST_TOKENS or decoder.logits_divisor <= 0:
            return None
        weight = plain_floats(decoder.head, self._dtype)
        if weight is None or not _is_worth_screening(weight):
            return None
        kept = self._kept
        if kept.sketch is not None and not self._is_checked and checksum([weight]) != kept.checksum:
            kept.sketch = None
            kept.steps = 0
        self._is_checked = True
        kept.steps += 1
        if kept.sketch is None and kept.steps > STEPS_BEFORE_SKETCH:
            kept.checksum = checksum([weight])
            kept.sketch = sketch(weight)
        return None if kept.sketch is None else Screen(weight, kept.sketch, self._top_k, self._valid_rows)
