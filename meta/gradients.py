"""What stands in for a gradient that an op does not have."""

from torch import Tensor

from .registry import op


@op("(Tensor gradient, Tensor like, str what) -> Tensor")
def _no_gradient(gradient: Tensor, like: Tensor, what: str) -> Tensor:
    """An op, so that it raises when a compiled backward pass runs and not when it is traced."""
    return like.new_empty(like.shape)
