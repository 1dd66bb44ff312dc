"""The two ends of a computation that is split over ranks which all hold the same input and the same loss."""

from typing import Any

import torch
from torch import Tensor


def _all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    collectives = torch.ops._c10d_functional  # the form that torch.compile traces
    return collectives.wait_tensor(collectives.all_reduce(tensor.contiguous(), "sum", group_name))


class Spread(torch.autograd.Function):
    """An input that every rank uses, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(gradient, ctx.group_name), None


class Gather(torch.autograd.Function):
    """The sum of the ranks' parts, each of which gets the whole gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group_name: str) -> Tensor:
        return _all_reduce(tensor, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
