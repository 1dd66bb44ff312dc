"""A whole decoder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._runtime.spec import Spec
from .._weights.sketch import Sketch
from .blocks import Block, Build, Mixer
from .cache import StateShape
from .passes import Pass
from .products import Norm, Projection, centered, norm_options, project, projection_kernels
from .stack import Stack


@dataclass(slots=True)
class Layer:
    mixer: Mixer | None
    feed_forward: Block | None
    more_states: tuple[StateShape, ...] = ()  # of the mixer, which follow its own in the cache

    def mix(self, x: Tensor, tokens: Pass) -> Tensor:
        return x if self.mixer is None else self.mixer.run(x, x, tokens)

    def finish(self, x: Tensor, tokens: Pass) -> Tensor:
        """The rest, in which each token is alone."""
        return x if self.feed_forward is None else self.feed_forward.run(x, x, tokens)

    def kernels(self, build: Build) -> list[Spec]:
        return [spec for block in (self.feed_forward, self.mixer) if block is not None for spec in block.kernels(build)]


class Addition(NamedTuple):
    """What a vision tower adds to some tokens after a layer."""

    tokens: Tensor
    values: Tensor


class Screen(NamedTuple):
    """For logits of which only the best need be exact, as `ops.screened_linear` takes them."""

    weight: Tensor
    sketch: Sketch
    top_k: int
    valid_rows: int


@dataclass(slots=True)
class Decoder:
    embedding: Callable[[Tensor], Tensor]
    layers: Sequence[Layer]
    norm: Norm
    head: Projection
    embedding_scale: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None
    centers: bool = False  # its last norm is a LayerNorm

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers if layer.mixer is not None]

    @property
    def states(self) -> list[StateShape]:
        return [
            state
            for layer in self.layers
            if layer.mixer is not None
            for state in (layer.mixer.state, *layer.more_states)
        ]

    def embed(self, ids: Tensor) -> Tensor:
        return self.scale_embeddings(self.embedding(ids))

    def scale_embeddings(self, x: Tensor) -> Tensor:
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def run(
        self,
        x: Tensor,
        tokens: Pass,
        wanted: Tensor | None = None,
        taps: Collection[int] = (),
        additions: Mapping[int, Addition] | None = None,
        screen: Screen | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the logits of the `wanted` tokens, or of all; and the residual stream after the layers in `taps`."""
        if not taps and wanted is None and (last := self._run_at_once(x, tokens)) is not None:
            return self.logits(last, screen), None
        tapped = [x] if -1 in taps else []
        for index, layer in enumerate(self.layers):
            addition = additions.get(index) if additions else None
            x = layer.mix(x, tokens)
            if wanted is not None and index == len(self.layers) - 1 and index not in taps and addition is None:
                x = x[wanted]
                wanted = None
            x = layer.finish(x, tokens)
            if index in taps:
                tapped.append(x)
            if addition is not None:
                x = x.index_add(0, addition.tokens, addition.values)
        return self.logits(x if wanted is None else x[wanted], screen), torch.cat(tapped, 1) if tapped else None

    def _stack(self, dtype: torch.dtype) -> Stack | None:
        return Stack.of([(layer.mixer, layer.feed_forward) for layer in self.layers], dtype)

    def _run_at_once(self, x: Tensor, tokens: Pass) -> Tensor | None:
        """All layers in one launch, if they can be for this pass."""
        is_lone_step = x.is_cuda and len(x) == 1 and tokens.steps is not None and tokens.chunks is None
        stack = self._stack(x.dtype) if is_lone_step and tokens.unverified is None else None
        return None if stack is None else stack.run(x, tokens)

    def mix_all(self, x: Tensor, tokens: Pass) -> Tensor:
        """As far as the last mixer, which is all that the cache needs."""
        *earlier, last = self.layers
        for layer in earlier:
            x = layer.finish(layer.mix(x, tokens), tokens)
        return last.mix(x, tokens)

    def logits(self, x: Tensor, screen: Screen | None = None) -> Tensor:
        if self.centers:
            x = centered(x)
        if screen is None:
            logits = project(self.head, x, self.norm)
        else:
            weight, sketch, top_k, valid_rows = screen
            norm = norm_options(self.norm, x.dtype)
            logits = ops.screened_linear(x, weight, sketch, top_k, valid_rows=valid_rows, cap=self.logits_cap, **norm)
        if self.logits_cap is not None:
            logits = (logits / self.logits_cap).tanh() * self.logits_cap
        return logits if self.logits_divisor == 1 else logits / self.logits_divisor

    def kernels(self, build: Build) -> list[Spec]:
        stack = self._stack(build.dtype)
        specs = [] if stack is None else stack.kernels(build)
        specs += (spec for layer in self.layers for spec in layer.kernels(build))
        return specs + projection_kernels([self.head], self.norm, build.dtype, build.target)
