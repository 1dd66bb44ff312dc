"""`commit_tokens`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, U32, Reads, Writes
from ..._runtime.spec import Spec
from ...meta.registry import on_cuda
from ..tensors import contiguous
from .choosing import RowsParams


class CommitParams(NamedTuple):
    tokens: Reads
    scores: RowsParams
    active: Reads
    anchors: Writes
    positions: Writes
    report: Writes
    anchor_stride: I64
    counter_stride: I64
    position_stride: I64
    report_request_stride: I64
    report_slot_stride: I64
    report_score_stride: I64
    slots: int
    counters: int
    columns: U32


@dataclass(frozen=True)
class CommitTokens(Spec):
    source = "sampling/commit_tokens.cu"
    params = CommitParams


@on_cuda
def commit_tokens(
    out: None,
    anchors: Tensor,
    positions: Tensor,
    report: Tensor,
    tokens: Tensor,
    scores: Tensor,
    active: Tensor | None = None,
) -> None:
    requests, slots, columns = scores.shape
    params = CommitParams(
        tokens=tokens.contiguous(),
        scores=RowsParams.of(scores),
        active=contiguous(active),
        anchors=anchors,
        positions=positions,
        report=report,
        anchor_stride=anchors.stride(0),
        counter_stride=positions.stride(0),
        position_stride=positions.stride(1),
        report_request_stride=report.stride(0),
        report_slot_stride=report.stride(1),
        report_score_stride=report.stride(2),
        slots=slots,
        counters=positions.shape[0],
        columns=columns,
    )
    Chain(scores.get_device()).launch(CommitTokens(), params, (requests, 1, 1), (32, 1, 1))
    torch.autograd.graph.increment_version((anchors, positions, report))
