"""`checksum`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._runtime.chain import Chain
from .._runtime.params import I64, Reads, Writes
from .._runtime.spec import Spec
from .._runtime.target import target_of
from .._weights.formats import ceil_div
from ..meta.registry import on_cuda
from .sampling.choosing import BLOCK, THREADS
from .tensors import aligned

_BLOCK_BYTES = 64 * THREADS  # in one round
_SM_BLOCKS = 6


class ChecksumParams(NamedTuple):
    data: Reads
    bytes: I64
    sum: Writes


@dataclass(frozen=True)
class Checksum(Spec):
    source = "checksum.cu"
    params = ChecksumParams


@on_cuda
def checksum(out: Tensor, x: Tensor) -> None:
    x = aligned(x)
    out.zero_()
    device = x.get_device()
    blocks = min(ceil_div(x.nbytes, _BLOCK_BYTES), _SM_BLOCKS * target_of(device).sm_count)
    Chain(device).launch(Checksum(), ChecksumParams(x, x.nbytes, out), (blocks, 1, 1), BLOCK)
