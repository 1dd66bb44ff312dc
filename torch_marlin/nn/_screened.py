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


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class ScreenedLinear(torch.nn.Module):
    """`ops.screened_linear`, with a frozen copy of the weight and its sketch. The keywords mean what they do there.

    weight: [out_features, in_features], in the activations' dtype.
    format: of the sketch, which is not saved.

    The copy is private, since a write would leave the sketch out of date. `state_dict` gives it as `weight`, and
    `load_state_dict` replaces it.
    """

    _weight: Tensor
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
        """The sketch lies in buffers too, so that a tool which copies buffers takes it along."""
        made = sketch(weight, self.format)
        errors = made.errors.view(torch.int32)  # which no cast rounds
        for name, tensor in (("_weight", weight), ("_codes", made.weight.packed), ("_errors", errors)):
            if in_place:  # so that a captured graph sees the new values
                getattr(self, name).copy_(tensor.detach())
            else:
                self.register_buffer(name, own_copy(name, tensor), persistent=False)
        self._dtype = weight.dtype
        self._layout = made.weight.layout
        self._writes = _writes(self._weight)

    @property
    def weight(self) -> None:
        """None. torch.distributed.checkpoint looks up each key of a state dict as an attribute."""

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features]."""
        is_alike = self._weight.dtype == self._dtype
        if not is_alike or (not torch.compiler.is_compiling() and _writes(self._weight) != self._writes):
            self._hold(self._weight, is_alike)
        parts = (self._weight, self._codes, self._layout, self._errors.view(torch.float32))
        return torch.ops.marlin.screened_linear.default(
            x, *parts, self.top_k, self.valid_rows, self.norm_weight, self.eps, self.cap
        )

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        weight = self._weight
        super()._apply(*args, **kwargs)
        if self._weight is not weight or self._codes.is_floating_point():
            self._hold(self._weight)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": dict(state["_buffers"])})
        self._hold(self._weight)  # the sketch's layout is private to a release

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._weight.clone()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, *lists: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *lists)
        missing_keys, unexpected_keys, _ = lists
        if (key := prefix + "weight") not in state_dict:
            missing_keys.append(key)
            return
        unexpected_keys[:] = [each for each in unexpected_keys if each != key]
        weight = state_dict[key]
        check_tensor(key, weight, FLOAT_DTYPES, self._weight.shape, weight.device)
        in_place = not metadata.get("assign_to_params_buffers")
        self._hold(weight.to(self._weight) if in_place else weight, in_place)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return ScreenPlan(target, dtype, self._layout, self.norm_weight is not None, settled=False).specs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, top_k={self.top_k}, format={self.format}, norm={self.norm_weight is not None}"
