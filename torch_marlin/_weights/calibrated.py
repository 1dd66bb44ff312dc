"""Quantizes a linear layer, or a layer's experts, for the inputs that it got on calibration text.

Second moments are in units of a typical token of the layer. To them comes a prior that is worth a fixed number of such
tokens, so it decides for an expert that got few, and fades as the text grows. The few tokens with massive activations,
on which a model's attention rests, neither set that unit nor drown in the prior.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .compensation import round_with_compensation
from .formats import ceil_div
from .layout import Layout
from .weight import QuantizedWeight, build

Activate = Callable[[Tensor, int], Tensor]  # from an expert's first product, and its number, to its second's input
# The priors, in tokens for each column. They were tuned on Granite 3.1 1B.
_LINEAR_PRIOR = 0.25
_FIRST_PRIOR = 0.7
_LAYER_PRIOR = 0.6  # of the whole layer's moments; the others are of uncorrelated inputs
_SECOND_PRIOR = 3.0  # inner activations are sparse, so each token tells less
_TYPICAL = 4.0  # times the median, a token's size stops counting toward the unit
_LARGEST = 100.0  # in units. It keeps the moments within what float32 can factor
_PIECE_TOKENS = 8192
_BATCH_BYTES = {"cpu": 1 << 26, "cuda": 3 << 29}  # a CPU is fastest within its caches, and a GPU with few launches


class Routes(NamedTuple):
    """The arguments of an expert layer."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor


def _sizes(rows: Tensor) -> Tensor:
    """Their root mean squares."""
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32) / rows.shape[1] ** 0.5


def _factors(sizes: Tensor) -> Tensor:
    """What brings rows of these sizes to units. It is 0 for a row that is not finite."""
    sizes = torch.where(sizes.isfinite() & (sizes > 0), sizes, torch.nan)
    median = sizes.nanmedian()
    unit = (sizes / median).clamp(max=_TYPICAL).square().nanmean().sqrt() * median
    return torch.minimum(1 / unit, _LARGEST / sizes).nan_to_num(0, 0, 0)


def _moments(pieces: Iterable[tuple[Tensor, Tensor]], columns: int, prior: float, device: torch.device) -> Tensor:
    """[K, K] from rows [n, K] and their factors [n]. Its diagonal's mean is the typical tokens for each column."""
    moments = torch.zeros(columns, columns, dtype=torch.float32, device=device)
    half = columns // 2
    for piece, factors in pieces:
        rows = (piece.to(device) * factors[:, None]).nan_to_num_(0, 0, 0)
        moments[:half, :half].addmm_(rows[:, :half].T, rows[:, :half], alpha=1 / columns)
        moments[half:].addmm_(rows[:, half:].T, rows, alpha=1 / columns)
    moments[:half, half:] = moments[half:, :half].T
    moments.diagonal().add_(prior)
    return moments


def _plain_moments(inputs: Sequence[Tensor], prior: float, device: torch.device) -> Tensor:
    pieces = [piece for x in inputs for piece in x.split(_PIECE_TOKENS)]
    factors = _factors(torch.cat([*map(_sizes, pieces)])).to(device).split([*map(len, pieces)])
    return _moments(zip(pieces, factors, strict=True), inputs[0].shape[1], prior, device)


def quantize_linear(weight: Tensor, layout: Layout, inputs: Sequence[Tensor]) -> QuantizedWeight:
    """weight: [N, K]. inputs: each [tokens, K]."""
    with torch.autocast(weight.device.type, enabled=False):
        moments = _plain_moments(inputs, _LINEAR_PRIOR, weight.device)
        plain = round_with_compensation(weight.detach()[None], moments[None], layout)
    return build(plain.select, layout, weight.shape, weight.device)


