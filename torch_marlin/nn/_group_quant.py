"""`GroupQuant`."""

import torch
from torch import Tensor

from .. import ops
from .._cuda.quantize.per_token_group_quant import PerTokenGroupQuant
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.quantization import check_settings


class GroupQuant(torch.nn.Module):
    """`ops.per_token_group_quant` with fixed settings: x -> (codes, scales)."""

    def __init__(
        self,
        group_size: int = 128,
        *,
        dtype: torch.dtype = torch.float8_e4m3fn,
        scale_layout: str = "row",
        ue8m0: bool = False,
        eps: float = 1e-10,
        silu_mul: bool = False,
    ) -> None:
        super().__init__()
        check_settings(group_size, dtype, scale_layout, ue8m0, eps)
        self.group_size, self.code_dtype, self.scale_layout = group_size, dtype, scale_layout
        self.ue8m0, self.eps, self.silu_mul = ue8m0, eps, silu_mul

    def forward(self, x: Tensor, masked_m: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ops.per_token_group_quant(
            x,
            self.group_size,
            dtype=self.code_dtype,
            scale_layout=self.scale_layout,
            ue8m0=self.ue8m0,
            eps=self.eps,
            silu_mul=self.silu_mul,
            masked_m=masked_m,
        )

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [PerTokenGroupQuant.of(dtype, self.group_size, self.code_dtype, self.silu_mul, target)]

    def extra_repr(self) -> str:
        return (
            f"group_size={self.group_size}, dtype={self.code_dtype}, scale_layout={self.scale_layout}, "
            f"ue8m0={self.ue8m0}, eps={self.eps}, silu_mul={self.silu_mul}"
        )
