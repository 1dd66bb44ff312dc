"""`fused_moe`: which kernels run, and in what order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.params import Pointer
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.layout import parse_layout
from ..meta.experts import FusedMoe
from ..meta.registry import on_cuda_repeating
from ..meta.training import AdaptedMoe, Kept
from .gemm.few_tokens import FewTokens
from .gemm.fusion import ResidualParams
from .gemm.grouped_gemm import GroupedGemm, OverlapParams, Variant
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens
from .gemm.reorder_columns import ReorderColumns, reorder_columns
from .gemm.sum_routes import NO_REPORTS, Reports, SumRoutes, sum_routes
from .layer import Layer, pieces_of
from .low_rank.factor_products import Rows
from .low_rank.updates import update_kernels
from .quantize.quantize_rows import QuantizeRows, quantize_rows
from .quantize.quantize_tokens import QuantizeTokens, quantize_tokens
from .routing.routing import RoutingParams
from .routing.sort_routes import SORT_KERNELS, sort_routes
from .routing.tables import Tables
from .tensors import aligned, aligned_rows
from .tuning import rules
from .tuning.tables import table_for
from .tuning.tiles import WHOLE, FewTile


class _Sorted(NamedTuple):
    """What both grouped products of a call need."""

    chain: Chain
    routing: RoutingParams
    tables: Tables
    layer: Layer
    which: int  # of the tiles
    band_reports: Pointer  # if the second starts on the bands that the first has finished


class ExpertsPlan:
    """Every kernel that a layer can need, so that its first call leaves nothing to compile at any token count."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up_layout: str,
        down_layout: str,
        activation: str,
        activation_format: str | None,
        weights_on_input: bool,
        adapted: bool = False,
        keeps: bool = False,
        cached: bool = False,
    ) -> None:
        fp8, self.folded = activation_format == "fp8", activation_format == "fp8_token"
        if activation_format:
            target.require_fp8("activation_format")
        self.target, self.dtype, self.fp8, self.weights_on_input = target, dtype, fp8, weights_on_input
        self.up, self.down = up, down = parse_layout(gate_up_layout), parse_layout(down_layout)
        up_format, down_format = (FormatSettings.of(each, dtype, activation_format) for each in (up, down))
        activating = EpilogueSettings(
            dtype, activation, "input" if weights_on_input else "none", "fp8" if fp8 else "rows"
        )
        weighting = EpilogueSettings(dtype, gain="output")
        first = Variant(adapted=adapted, keeps=keeps or adapted)  # one build serves an adapter in and out of training
        short_groups = fp8 and rules.has_short_groups(up, down)  # both products must take the same token tiles
        self._grouped_up = GroupedGemm.family(up, up_format, activating, target, first, short_groups)
        self._grouped_down = GroupedGemm.family(
            down, down_format, weighting, target, Variant(adapted=adapted), short_groups
        )
        self._tiles = [spec.tile for spec in self._grouped_up]
        # The slowest to compile come first.
        self.specs: list[Spec] = [*reversed(self._grouped_up), *reversed(self._grouped_down)]

        table = table_for(target)
        self.has_few_path = not (adapted or self.folded) and rules.fits_grid(table.few_down, down)
        self.reads_cache = cached and not (up.orders or down.orders)  # other kernels read those orders
        if self.has_few_path:
            storing = activating._replace(destination="scattered" if down.orders == 1 else "rows")
            summing = EpilogueSettings(dtype) if weights_on_input else weighting
            self._few_roles = {"up": (up, up_format, storing), "down": (down, down_format, summing)}
            self._few_up = [self.few_kernel(tile) for tile in table.few_up]
            last = table.few_down._replace(releases_first=not cached)  # the next op can then fetch its weights sooner
            self._few_down = [self.few_kernel(last._replace(adds_residual=adds)) for adds in (False, True)]
            self.specs += [*self._few_up, *self._few_down]
        self.specs += [*SORT_KERNELS, SumRoutes(dtype)]
        if up.orders or down.orders:
            self.specs.append(ReorderColumns())
        if fp8:
            self.specs.append(QuantizeTokens(dtype))
        if self.folded:
            self.specs.append(QuantizeRows(dtype))
        if adapted:
            self.specs += update_kernels(dtype)

    def few_kernel(self, tile: FewTile) -> FewTokens:
        layout, format, epilogue = self._few_roles[tile.role]
        return FewTokens.of(layout, format, tile._replace(cached=self.reads_cache), epilogue)

    @property
    def one_token_kernels(self) -> tuple[FewTokens, FewTokens]:
        """Of both products, with a residual."""
        return self._few_up[0], self._few_down[1]

    def takes_few_path(self, call: FusedMoe, routing: RoutingParams) -> bool:
        tokens = len(call.topk_ids)
        if not self.has_few_path or call.batch_invariant:
            return False
        if not rules.takes_few_path(tokens, routing.top_k, routing.global_experts):
            return False
        up_fits = self._few_up[tokens > 1].most_splits(self.up, self.target, 1) > 0
        return up_fits and self._few_down[0].most_splits(self.down, self.target, routing.top_k) > 0

    def _empty_inner(self, chain: Chain, routes: int, like: Tensor) -> Tokens:
        if self.fp8:
            return Tokens.empty_fp8(chain, like, routes, self.down.columns)
        return Tokens(chain.empty(like, routes, self.down.columns))

    def few(
        self, chain: Chain, out: Tensor, x: Tokens, routing: RoutingParams, layer: Layer, residual: Tensor | None
    ) -> None:
        up, down, settings = layer[:3]
        inner = Tokens(chain.empty(out, routing.routes, self.down.columns))
        routes_per_row = routing.top_k
        if self.up.orders:
            x, routes_per_row = reorder_columns(chain, x, up, routing, routing.top_k), 1
        first = self._few_up[len(out) > 1]
        scatters_for = down if self.down.orders == 1 else None
        first.launch(chain, self.target, inner.as_output(*settings), x, up, routing, routes_per_row, scatters_for)
        if self.down.orders == 2:
            inner = reorder_columns(chain, inner, down, routing)
        output, second = Tokens(out).as_output(), self._few_down[residual is not None]
        second.launch(chain, self.target, output, inner, down, routing, residual=ResidualParams(residual))

    def grouped(
        self, chain: Chain, out: Tensor, x: Tokens, routing: RoutingParams, layer: Layer, residual: Tensor | None
    ) -> None:
        pick = rules.pick_fewest if self.folded else rules.pick_fp8 if self.fp8 else rules.pick_grouped
        which = pick(self._tiles, routing.routes, routing.global_experts)
        if self.fp8:
            x = quantize_tokens(chain, x, self.dtype)
        elif self.folded:
            x = quantize_rows(chain, x, release_first=True)
        tables = sort_routes(chain, routing, self._tiles[which].max_tokens, out, in_order=layer.needs_order)
        work = _Sorted(chain, routing, tables, layer, which, self._band_reports(routing, tables, layer, which))
        inner = self._first_product(work, x, out)
        if layer.beside_first:
            layer.beside_first.launch()
        routes, reports = self._second_product(work, inner)
        sum_routes(chain, out, routes, tables.positions, residual, reports)

    def _band_reports(self, routing: RoutingParams, tables: Tables, layer: Layer, which: int) -> Pointer:
        are_adjacent = not (layer.down_update or layer.beside_first or self.down.orders or self.folded)
        pays = rules.pays_to_start_early(self._tiles[which], self.down, routing.experts, routing.routes, self.target)
        return tables.band_reports if are_adjacent and pays else None

    def _first_product(self, work: _Sorted, x: Tokens, like: Tensor) -> Tokens:
        chain, routing, tables, layer, which, band_reports = work
        sources: Pointer = tables.sources
        addend = layer.up_update and layer.up_update.forward(chain, Rows(x, tables, sources))
        if self.up.orders:
            x, sources = reorder_columns(chain, x, layer.up, routing, routing.top_k, tables.positions), None
        inner = self._empty_inner(chain, routing.routes, like)
        guessed_experts = routing.experts if routing.routes >= routing.global_experts else 0
        self._grouped_up[which].launch(
            chain,
            self.target,
            inner.as_output(*layer.settings),
            x,
            layer.up,
            tables,
            sources=sources,
            gains=tables.gains if self.weights_on_input else None,
            addend=addend,
            kept=layer.products,
            overlap=OverlapParams(band_reports, reports_by_band=True, guessed_experts=guessed_experts),
            sections=WHOLE._replace(spare_sms=layer.beside_first.sms) if layer.beside_first else WHOLE,
        )
        return inner

    def _second_product(self, work: _Sorted, inner: Tokens) -> tuple[Tensor, Reports]:
        chain, routing, tables, layer, which, band_reports = work
        addend = layer.down_update and layer.down_update.forward(chain, Rows(inner, tables))
        if self.down.orders:
            inner = reorder_columns(chain, inner, layer.down, routing, routes_per_row=0, positions=tables.positions)
        if self.folded:
            inner = quantize_rows(chain, inner)
        tile, own_routes = self._tiles[which], routing.routes * routing.experts // routing.global_experts
        inner_bytes = own_routes * inner.values.shape[1] * inner.values.itemsize
        sections = rules.pick_sections(tile, self.down, routing.experts, own_routes, inner_bytes, self.target)
        shape, reports = [routing.routes, self.down.rows], NO_REPORTS
        if sections != WHOLE:
            shape = [sections.number, routing.routes, sections.columns]
            reports = Reports(tables.section_reports, tables.tile_count, tile.reports(sections.columns))
        routes = chain.empty(inner.values, *shape, dtype=self.dtype)
        self._grouped_down[which].launch(
            chain,
            self.target,
            Tokens(routes).as_output(),
            inner,
            layer.down,
            tables,
            gains=None if self.weights_on_input else tables.gains,
            addend=addend,
            overlap=OverlapParams(reports.counters, band_reports, awaited_per_tile=tile.reports(self.up.rows)),
            sections=sections,
        )
        return routes, reports


