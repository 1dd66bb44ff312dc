"""The expert layer on CUDA devices: which kernels run, and in what order."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _activations
from .._weights.formats import ceil_div
from .._weights.layout import parse_layout
from . import driver, specs, tuning
from .arguments import Routing, Tokens, aligned_rows, contiguous, pointer
from .projection import Projection
from .repeats import Work
from .routing import sort_routes
from .target import Target, target_of


class Weights(NamedTuple):
    packed: Tensor
    bias: Tensor | None


class ExpertsPlan:
    """Every kernel that a layer can need, so that its first call leaves nothing to compile at any token count."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up: str,
        down: str,
        activation: str,
        settings: tuple[float, float] = (0.0, 0.0),
        fp8: bool = False,
    ) -> None:
        if fp8:
            target.require_fp8("activation_format")
        self.fp8 = fp8
        self.has_few_path = target.has_clusters or not fp8  # see csrc/few_store_fp8.cuh
        self.down = Projection(parse_layout(down), dtype, target, [tuning.FEW_DOWN] * self.has_few_path, fp8=fp8)
        up_tiles = [replace(tile, scatters=self.down.layout.orders == 1) for tile in tuning.FEW_UP] * self.has_few_path
        self.up = Projection(parse_layout(gate_up), dtype, target, up_tiles, activation, settings, fp8)
        self._helper_specs = [specs.SORT_ROUTES, specs.sum_routes(dtype), *[specs.quantize_tokens(dtype)] * fp8]
        self.specs = [*self.up.specs, *self.down.specs, *self._helper_specs]

    def load(self, device_index: int) -> "ExpertsPlan":
        kernels = driver.load(self.specs, device_index)
        self.up.bind(kernels)
        self.down.bind(kernels)
        self._helpers = {spec.name: kernels[spec] for spec in self._helper_specs}
        return self

    def _quantize(self, x: Tokens, release_first: bool) -> tuple[Tokens, driver.Launch]:
        """See csrc/quantize_tokens.cu."""
        (rows, columns), given = x.values.shape, x.scales
        out = Tokens.empty_fp8(rows, columns, x.values.device)
        groups = out.values.shape[1] // 128
        return out, self._helpers["quantize_tokens"].launch(
            (ceil_div(rows * groups, 16), 1, 1),
            (128, 1, 1),
            0,
            *(x.values.data_ptr(), x.params()[2], pointer(given), *((0, 0) if given is None else given.stride())),
            *(
                *map(pointer, out),
                given is not None and given.dtype == torch.int32,
                rows,
                columns,
                groups,
                release_first,
            ),
        )

    def _empty_inner(self, routes: int, like: Tensor) -> Tokens:
        if self.fp8:
            return Tokens.empty_fp8(routes, self.up.width, like.device)
        return Tokens(like.new_empty(routes, self.up.width))

    def few(self, out: Tensor, x: Tokens, routing: Routing, up: Weights, down: Weights) -> Work | None:
        per_row, inner = routing.top_k, self._empty_inner(routing.routes, out)
        launches, scratch = [], [*inner]
        if self.fp8:
            x, quantizing = self._quantize(x, release_first=False)
            launches, scratch = [quantizing], [*inner, *x]
        elif self.up.layout.orders:
            x, per_row = self.up.reorder(x, up.packed, routing.params, routing.routes, per_row), 1
        places = self.down.places(down.packed) if self.down.layout.orders == 1 else (0, 0)
        launches.append(self.up.few(inner, x, *up, routing, per_row, int(routing.tokens > 1), places))
        if self.down.layout.orders == 2:
            inner = self.down.reorder(inner, down.packed, routing.params, routing.routes, 1)
        launches.append(self.down.few(Tokens(out), inner, *down, routing))
        if self.up.layout.orders or self.down.layout.orders:
            return None
        return Work(launches, [tensor for tensor in scratch if tensor is not None])

    def grouped(self, out: Tensor, x: Tokens, routing: Routing, up: Weights, down: Weights) -> None:
        count = routing.routes
        if self.fp8:
            x, _ = self._quantize(x, release_first=True)
        which = tuning.pick_grouped(self.up.grouped_tiles, count, routing.global_experts)
        tables = sort_routes(self._helpers["sort_routes"], routing, self.up.grouped_tiles[which].max_tokens, out.device)
        sources, positions = tables.sources, tables.extra
        if self.up.layout.orders:
            x, sources = self.up.reorder(x, up.packed, routing.params, count, routing.top_k, positions), 0
        inner = self._empty_inner(count, out)
        self.up.grouped(which, inner, x, *up, tables.capacity, tables[:2], sources)
        del x  # a reordered or quantized copy makes room for the routes
        if self.down.layout.orders:
            inner = self.down.reorder(inner, down.packed, routing.params, count, 0, positions)
        routes = out.new_empty(count, self.down.width)
        self.down.grouped(
            which, Tokens(routes), inner, *down, tables.capacity, tables[:2], gains=tables.gains, settled=True
        )

        chunks = self.down.width // 8
        pieces = ceil_div(chunks, 128)
        grid, block = (routing.tokens, pieces, 1), (32 * ceil_div(chunks, 32 * pieces), 1, 1)
        self._helpers["sum_routes"].launch(
            grid, block, 0, routes.data_ptr(), positions, out.data_ptr(), chunks, routing.top_k
        )


@functools.cache
def _plan(
    device_index: int,
    dtype: torch.dtype,
    layouts: tuple[str, str],
    activation: str,
    alpha: float | None,
    limit: float | None,
    fp8: bool,
) -> ExpertsPlan:
    settings = _activations.resolve(activation, alpha, limit)
    return ExpertsPlan(target_of(device_index), dtype, *layouts, activation, settings, fp8).load(device_index)


def fused_moe(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
    activation_format: str | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Work | None:
    layouts = (gate_up_layout, down_layout)
    plan = _plan(x.get_device(), out.dtype, layouts, activation, alpha, limit, activation_format == "fp8")
    routing = Routing(topk_ids, topk_weights, expert_map, gate_up.shape[0])
    if not (routing.routes and routing.experts and routing.global_experts):
        out.zero_()
        return None
    x = aligned_rows(x)
    weights = Weights(gate_up, contiguous(gate_up_bias)), Weights(down, contiguous(down_bias))
    are_few = tuning.takes_few_path(routing.tokens, routing.top_k, routing.global_experts)
    if are_few and plan.has_few_path and not batch_invariant:
        return plan.few(out, Tokens(x, x_scales), routing, *weights)
    if routing.tokens <= tuning.CHUNK_TOKENS:
        plan.grouped(out, Tokens(x, x_scales), routing, *weights)
    else:
        for start in range(0, routing.tokens, tuning.CHUNK_TOKENS):
            part = slice(start, start + tuning.CHUNK_TOKENS)
            tokens = Tokens(x[part], None if x_scales is None else x_scales[part])
            plan.grouped(
                out[part], tokens, Routing(topk_ids[part], topk_weights[part], expert_map, routing.experts), *weights
            )
    return None
