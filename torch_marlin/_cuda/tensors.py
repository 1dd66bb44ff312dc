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


def as_rows(x: Tensor) -> Tensor:
    return aligned_rows(x.reshape(-1, x.shape[-1]))


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, from a multiple of 16 bytes."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def check_start(name: str, tensor: Tensor) -> None:
    """For what no copy can stand in for: a cache, which is written in place, or packed weights."""
    if tensor.data_ptr() % 16:
        raise ValueError(f"{name}: must start at a multiple of 16 bytes, got address {tensor.data_ptr():#x}")
