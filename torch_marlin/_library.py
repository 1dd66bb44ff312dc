"""Registers `torch.ops.marlin.*`: each op of `meta/registry.py`, for every dispatch key that it needs."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from ._autograd.kernel import autograd_kernel
from ._runtime.repeats import checking_once, repeating
from .meta.checks import FLOAT_DTYPES
from .meta.overlap import find_overlap
from .meta.registry import OPS, Op

Kernel = Callable[..., Any]

# `Library` costs a call about a third of what `torch.library.custom_op` does.
_library = torch.library.Library("marlin", "DEF")
_OPTIONAL_TENSOR = torch.OptionalType.ofTensor()


def _bound(function: Kernel, op: Op, leading: int = 0) -> Kernel:
    """`function` as one that takes the schema's arguments, after `leading` others."""
    if (record := op.record) is None:
        return function
    return lambda *args, **kwargs: function(*args[:leading], record(*args[leading:], **kwargs))


def _checking(op: Op, schema: Any) -> Kernel:
    """The dispatcher lets None through for any tensor."""
    required = [(at, each.name) for at, each in enumerate(schema.arguments) if isinstance(each.type, torch.TensorType)]
    allocate = _bound(op.allocate, op)

    def checked(*args: Any) -> Any:
        for at, name in required:
            if args[at] is None:
                raise TypeError(f"{name}: must be a tensor, got None")
        return allocate(*args)

    return checked


def _filling(allocate: Kernel, compute: Kernel) -> Kernel:
    def implementation(*args: Any) -> Any:
        compute(out := allocate(*args), *args)
        return out

    return implementation


def _refusing_overlap(implementation: Kernel, op: Op, schema: Any, allocate: Kernel) -> Kernel:
    """Outside the checks that a repeated call skips, since its tensors may lie elsewhere."""
    tensors = {at: each for at, each in enumerate(schema.arguments) if each.type.isSubtypeOf(_OPTIONAL_TENSOR)}
    written = {at: each.name for at, each in tensors.items() if each.is_write}
    if not written:
        return implementation
    compared = written if op.copies_inputs else {at: each.name for at, each in tensors.items()}

    def checked(*args: Any) -> Any:
        if message := find_overlap(args, written, compared):
            allocate(*args)  # a wrong shape or layout is the plainer fault
            raise ValueError(message)
        return implementation(*args)

    return checked


def _without_autocast(compute: Kernel) -> Kernel:
    guarded = torch.autocast("cpu", enabled=False)(compute)
    return lambda *args: (guarded if torch.is_autocast_enabled("cpu") else compute)(*args)


def _elsewhere(name: str, allocate: Kernel) -> Kernel:
    def refuse(*args: Any) -> None:
        allocate(*args)
        device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
        raise NotImplementedError(f"torch.ops.marlin.{name} runs on the CPU and on CUDA devices, got {device}")

    return refuse


def _narrowing(overload: Any, device_type: str) -> Kernel:
    """Autocast changes x alone: scales and routing weights keep their bits, and sums are float32 anyway."""
    names = [argument.name for argument in overload._schema.arguments]

    def kernel(x: Any, *others: Any) -> Any:
        if x is not None and x.dtype in FLOAT_DTYPES:
            asked = dict(zip(names[1:], others, strict=False)).get("out_dtype")
            x = x.to(asked or torch.get_autocast_dtype(device_type))
        with torch.autocast(device_type, enabled=False):
            return overload(x, *others)

    return kernel


def _register(name: str, op: Op) -> None:
    _library.define(op.schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.marlin, name)
    schema = packet.default._schema
    allocate = _checking(op, schema)
    cpu, cuda = (_bound(op.implementations[key], op, leading=1) for key in ("CPU", "CUDA"))
    torch.library.register_fake(f"marlin::{name}", allocate, lib=_library)
    on_cpu = _filling(checking_once(allocate) if op.repeats else allocate, _without_autocast(cpu))
    on_cuda = (repeating if op.repeats else _filling)(allocate, cuda)
    _library.impl(name, _refusing_overlap(on_cpu, op, schema, allocate), "CPU")
    _library.impl(name, _refusing_overlap(on_cuda, op, schema, allocate), "CUDA")
    _library.impl(name, _elsewhere(name, allocate), "CompositeExplicitAutograd")
    if schema.returns:
        _library.impl(name, autograd_kernel(packet.default, op.gradient), "Autograd", with_keyset=True)
    if op.narrows_x:
        _library.impl(name, _narrowing(packet.default, "cpu"), "AutocastCPU")
        _library.impl(name, _narrowing(packet.default, "cuda"), "AutocastCUDA")
    if op.flops:
        flops = _bound(op.flops, op)
        register_flop_formula(packet)(lambda *args, out_shape, **kwargs: flops(*args, **kwargs))


for _part in ("meta", "_cpu", "_cuda", "_autograd"):
    _package = importlib.import_module(f"{__package__}.{_part}")
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
for _name, _op in OPS.items():
    _register(_name, _op)
