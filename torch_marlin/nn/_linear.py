"""`Linear`."""

import torch
from torch import Tensor

from .. import ops
from .._cuda.backward import TransposedPlan
from .._cuda.products import ProductPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight, quantize
from ..meta.checks import FLOAT_DTYPES, check_tensor
from ._shared import check_quantized, own_copy


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on a quantized weight [out_features, in_features]."""

    weight: QuantizedWeight  # type: ignore[assignment]
    bias: Tensor | None  # type: ignore[assignment]
    _known: tuple[Tensor, Tensor] | None = None  # an input and its result, from a launch shared with other layers

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, batch_invariant: bool = False) -> None:
        torch.nn.Module.__init__(self)
        check_quantized("weight", weight, ("out_features", "in_features"))
        self.out_features, self.in_features = weight.shape
        self.weight = weight.with_gating(False)
        self.batch_invariant = batch_invariant
        self.register_buffer("bias", own_copy("bias", bias))
        if bias is not None:
            check_tensor("bias", bias, FLOAT_DTYPES, (self.out_features,), weight.device)

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        format: str = "int4",
        group_size: int | None = None,
        symmetric: bool = True,
        batch_invariant: bool = False,
    ) -> "Linear":
        return cls(quantize(weight, format, group_size, symmetric), bias, batch_invariant)

    def reset_parameters(self) -> None:
        """It has none."""

    def forward(self, x: Tensor) -> Tensor:
        if (known := self._known) is not None and known[0] is x and not self._forward_pre_hooks:  # one may write to x
            return known[1]
        return ops.marlin_gemm(x, self.weight, self.bias, batch_invariant=self.batch_invariant)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return ProductPlan(target, dtype, self.weight.layout, dense=True).specs

    def _training_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return TransposedPlan(target, dtype, self.weight.layout).specs

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