def roundings_of(activation_format: str | None) -> tuple[str | None, ...]:
    """Those that a layer computes in, at one token count or another."""
    return (activation_format, None) if activation_format == "fp8_token" else (activation_format,)


def run_pieces(
    plan: ExpertsPlan,
    chain: Chain,
    out: Tensor,
    call: FusedMoe,
    layer: Layer,
    pieces: list[tuple[slice, RoutingParams]],
) -> Work | None:
    """The layer's products, after whatever `chain` has launched for them."""
    x = call.x
    residual = call.residual
    if len(pieces) == 1:
        routing = pieces[0][1]
        path = plan.few if plan.takes_few_path(call, routing) else plan.grouped
        path(chain, out, Tokens(x, call.x_scales), routing, layer, residual)
        return chain.work()
    for part, routing in pieces:  # each with its own chain, whose scratch the next can have
        own = Tokens(x[part], None if call.x_scales is None else call.x_scales[part])
        own_residual = None if residual is None else residual[part]
        plan.grouped(Chain(out.get_device()), out[part], own, routing, layer.for_tokens(part), own_residual)
    return None


def with_aligned_inputs(call: FusedMoe) -> FusedMoe:
    return call._replace(x=aligned_rows(call.x), residual=None if call.residual is None else aligned(call.residual))


