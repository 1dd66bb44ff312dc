"""The kernels that `generate` can need, so that they compile side by side, or ahead of time."""

from typing import Any

import torch

from .._cuda.low_rank.add_low_rank import AddLowRank
from .._cuda.sampling.schedule_verify_lens import ScheduleVerifyLens
from .._decoder.blocks import Build
from .._decoder.decoder import Decoder
from .._decoder.products import module_kernels
from .._engine.drafters import Proposer
from .._engine.drafters.policy import draft_counts
from .._engine.sampler import SAMPLER_KERNELS
from .._engine.screening import screening_kernels
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..nn._low_rank import is_whole_and_16_bit, low_rank_kernels


def fused_kernels(
    decoder: Decoder, drafter: Proposer | None, angles: int, dtype: torch.dtype, target: Target, fp8_cache: bool = False
) -> list[Spec]:
    counts = draft_counts(drafter.draft_tokens if drafter else 0)
    build = Build(dtype, target, angles, tuple(count + 1 for count in counts), fp8_cache)
    return _with_the_rest([*decoder.kernels(build), *screening_kernels(decoder, build)], drafter, build)


def own_code_kernels(model: Any, drafter: Proposer | None, dtype: torch.dtype, target: Target) -> list[Spec]:
    return _with_the_rest(module_kernels(model, dtype, target), drafter, Build(dtype, target, 0, ()))


def adapter_kernels(model: Any, dtype: torch.dtype, target: Target) -> list[Spec]:
    """Those that any LoRA adapter would add."""
    layers = (module for module in model.modules() if is_whole_and_16_bit(module))
    dense = [AddLowRank.of(dtype, normed) for normed in (False, True)]
    return [*dense, *(spec for layer in layers for spec in low_rank_kernels(layer, dtype, target))]


def _with_the_rest(specs: list[Spec], drafter: Proposer | None, build: Build) -> list[Spec]:
    if drafter is not None:
        specs = [*specs, *drafter.kernels(build), ScheduleVerifyLens()]
    return list(dict.fromkeys([*specs, *SAMPLER_KERNELS]))
