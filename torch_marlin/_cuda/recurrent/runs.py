"""The runs of tokens that the recurrent kernels take. See csrc/recurrent/runs.cuh."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.params import Pointer, Reads
from ...meta.recurrent import CausalConv, GatedRecurrence
from ..routing.routing import check_route_count


class RunsParams(NamedTuple):
    slots: Reads
    positions: Reads
    ends: Reads
    runs: int
    tokens: int
    slot_count: int
    early: bool = False

    @staticmethod
    def of(call: CausalConv | GatedRecurrence, tokens: int, state: Tensor) -> "RunsParams":
        check_route_count("tokens", tokens)
        places = (call.slots.contiguous(), call.positions.contiguous(), call.ends.contiguous())
        return RunsParams(*places, runs=len(call.slots), tokens=tokens, slot_count=len(state))

    @property
    def memory(self) -> tuple[Pointer, ...]:
        return self.slots, self.positions, self.ends
