"""`_cached_moe`: `fused_moe`'s kernels, between those that bring its experts.

A few tokens' products read the cache in place. The grouped ones read the call's own copy, into which held experts are
gathered: with so many routes some nearly always miss, and the link is far slower than that copy.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.expert_cache import CachedMoe
from ..meta.registry import on_cuda_repeating
from ..meta.training import AdaptedMoe, Kept
from .fetch_experts import FETCH_KERNELS, Fetcher
from .fused_moe import ExpertsPlan, fill_without_experts, roundings_of, run_pieces, with_aligned_inputs
from .gemm.operands import CacheParams
from .layer import Beside, Layer, pieces_of

_COPYING_SMS = 16  # twice what nearly fills an H100's link


class CachedPlan:
    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        gate_up_layout: str,
        down_layout: str,
        activation: str,
        activation_format: str | None,
        weights_on_input: bool,
    ) -> None:
        kind = (target, dtype, gate_up_layout, down_layout, activation)
        self.plans = {
            each: ExpertsPlan(*kind, each, weights_on_input, cached=True) for each in roundings_of(activation_format)
        }
        self.specs: list[Spec] = [*(spec for plan in self.plans.values() for spec in plan.specs), *FETCH_KERNELS]
        self.copying_sms = min(_COPYING_SMS, target.sm_count // 4) if target.has_dependent_launch else 0


@on_cuda_repeating
def _cached_moe(outs: Sequence[Tensor], given: CachedMoe) -> Work | None:
    gate_up, down, out = outs
    call = with_aligned_inputs(given.layer)._replace(gate_up=gate_up, down=down)
    device = out.get_device()
    kind = (call.gate_up_layout, call.down_layout, call.activation, call.activation_format)
    cached = driver.loaded_plan(CachedPlan, device, out.dtype, *kind, call.apply_router_weight_on_input)
    if not (pieces := pieces_of(call)):
        fill_without_experts(out, call)
        return None
    plan = cached.plans[call.rounding]
    is_few = len(pieces) == 1 and plan.takes_few_path(call, pieces[0][1])
    in_place = is_few and plan.reads_cache
    layer = Layer.of(AdaptedMoe(call), Kept(), out.dtype)
    chain = Chain(device)
    fetcher = Fetcher(chain, given.fetch, (gate_up, down), gathers=not in_place)
    if in_place:
        layer.up.cache = CacheParams(fetcher.slot_of, fetcher.gate_up.slots)
        layer.down.cache = CacheParams(fetcher.slot_of, fetcher.down.slots)

    with fetcher:
        if is_few or len(pieces) > 1 or not cached.copying_sms:
            fetcher.copy(fetcher.gate_up, fetcher.down)
        else:
            fetcher.copy(fetcher.gate_up)
            copy_down = partial(fetcher.copy, fetcher.down, early_blocks=cached.copying_sms)
            layer = layer._replace(beside_first=Beside(copy_down, cached.copying_sms))
        is_repeatable = run_pieces(plan, chain, out, call, layer, pieces) is not None
    return chain.work() if is_repeatable else None
