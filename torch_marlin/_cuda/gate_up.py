"""`fused_gate_up`: which kernels run, and in what order."""

import torch
from torch import Tensor

from .. import _activations
from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.mlp import FusedGateUp
from ..meta.registry import on_cuda_repeating
from .gemm.activate import Activate
from .gemm.few_floats import FewFloats, MatrixParams
from .gemm.few_gate_up import FewGateUp
from .gemm.fusion import NO_NORM, NO_RESIDUAL, NormParams, takes_norm
from .gemm.operands import EpilogueSettings, Tokens
from .gemm.rms_norm import normalize
from .linear import LinearPlan, project
from .routing.routing import check_route_count
from .tensors import aligned, as_rows
from .tuning import rules


class GateUpPlan:
    """Unquantized weights and a handful of tokens are one launch. Otherwise `Activate` follows the products."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        layouts: tuple[str | None, ...],
        activation: str,
        normed: bool,
        weighed: bool,
        settled: bool,
    ) -> None:
        self.target = target
        epilogue = EpilogueSettings(dtype, activation)
        family = [] if any(layouts) else FewFloats.family(target, dtype, normed and takes_norm(dtype))
        self.few = [FewGateUp(each.floats, each.registers, epilogue) for each in family]
        self.activate = Activate(epilogue)
        self.specs: list[Spec] = [*self.few, self.activate, *LinearPlan(target, dtype, layouts, normed, settled).specs]
        if normed and weighed:  # `Activate` needs the normalized tokens, so the products then get those
            self.specs += LinearPlan(target, dtype, layouts, False, settled).specs


@on_cuda_repeating
def fused_gate_up(out: Tensor, call: FusedGateUp) -> Work | None:
    parts = call.projections
    device = out.get_device()
    options = (call.activation, call.norm_weight is not None, call.weigher is not None, call.settled)
    plan = driver.loaded_plan(GateUpPlan, device, out.dtype, tuple(part.layout for part in parts), *options)
    rows = as_rows(call.x)
    check_route_count("x", len(rows))
    if not len(rows):
        return None
    norm = NormParams.of(call.norm_weight, call.eps)
    weigher = None if call.weigher is None else aligned(call.weigher)
    output = Tokens(out.view(len(rows), -1)).as_output(*_activations.resolve(call.activation, call.alpha, call.limit))

    if plan.few and len(rows) <= rules.MAX_FLOAT_TOKENS and all(part.a is None for part in parts):
        kernel = next(each for each in plan.few if len(rows) <= each.floats.max_tokens)
        matrices = [MatrixParams.of(part.weight, part.bias) for part in parts]
        chain = Chain(device, settled=(call.gate, call.up, call.weigher, call.norm_weight) if call.settled else ())
        if norm.weight is not None and not kernel.floats.normed:
            rows = normalize(chain, rows, norm)
            norm = NO_NORM
        kernel.launch(chain, plan.target, output, rows, norm, matrices, weigher)
        return chain.work()

    before = Chain(device)
    if norm.weight is not None and weigher is not None:
        rows = normalize(before, rows, norm)
        call = call._replace(norm_weight=None)
    products = [out.new_empty(len(rows), output.width) for _ in parts]
    multiplying = project(products, call._replace(x=rows), parts, NO_RESIDUAL)
    after = Chain(device)
    plan.activate.launch(after, output, products, rows, weigher)
    return Work.joined(before.work(), multiplying, after.work(), scratch=products)
