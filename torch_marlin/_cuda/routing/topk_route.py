"""`topk_route`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from ..tensors import contiguous


class RuleParams(NamedTuple):
    experts: int
    top_k: int
    sigmoid: bool
    renormalize: bool
    groups: int
    kept_groups: int

    @staticmethod
    def of(
        experts: int, top_k: int, scoring: str, renormalize: bool, groups: int, kept_groups: int | None
    ) -> "RuleParams":
        return RuleParams(experts, top_k, scoring == "sigmoid", renormalize, groups, kept_groups or groups)

    @property
    def warp_bytes(self) -> int:
        return 4 * (2 * self.experts + self.groups + self.top_k)


class ChoicesParams(NamedTuple):
    ids: Writes
    weights: Writes
    ids_are_64_bit: bool
    scale: float
    expert_scales: Reads
    expert_scales_type: FloatType

    @staticmethod
    def of(ids: Tensor, weights: Tensor, scale: float, expert_scales: Tensor | None = None) -> "ChoicesParams":
        return ChoicesParams(
            ids, weights, ids.itemsize == 8, scale, contiguous(expert_scales), float_type(expert_scales)
        )


class RouteParams(NamedTuple):
    logits: Reads
    correction_bias: Reads
    choices: ChoicesParams
    rule: RuleParams
    logits_type: FloatType
    bias_type: FloatType
    tokens: int


@dataclass(frozen=True)
class TopkRoute(Spec):
    source = "routing/topk_route.cu"
    params = RouteParams
    dynamic_shared = True


def choose_experts(
    chain: Chain, logits: Tensor, correction_bias: Tensor | None, rule: RuleParams, choices: ChoicesParams
) -> None:
    params = RouteParams(
        logits=logits.contiguous(),
        correction_bias=contiguous(correction_bias),
        choices=choices,
        rule=rule,
        logits_type=float_type(logits),
        bias_type=float_type(correction_bias),
        tokens=len(logits),
    )
    warps = min(4 if rule.warp_bytes <= 16384 else 1, max(1, len(logits)))
    grid = (ceil_div(len(logits), warps), 1, 1)
    chain.launch(TopkRoute(), params, grid, (32, warps, 1), warps * rule.warp_bytes)


@on_cuda
def topk_route(
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> None:
    rule = RuleParams.of(logits.shape[1], top_k, scoring, renormalize, groups, kept_groups)
    choose_experts(Chain(logits.get_device()), logits, correction_bias, rule, ChoicesParams.of(*out, scale))
