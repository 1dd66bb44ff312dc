"""Each op's gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..meta.registry import gradient
from ..meta.training import FACTORS, Kept
from .kernel import Gradients


def _call(overload: Any, *args: Any) -> Any:
    """Where nothing differentiates a backward pass, its op's autograd kernel would only cost a trip through Python."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return overload(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return overload(*args)


@gradient
def fused_moe(of_out: Tensor, arguments: dict[str, Any], integers: list[Tensor]) -> Gradients:
    if arguments["x_scales"] is not None:
        return {"residual": of_out}
    # With FP8 activations this is the gradient of the layer without their rounding.
    return _adapted_moe(of_out, arguments, integers)


@gradient
def _keeping_moe(of_out: Tensor, arguments: dict[str, Any], integers: list[Tensor]) -> Gradients:
    return _adapted_moe(of_out, arguments, integers)


@gradient
def _adapted_moe(of_out: Tensor, arguments: dict[str, Any], integers: list[Tensor]) -> Gradients:
    found = _call(torch.ops.marlin._fused_moe_backward.default, of_out, *Kept(*integers), *arguments.values())
    return dict(zip(("x", "topk_weights", *FACTORS), found, strict=True), residual=of_out)


@gradient
def moe_wna16_marlin_gemm(of_out: Tensor, arguments: dict[str, Any], integers: list[Tensor]) -> Gradients:
    of_x, of_gains = torch.ops.marlin._moe_wna16_marlin_gemm_backward(of_out, **arguments)
    if (gains := arguments["topk_weights"]) is None:
        return {"x": of_x}
    return {"x": of_x, "topk_weights": of_gains.view(gains.shape).to(gains.dtype)}


@gradient
def marlin_gemm(of_out: Tensor, arguments: dict[str, Any], integers: list[Tensor]) -> Gradients:
    x, weight, layout = arguments["x"], arguments["weight"], arguments["layout"]
    of_x = _call(torch.ops.marlin._marlin_gemm_backward.default, of_out, x, weight, layout)
    if (bias := arguments["bias"]) is None:
        return {"x": of_x}
    return {"x": of_x, "bias": of_out.reshape(-1, len(bias)).sum(0, dtype=torch.float32).to(bias.dtype)}


@gradient
def topk_route(of_weights: Tensor, arguments: dict[str, Any], integers: list[Tensor]) -> Gradients:
    logits, sigmoid, ids = arguments["logits"], arguments["scoring"] == "sigmoid", integers[0].long()
    scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
    chosen, of_chosen = scores.gather(1, ids), of_weights * arguments["scale"]
    if arguments["renormalize"]:
        total = chosen.sum(-1, keepdim=True) + 1e-20
        of_chosen = (of_chosen - (of_chosen * chosen).sum(-1, keepdim=True) / total) / total
    spread = torch.zeros_like(scores).scatter(1, ids, of_chosen * chosen)
    of_logits = spread * (1 - scores) if sigmoid else spread - scores * spread.sum(-1, keepdim=True)
    return {"logits": of_logits.to(logits.dtype)}
