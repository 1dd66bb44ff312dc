"""Noticing a write to a weight."""

import torch
from torch import Tensor


def checksum(x: Tensor) -> Tensor:
    """A hash of the bits of x, of any dtype and shape, as an int64 scalar on its device. It is the same on each device.

    It tells whether a weight has been written to, which a fused optimizer or `.data` leaves no other trace of. Any
    change, also of places or signs alone, gives another value but for a negligible chance. It is not cryptographic.
    """
    return torch.ops.marlin.checksum.default(x)
