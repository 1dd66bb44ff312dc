"""Finds, by trying it, the rule by which a router of transformers chooses, and runs that rule as `fused_router`."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .._decoder.feed_forward import Router
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.checks import HALF_DTYPES, activation_dtypes
from ..nn._shared import needs_autograd
from .skeleton import Skeletons, noise, trial_conditions, wrong_rows
from .swaps import Swapped, original_class

ROUTER_NAMES = ("gate", "router")
_CORRECTION = "e_score_correction_bias"
_TRIAL_TOKENS = 64


@dataclass(frozen=True)
class Rule:
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    kept_groups: int
    scale: float
    float32_logits: bool = False
    # For each of the module's results: which it is, and whether it is float32 in a 16-bit model.
    results: tuple[tuple[str, bool], ...] = ()

    def of(self, module: Any) -> Router:
        """The rule on a router's tensors."""
        tensors = module._parameters | module._buffers
        choice = (self.scoring, self.renormalize, self.groups, self.kept_groups, self.scale, self.float32_logits)
        return Router(tensors["weight"], self.top_k, tensors.get("bias"), tensors.get(_CORRECTION), *choice)


def _settings(router: torch.nn.Module) -> tuple[tuple[str, Any], ...]:
    public = ((name, value) for name, value in vars(router).items() if name[0] != "_" and name != "training")
    return tuple((name, value) for name, value in public if isinstance(value, int | float | str | None))


def _candidates(router: Any, top_k: int) -> list[Rule]:
    count = getattr(router, "num_group", None) or getattr(router, "n_group", None) or 1
    groupings = dict.fromkeys(((count, getattr(router, "topk_group", None) or count), (1, 1)))
    scales = dict.fromkeys((getattr(router, "routed_scaling_factor", None) or 1.0, 1.0))
    return [
        Rule(top_k, scoring, renormalize, groups, kept, float(scale))
        for scoring, renormalize, (groups, kept), scale in product(
            ("softmax", "sigmoid"), (True, False), groupings, scales
        )
    ]


def _try(router: torch.nn.Module) -> Rule | None:
    copy = Skeletons().of(router)
    x = noise((_TRIAL_TOKENS, copy.weight.shape[1]), 0).clone()
    results, logits = copy(x), torch.nn.functional.linear(x, copy.weight, getattr(copy, "bias", None))

    def kind(result: Tensor) -> str:
        if result.dtype == torch.int64:
            return "ids"
        return "logits" if result.shape == logits.shape and not wrong_rows(result, logits) else "weights"

    named = {kind(result): result for result in results}
    if type(results) is not tuple or len(named) != len(results) or not {"ids", "weights"} <= set(named):
        return None
    want = torch.zeros_like(logits).scatter(1, named["ids"], named["weights"])
    for rule in _candidates(copy, named["ids"].shape[1]):
        try:
            ids, weights, _, _ = rule.of(copy).route(x)
        except ValueError:  # a combination that the op does not have
            continue
        if wrong_rows(torch.zeros_like(logits).scatter(1, ids.long(), weights), want) <= 1:  # one may be a near-tie
            narrow = dict(zip(named, copy.bfloat16()(x.bfloat16()), strict=True))
            unrounded = "logits" in narrow and not torch.equal(narrow["logits"], narrow["logits"].bfloat16())
            kinds = tuple((name, result.dtype == torch.float32) for name, result in narrow.items())
            return replace(rule, float32_logits=unrounded, results=kinds)
    return None


_rules: dict[Any, Rule | None] = {}


def rule_of(router: torch.nn.Module) -> Rule | None:
    """None unless `fused_router` computes what the module does."""
    tensors = {name: each for name, each in (router._parameters | router._buffers).items() if each is not None}
    if router._modules or "weight" not in tensors or set(tensors) - {"weight", "bias", _CORRECTION}:
        return None
    if hasattr(router, "config") or "forward" in vars(router):  # it could change unseen
        return None
    kind = original_class(router)
    key = (kind, kind.forward, _settings(router), *((name, tensor.shape) for name, tensor in tensors.items()))
    if key not in _rules:
        try:
            with trial_conditions():
                _rules[key] = _try(router)
        except Exception:  # it is other code than we know, and may fail in any way
            _rules[key] = None
    return _rules[key]


def op_takes(router: Any, dtype: torch.dtype) -> bool:
    return router.weight.dtype in (dtype, torch.float32) and router.weight.shape[1] % 8 == 0


class FusedRouting(Swapped):
    """Its own code runs for training, and once one of its settings has changed."""

    def _look_over(self: Any) -> None:
        rule = rule_of(self)
        self._marlin = None if rule is None else (rule, _settings(self))

    def _fuses(self: Any, x: Tensor) -> bool:
        if self._marlin is None or self.training or needs_autograd(x, *self._parameters.values()):
            return False
        if self._modules:  # parametrizations, such as an adapter's, which take tensors out of `_parameters`
            return False
        if x.is_meta or x.dtype not in activation_dtypes(x.device) or torch.is_autocast_enabled(x.device.type):
            return False
        return op_takes(self, x.dtype) and all(getattr(self, name) == value for name, value in self._marlin[1])

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._fuses(hidden_states):
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        x, rule = hidden_states.reshape(-1, hidden_states.shape[-1]), self._marlin[0]
        ids, weights, logits, _ = rule.of(self).route(x, ids_dtype=torch.int64)
        floats = {"weights": weights, "logits": logits}
        return tuple(
            ids if name == "ids" else floats[name].to(torch.float32 if is_wide else x.dtype)
            for name, is_wide in rule.results
        )

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        fuses = self._marlin is not None and dtype in HALF_DTYPES and op_takes(self, dtype)
        return self._marlin[0].of(self).kernels(dtype, target, normed=False) if fuses else []
