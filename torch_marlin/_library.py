"""Registers `torch.ops.marlin.*`: for each op its schema, fake, CPU and CUDA implementation."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from . import _gradients
from ._cuda.repeats import repeating

# `Library` costs a call about a third of what `torch.library.custom_op` does.
_library = torch.library.Library("marlin", "DEF")


def _checked(allocate: Callable[..., Any], compute: Callable[..., None]) -> Callable[..., Any]:
    def implementation(*args: Any, **kwargs: Any) -> Any:
        out = allocate(*args, **kwargs)
        compute(out, *args, **kwargs)
        return out

    return implementation


_gradients.define_backward_ops(_library)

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
        _combine = repeating if _name in ("fused_moe", "marlin_gemm") else _checked
        _library.impl(_name, _combine(_allocate, getattr(_cuda, _name)), "CUDA")
        if "!" not in _schema:  # autograd takes no formula for an op that changes an argument
            _gradients.register_gradient(_library, _name)
