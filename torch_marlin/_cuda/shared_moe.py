"""`shared_moe`. For one token the shared expert is part of the experts' two launches. Else it runs first."""

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.mlp import SharedMoe
from ..meta.registry import on_cuda_repeating
from ..meta.training import AdaptedMoe, Kept
from .fused_moe import ExpertsPlan, fused_moe, with_aligned_inputs
from .gate_up import GateUpPlan, fused_gate_up
from .gemm.few_tokens import SharedParams
from .gemm.fusion import ResidualParams
from .gemm.operands import Tokens
from .layer import Layer, pieces_of
from .linear import LinearPlan, fused_linear
from .routing.routing import RoutingParams
from .tensors import aligned
from .tuning.tables import table_for


class SharedPlan:
    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up_layout: str,
        down_layout: str,
        activation: str,
        weights_on_input: bool,
    ) -> None:
        self.routed = ExpertsPlan(target, dtype, gate_up_layout, down_layout, activation, None, weights_on_input)
        self.specs: list[Spec] = [
            *self.routed.specs,
            *GateUpPlan(target, dtype, (None,), activation, normed=False, weighed=False, settled=False).specs,
            *LinearPlan(target, dtype, (None,), normed=False, settled=True).specs,
        ]
        self.joins = self.routed.has_few_path and not (self.routed.up.orders or self.routed.down.orders)
        if self.joins:
            table = table_for(target)
            self._up = self.routed.few_kernel(table.few_up[0]._replace(shared=True))
            self._down = self.routed.few_kernel(table.few_down._replace(adds_residual=True, shared=True))
            self.specs += [self._up, self._down]

    def few(self, out: Tensor, given: SharedMoe, routing: RoutingParams) -> Work:
        call = with_aligned_inputs(given.layer)
        layer = Layer.of(AdaptedMoe(call), Kept(), out.dtype)
        matrices = (given.gate, given.up, given.down, given.weigher)
        gate, up, down, weigher = (None if each is None else aligned(each) for each in matrices)
        width, hidden = given.up.shape
        chain = Chain(out.get_device())
        shared_inner = chain.empty(out, width)
        gain = chain.empty(out, 1, dtype=torch.float32)
        shared = SharedParams(gate, up, down, weigher, shared_inner, gain, width, hidden, given.scale)
        inner = Tokens(chain.empty(out, routing.routes, self.routed.down.columns))
        target = self.routed.target
        first = (inner.as_output(*layer.settings), Tokens(call.x), layer.up, routing, routing.top_k)
        self._up.launch(chain, target, *first, shared=shared)
        second = (Tokens(out).as_output(), inner, layer.down, routing)
        self._down.launch(chain, target, *second, residual=ResidualParams(call.residual), shared=shared)
        return chain.work()


@on_cuda_repeating
def shared_moe(out: Tensor, given: SharedMoe) -> Work | None:
    call = given.layer
    device = out.get_device()
    kind = (call.gate_up_layout, call.down_layout, call.activation, call.apply_router_weight_on_input)
    plan = driver.loaded_plan(SharedPlan, device, out.dtype, *kind)
    if plan.joins and len(out) == 1 and len(pieces := pieces_of(call)) == 1:
        routing = pieces[0][1]
        if plan.routed.takes_few_path(call, routing):
            return plan.few(out, given, routing)
    inner = out.new_empty(len(out), len(given.up))
    first = fused_gate_up(inner, given.first_half)
    shared = torch.empty_like(out)
    # Only our own kernel runs before it.
    second = fused_linear(shared, given.second_half(inner)._replace(settled=True))
    return Work.joined(first, second, fused_moe(out, call._replace(residual=shared)), scratch=(inner, shared))
