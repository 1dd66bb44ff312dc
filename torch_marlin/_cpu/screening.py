"""`screened_linear` on the CPU."""

from torch import Tensor

from .._weights.layout import parse_layout
from ..meta.decoder import Projection
from ..meta.registry import on_cpu
from ..meta.screening import MAX_SCREENED_TOKENS, ScreenedLinear
from . import calls
from .decoder import fused_linear, input_of, multiply


@on_cpu
def screened_linear(out: Tensor, call: ScreenedLinear) -> None:
    """PyTorch's sums for some rows need not be those of its whole product, so only the native code screens."""
    tokens = call.x.numel() // call.x.shape[-1]
    if not 0 < tokens <= MAX_SCREENED_TOKENS or not calls.takes_floats(out.dtype):
        fused_linear(out, call.whole)
        return
    x = input_of(call.whole)
    estimates = x.new_empty(*x.shape[:-1], parse_layout(call.sketch_layout).rows)
    multiply(estimates, x, Projection(call.sketch, call.sketch_layout, None))
    calls.refine_best(out, x, estimates, call)
