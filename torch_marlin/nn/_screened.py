"""An LM head that reads fewer bytes, and gives the same best tokens."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.screening import ScreenPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.sketch import Sketch, overwrite, sketch
from ..meta.checks import FLOAT_DTYPES, check_tensor, require_tensors
from ..meta.screening import check_choice
from ..ops._moe import is_exporting
from ._shared import own_copy


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class ScreenedLinear(torch.nn.Module):
    """`ops.screened_linear`, with a frozen copy of the weight and its sketch. The keywords mean what they do there.

    weight: [out_features, in_features], in the activations' dtype.
    format: of the sketch, which is not saved. It follows `load_state_dict` and a change of dtype, and an eager call
        notices another weight or a write to it. Call `refresh` after a write through `.data`, and after any write
        if compiled or captured code runs next.

    Under `torch.export` it takes the whole product, since such a program can be given another weight but no new sketch.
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
        self._sketched = (self.weight, _writes(self.weight))
        check_choice(self.out_features, top_k, valid_rows, cap)

    def refresh(self) -> None:
        """Makes the sketch anew. That is in place where it can be, so that a captured graph sees the new values."""
        old = self._sketch
        new = sketch(self.weight, self.format)
        is_alike = new.weight.layout == old.weight.layout and new.weight.shape == old.weight.shape
        if is_alike and new.errors.device == old.errors.device:
            overwrite(old, new)
        else:
            self._sketch = new
        self._sketched = (self.weight, _writes(self.weight))

    def _follow_weight(self) -> None:
        source, writes = self._sketched
        if source is not self.weight or writes != _writes(source):
            self.refresh()

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features]."""
        if is_exporting():
            return ops.fused_linear(x, self.weight, norm_weight=self.norm_weight, eps=self.eps)
        if not torch.compiler.is_compiling():
            self._follow_weight()
        options = {name: getattr(self, name) for name in ("valid_rows", "norm_weight", "eps", "cap")}
        return ops.screened_linear(x, self.weight, self._sketch, self.top_k, **options)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._follow_weight()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return ScreenPlan(target, dtype, self._sketch.weight.layout, self.norm_weight is not None, settled=False).specs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, top_k={self.top_k}, format={self.format}, norm={self.norm_weight is not None}"
