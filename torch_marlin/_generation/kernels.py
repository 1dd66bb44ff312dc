"""The kernels that `generate` can need, so that they compile side by side, or ahead of time."""

from typing import Any

import torch

from .._cuda.sampling.summarize_rows import SummarizeRows
from .._cuda.sampling.topk_lse import TopkLse
from .._cuda.sampling.verify_greedy import VerifyGreedy
from .._cuda.sampling.verify_sampling import VerifySampling
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._warm_up import kernels_of
from .drafter import Drafter
from .fused.layers import Decoder, decoder_kernels


def generation_kernels(
    model: Any, decoder: Decoder | None, drafter: Drafter | None, dtype: torch.dtype, target: Target
) -> list[Spec]:
    """decoder: for the fused step."""
    if decoder is None:
        needed = [spec for module in model.modules() for spec in kernels_of(module, dtype, target)]
    else:
        needed = decoder_kernels(model, decoder, dtype, target, 1 if drafter is None else drafter.slots + 1)
    if drafter is not None:
        needed += drafter._kernels(model, dtype, target)
    return list(dict.fromkeys([*needed, SummarizeRows(), TopkLse(), VerifyGreedy(), VerifySampling()]))
