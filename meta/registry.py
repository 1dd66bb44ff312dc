"""The ops. Each is declared beside its checks, and its implementations and gradient attach themselves by name."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Op:
    schema: str = field(init=False)
    allocate: Callable[..., Any] = field(init=False)  # checks the arguments and makes the outputs
    record: Callable[..., Any] | None = None  # binds the arguments, for an op whose functions take them as one
    narrows_x: bool = False  # under autocast, as torch.nn.Linear does
    copies_inputs: bool = False  # where they lie in a tensor that it writes. Other ops refuse that
    flops: Callable[..., int] | None = None  # from the arguments, with shapes in place of tensors
    implementations: dict[str, Callable[..., Any]] = field(default_factory=dict)  # by dispatch key; they fill outputs
    repeats: bool = False  # its CUDA implementation returns the `Work` that it did
    gradient: Callable[..., Any] | None = None


OPS: dict[str, Op] = defaultdict(Op)


def op(
    signature: str,
    *,
    record: Callable[..., Any] | None = None,
    narrows_x: bool = False,
    copies_inputs: bool = False,
    flops: Callable[..., int] | None = None,
) -> Callable[[Function], Function]:
    """Declares the op that the decorated function is named for. `signature` is its schema after the name."""

    def declare(allocate: Function) -> Function:
        entry = OPS[allocate.__name__]
        entry.schema, entry.allocate = allocate.__name__ + signature, allocate
        entry.record, entry.narrows_x, entry.flops = record, narrows_x, flops
        entry.copies_inputs = copies_inputs
        return allocate

    return declare


def on_cpu(function: Function) -> Function:
    OPS[function.__name__].implementations["CPU"] = function
    return function


def on_cuda(function: Function) -> Function:
    OPS[function.__name__].implementations["CUDA"] = function
    return function


def on_cuda_repeating(function: Function) -> Function:
    OPS[function.__name__].repeats = True
    return on_cuda(function)


def gradient(function: Function) -> Function:
    """It takes the last output's gradient, the arguments by name and the integer outputs. See _autograd/kernel.py."""
    OPS[function.__name__].gradient = function
    return function
