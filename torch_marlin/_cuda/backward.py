"""The backward passes of the three products: which kernels run, and in what order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.params import Pointer, float_type
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.products import GroupedProduct
from ..meta.registry import on_cuda, on_cuda_repeating
from ..meta.training import KEPT_TENSORS, AdaptedMoe, Kept
from .gemm.activation_backward import FirstProductParams, GainGradientParams
from .gemm.grouped_gemm import GroupedGemm
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens, Weights
from .gemm.reorder_columns import reorder_columns
from .gemm.sum_routes import SumRoutes, sum_routes
from .inner_backward import InnerBackwardPlan, InnerWork
from .layer import Layer, pieces_of
from .low_rank.convert_floats import ConvertFloats, convert_floats
from .low_rank.factor_products import Rows
from .low_rank.updates import UpdateGradient, update_kernels
from .routing.adopt_tables import adopt_tables
from .routing.routing import RoutingParams
from .routing.sort_routes import SORT_KERNELS, sort_routes
from .routing.tables import Tables
from .tensors import aligned_rows, as_rows
from .transposed import Routes, TransposedPlan
from .tuning import rules
from .tuning.dense import pick_dense_tile


class ExpertsBackwardPlan:
    """Both products transposed. The first also runs again, unless the forward pass kept it."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up_layout: str,
        down_layout: str,
        activation: str,
        weights_on_input: bool,
        adapted: bool,
    ) -> None:
        self.target, self.weights_on_input = target, weights_on_input
        self.up = TransposedPlan(target, dtype, gate_up_layout, adapted)
        activating = EpilogueSettings(dtype, activation, "input" if weights_on_input else "output")
        self.down = InnerBackwardPlan(target, down_layout, activating, adapted)
        layout, plain = self.up.layout, EpilogueSettings(dtype, gain="output")
        format = FormatSettings.of(layout, dtype)
        self._again = [] if adapted else GroupedGemm.family(layout, format, plain, target)
        self.specs: list[Spec] = [*self.down.specs, *self.up.specs, *reversed(self._again)]
        self.specs += [*SORT_KERNELS, SumRoutes(dtype), ConvertFloats()]
        if adapted:
            self.specs += update_kernels(dtype)

    def run(
        self,
        chain: Chain,
        of_x: Tensor,
        of_gains: Tensor,
        of_out: Tokens,
        x: Tokens,
        routing: RoutingParams,
        layer: Layer,
        of_updates: Sequence[UpdateGradient | None],
        batch_invariant: bool,
    ) -> None:
        first, second = layer.up_update, layer.down_update
        of_first, of_second = of_updates
        which = rules.pick_grouped(self.up.tiles, routing.routes, routing.global_experts)
        tables = sort_routes(chain, routing, self.up.tiles[which].max_tokens, of_x, in_order=layer.needs_order)

        of_products = Tokens(chain.empty(of_x, routing.routes, self.up.layout.rows))
        products = layer.products
        if products is None:
            products = of_products.values
            self._multiply_again(chain, which, of_products, x, layer.up, routing, tables)
        back_first = back_second = activations = None
        if second and of_second:
            gains = None if self.weights_on_input else tables.gains  # `activations` have them, and its terms do not
            back_second = of_second.through_b(chain, second, Rows(of_out, tables, tables.sources), gains)
            activations = chain.empty(of_x, routing.routes, layer.down.layout.columns)
        work = InnerWork(
            routing=routing,
            tables=tables,
            layer=layer,
            which=which,
            of_out=of_out,
            addend=back_second,
            first=FirstProductParams(products, of_products.values, layer.up.bias, float_type(layer.up.bias)),
            of_gains=GainGradientParams.of(of_gains, of_out.values, None if self.weights_on_input else layer.down.bias),
            activations=activations,
        )
        self.down.launch(chain, work, batch_invariant)

        if of_second and back_second and activations is not None:
            of_second.through_a(chain, back_second, Rows(Tokens(activations), tables))
        if first and of_first:
            back_first = of_first.through_b(chain, first, Rows(of_products, tables))
            of_first.through_a(chain, back_first, Rows(x, tables, tables.sources))
        routes = chain.empty(of_x, routing.routes, of_x.shape[1])
        self.up.launch(chain, which, routes, of_products, layer.up, Routes(routing, tables), back_first)
        sum_routes(chain, of_x, routes, tables.positions, None)

    def _multiply_again(
        self, chain: Chain, which: int, out: Tokens, x: Tokens, up: Weights, routing: RoutingParams, tables: Tables
    ) -> None:
        """Without gain or bias."""
        sources: Pointer = tables.sources
        if up.layout.orders:
            x, sources = reorder_columns(chain, x, up, routing, routing.top_k, tables.positions), None
        unbiased = Weights("gate_up", up.packed, up.layout, None)
        self._again[which].launch(chain, self.target, out.as_output(), x, unbiased, tables, sources=sources)


