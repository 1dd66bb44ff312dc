"""An LM head that reads fewer bytes, and gives the same best tokens."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.screening import ScreenPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.sketch import Sketch, sketch
from ..meta.checks import FLOAT_DTYPES, check_tensor, require_tensors
from ._shared import own_copy


class ScreenedLinear(torch.nn.Module):
    """`ops.screened_linear`, with a frozen copy of the weight and its sketch. The keywords mean what they do there.

    weight: [out_features, in_features], in the activations' dtype.
    format: of the sketch, which follows `load_state_dict` and a change of dtype. After any other write to `weight`,
        call `refresh`.
    """

    weight: Tensor
    norm_weight: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        top_k: int = 1,
        *,
        format: str = "int8",
        valid_rows: int | None = None,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        cap: float | None = None,
    ) -> None:
        super().__init__()
        require_tensors(weight=weight)
        check_tensor("weight", weight, FLOAT_DTYPES, ("out_features", "in_features"), weight.device)
        self.out_features, self.in_features = weight.shape
        self.top_k = top_k
        self.format = format
        self.valid_rows = valid_rows
        self.eps = eps
        self.cap = cap
        self.register_buffer("weight", own_copy("weight", weight))
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))
        self._sketch: Sketch = sketch(self.weight, format)  # no child, so that it is neither saved nor cast

    def refresh(self) -> None:
        """Makes the sketch anew. That is in place where it can be, so that a captured graph sees the new values."""
        old = self._sketch
        new = sketch(self.weight, self.format)
        if (new.weight.layout, new.errors.device) != (old.weight.layout, old.errors.device):
            self._sketch = new
            return
        old.weight.packed.copy_(new.weight.packed)
        old.errors.copy_(new.errors)

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features]."""
        options = {name: getattr(self, name) for name in ("valid_rows", "norm_weight", "eps", "cap")}
        return ops.screened_linear(x, self.weight, self._sketch, self.top_k, **options)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = self.weight
        super()._apply(*args, **kwargs)
        if self.weight is not before:
            self.refresh()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return ScreenPlan(target, dtype, self._sketch.weight.layout, self.norm_weight is not None, settled=False).specs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, top_k={self.top_k}, format={self.format}, norm={self.norm_weight is not None}"
