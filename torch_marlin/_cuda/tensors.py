"""The copies that bring a tensor into a form that the kernels read."""

from torch import Tensor


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def aligned_rows(x: Tensor) -> Tensor:
    """`x` itself if each of its rows is contiguous and starts at a multiple of 16 bytes, else a copy."""
    strides = x.stride()
    if strides[-1] == 1 and strides[-2] < 1 << 30 and not ((strides[0] | strides[-2]) * x.itemsize | x.data_ptr()) % 16:
        return x
    return x.new_empty(x.shape).copy_(x)