@on_cuda_repeating
def _fused_moe_backward(out: Sequence[Tensor], gradient: Tensor, *args: Any) -> Work | None:
    kept, given = Kept(*args[:KEPT_TENSORS]), AdaptedMoe.of(*args[KEPT_TENSORS:])
    call, (of_x, of_weights), chain = given.layer, out[:2], Chain(gradient.get_device())
    settings = (call.gate_up_layout, call.down_layout, call.activation, call.apply_router_weight_on_input)
    plan = driver.loaded_plan(ExpertsBackwardPlan, of_x.get_device(), of_x.dtype, *settings, given.has_updates)
    if not (pieces := pieces_of(call)):
        for each in out:
            each.zero_()
        return None
    x, of_out = aligned_rows(call.x), aligned_rows(gradient)
    layer = Layer.of(given, kept, of_x.dtype)
    is_wide = of_weights.dtype == torch.float32
    of_gains = of_weights if is_wide else chain.empty(of_x, *of_weights.shape, dtype=torch.float32)
    of_updates = [
        given.gate_up and UpdateGradient(chain, given.gate_up, *out[2:4]),
        given.down and UpdateGradient(chain, given.down, *out[4:6]),
    ]
    for part, routing in pieces:
        own = chain if len(pieces) == 1 else Chain(chain.device_index)  # the next piece can then have its scratch
        rows = (of_x[part], of_gains[part], Tokens(of_out[part]), Tokens(x[part]))
        plan.run(own, *rows, routing, layer.for_tokens(part), of_updates, call.batch_invariant)
    if not is_wide:
        convert_floats(chain, of_weights, of_gains)
    for of_update in filter(None, of_updates):
        of_update.finish(chain)
    return chain.work() if len(pieces) == 1 else None


@on_cuda_repeating
def _marlin_gemm_backward(out: Tensor, gradient: Tensor, x: Tensor, weight: Tensor, layout: str) -> Work | None:
    plan, chain = driver.loaded_plan(TransposedPlan, out.get_device(), out.dtype, layout), Chain(out.get_device())
    if not out.numel():
        return None
    rows, weights = as_rows(gradient), Weights("weight", weight, plan.layout, None)
    which = pick_dense_tile(plan.tiles, len(rows), plan.layout.stored_columns, plan.target)
    plan.launch(chain, which, out.view(len(rows), -1), Tokens(rows), weights)
    return chain.work()


@on_cuda
def _moe_wna16_marlin_gemm_backward(out: tuple[Tensor, Tensor], gradient: Tensor, *args: Any) -> None:
    call = GroupedProduct(*args)
    (of_x, of_gains), routes, experts = out, len(gradient), len(call.weight)
    plan = driver.loaded_plan(TransposedPlan, of_x.get_device(), of_x.dtype, call.layout)
    of_rows = of_x.new_zeros(routes, of_x.shape[1])
    owners = call.expert_ids.new_full((routes, 1), -1)
    if routes and experts and call.entries:
        weights, of_y = Weights("weight", call.weight, plan.layout, None), Tokens(aligned_rows(gradient))
        chain, which = Chain(of_x.get_device()), rules.first_holding(plan.tiles, call.block_size)
        tables = adopt_tables(chain, call, plan.tiles[which].max_tokens, routes_per_row=1, owners=owners)
        routing = RoutingParams.of(owners, None, None, experts)
        plan.launch(chain, which, of_rows, of_y, weights, Routes(routing, tables, tables.sources, tables.targets))
    by_token = of_rows.view(len(of_x), call.top_k, of_x.shape[1])
    if call.topk_weights is None:
        of_gains.zero_()
    else:
        by_token, is_routed = by_token.float(), owners[:, 0] >= 0
        of_gains.copy_(torch.linalg.vecdot(by_token, call.x[:, None].float()).flatten())
        if call.bias is not None and experts:
            of_gains += torch.linalg.vecdot(gradient.float(), call.bias[owners[:, 0]].float())
        of_gains.masked_fill_(~is_routed, 0)
        by_token *= call.topk_weights.flatten().where(is_routed, 0).view(len(of_x), call.top_k, 1)
    of_x.copy_(by_token.sum(1))
