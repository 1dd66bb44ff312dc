"""`fused_moe`: which kernels run, and in what order."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _activations
from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target, target_of
from .._weights.layout import parse_layout
from ..meta.experts import FusedMoe
from ..meta.registry import on_cuda_repeating
from .gemm.few_tokens import FewTokens
from .gemm.fusion import ResidualParams
from .gemm.grouped_gemm import GroupedGemm
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens, Weights
from .gemm.reorder_columns import ReorderColumns, reorder_columns
from .gemm.sum_routes import SumRoutes, sum_routes
from .quantize.quantize_tokens import QuantizeTokens, quantize_tokens
from .routing.routing import RoutingParams
from .routing.sort_routes import SortRoutes, sort_routes
from .tensors import aligned, aligned_rows
from .tuning import rules
from .tuning.tables import table_for


class Layer(NamedTuple):
    up: Weights
    down: Weights
    settings: tuple[float, float]  # the activation's alpha and limit


class ExpertsPlan:
    """Every kernel that a layer can need, so that its first call leaves nothing to compile at any token count."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up_layout: str,
        down_layout: str,
        activation: str,
        fp8: bool,
        weights_on_input: bool,
    ) -> None:
        if fp8:
            target.require_fp8("activation_format")
        self.target, self.dtype, self.fp8, self.weights_on_input = target, dtype, fp8, weights_on_input
        self.up, self.down = up, down = parse_layout(gate_up_layout), parse_layout(down_layout)
        up_format, down_format = FormatSettings.of(up, dtype, fp8), FormatSettings.of(down, dtype, fp8)
        activating = EpilogueSettings(
            dtype, activation, "input" if weights_on_input else "none", "fp8" if fp8 else "rows"
        )
        weighting = EpilogueSettings(dtype, gain="output")
        self._grouped_up = GroupedGemm.family(up, up_format, activating, target)
        self._grouped_down = GroupedGemm.family(down, down_format, weighting, target)
        # The slowest to compile come first.
        self.specs: list[Spec] = [*reversed(self._grouped_up), *reversed(self._grouped_down)]

        table = table_for(target)
        # An FP8 output is gathered within a cluster.
        self.has_few_path = (target.has_clusters or not fp8) and rules.fits_grid(table.few_down, down)
        if self.has_few_path:
            storing = activating._replace(destination="scattered") if down.orders == 1 else activating
            summing = EpilogueSettings(dtype) if weights_on_input else weighting
            self._few_up = [FewTokens.of(up, up_format, tile, storing) for tile in table.few_up]
            self._few_down = FewTokens.of(down, down_format, table.few_down, summing)
            self.specs += [*self._few_up, self._few_down]
        self.specs += [SortRoutes(), SumRoutes(dtype)]
        if up.orders or down.orders:
            self.specs.append(ReorderColumns())
        if fp8:
            self.specs.append(QuantizeTokens(dtype))

    def _empty_inner(self, routes: int, like: Tensor) -> Tokens:
        if self.fp8:
            return Tokens.empty_fp8(routes, self.down.columns, like.device)
        return Tokens(like.new_empty(routes, self.down.columns))

    def few(self, out: Tensor, x: Tokens, routing: RoutingParams, layer: Layer, residual: Tensor | None) -> Work:
        up, down, settings = layer
        chain = Chain(out.get_device())
        inner = self._empty_inner(routing.routes, out)
        scratch, routes_per_row = [*inner], routing.top_k
        if self.fp8:
            x = quantize_tokens(chain, x, self.dtype, release_first=False)
            scratch += x
        elif self.up.orders:
            x, routes_per_row = reorder_columns(chain, x, up, routing, routing.top_k), 1
        first = self._few_up[len(out) > 1]
        scatters_for = down if self.down.orders == 1 else None
        first.launch(chain, self.target, inner.as_output(*settings), x, up, routing, routes_per_row, scatters_for)
        if self.down.orders == 2:
            inner = reorder_columns(chain, inner, down, routing)
        output = Tokens(out).as_output()
        self._few_down.launch(chain, self.target, output, inner, down, routing, residual=ResidualParams(residual))
        return Work(chain.launches, [tensor for tensor in scratch if tensor is not None])

    def grouped(self, out: Tensor, x: Tokens, routing: RoutingParams, layer: Layer, residual: Tensor | None) -> None:
        up, down, settings = layer
        chain = Chain(out.get_device())
        which = rules.pick_grouped([spec.tile for spec in self._grouped_up], routing.routes, routing.global_experts)
        first, second = self._grouped_up[which], self._grouped_down[which]
        if self.fp8:
            x = quantize_tokens(chain, x, self.dtype, release_first=True)
        tables = sort_routes(chain, routing, first.tile.max_tokens, out.device)
        up_gains, down_gains = (tables.gains, None) if self.weights_on_input else (None, tables.gains)
        sources: int | None = tables.sources
        if self.up.orders:
            x, sources = reorder_columns(chain, x, up, routing, routing.top_k, tables.positions), None
        inner = self._empty_inner(routing.routes, out)
        first.launch(chain, self.target, inner.as_output(*settings), x, up, tables, sources=sources, gains=up_gains)
        del x  # a reordered or quantized copy makes room for the routes
        if self.down.orders:
            inner = reorder_columns(chain, inner, down, routing, routes_per_row=0, positions=tables.positions)
        routes = out.new_empty(routing.routes, self.down.rows)
        second.launch(chain, self.target, Tokens(routes).as_output(), inner, down, tables, gains=down_gains)
        sum_routes(chain, out, routes, tables.positions, residual)


