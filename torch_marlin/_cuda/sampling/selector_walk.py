"""`selector_walk`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.target import target_of
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from .choosing import Choosing


class SelectorParams(NamedTuple):
    candidate_ids: Reads
    scores: Reads
    uniforms: Reads
    temperatures: Reads
    greedy_mask: Reads
    tokens: Writes
    q: Writes
    scores_type: FloatType
    slots: int
    k: int
    pass_slots: int


@dataclass(frozen=True)
class SelectorWalk(Choosing):
    source = "sampling/selector_walk.cu"
    params = SelectorParams
    dynamic_shared = True


@on_cuda
def selector_walk(
    out: tuple[Tensor, Tensor],
    candidate_ids: Tensor,
    scores: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
) -> None:
    requests, slots, k = candidate_ids.shape
    quads = ceil_div(k, 4)
    slot_bytes = k * (16 * (quads | 1) + 8)
    pass_slots = min(slots, 1024 // k, (96 << 10) // slot_bytes)
    params = SelectorParams(
        candidate_ids=candidate_ids.contiguous(),
        scores=scores.contiguous(),
        uniforms=uniforms.contiguous(),
        temperatures=temperatures.contiguous(),
        greedy_mask=greedy_mask.contiguous(),
        tokens=out[0],
        q=out[1],
        scores_type=float_type(scores),
        slots=slots,
        k=k,
        pass_slots=pass_slots,
    )
    width = 1 << (quads - 1).bit_length()
    grid, block = (requests if slots else 0, 1, 1), (width, 32 * ceil_div(pass_slots * k, 32) // width, 1)
    # With more than half of an SM's shared memory each, few blocks cannot crowd on the SMs that fall free first.
    target = target_of(scores.get_device())
    least_bytes = target.shared_bytes // 2 + 1024 if 2 * requests <= target.sm_count else 0
    Chain(scores.get_device()).launch(SelectorWalk(), params, grid, block, max(pass_slots * slot_bytes, least_bytes))
