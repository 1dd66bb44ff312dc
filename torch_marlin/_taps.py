"""Hooks on the residual stream of decoder layers that take and return it, as transformers' do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Take = Callable[[int, Tensor], None]


def are_taps(layer_ids: Sequence[int]) -> bool:
    """There is at least one, and they rise strictly from -1 or more."""
    return bool(layer_ids) and all(a < b for a, b in pairwise((-2, *layer_ids)))


def _before(take: Take, layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    take(-1, inputs[0])


def _after(take: Take, layer_id: int, layer: torch.nn.Module, inputs: Any, output: Any) -> None:
    take(layer_id, output[0] if isinstance(output, tuple) else output)


@contextmanager
def tapped(layers: Sequence[torch.nn.Module], layer_ids: Sequence[int], take: Take) -> Iterator[None]:
    """`take` gets each of those layers' id and output. Layer -1's is the first layer's input."""
    with ExitStack() as hooks:
        for layer_id in layer_ids:
            if layer_id < 0:
                hooks.enter_context(layers[0].register_forward_pre_hook(partial(_before, take)))
            else:
                hooks.enter_context(layers[layer_id].register_forward_hook(partial(_after, take, layer_id)))
        yield
