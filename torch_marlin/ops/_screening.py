"""An LM head that reads fewer bytes, and gives the same best tokens."""

import torch
from torch import Tensor

from .._weights.sketch import Sketch


def screened_linear(
    x: Tensor,
    weight: Tensor,
    sketch: Sketch,
    top_k: int = 1,
    *,
    valid_rows: int | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    cap: float | None = None,
    settled: bool = False,
) -> Tensor:
    """Logits [..., N], in which each token's `top_k` best, and all that tie with those, have `fused_linear`'s bits.

    The others may be the sketch's estimates. They stay below the best, also after a division by a constant. So the
    result serves greedy decoding and sampling among the `top_k`, but not log-probabilities or penalties.

    x: [..., K]. More than 8 tokens take the whole product.
    weight: [N, K] in x's dtype.
    sketch: `torch_marlin.sketch` of the weight's present values. The op cannot tell if it is out of date.
    top_k: at most 64.
    valid_rows: only the first so many compete, where a vocabulary is padded. Slice the others off the result.
    cap: for logits that will become cap * tanh(logits / cap), which makes more of them tie. The op does not apply it.
    norm_weight, eps, settled: as in `fused_linear`.
    """
    if not isinstance(sketch, Sketch):
        raise TypeError(f"sketch: must be what torch_marlin.sketch returns, got {type(sketch).__name__}")
    parts = (sketch.weight.packed, sketch.weight.layout, sketch.errors)
    return torch.ops.marlin.screened_linear.default(
        x, weight, *parts, top_k, valid_rows, norm_weight, eps, cap, settled
    )
