"""The pieces of a description: typed blocks over the tensors of transformers' modules. None is copied."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._decoder.blocks import Attention, Block, GatedMlp, ModuleCall, Moe, SharedExpert
from ..._decoder.cache import Window
from ..._decoder.passes import Heads
from ..._decoder.products import Norm, Product, Projection
from ..._peft import inference as lora
from ...nn import Experts, Linear
from ...nn._low_rank import takes_low_rank
from ..fusing import PROJECTIONS
from ..routers import ROUTER_NAMES, op_takes, rule_of

NewTensor = Callable[[Sequence[int], torch.dtype, torch.device], Tensor]
_SHARED_EXPERTS = ("shared_experts", "shared_expert")
_GATED = ("gate_proj", "up_proj", "down_proj")


class Unfit(Exception):
    """Says why our blocks cannot run a model."""


def require(holds: Any, reason: str) -> None:
    if not holds:
        raise Unfit(reason)


def require_children(module: Any, names: Collection[str], subject: str) -> None:
    if module._modules.keys() != names:
        raise Unfit(f"{subject} the parts {', '.join(module._modules)}")


def norm_of(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps)


def product_of(module: Any, dtype: torch.dtype) -> Product | None:
    """None unless the ops compute what a call of the module would."""
    if module._forward_hooks or module._forward_pre_hooks:
        return None
    if type(module) is Linear:
        return Product(module.weight, module.bias) if module._is_plain else None
    if (
        type(module) is not torch.nn.Linear
        or type(weight := module._parameters.get("weight")) is not torch.nn.Parameter
    ):
        return None
    return Product(weight, module.bias) if weight.dtype == dtype and weight.is_contiguous() else None


class Parts:
    """called_layers: those whose feed-forward module is called as it is. new_tensor: gives memory for adapters."""

    def __init__(
        self, dtype: torch.dtype, called_layers: Collection[int] = (), new_tensor: NewTensor | None = None
    ) -> None:
        self._dtype = dtype
        self._called_layers = called_layers
        self._new_tensor = new_tensor
        self._index = 0
        self._window: Window = None
        self.preparations: list[Callable[[], None]] = []
        self.calls_modules = False

    def begin_layer(self, index: int, window: Window) -> None:
        self._index = index
        self._window = window

    def _called(self, module: Any) -> Any:
        self.calls_modules = True
        return module

    def embedding(self, module: Any) -> Any:
        return module if type(module) is torch.nn.Embedding and module.max_norm is None else self._called(module)

    def norm(self, module: Any) -> Norm:
        return norm_of(module)

    def _low_rank(self, factors: lora.Adapters) -> tuple[Tensor, Tensor] | None:
        if not factors.terms or self._new_tensor is None:
            return None
        a, b = (self._new_tensor(shape, self._dtype, factors.device) for shape in factors.shapes())
        self.preparations.append(partial(factors.write, a, b))
        return a, b

    def projection(self, module: Any) -> Projection:
        if (product := product_of(module, self._dtype)) is not None:
            return product
        if self._new_tensor is not None and (adapted := lora.of_linear(module)) is not None:
            base, adapters = adapted
            if (product := product_of(base, self._dtype)) is not None:
                product.low_rank = self._low_rank(adapters)
                return product
        return self._called(module)

    def attention(self, module: Any, norm: Any, scale: float = 1.0) -> Attention:
        """Plain q, k, v and o, perhaps with RMS norms of the heads and with sinks."""
        children = module._modules
        require_children(module, {*PROJECTIONS, "o_proj", *children.keys() & {"q_norm", "k_norm"}}, "its attention has")
        found = (children.get(name) for name in ("q_norm", "k_norm"))
        norms = [None if each is None or isinstance(each, torch.nn.Identity) else norm_of(each) for each in found]
        epsilons = {each.eps for each in norms if each is not None}
        require(len(epsilons) <= 1, "its q and k norms differ")
        q_norm, k_norm = (None if each is None else each.weight for each in norms)
        sinks = module._parameters.get("sinks", module._buffers.get("sinks"))
        q, k, v = (self.projection(children[name]) for name in PROJECTIONS)
        return Attention(
            index=self._index,
            norm=norm_of(norm),
            qkv=(q, k, v),
            out=self.projection(children["o_proj"]),
            query_heads=children["q_proj"].out_features // module.head_dim,
            key_heads=children["k_proj"].out_features // module.head_dim,
            width=module.head_dim,
            heads=Heads(q_norm, k_norm, max(epsilons, default=0.0), sinks, self._window, module.scaling),
            scale=scale,
        )

    def feed_forward(self, module: Any, norm: Any, scale: float = 1.0, shared: Any = None) -> Block:
        """A router with its experts, or a gated MLP with SiLU, or else a call. shared: an expert outside the module."""
        if self._index not in self._called_layers:
            if (moe := self._moe(module, norm_of(norm), scale, shared)) is not None:
                return moe
            if shared is None and module._modules.keys() - {"act_fn"} == set(_GATED):
                gate, up, down = (self.projection(module._modules[name]) for name in _GATED)
                return GatedMlp(norm_of(norm), gate, up, down, scale)
        require(shared is None, "its router is of another kind than ours")
        return ModuleCall(norm_of(norm), self._called(module), scale)

    def _moe(self, module: Any, norm: Norm, scale: float, outside: Any) -> Moe | None:
        children = module._modules
        name = next((name for name in ROUTER_NAMES if name in children), None)
        known = {name, "experts", "shared_expert_gate", *_SHARED_EXPERTS}
        if name is None or "experts" not in children or not children.keys() <= known:
            return None
        router = children[name]
        if (rule := rule_of(router)) is None or not op_takes(router, self._dtype):
            return None
        inside = (children.get(name) for name in _SHARED_EXPERTS)
        shared = [
            SharedExpert(self._called(each), children.get("shared_expert_gate")) for each in inside if each is not None
        ]
        if outside is not None:
            shared.append(SharedExpert(self._called(outside)))
        moe = Moe(norm, rule.of(router), children["experts"], shared=tuple(shared), scale=scale)
        if self._new_tensor is not None and (adapted := lora.of_experts(moe.experts)) is not None:
            base, gate_up, down = adapted
            if not gate_up.terms and not down.terms:
                moe.experts = base
            elif takes_low_rank(base):
                moe.experts = base
                moe.low_rank = (self._low_rank(gate_up), self._low_rank(down))
        if type(moe.experts) is not Experts:
            self._called(moe.experts)
        return moe
