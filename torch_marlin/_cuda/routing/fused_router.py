"""`fused_router`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.repeats import Work
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target, target_of
from ..._weights.formats import ceil_div
from ...meta.decoder import FusedRouter
from ...meta.registry import on_cuda_repeating
from ..gemm.few_floats import TILE_ROWS, FloatSettings, InputParams, MatrixParams
from ..gemm.fusion import NO_NORM, NormParams, takes_norm
from ..gemm.rms_norm import RmsNorm, normalize
from ..tensors import aligned_rows, contiguous
from ..tuning import rules
from .topk_route import ChoicesParams, RuleParams, TopkRoute, choose_experts

_TOKENS = 8
_PRODUCT_BYTES = 16 * _TOKENS * (TILE_ROWS + 1) * 4  # floats::Product::Shared


class FusedRouterParams(NamedTuple):
    matrix: MatrixParams
    x: InputParams
    correction_bias: Reads
    normalized: Writes
    logits: Writes
    choices: ChoicesParams
    correction_type: FloatType
    logits_type: FloatType


def _registers(floats: FloatSettings, steps: int) -> int:
    holds_more_steps = steps > 4  # than `floats.registers` allows for; each step's weights stay in registers
    if holds_more_steps:
        return 128
    return floats.registers


@dataclass(frozen=True)
class FusedRouterKernel(Spec):
    source = "routing/fused_router.cu"
    params = FusedRouterParams
    dynamic_shared = True

    floats: FloatSettings
    rule: RuleParams
    blocks: int
    registers: int
    shared_bytes: int
    steps: int

    @staticmethod
    def of(
        target: Target, dtype: torch.dtype, weight: Tensor, rule: RuleParams, normed: bool
    ) -> "FusedRouterKernel | None":
        """None for a router that one cluster would read too slowly."""
        blocks = min(target.max_cluster, ceil_div(rule.experts, TILE_ROWS))
        shared_bytes = _PRODUCT_BYTES + _TOKENS * rule.warp_bytes + 4 * (_TOKENS + 1) * rule.experts + 16
        if not rules.fuses_router(weight.nbytes, blocks) or shared_bytes > target.shared_bytes:
            return None
        floats = FloatSettings(dtype, _TOKENS, normed and takes_norm(dtype), wide=weight.itemsize == 4)
        steps = rules.router_steps(weight.shape[1], floats.wide)
        return FusedRouterKernel(floats, rule, blocks, _registers(floats, steps), shared_bytes, steps)

    @property
    def min_capability(self) -> int:
        return 90 if self.blocks > 1 else 80

    @property
    def cluster(self) -> int:
        return self.blocks

    def order(self, params: FusedRouterParams) -> Order:
        constants = (params.matrix.data, params.matrix.bias, params.x.norm.weight, params.correction_bias)
        return Order(early=constants if params.x.early else ())


def router_kernels(target: Target, dtype: torch.dtype, weight: Tensor, rule: RuleParams, normed: bool) -> list[Spec]:
    fused = FusedRouterKernel.of(target, dtype, weight, rule, normed)
    return [spec for spec in (fused, TopkRoute(), RmsNorm(dtype) if normed else None) if spec is not None]


def _multiply_many(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dtype == logits.dtype and bias is not None:
        torch.addmm(bias.to(weight.dtype), x.to(weight.dtype), weight.T, out=logits)
    elif weight.dtype == logits.dtype:
        torch.mm(x.to(weight.dtype), weight.T, out=logits)
    else:
        _multiply_many(logits, x, weight.float(), bias)


@on_cuda_repeating
def fused_router(out: tuple[Tensor, Tensor, Tensor, Tensor], call: FusedRouter) -> Work | None:
    ids, weights, logits, normalized = out
    x, device, norm = aligned_rows(call.x), call.x.get_device(), NormParams.of(call.norm_weight, call.eps)
    rule = RuleParams.of(len(call.weight), call.top_k, call.scoring, call.renormalize, call.groups, call.kept_groups)
    choices = ChoicesParams.of(ids, weights, call.scale, call.expert_scales)
    correction = contiguous(call.correction_bias)
    matrix = MatrixParams.of(call.weight, call.bias)
    kernel = FusedRouterKernel.of(target_of(device), x.dtype, call.weight, rule, call.norm_weight is not None)
    token_blocks = ceil_div(len(x), _TOKENS)
    threads = 0
    if kernel is not None:
        blocks = kernel.blocks * token_blocks
        threads = 32 * rules.router_warps(target_of(device), blocks, x.shape[1], kernel.registers, kernel.steps)
        pays = rules.fuses_routing(call.weight.nbytes, len(x), token_blocks)
        if not pays or not driver.kernel(kernel, device).cluster_fits(threads, kernel.shared_bytes):
            kernel = None

    constants = (call.weight, call.bias, call.norm_weight, call.correction_bias)
    chain = Chain(device, settled=constants if call.settled else ())
    if call.norm_weight is not None and not (kernel and kernel.floats.normed):
        x, norm = normalize(chain, x, norm, normalized), NO_NORM
    if kernel is None:
        chain.call(_multiply_many, logits, x, call.weight, call.bias)
        choose_experts(chain, logits, correction, rule, choices)
        return chain.work()
    early = chain.is_settled(matrix.data, matrix.bias, norm.weight, correction)
    params = FusedRouterParams(
        matrix=matrix,
        x=InputParams.of(x, norm, early),
        correction_bias=correction,
        normalized=normalized if kernel.floats.normed else None,
        logits=logits,
        choices=choices,
        correction_type=float_type(correction),
        logits_type=float_type(logits),
    )
    chain.launch(kernel, params, (kernel.blocks, token_blocks, 1), (threads, 1, 1), kernel.shared_bytes)
    return chain.work()