class _ExpertInputs:
    """A token counts for an expert by how far an error there would move the layer's output."""

    def __init__(self, routes: Routes, gate_up: Tensor, activate: Activate, weights_the_input: bool) -> None:
        experts, _, hidden = gate_up.shape
        self._x = routes.x
        self._activate = activate
        self._weights_the_input = weights_the_input
        ids = routes.topk_ids.flatten().long()
        ids = torch.where((ids >= 0) & (ids < experts), ids, experts)
        self._counts = ids.bincount(minlength=experts).tolist()[:experts]
        order = ids.argsort(stable=True)[: sum(self._counts)]
        tokens = order // routes.topk_ids.shape[1]
        weights = routes.topk_weights.flatten()[order].float()
        self._tokens = self._pieces(tokens)
        self._weights = self._pieces(weights)

        inner = (rows for expert in range(experts) for rows in self._inner(expert, gate_up[expert].float()))
        inner_sizes = torch.cat([*map(_sizes, inner)])
        # Inner activations are about quadratic in the first product, so its errors grow with their square root.
        gains = weights * inner_sizes.sqrt()
        self._first_factors = self._pieces(gains * _factors(gains.abs() * _sizes(routes.x)[tokens]))
        gains = torch.ones_like(weights) if weights_the_input else weights
        self._second_factors = self._pieces(gains * _factors(gains.abs() * inner_sizes))
        self._layer_prior = _plain_moments([routes.x], 0, gate_up.device)
        self._layer_prior *= _LAYER_PRIOR * min(1, hidden / len(routes.x))

    def _pieces(self, by_route: Tensor) -> list[tuple[Tensor, ...]]:
        return [own.split(_PIECE_TOKENS) for own in by_route.split(self._counts)]

    def _inner(self, expert: int, first: Tensor) -> Iterator[Tensor]:
        for tokens, weights in zip(self._tokens[expert], self._weights[expert], strict=True):
            x = self._x[tokens].float()
            yield self._activate((x * weights[:, None] if self._weights_the_input else x) @ first.T, expert)

    def first_moments(self, expert: int) -> Tensor:
        pieces = zip((self._x[tokens] for tokens in self._tokens[expert]), self._first_factors[expert], strict=True)
        return _moments(pieces, self._x.shape[1], _FIRST_PRIOR, self._x.device).add_(self._layer_prior)

    def second_moments(self, expert: int, first: Tensor, columns: int) -> Tensor:
        """first: its first projection, as it was rounded."""
        pieces = zip(self._inner(expert, first), self._second_factors[expert], strict=True)
        return _moments(pieces, columns, _SECOND_PRIOR, self._x.device)


def _batches(layouts: Sequence[Layout], experts: int, device: torch.device) -> Iterator[slice]:
    """At the peak, an expert holds two float32 matrices of its moments' size and three of its weight's."""
    each = max(4 * layout.columns * (2 * layout.columns + 3 * layout.rows) for layout in layouts)
    size = ceil_div(experts, ceil_div(experts * each, _BATCH_BYTES.get(device.type, _BATCH_BYTES["cpu"])))
    return (slice(start, min(start + size, experts)) for start in range(0, experts, size))


def quantize_experts(
    gate_up: Tensor,
    down: Tensor,
    layouts: Sequence[Layout],
    routes: Routes,
    activate: Activate,
    weights_the_input: bool,
) -> tuple[QuantizedWeight, QuantizedWeight]:
    """gate_up, down: [E, N, K], with the gate's rows first."""
    experts, _, inner = down.shape
    device = down.device
    packed = [torch.empty(experts, each.expert_bytes, dtype=torch.uint8, device=device) for each in layouts]
    with torch.autocast(device.type, enabled=False):
        inputs = _ExpertInputs(routes, gate_up, activate, weights_the_input)
        for part in _batches(layouts, experts, device):
            some = range(experts)[part]
            plain = round_with_compensation(gate_up[part], torch.stack([*map(inputs.first_moments, some)]), layouts[0])
            packed[0][part] = build(plain.select, layouts[0], plain.codes.shape, device).packed
            moments = torch.stack([*map(partial(inputs.second_moments, columns=inner), some, plain.dequantize())])
            plain = round_with_compensation(down[part], moments, layouts[1])
            packed[1][part] = build(plain.select, layouts[1], plain.codes.shape, device).packed
            del moments, plain
    return (
        QuantizedWeight(packed[0], str(layouts[0]), gate_up.shape),
        QuantizedWeight(packed[1], str(layouts[1]), down.shape),
    )
