"""`low_rank_moe`: which kernels run, and in what order."""

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.formats import ceil_div
from ..meta.experts import FusedMoe
from ..meta.low_rank import LowRankMoe, ReadyFactors
from ..meta.registry import on_cuda_repeating
from ..meta.training import RANK_STEP, AdaptedMoe, Kept
from .fused_moe import ExpertsPlan, fill_without_experts, run_pieces, with_aligned_inputs
from .gemm.few_tokens import FewTokens, UpTermsParams
from .gemm.fusion import ResidualParams
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens, Weights
from .layer import Layer, pieces_of
from .low_rank import MAX_RANK
from .low_rank.activate_low_rank import ActivateLowRank, factors_of
from .low_rank.updates import Update
from .routing.routing import RoutingParams
from .tensors import aligned
from .tuning import rules
from .tuning.tables import table_for


class LowRankPlan:
    """Every kernel that a layer can need. Many tokens take the grouped products of training."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up_layout: str,
        down_layout: str,
        activation: str,
        weights_on_input: bool,
    ) -> None:
        self.many = ExpertsPlan(target, dtype, gate_up_layout, down_layout, activation, None, weights_on_input, True)
        self.specs: list[Spec] = list(self.many.specs)
        up = self.many.up
        down = self.many.down
        table = table_for(target)
        self._has_few_path = not (weights_on_input or up.orders or down.orders) and rules.fits_grid(
            table.few_down, down
        )
        if self._has_few_path:
            tiles = [tile._replace(adapted=True) for tile in table.few_up]
            self._up = [FewTokens.of(up, FormatSettings.of(up, dtype), tile, EpilogueSettings(dtype)) for tile in tiles]
            weighting = EpilogueSettings(dtype, gain="output")
            tiles = [table.few_down._replace(adds_residual=adds, adapted=True) for adds in (False, True)]
            self._down = [FewTokens.of(down, FormatSettings.of(down, dtype), tile, weighting) for tile in tiles]
            self._activate = ActivateLowRank(EpilogueSettings(dtype, activation))
            self.specs += [*self._up, *self._down, self._activate]

    def takes_few_path(self, call: FusedMoe, routing: RoutingParams, layer: Layer) -> bool:
        """The grouped products need more launches with factors than without, so sorting pays later."""
        ranks = [update.a.shape[1] for update in (layer.up_update, layer.down_update) if update]
        are_few = routing.top_k <= rules.MAX_FEW_TOP_K and routing.routes <= rules.MAX_FEW_ROUTES
        return self._has_few_path and are_few and max(ranks, default=0) <= MAX_RANK and not call.batch_invariant

    def few(self, chain: Chain, out: Tensor, call: FusedMoe, routing: RoutingParams, layer: Layer) -> None:
        target = self.many.target
        products = chain.empty(out, routing.routes, self.many.up.rows)
        inner = Tokens(chain.empty(out, routing.routes, self.many.down.columns))
        without_bias = Weights("gate_up", layer.up.packed, layer.up.layout, None)
        first = self._up[len(out) > 1]
        a, _ = factors_of(layer.up_update)
        terms = chain.empty(out, routing.routes, a.rank, dtype=torch.float32)
        operands = (Tokens(products).as_output(), Tokens(call.x), without_bias, routing, routing.top_k)
        first.launch(chain, target, *operands, up_terms=UpTermsParams(terms, a))
        parts = self._activate.launch(chain, inner.as_output(*layer.settings), products, terms, routing, layer)
        second = self._down[call.residual is not None]
        residual = ResidualParams(call.residual)
        second.launch(
            chain, target, Tokens(out).as_output(), inner, layer.down, routing, residual=residual, down_terms=parts
        )


def _update(chain: Chain, factors: ReadyFactors | None, topk_ids: Tensor) -> Update | None:
    if factors is None:
        return None
    terms = chain.empty(factors.a, *topk_ids.shape, ceil_div(factors.a.shape[1], RANK_STEP) * RANK_STEP)
    return Update(aligned(factors.a), aligned(factors.b), factors.scale, terms)


@on_cuda_repeating
def low_rank_moe(out: Tensor, given: LowRankMoe) -> Work | None:
    call = with_aligned_inputs(given.layer)
    kind = (out.dtype, call.gate_up_layout, call.down_layout, call.activation, call.apply_router_weight_on_input)
    plan = driver.loaded_plan(LowRankPlan, out.get_device(), *kind)
    if not (pieces := pieces_of(call)):
        fill_without_experts(out, call)
        return None
    chain = Chain(out.get_device())
    layer = Layer.of(AdaptedMoe(call), Kept(), out.dtype)._replace(
        up_update=_update(chain, given.gate_up, call.topk_ids),
        down_update=_update(chain, given.down, call.topk_ids),
    )
    if plan.takes_few_path(call, pieces[0][1], layer):
        plan.few(chain, out, call, pieces[0][1], layer)
        return chain.work()
    return run_pieces(plan.many, chain, out, call, layer, pieces)
