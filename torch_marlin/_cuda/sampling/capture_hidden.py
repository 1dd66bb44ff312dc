"""`capture_hidden`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Writes, float_type
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from .choosing import BLOCK, THREADS, Choosing, RowsParams


class CaptureParams(NamedTuple):
    hidden: RowsParams
    residual: RowsParams
    target: Writes
    target_row_stride: I64
    target_column_stride: I64
    target_type: FloatType
    columns: int


@dataclass(frozen=True)
class CaptureHidden(Choosing):
    source = "sampling/capture_hidden.cu"
    params = CaptureParams


def _apart_from(buffer: Tensor, tensor: Tensor | None) -> Tensor | None:
    """A part of the buffer itself could be written before it is read."""
    shares = tensor is not None and tensor.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr()
    return tensor.clone() if tensor is not None and shares else tensor


@on_cuda
def capture_hidden(out: None, buffer: Tensor, slot: int, hidden: Tensor, residual: Tensor | None = None) -> None:
    tokens, width = hidden.shape
    params = CaptureParams(
        hidden=RowsParams.of(_apart_from(buffer, hidden)),
        residual=RowsParams.of(_apart_from(buffer, residual)),
        target=buffer[:, slot * width :],
        target_row_stride=buffer.stride(0),
        target_column_stride=buffer.stride(1),
        target_type=float_type(buffer),
        columns=width,
    )
    Chain(buffer.get_device()).launch(CaptureHidden(), params, (tokens, ceil_div(width, 4 * THREADS), 1), BLOCK)
    torch.autograd.graph.increment_version(buffer)
