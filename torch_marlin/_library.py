"""Registers `torch.ops.marlin.*`: for each op its schema, fake, CPU and CUDA implementation."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# `Library` costs a call about a third of what `torch.library.custom_op` does.
_library = torch.library.Library("marlin", "DEF")


def _checked(allocate: Callable[..., Any], compute: Callable[..., None]) -> Callable[..., Any]:
    def implementation(*args: Any, **kwargs: Any) -> Any:
        out = allocate(*args, **kwargs)
        compute(out, *args, **kwargs)
        return out

    return implementation


def _refuse_gradient(gradient: Tensor, like: Tensor, op: str) -> Tensor:
    raise RuntimeError(f"torch.ops.marlin.{op} has no gradient: detach its inputs, or run it under torch.no_grad()")


# An op, so that torch.compile can trace a backward pass that is never run.
_library.define("_no_gradient(Tensor gradient, Tensor like, str op) -> Tensor")
_library.impl("_no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("marlin::_no_gradient", lambda gradient, like, op: torch.empty_like(like), lib=_library)


def _register_no_gradient(name: str) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(
            *(value if isinstance(value, Tensor) and value.requires_grad else None for value in inputs)
        )

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse = torch.ops.marlin._no_gradient
        inputs = ctx.saved_tensors[: len(ctx.needs_input_grad)]
        return tuple(None if like is None else refuse(gradients[-1], like, name) for like in inputs)

    torch.library.register_autograd(f"marlin::{name}", backward, setup_context=setup_context, lib=_library)


# An op has the same name, in a module of the same name, in each of the three packages.
for _family in ("experts", "products", "routing", "quantization", "speculative"):
    _meta, _cpu, _cuda = (
        importlib.import_module(f"{__package__}.{part}.{_family}") for part in ("meta", "_cpu", "_cuda")
    )
    for _schema in _meta.SCHEMAS:
        _name = _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
        _allocate = getattr(_meta, _name)
        torch.library.register_fake(f"marlin::{_name}", _allocate, lib=_library)
        _library.impl(_name, _checked(_allocate, getattr(_cpu, _name)), "CPU")
        _library.impl(_name, _checked(_allocate, getattr(_cuda, _name)), "CUDA")
        if "!" not in _schema:  # autograd takes no formula for an op that changes an argument
            _register_no_gradient(_name)
