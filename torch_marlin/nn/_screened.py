"""An LM head that reads fewer bytes, and gives the same best tokens."""

from typing import Any

import torch
from torch import Tensor

from .._cuda.screening import ScreenPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.sketch import sketch
from ..meta.checks import FLOAT_DTYPES, check_tensor, require_tensors
from ..meta.screening import check_choice
from ._shared import own_copy


class ScreenedLinear(torch.nn.Module):
    """`ops.screened_linear`, with a frozen copy of the weight and its sketch. The keywords mean what they do there.

    weight: [out_features, in_features], in the activations' dtype.
    format: of the sketch, which is not saved.

    The copy is private, since a write would leave the sketch out of date. `state_dict` gives it as `weight`, and
    `load_state_dict` replaces it.
    """

    _bytes: Tensor
    _codes: Tensor
    _errors: Tensor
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
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))
        self._hold(weight)
        check_choice(self.out_features, top_k, valid_rows, cap)

    def _hold(self, weight: Tensor, in_place: bool = False) -> None:
        """All are buffers of bytes, so that a tool which copies buffers takes them together, and none casts them."""
        made = sketch(weight, self.format)
        self._dtype = weight.dtype
        self._layout = made.weight.layout
        for name, tensor in (("_bytes", weight), ("_codes", made.weight.packed), ("_errors", made.errors)):
            data = tensor.detach().contiguous().view(torch.uint8)
            if in_place:  # so that a captured graph sees the new values
                getattr(self, name).copy_(data)
            else:
                self.register_buffer(name, own_copy(name, data), persistent=False)

    @property
    def _weight(self) -> Tensor:
        return self._bytes.view(self._dtype)

    @property
    def weight(self) -> None:
        """Always None. torch.distributed.checkpoint looks up each key of a state dict as an attribute."""

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features]."""
        parts = (self._weight, self._codes, self._layout, self._errors.view(torch.float32))
        return torch.ops.marlin.screened_linear.default(
            x, *parts, self.top_k, self.valid_rows, self.norm_weight, self.eps, self.cap
        )

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        dtype = fn(self._weight.new_empty(0)).dtype
        super()._apply(fn, recurse)
        if dtype != self._dtype:
            self._hold(self._weight.to(dtype))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._weight)  # the sketch's layout is private to a release

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._weight.clone()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing_keys: list[str], *args: Any
    ) -> None:
        others = dict(state_dict)
        weight = others.pop(key := prefix + "weight", None)
        if weight is None:
            missing_keys.append(key)
        else:
            check_tensor(key, weight, FLOAT_DTYPES, self._weight.shape, weight.device)
            in_place = not metadata.get("assign_to_params_buffers")
            self._hold(weight.to(self._weight) if in_place else weight, in_place)
        super()._load_from_state_dict(others, prefix, metadata, strict, missing_keys, *args)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return ScreenPlan(target, dtype, self._layout, self.norm_weight is not None, settled=False).specs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, top_k={self.top_k}, format={self.format}, norm={self.norm_weight is not None}"
