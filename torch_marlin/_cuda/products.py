"""`marlin_gemm` and `moe_wna16_marlin_gemm`: which kernels run, and in what order."""

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.layout import parse_layout
from ..meta.products import DenseProduct, GroupedProduct
from ..meta.registry import on_cuda, on_cuda_repeating
from .gemm.few_tokens import FewTokens
from .gemm.fusion import NO_RESIDUAL, ResidualParams
from .gemm.grouped_gemm import GroupedGemm, Variant
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens, Weights
from .gemm.reorder_columns import ReorderColumns, reorder_columns
from .gemm.small_gemm import SmallGemm
from .gemm.sum_shares import SumShares, sum_shares
from .quantize.quantize_rows import QuantizeRows, quantize_rows
from .routing.adopt_tables import AdoptTables, adopt_tables
from .routing.routing import RoutingParams, check_route_count
from .tensors import aligned_rows, as_rows
from .tuning import rules
from .tuning.dense import pick_dense_tile
from .tuning.tables import table_for
from .tuning.tiles import Split


class ProductPlan:
    """Every kernel that one product can need: with a dense matrix, or else by the caller's tables."""

    def __init__(self, target: Target, dtype: torch.dtype, layout: str, dense: bool) -> None:
        self.target, self.layout = target, parse_layout(layout)
        self.format = format = FormatSettings.of(self.layout, dtype)
        weighting = EpilogueSettings(dtype, gain="output")
        self.grouped = GroupedGemm.family(self.layout, format, weighting, target)
        self.split = GroupedGemm.family(self.layout, format, weighting, target, Variant(split=True)) if dense else []
        self.tiles = [spec.tile for spec in self.grouped]
        few_tiles = table_for(target).few_dense if dense else ()
        self.few = [FewTokens.of(self.layout, format, tile, EpilogueSettings(dtype)) for tile in few_tiles]
        small_tiles = table_for(target).small if dense else ()
        self.small = [SmallGemm.of(self.layout, format, tile, target) for tile in small_tiles]
        # The slowest to compile come first.
        self.specs: list[Spec] = [*reversed(self.grouped), *self.split, *self.small, *self.few]
        if self.split:
            self.specs.append(SumShares(dtype))
        if not dense:
            self.specs.append(AdoptTables())
        if self.layout.orders:
            self.specs.append(ReorderColumns())

    @property
    def kind(self) -> tuple[FormatSettings, int]:
        """Products of one kind run the same kernels."""
        return self.format, self.layout.orders

    def launch_split(
        self,
        chain: Chain,
        out: Tensor,
        rows: Tokens,
        weights: Weights,
        split: Split,
        residual: ResidualParams = NO_RESIDUAL,
    ) -> None:
        if self.layout.orders:
            rows = reorder_columns(chain, rows, weights)
        shares = chain.empty(out, split.shares, len(rows.values), self.layout.rows, dtype=torch.float32)
        self.split[0].launch(chain, self.target, Tokens(shares).as_output(), rows, weights, split=split)
        sum_shares(chain, out, shares, weights.bias, residual)

    def launch(self, chain: Chain, out: Tensor, rows: Tokens, weights: Weights, batch_invariant: bool = False) -> None:
        """The dense product."""
        tokens = len(rows.values)
        small = None if batch_invariant else rules.pick_small(tokens, [self.layout], self.target)
        if small is None and not batch_invariant and (split := rules.pick_split(tokens, self.layout, self.target)):
            return self.launch_split(chain, out, rows, weights, split)
        self.launch_unsplit(chain, out, rows, weights, small, batch_invariant)

    def launch_unsplit(
        self,
        chain: Chain,
        out: Tensor,
        rows: Tokens,
        weights: Weights,
        small: int | None,
        batch_invariant: bool = False,
    ) -> None:
        """small: what `rules.pick_small` chose for this matrix alone."""
        tokens = len(rows.values)
        output = Tokens(out).as_output()
        if self.layout.orders:
            rows = reorder_columns(chain, rows, weights)
        if small is not None:
            return self.small[small].launch(chain, self.target, rows, [(weights, out)])
        few = None if batch_invariant else rules.pick_dense_few(tokens, self.layout, self.target)
        if few is None:
            product = self.grouped[pick_dense_tile(self.tiles, tokens, self.layout.rows, self.target)]
            product.launch(chain, self.target, output, rows, weights)
        else:
            self.few[few].launch(chain, self.target, output, rows, weights)


class FoldedProductPlan:
    """The dense product on FP8 tokens with one scale each."""

    def __init__(self, target: Target, dtype: torch.dtype, layout: str) -> None:
        target.require_fp8("activation_format")
        self.target, self.layout = target, parse_layout(layout)
        format = FormatSettings.of(self.layout, dtype, "fp8_token")
        self.grouped = GroupedGemm.family(self.layout, format, EpilogueSettings(dtype, gain="output"), target)
        self.specs: list[Spec] = [*reversed(self.grouped), QuantizeRows(dtype)]

    def launch(self, chain: Chain, out: Tensor, rows: Tokens, weights: Weights) -> None:
        tiles = [spec.tile for spec in self.grouped]
        product = self.grouped[rules.pick_fewest(tiles, len(rows.values), 1)]
        product.launch(chain, self.target, Tokens(out).as_output(), quantize_rows(chain, rows, True), weights)


@on_cuda_repeating
def marlin_gemm(out: Tensor, call: DenseProduct) -> Work | None:
    x, chain = call.x, Chain(call.x.get_device())
    plan = driver.loaded_plan(ProductPlan, x.get_device(), x.dtype, call.layout, True)
    folded = call.activation_format and driver.loaded_plan(FoldedProductPlan, x.get_device(), x.dtype, call.layout)
    weights, rows = Weights("weight", call.weight, plan.layout, call.bias), Tokens(as_rows(x))
    check_route_count("x", len(rows.values))
    if not len(rows.values):
        return None
    if folded and call.rounds_to_fp8:
        folded.launch(chain, out, rows, weights)
    else:
        plan.launch(chain, out, rows, weights, call.batch_invariant)
    return chain.work()


@on_cuda
def moe_wna16_marlin_gemm(out: Tensor, call: GroupedProduct) -> None:
    x, routes, experts = call.x, len(out), len(call.weight)
    plan = driver.loaded_plan(ProductPlan, x.get_device(), x.dtype, call.layout, False)
    check_route_count("sorted_token_ids", max(routes, call.entries))
    out.zero_()
    if not (routes and experts and call.entries):
        return
    weights, rows = Weights("weight", call.weight, plan.layout, call.bias), Tokens(aligned_rows(x))
    product = plan.grouped[rules.first_holding(plan.tiles, call.block_size)]
    owners = call.expert_ids.new_full((routes, 1), -1) if plan.layout.orders else None
    chain, output = Chain(x.get_device()), Tokens(out).as_output()
    tables = adopt_tables(chain, call, product.tile.max_tokens, call.top_k if owners is None else 1, owners)
    if owners is not None:
        rows = reorder_columns(chain, rows, weights, RoutingParams.of(owners, None, None, experts), call.top_k)
    product.launch(
        chain,
        plan.target,
        output,
        rows,
        weights,
        tables,
        sources=tables.sources,
        targets=tables.targets,
        gains=tables.gains,
    )
