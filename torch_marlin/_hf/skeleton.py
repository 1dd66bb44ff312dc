"""Copies of modules with their code and settings but random float32 tensors, on which to try what they compute."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from .._cpu.calls import in_plain_pytorch
from .swaps import original_class

_CHUNK_TOKENS = 8
MAX_ELEMENTS = 1 << 24
_OFFSETS = 1 << 12


@contextmanager
def trial_conditions() -> Iterator[None]:
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")  # which slows each op
    with on_cpu, torch.autocast("cpu", enabled=False), torch.no_grad(), in_plain_pytorch():
        yield


@functools.lru_cache(maxsize=4)
def _pool(bits: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(bits)
    return torch.randn((1 << bits) + _OFFSETS, generator=generator, dtype=torch.float32, device="cpu")


def noise(shape: tuple[int, ...], salt: int) -> Tensor:
    """Standard normal numbers that cost next to nothing and leave the global generator alone."""
    count = torch.Size(shape).numel()
    if count > MAX_ELEMENTS:
        raise ValueError(f"a tensor of shape {list(shape)} is too large to try")
    return _pool(max(20, count.bit_length()))[salt * 37 % _OFFSETS :][:count].view(shape)


def _in_short_chunks(function: FunctionType) -> Any:
    """The delta rule pads a trial's few tokens to a chunk of 64, which would take a third of the trial's time."""
    if not function.__name__.startswith("torch_chunk_") or "chunk_size" not in inspect.signature(function).parameters:
        return function
    return functools.partial(function, chunk_size=_CHUNK_TOKENS)


def _in_pytorch(function: Any, depth: int = 2) -> Any:
    """The function without the kernels of other packages, or None if it calls none.

    transformers wraps some functions to call those where they are installed, in 5.17 even on CPU tensors.
    """
    if isinstance(function, torch.nn.Module):  # the `kernels` package wraps them once more
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    if not isinstance(function, FunctionType):
        return None
    if "is_new_implementation" in function.__code__.co_freevars:
        return _in_short_chunks(function.__wrapped__)  # type: ignore[attr-defined]
    if not depth or not isinstance(function := inspect.unwrap(function), FunctionType):
        return None
    code, names = function.__code__, function.__globals__
    plain = {name: own for name in code.co_names if (own := _in_pytorch(names.get(name), depth - 1))}
    if not plain:
        return None
    rebound = FunctionType(code, names | plain, argdefs=function.__defaults__, closure=function.__closure__)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


class Skeletons:
    """stand_in: gives what takes a module's place, or None to copy it. setting: gives an attribute's copy."""

    def __init__(
        self,
        stand_in: Callable[[torch.nn.Module, int], torch.nn.Module | None] = lambda module, salt: None,
        setting: Callable[[str, Any], Any] = lambda name, value: value,
    ) -> None:
        self._stand_in, self._setting, self._salt = stand_in, setting, 0

    def _like(self, tensor: Tensor) -> Tensor:
        self._salt += 1
        if not tensor.is_floating_point():
            return tensor.to("cpu", copy=True)
        values = noise(tensor.shape, self._salt)
        return values * tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.7 + 0.1 * values

    def of(self, module: torch.nn.Module) -> Any:
        self._salt += 1
        if (other := self._stand_in(module, self._salt)) is not None:
            return other
        copy = object.__new__(original_class(module))
        vars(copy).update({name: self._setting(name, value) for name, value in vars(module).items()})
        vars(copy).pop("_compiled_call_impl", None)
        torch.nn.Module.__init__(copy)  # which leaves it without hooks, tensors and children
        copy.training = False
        if forward := _in_pytorch(type(copy).forward):
            copy.forward = MethodType(forward, copy)
        for name, tensor in (module._parameters | module._buffers).items():
            copy._buffers[name] = None if tensor is None else self._like(tensor)
        copy._modules.update(
            {name: None if child is None else self.of(child) for name, child in module._modules.items()}
        )
        return copy


def wrong_rows(got: Tensor, want: Tensor) -> int:
    """Those that differ by far more than float32 rounds."""
    return int((~((got - want).norm(dim=-1) <= 1e-4 * want.norm(dim=-1))).sum())
