"""The autograd kernel of every op: an input that needs a gradient gets the right one, or an error.

`torch.library.register_autograd` does the same, but fails under `torch.func.grad` and drops forward-mode tangents.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..meta.registry import on_cpu, on_cuda

Gradients = dict[str, Tensor]
Formula = Callable[[Tensor, dict[str, Any], list[Tensor]], Gradients]

_NO_GRADIENT = "torch.ops.marlin.{} has no gradient: detach it, or run the op under torch.no_grad()"


@on_cpu
@on_cuda
def _no_gradient(out: Tensor, gradient: Tensor, like: Tensor, what: str) -> None:
    raise RuntimeError(_NO_GRADIENT.format(what))


def autograd_kernel(overload: Any, formula: Formula | None) -> Callable[..., Any]:
    name, arguments = overload._opname, overload._schema.arguments
    names, defaults = [each.name for each in arguments], [each.default_value for each in arguments]
    lists = [at for at, each in enumerate(arguments) if each.type == torch.ListType.ofTensors()]

    def below_autograd(keyset: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, keyset: Any, modes: tuple[bool, bool], *args: Any) -> Any:
        # An outer level of torch.func must see the call as it was made.
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            out = below_autograd(keyset, *args)
        values = (*args, *defaults[len(args) :])  # the dispatcher drops those at the end that have their default
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]
        integers = [each for each in out if each.dtype in (torch.int32, torch.int64)] if isinstance(out, tuple) else []
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values), *integers)
        ctx.set_materialize_grads(not integers or len(integers) < len(out) - 1)  # zeros for integers cost a launch each
        return out

    def backward(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, last = ctx.saved_tensors, of_outputs[-1]
        if last is None:
            return (None,) * len(ctx.needs_input_grad)
        values = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
        by_name = dict(zip(names, values, strict=True))
        with torch.autocast(last.device.type, enabled=False):
            known = formula(last, by_name, list(saved[len(names) :])) if formula else {}
        needed = dict(zip(names, ctx.needs_input_grad[2:], strict=False))
        for key in needed:
            if needed[key] and key not in known:
                known[key] = torch.ops.marlin._no_gradient(last, by_name[key], f"{name}'s {key}")
        return None, None, *(known[key] if needed[key] else None for key in needed)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"torch.ops.marlin.{name} has no forward-mode derivative; use reverse mode")

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}  # type: ignore[arg-type]
    function: Any = type(f"marlin_{name}_", (_SingleLevelFunction,), methods)

    def kernel(keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level < 0 and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return below_autograd(keyset, *args)
        for at in lists if torch.is_grad_enabled() else ():
            if any(each.requires_grad for each in args[at]):  # autograd would not see them
                raise RuntimeError(_NO_GRADIENT.format(f"{name}'s {names[at]}"))
        with enable_single_level_autograd_function():
            return function.apply(keyset, (torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()), *args)

    return kernel
