"""When a step's LM head goes through `ops.screened_linear`. Its tokens are the same either way."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ops
from .._cpu import calls
from .._cuda.checksum import Checksum
from .._cuda.screening import ScreenPlan
from .._decoder.blocks import Build
from .._decoder.decoder import Decoder, Screen
from .._decoder.products import norm_options, plain_floats
from .._runtime import host
from .._runtime.spec import Spec
from .._weights.sketch import Sketch, sketch, sketch_layout
from ..meta.screening import MAX_SCREENED_TOKENS
from .batch import BatchKind
from .request import Request
from .sizing import free_memory
from .transfer import Download
from .workspace import Layout

# Measured on two cores of an AMD EPYC with Granite's head, and on an H100 with Qwen3-30B's.
STEPS_BEFORE_SKETCH = 200  # making one takes about as long as it saves in so many
LEAST_VALUES = 1 << 24  # a smaller head stays in the caches
_LEAST_STEPS = 16  # a shorter call would lose more on checking the head than it gains
_MOST_CPU_TOKENS = 2  # from four on, arithmetic is the limit
_MOST_SAMPLED_TOKENS = 4  # more leave too many rows to be computed
_ROOM = 3  # making a sketch takes less than so many times the head's bytes


@dataclass
class KeptSketch:
    """What serves a model's later calls. It holds nothing of the model."""

    steps: int = 0  # that could have used a sketch, since the head was last seen to change
    sketch: Sketch | None = None  # graphs hold its address, so it stays while they do
    checksum: int | None = None  # of the weight that it was made from. None if that has changed
    _parameter: "weakref.ref[Tensor] | None" = None

    @property
    def nbytes(self) -> int:
        return 0 if self.sketch is None else self.sketch.weight.nbytes + self.sketch.errors.nbytes

    def renew(self, weight: Tensor) -> None:
        new = sketch(weight)
        if self.sketch is None:
            self.sketch = new
        else:
            self.sketch.weight.packed.copy_(new.weight.packed)
            self.sketch.errors.copy_(new.errors)
        self.checksum = int(ops.checksum(weight))
        self._parameter = weakref.ref(weight) if isinstance(weight, torch.nn.Parameter) else None

    def parameter(self) -> Tensor | None:
        """That weight, if it is the model's own. A copy is only brought up to date during a call."""
        return None if self._parameter is None else self._parameter()

    def forget_weight(self) -> None:
        self.checksum = None
        self._parameter = None


def _screenable_head(decoder: Decoder, dtype: torch.dtype) -> Tensor | None:
    weight = plain_floats(decoder.head, dtype)
    if weight is None or decoder.logits_divisor <= 0:
        return None
    return weight if weight.numel() >= LEAST_VALUES and weight.shape[1] % 16 == 0 and weight.is_contiguous() else None


def screening_kernels(decoder: Decoder, build: Build) -> list[Spec]:
    if (weight := _screenable_head(decoder, build.dtype)) is None:
        return []
    settled = norm_options(decoder.norm, build.dtype).get("settled", False)
    return [*ScreenPlan(build.target, build.dtype, str(sketch_layout(weight)), True, settled).specs, Checksum()]


def _most_tokens(layout: Layout, top_k: int | None) -> int:
    if layout.device.type == "cuda":
        return MAX_SCREENED_TOKENS if top_k == 1 else _MOST_SAMPLED_TOKENS
    return _MOST_CPU_TOKENS if host.instruction_set() != "portable" and calls.takes_floats(layout.dtype) else 0


class Screening:
    """For one call, in which nothing may write to the head."""

    def __init__(self, kept: KeptSketch, kind: BatchKind, layout: Layout, requests: Sequence[Request]) -> None:
        self._kept = kept
        self._dtype = layout.dtype
        self._valid_rows = kind.sampler.vocab
        self._top_k = None if kind.is_processed or kind.logprobs is not None else kind.sampler.best_needed
        is_long = max(request.max_new_tokens for request in requests) >= _LEAST_STEPS
        self._most_tokens = _most_tokens(layout, self._top_k) if is_long and self._top_k is not None else 0
        self._head: Tensor | None = None  # once it is checked
        # A GPU idles until the first pass, so it checks the head now. Later, the wait would drain its queue.
        self._early_check: tuple[Tensor, Download] | None = None
        if len(requests) <= self._most_tokens and (parameter := kept.parameter()) is not None:
            self._early_check = (parameter, Download(ops.checksum(parameter)))

    def _check(self, head: Tensor) -> None:
        if self._kept.checksum is None:
            return
        if self._early_check is not None and self._early_check[0] is head:
            found = self._early_check[1].wait()
        else:
            found = ops.checksum(head)
        if int(found) != self._kept.checksum:
            self._kept.forget_weight()

    def for_step(self, decoder: Callable[[], Decoder], tokens: int) -> Screen | None:
        if self._top_k is None or tokens > self._most_tokens:
            return None
        if self._head is None:
            self._head = _screenable_head(decoder(), self._dtype)
            if self._head is None:
                self._most_tokens = 0
                return None
            self._check(self._head)
        kept = self._kept
        if kept.checksum is None:
            kept.steps += 1
            if kept.steps <= STEPS_BEFORE_SKETCH:
                return None
            kept.steps = 0
            if free_memory(self._head.device, 0) < _ROOM * self._head.nbytes:
                return None
            kept.renew(self._head)
        assert kept.sketch is not None
        return Screen(self._head, kept.sketch, self._top_k, self._valid_rows)
