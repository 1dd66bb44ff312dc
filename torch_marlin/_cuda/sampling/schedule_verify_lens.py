"""`schedule_verify_lens`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ...meta.registry import on_cuda
from .choosing import BLOCK, Choosing, RowsParams


class ScheduleParams(NamedTuple):
    confidence: RowsParams
    budget: Reads
    verify_lens: Writes
    budget_is_64_bit: bool
    requests: int
    slots: int
    survival_eps: float


@dataclass(frozen=True)
class ScheduleVerifyLens(Choosing):
    source = "sampling/schedule_verify_lens.cu"
    params = ScheduleParams


@on_cuda
def schedule_verify_lens(out: Tensor, confidence: Tensor, budget: Tensor, survival_eps: float = 1e-6) -> None:
    requests, slots = confidence.shape
    params = ScheduleParams(
        confidence=RowsParams.of(confidence),
        budget=budget,
        verify_lens=out,
        budget_is_64_bit=budget.itemsize == 8,
        requests=requests,
        slots=slots,
        survival_eps=survival_eps,
    )
    Chain(out.get_device()).launch(ScheduleVerifyLens(), params, (requests, 1, 1), BLOCK)
