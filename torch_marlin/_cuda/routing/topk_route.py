"""`topk_route`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from ..tensors import contiguous


class RouteParams(NamedTuple):
    logits: Reads
    correction_bias: Reads
    ids: Writes
    weights: Writes
    logits_type: FloatType
    bias_type: FloatType
    tokens: int
    experts: int
    top_k: int
    sigmoid: bool
    renormalize: bool
    groups: int
    kept_groups: int
    scale: float


@dataclass(frozen=True)
class TopkRoute(Spec):
    source = "routing/topk_route.cu"
    params = RouteParams
    dynamic_shared = True


@on_cuda
def topk_route(
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> None:
    tokens, experts = logits.shape
    params = RouteParams(
        logits=logits.contiguous(),
        correction_bias=contiguous(correction_bias),
        ids=out[0],
        weights=out[1],
        logits_type=float_type(logits),
        bias_type=float_type(correction_bias),
        tokens=tokens,
        experts=experts,
        top_k=top_k,
        sigmoid=scoring == "sigmoid",
        renormalize=renormalize,
        groups=groups,
        kept_groups=kept_groups or groups,
        scale=scale,
    )
    warp_bytes = 4 * (2 * experts + groups + top_k)
    warps = min(4 if warp_bytes <= 16384 else 1, max(1, tokens))
    grid = (ceil_div(tokens, warps), 1, 1)
    Chain(logits.get_device()).launch(TopkRoute(), params, grid, (32, warps, 1), warps * warp_bytes)