@functools.cache
def _loaded_plan(
    device_index: int, dtype: torch.dtype, layouts: tuple[str, str], activation: str, fp8: bool, weights_on_input: bool
) -> ExpertsPlan:
    plan = ExpertsPlan(target_of(device_index), dtype, *layouts, activation, fp8, weights_on_input)
    driver.load(plan.specs, device_index)
    return plan


driver.on_forget(_loaded_plan.cache_clear)


@on_cuda_repeating
def fused_moe(out: Tensor, call: FusedMoe) -> Work | None:
    layouts, fp8 = (call.gate_up_layout, call.down_layout), call.activation_format == "fp8"
    plan = _loaded_plan(out.get_device(), out.dtype, layouts, call.activation, fp8, call.apply_router_weight_on_input)
    routing = RoutingParams.of(call.topk_ids, call.topk_weights, call.expert_map, experts=len(call.gate_up))
    if not (routing.routes and routing.experts and routing.global_experts):
        out.zero_() if call.residual is None else out.copy_(call.residual)
        return None
    x, tokens = aligned_rows(call.x), len(out)
    up = Weights("gate_up", call.gate_up, plan.up, call.gate_up_bias)
    down = Weights("down", call.down, plan.down, call.down_bias)
    layer = Layer(up, down, _activations.resolve(call.activation, call.alpha, call.limit))
    residual = None if call.residual is None else aligned(call.residual)
    are_few = rules.takes_few_path(tokens, routing.top_k, routing.global_experts)
    if are_few and plan.has_few_path and not call.batch_invariant:
        return plan.few(out, Tokens(x, call.x_scales), routing, layer, residual)
    if tokens <= rules.CHUNK_TOKENS:
        plan.grouped(out, Tokens(x, call.x_scales), routing, layer, residual)
        return None
    for start in range(0, tokens, rules.CHUNK_TOKENS):
        part = slice(start, start + rules.CHUNK_TOKENS)
        routing = RoutingParams.of(call.topk_ids[part], call.topk_weights[part], call.expert_map, routing.experts)
        scales = None if call.x_scales is None else call.x_scales[part]
        plan.grouped(out[part], Tokens(x[part], scales), routing, layer, None if residual is None else residual[part])
    return None
