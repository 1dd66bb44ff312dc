"""`screened_linear`: which kernels run, and in what order."""

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.layout import parse_layout
from .._weights.sketch import arithmetic_error
from ..meta.registry import on_cuda_repeating
from ..meta.screening import MAX_SCREENED_TOKENS, ScreenedLinear
from .gemm.few_floats import FewFloats, InputParams, MatrixParams
from .gemm.few_tokens import FewTokens
from .gemm.fusion import NO_NORM, NormParams, takes_norm
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens, Weights
from .gemm.rms_norm import normalize
from .gemm.screening import BoundGroups, EstimatesParams, RefineBest, RefineBestParams
from .linear import LinearPlan, fused_linear
from .tensors import aligned, as_rows
from .tuning import rules
from .tuning.tables import table_for


class ScreenPlan:
    def __init__(self, target: Target, dtype: torch.dtype, layout: str, normed: bool, settled: bool) -> None:
        self.target = target
        fuses_norm = normed and takes_norm(dtype)
        self.layout = sketch = parse_layout(layout)
        format = FormatSettings.of(sketch, dtype)
        tiles = (tile._replace(normed=fuses_norm, early=settled) for tile in table_for(target).few_dense[:2])
        self.estimates = [FewTokens.of(sketch, format, tile, EpilogueSettings(dtype)) for tile in tiles]
        self.whole = FewFloats.family(target, dtype, fuses_norm)[0]  # whose bits it must give
        assert self.whole.floats.max_tokens == MAX_SCREENED_TOKENS
        self.bound = BoundGroups(dtype)
        self.refine = RefineBest(self.whole.floats)
        self.specs: list[Spec] = [*self.estimates, self.bound, self.refine]
        self.specs += LinearPlan(target, dtype, (None,), normed, settled).specs


@on_cuda_repeating
def screened_linear(out: Tensor, call: ScreenedLinear) -> Work | None:
    device = out.get_device()
    options = (call.sketch_layout, call.norm_weight is not None, call.settled)
    plan = driver.loaded_plan(ScreenPlan, device, out.dtype, *options)
    tokens = call.x.numel() // call.x.shape[-1]
    estimate = plan.estimates[tokens > plan.estimates[0].tile.max_tokens]
    if not 0 < tokens <= MAX_SCREENED_TOKENS or not rules.fits_grid(estimate.tile, plan.layout):
        return fused_linear(out, call.whole)
    rows = as_rows(call.x)
    weight = aligned(call.weight)
    errors = call.errors.contiguous()
    norm = NormParams.of(call.norm_weight, call.eps)

    chain = Chain(device, settled=(call.sketch, call.norm_weight) if call.settled else ())
    if norm.weight is not None and not plan.whole.floats.normed:
        rows = normalize(chain, rows, norm)
        norm = NO_NORM
    if call.settled and not chain.is_settled(norm.weight):
        raise ValueError("settled: needs a contiguous norm_weight at a multiple of 16 bytes")
    rough = chain.empty(rows, tokens, plan.layout.rows)
    sketch = Weights("sketch", call.sketch, plan.layout, None)
    estimate.launch(chain, plan.target, Tokens(rough).as_output(), Tokens(rows), sketch, norm=norm)
    x = InputParams.of(rows, norm, early=False)
    estimates = EstimatesParams(rough, rough.stride(0), call.rows)
    bounds = plan.bound.launch(chain, weight, x, estimates, arithmetic_error(out.dtype, x.columns))
    rule = (call.top_k, call.cap or 0.0, call.tie)
    params = RefineBestParams(MatrixParams.of(weight, None), x, estimates, errors, bounds, *rule, out)
    plan.refine.launch(chain, params, plan.whole.warps(plan.target, x.tokens, x.columns, len(weight)))
    return chain.work()