def fill_without_experts(out: Tensor, call: FusedMoe) -> None:
    if call.residual is None:
        out.zero_()
    else:
        out.copy_(call.residual)


def _run(out: Tensor, given: AdaptedMoe, kept: Kept) -> Work | None:
    call, variant = given.layer, (given.has_updates, kept.products is not None)
    kind = (out.get_device(), out.dtype, call.gate_up_layout, call.down_layout, call.activation)
    plans = {
        each: driver.loaded_plan(ExpertsPlan, *kind, each, call.apply_router_weight_on_input, *variant)
        for each in roundings_of(call.activation_format)
    }
    if not (pieces := pieces_of(call)):
        fill_without_experts(out, call)
        return None
    call = with_aligned_inputs(call)
    chain = Chain(out.get_device())
    layer = Layer.of(given, kept, out.dtype)
    for update, factors in ((layer.up_update, given.gate_up), (layer.down_update, given.down)):
        if update and factors:
            update.convert_factors(chain, factors)
    return run_pieces(plans[call.rounding], chain, out, call, layer, pieces)


@on_cuda_repeating
def fused_moe(out: Tensor, call: FusedMoe) -> Work | None:
    return _run(out, AdaptedMoe(call), Kept())


@on_cuda_repeating
def _keeping_moe(outs: Sequence[Tensor], call: FusedMoe) -> Work | None:
    products, out = outs
    return _run(out, AdaptedMoe(call), Kept(products))


@on_cuda_repeating
def _adapted_moe(outs: Sequence[Tensor], *args: Any) -> Work | None:
    *kept, out = outs
    return _run(out, AdaptedMoe.of(*args), Kept(*kept))
