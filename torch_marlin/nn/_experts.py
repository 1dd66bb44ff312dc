"""`Experts`."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import _activations
from .._cuda.backward import ExpertsBackwardPlan
from .._cuda.cached_moe import CachedPlan
from .._cuda.fused_moe import ExpertsPlan, roundings_of
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight, quantize
from ..meta.checks import require_tensors
from ..meta.experts import check_experts
from ..ops._moe import _cache_of, _fetched, _run_moe, _weights_and_options, is_exporting
from ._collectives import Gather, Spread
from ._shared import check_quantized, needs_autograd, own_copy


class Experts(torch.nn.Module):
    """The experts of one MoE layer. The arguments are those of `ops.fused_moe`.

    gate_up: [E, 2I, H] with the gate's rows first; [E, I, H] for "relu2". It is rearranged here if
        it was not made with `gated=True`.
    down: [E, H, I].
    """

    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    expert_map: Tensor | None
    _sum_over: str | None = None  # the process group whose ranks hold the rest of this layer
    _share: str | None = None  # this rank's place among them, as it stands in the state dict's keys
    apply_router_weight_on_input = False  # older pickles have none of their own

    def __init__(
        self,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        activation: str = "silu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        expert_map: Tensor | None = None,
        activation_format: str | None = None,
        batch_invariant: bool = False,
        *,
        alpha: float | None = None,
        limit: float | None = None,
        apply_router_weight_on_input: bool = False,
    ) -> None:
        super().__init__()
        check_quantized("gate_up", gate_up, ("experts", "rows", "hidden"))
        check_quantized("down", down, ("experts", "hidden", "intermediate"))
        self.gate_up = gate_up.with_gating(activation in _activations.GATED)
        self.down = down.with_gating(False)
        self.activation, self.alpha, self.limit = activation, alpha, limit
        self.activation_format = activation_format
        self.batch_invariant = batch_invariant
        self.apply_router_weight_on_input = apply_router_weight_on_input
        self.register_buffer("gate_up_bias", own_copy("gate_up_bias", gate_up_bias))
        self.register_buffer("down_bias", own_copy("down_bias", down_bias))
        self.register_buffer("expert_map", own_copy("expert_map", expert_map))
        packed = {"gate_up": self.gate_up.packed, "down": self.down.packed}
        layouts = {"gate_up_layout": self.gate_up.layout, "down_layout": self.down.layout}
        check_experts(SimpleNamespace(**packed, **layouts, **self._buffers, **self._options()), gate_up.device)
        if self.expert_map is not None:
            self.expert_map = own_copy("expert_map", self.expert_map.clamp(-1, self.num_experts).int())

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str = "int4",
        group_size: int | None = None,
        symmetric: bool = True,
        **options: Any,
    ) -> "Experts":
        """Quantizes both projections by rounding to nearest. `options` go to the constructor."""
        gated = options.get("activation", "silu") in _activations.GATED
        first = quantize(gate_up, format, group_size, symmetric, gated=gated)
        return cls(first, quantize(down, format, group_size, symmetric), **options)

    @property
    def num_experts(self) -> int:
        """The experts held here."""
        return self.down.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.down.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.down.shape[2]

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        x_scales: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        *,
        residual: Tensor | None = None,
    ) -> Tensor:
        """x: [tokens, hidden]; topk_ids and topk_weights: [tokens, top_k]. Returns [tokens, hidden].

        x_scales, out_dtype: for an x that is already FP8.
        residual: added to the result.
        """
        if self._sum_over is not None and torch.is_grad_enabled():
            require_tensors(x=x, topk_weights=topk_weights)
            x, topk_weights = Spread.apply(x, self._sum_over), Spread.apply(topk_weights, self._sum_over)
        arguments = self._arguments(x_scales, out_dtype, residual if self._sum_over is None else None)
        cache = self._cache()
        # An exported program is saved, and so names only the public op.
        if needs_autograd(x) and self._keeps_products and not is_exporting():
            _, y = torch.ops.marlin._keeping_moe.default(
                x, topk_ids, topk_weights, *_fetched(cache, topk_ids, arguments)
            )
        else:
            y = _run_moe(cache, x, topk_ids, topk_weights, *arguments)
        if self._sum_over is None:
            return y
        y = Gather.apply(y, self._sum_over)
        return y if residual is None else residual + y

    @property
    def _keeps_products(self) -> bool:
        return self.training and self.activation_format is None

    def _cache(self) -> tuple[Tensor, ...] | None:
        weights: dict[str, Any] = self._modules
        return _cache_of(weights["gate_up"], weights["down"])

    def _arguments(
        self,
        x_scales: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """The op's, from `gate_up` on."""
        weights: dict[str, Any] = self._modules  # as attributes, these would cost a tenth of a one-token call
        buffers = (self._buffers["gate_up_bias"], self._buffers["down_bias"], self._buffers["expert_map"])
        settings, on_input = (self.activation, self.alpha, self.limit), self.apply_router_weight_on_input
        rare = (self.batch_invariant, self.activation_format, x_scales, out_dtype, on_input, residual)
        return _weights_and_options(weights["gate_up"], weights["down"], buffers, settings, rare)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """gate_up [E, 2I, H] with the gate's rows first, and down [E, H, I]."""
        return self.gate_up.dequantize(dtype), self.down.dequantize(dtype)

    def _options(self) -> dict[str, Any]:
        names = ("activation", "alpha", "limit", "activation_format", "batch_invariant", "apply_router_weight_on_input")
        return {name: getattr(self, name) for name in names}

    def _as_share(self, share: "Experts") -> "Experts":
        """For a subclass to bring its own behaviour to a rank's share of it."""
        return share

    def _forward_kernels(self, dtype: torch.dtype, target: Target, adapted: bool, keeps: bool) -> list[Spec]:
        kind, on_input = (self.gate_up.layout, self.down.layout, self.activation), self.apply_router_weight_on_input
        roundings = roundings_of(self.activation_format)
        plans = [ExpertsPlan(target, dtype, *kind, each, on_input, adapted, keeps) for each in roundings]
        return [spec for plan in plans for spec in plan.specs]

    def _cuda_kernels(self, dtype: torch.dtype, target: Target, adapted: bool = False) -> list[Spec]:
        specs = self._forward_kernels(dtype, target, adapted, keeps=False)
        if self._keeps_products:
            specs += self._forward_kernels(dtype, target, adapted, keeps=True)
        if self.gate_up._is_in_host:
            kind = (self.gate_up.layout, self.down.layout, self.activation, self.activation_format)
            specs += CachedPlan(target, dtype, *kind, self.apply_router_weight_on_input).specs
        return specs

    def _training_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        """Those of both passes in training, with and without an adapter."""
        settings = (self.gate_up.layout, self.down.layout, self.activation, self.apply_router_weight_on_input)
        specs = ExpertsBackwardPlan(target, dtype, *settings, adapted=False).specs
        if self.activation_format is None:
            for adapted in (False, True):
                specs += self._forward_kernels(dtype, target, adapted, keeps=True)
            specs += ExpertsBackwardPlan(target, dtype, *settings, adapted=True).specs
        return specs

    # torch.distributed.checkpoint takes tensors of one name for copies of each other, and saves only one. So the
    # keys of a rank's share name the rank. That name is an attribute too, since its helpers walk along each key.

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        return super().state_dict(*args, prefix=f"{prefix}{self._share}." if self._share else prefix, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return self if name == self._share else super().__getattr__(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(f"{prefix}rank_")]:
            share, _, name = key.removeprefix(prefix).partition(".")
            if self._share in (None, share):
                state_dict[prefix + name] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        settings = {
            "experts": self.num_experts,
            "hidden": self.hidden_size,
            "intermediate": self.intermediate_size,
            "activation": self.activation,
            "alpha": self.alpha,
            "limit": self.limit,
            "bias": self.gate_up_bias is not None or self.down_bias is not None or None,
            "global_experts": None if self.expert_map is None else len(self.expert_map),
            "activation_format": self.activation_format,
            "batch_invariant": self.batch_invariant or None,
            "apply_router_weight_on_input": self.apply_router_weight_on_input or None,
        }
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
