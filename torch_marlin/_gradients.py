"""Gradients through frozen weights: to the activations, the routing weights and the router's logits.

The backward passes are PyTorch operations on any device. They expand one expert at a time and keep
nothing, and they ask the device which experts are in use, so a CUDA graph cannot hold them. Each is
wrapped in an op, which hides that from torch.compile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _activations
from ._cpu.products import by_expert, expand
from ._cpu.routing import local_experts

Gradients = dict[str, Tensor]
_OPS = torch.ops.marlin


def _fused_moe_backward(
    gradient: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_map: Tensor | None,
    activation: str,
    alpha: float | None,
    limit: float | None,
) -> tuple[Tensor, Tensor]:
    settings = _activations.resolve(activation, alpha, limit)
    of_x, of_weights = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (x, topk_weights))
    for expert, routes in by_expert(local_experts(topk_ids, len(gate_up), expert_map)):
        tokens = routes // topk_ids.shape[1]
        first, own = expand(gate_up, gate_up_layout, expert), gradient[tokens].float()
        inner = x[tokens].float() @ first.T + (0 if gate_up_bias is None else gate_up_bias[expert].float())
        of_activated = own @ expand(down, down_layout, expert)
        from_bias = 0 if down_bias is None else own @ down_bias[expert].float()
        of_weights.view(-1)[routes] = (of_activated * _activations.apply(inner, activation, *settings)).sum(
            -1
        ) + from_bias
        of_activated *= topk_weights.flatten()[routes, None]
        of_x.index_add_(0, tokens, _activations.backward(of_activated, inner, activation, *settings) @ first)
    return of_x.to(x.dtype), of_weights.to(topk_weights.dtype)


def _marlin_gemm_backward(gradient: Tensor, x: Tensor, weight: Tensor, layout: str) -> Tensor:
    return (gradient.float() @ expand(weight, layout, 0)).to(x.dtype).contiguous()


def _refuse(gradient: Tensor, like: Tensor, what: str) -> Tensor:
    raise RuntimeError(f"torch.ops.marlin.{what} has no gradient: detach it, or run the op under torch.no_grad()")


def _fused_moe(gradient: Tensor, arguments: dict[str, Any], output: Tensor) -> Gradients:
    if arguments["x_scales"] is not None:
        return {}
    # With FP8 activations this is the gradient of the layer without their rounding.
    return dict(
        zip(("x", "topk_weights"), _OPS._fused_moe_backward(gradient, *list(arguments.values())[:13]), strict=True)
    )


def _marlin_gemm(gradient: Tensor, arguments: dict[str, Any], output: Tensor) -> Gradients:
    gradients = {"x": _OPS._marlin_gemm_backward(gradient, *list(arguments.values())[:3])}
    if (bias := arguments["bias"]) is not None:
        gradients["bias"] = gradient.reshape(-1, len(bias)).sum(0, dtype=torch.float32).to(bias.dtype)
    return gradients


def _topk_route(gradient: Tensor, arguments: dict[str, Any], ids: Tensor) -> Gradients:
    logits, sigmoid = arguments["logits"], arguments["scoring"] == "sigmoid"
    scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
    chosen, gradient = scores.gather(1, ids.long()), gradient * arguments["scale"]
    if arguments["renormalize"]:
        total = chosen.sum(-1, keepdim=True) + 1e-20
        gradient = (gradient - (gradient * chosen).sum(-1, keepdim=True) / total) / total
    spread = torch.zeros_like(scores).scatter(1, ids.long(), gradient * chosen)
    return {
        "logits": (spread * (1 - scores) if sigmoid else spread - scores * spread.sum(-1, keepdim=True)).to(
            logits.dtype
        )
    }


_FORMULAS: dict[str, Callable[[Tensor, dict[str, Any], Any], Gradients]] = {
    "fused_moe": _fused_moe,
    "marlin_gemm": _marlin_gemm,
    "topk_route": _topk_route,
}


def define_backward_ops(library: torch.library.Library) -> None:
    def like(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)

    ops: tuple[tuple[str, Callable[..., Any], Callable[..., Any]], ...] = (
        ("_fused_moe_backward", _fused_moe_backward, lambda _, x, ids, weights, *rest: like(x, weights)),
        ("_marlin_gemm_backward", _marlin_gemm_backward, lambda _, x, *rest: like(x)[0]),
        ("_no_gradient", _refuse, lambda _, tensor, what: like(tensor)[0]),
    )
    for name, function, fake in ops:
        library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.cudagraph_unsafe,))
        library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"marlin::{name}", fake, lib=library)


def register_gradient(library: torch.library.Library, name: str) -> None:
    """An input that needs a gradient gets the right one, or an error in the backward pass."""
    names = [argument.name for argument in getattr(_OPS, name).default._schema.arguments]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]
        ids = output[0] if name == "topk_route" else None
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs), ids)

    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, ids = ctx.saved_tensors
        values = (other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True))
        arguments = dict(zip(names, values, strict=True))
        with torch.autocast(of_outputs[-1].device.type, enabled=False):
            known = _FORMULAS[name](of_outputs[-1], arguments, ids) if name in _FORMULAS else {}
        for key, needed in zip(names, ctx.needs_input_grad, strict=False):
            if needed and key not in known:
                known[key] = _OPS._no_gradient(of_outputs[-1], arguments[key], f"{name}'s {key}")
        return tuple(known[key] if needed else None for key, needed in zip(names, ctx.needs_input_grad, strict=False))

    torch.library.register_autograd(f"marlin::{name}", backward, setup_context=setup_context, lib=library)
