"""`Linear`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from .._cuda.products import FoldedProductPlan, ProductPlan
from .._cuda.transposed import TransposedPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight, quantize
from ..meta.checks import FLOAT_DTYPES, check_tensor
from ..meta.products import check_dense_format
from ._shared import check_quantized, own_copy


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on a quantized weight [out_features, in_features]. See `ops.marlin_gemm`."""

    weight: QuantizedWeight  # type: ignore[assignment]
    bias: Tensor | None  # type: ignore[assignment]
    activation_format: str | None = None  # older pickles have none of their own
    _known: tuple[Tensor, Tensor] | None = None  # an input and its result, from a launch shared with other layers

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        batch_invariant: bool = False,
        activation_format: str | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        check_quantized("weight", weight, ("out_features", "in_features"))
        self.out_features, self.in_features = weight.shape
        self.weight = weight.with_gating(False)
        check_dense_format(activation_format, self.weight._layout)
        self.batch_invariant, self.activation_format = batch_invariant, activation_format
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
        activation_format: str | None = None,
    ) -> "Linear":
        return cls(quantize(weight, format, group_size, symmetric), bias, batch_invariant, activation_format)

    def reset_parameters(self) -> None:
        """It has none."""

    def forward(self, x: Tensor) -> Tensor:
        if (known := self._known) is not None and known[0] is x and not self._forward_pre_hooks:  # one may write to x
            return known[1]
        padding = -self.out_features % 8  # only an LM head has any
        bias = pad(self.bias, (0, padding)) if padding and self.bias is not None else self.bias
        y = ops.marlin_gemm(
            x, self.weight, bias, batch_invariant=self.batch_invariant, activation_format=self.activation_format
        )
        return y[..., :-padding].contiguous() if padding else y

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        folded = FoldedProductPlan(target, dtype, self.weight.layout).specs if self.activation_format else []
        return [*folded, *ProductPlan(target, dtype, self.weight.layout, dense=True).specs]

    @property
    def _is_plain(self) -> bool:
        """Whether `fused_linear` and `fused_qkv` compute what it does."""
        return not (self.batch_invariant or self.activation_format or self.out_features % 8)

    def _training_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return TransposedPlan(target, dtype, self.weight.layout).specs

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
