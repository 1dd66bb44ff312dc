"""The pieces of a description: typed blocks over the tensors of transformers' modules. None is copied."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._activations import GATED
from ..._decoder.blocks import Attention, Block, OutputGate
from ..._decoder.cache import PAGE_TOKENS, Window
from ..._decoder.feed_forward import Mlp, ModuleCall, Moe, Router, WeighedCall
from ..._decoder.passes import Angles, Heads
from ..._decoder.positions import QueryScale
from ..._decoder.products import Norm, Product, Projection
from ..._decoder.wiring import Parallel
from ..._peft import inference as lora
from ...nn import Experts, Linear
from ...nn._low_rank import is_whole_and_16_bit
from ..rotation import Rotations
from ..routers import ROUTER_NAMES, op_takes, rule_of
from ..skeleton import Skeletons, trial_conditions

NewTensor = Callable[[Sequence[int], torch.dtype, torch.device], Tensor]
_SHARED_EXPERTS = ("shared_experts", "shared_expert", "shared_mlp")
# The names that an attention layer's parts have.
_ATTENTION_NAMES = {
    "q": ("q_proj", "q_gate_proj"),
    "k": ("k_proj",),
    "v": ("v_proj",),
    "out": ("o_proj", "out_proj"),
    "q_norm": ("q_norm", "q_layernorm", "query_layernorm"),
    "k_norm": ("k_norm", "k_layernorm", "key_layernorm"),
    "qk_norm": ("qk_norm",),
    "v_norm": ("v_norm",),
    "gate": ("gate_proj", "g_proj"),
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}


class Unfit(Exception):
    """Says why our blocks cannot run a model."""


def require(holds: Any, reason: str) -> None:
    if not holds:
        raise Unfit(reason)


def children_of(module: Any) -> dict[str, Any]:
    """Those that do something."""
    children = module._modules.items()
    return {name: child for name, child in children if child is not None and type(child) is not torch.nn.Identity}


def require_children(module: Any, names: Collection[str], subject: str) -> None:
    if module._modules.keys() != names and children_of(module).keys() != names:
        raise Unfit(f"{subject} the parts {', '.join(module._modules)}")


def eps_of(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def norm_of(module: Any) -> Norm:
    return Norm(module.weight, eps_of(module))


def centers(norm: Any) -> bool:
    """Whether it is Cohere's LayerNorm, which has no bias."""
    return type(norm).__name__ in ("Cohere2LayerNorm", "Cohere2MoeLayerNorm")


_adds_one: dict[Any, bool] = {}


def adds_one(norm: Any) -> bool:
    """Whether it multiplies by 1 + weight."""
    if (kind := type(norm).forward) not in _adds_one:
        with trial_conditions():
            copy = Skeletons().of(norm)
            copy.weight = torch.zeros_like(copy.weight)
            _adds_one[kind] = bool(copy(torch.ones(1, *copy.weight.shape, dtype=torch.float32)).any())
    return _adds_one[kind]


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


def _embed_replacing(module: Any, replaced: Mapping[int, int], ids: Tensor) -> Tensor:
    for token, other in replaced.items():
        ids = ids.masked_fill(ids == token, other)
    return module(ids)


def _activation_of(mlp: Any) -> str | None:
    """None unless it is two or three projections and an activation that we know, with no clamp of its own."""
    children = dict(mlp._modules)
    found = [type(children.pop(name)).__name__ for name in ("act_fn", "activation_fn") if name in children]
    activation = _ACTIVATIONS.get(found[0]) if len(found) == 1 else None
    projections = _PROJECTIONS if activation in GATED else _PROJECTIONS[1:]
    is_clamped = any("limit" in name and value is not None for name, value in vars(mlp).items())
    return activation if children.keys() == set(projections) and not is_clamped else None


class Parts:
    """called_layers: those whose feed-forward module is called as it is.

    new_tensor: gives memory for what is derived from the model's tensors before each call, such as adapters' factors.
    rotations: in their order among a pass's angles.
    before_foreign_code: is called once it is known that a pass will run any.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        called_layers: Collection[int] = (),
        new_tensor: NewTensor | None = None,
        rotations: Rotations | None = None,
        before_foreign_code: Callable[[], None] = lambda: None,
    ) -> None:
        self._before_foreign_code = before_foreign_code
        self.dtype = dtype
        self.config: Any = None
        self._called_layers = called_layers
        self._new_tensor = new_tensor
        self._rotations = rotations
        self._index = 0
        self._kind = ""
        self._states = 0
        self.preparations: list[Callable[[], None]] = []
        self.calls_modules = False
        self.has_periods = False  # something changes every so many positions, which a short text does not reach

    def begin_layer(self, index: int, kind: str, config: Any) -> None:
        self._index = index
        self._kind = kind
        self.config = config

    def next_state(self) -> int:
        """A mixer's index among the cache's layers."""
        self._states += 1
        return self._states - 1

    def window(self) -> Window:
        if self._kind == "chunked_attention":
            length = self.config.attention_chunk_size
            require(length % PAGE_TOKENS == 0, f"its attention chunks of {length} tokens are not of whole pages")
            self.has_periods = True
            return length
        require(self._kind in ("full_attention", "sliding_attention"), f"it has {self._kind} layers")
        return self.config.sliding_window if self._kind == "sliding_attention" else None

    def query_scale(self) -> QueryScale | None:
        """Mistral's, which its config gives."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if not rope.get("llama_4_scaling_beta"):
            return None
        self.has_periods = True
        return QueryScale(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])

    def angles(self, rotates: bool = True, rotation: str | None = None) -> Angles:
        """rotation: its name among the `rotations`, if that is not the layer's kind."""
        if not rotates:
            return 0, 0
        if not self._rotations or None in self._rotations:
            return None
        start = 0
        for kind, count in self._rotations.items():
            if kind == (rotation or self._kind):
                return start, start + count
            start += count
        return 0, 0

    def prepared(
        self, shape: Sequence[int], device: torch.device, derive: Callable[[], Tensor], dtype: torch.dtype | None = None
    ) -> Tensor:
        """A tensor which `preparations` fill, by default in the model's dtype."""
        if self._new_tensor is None:
            tensor = torch.empty(shape, dtype=dtype or self.dtype, device=device)
        else:
            tensor = self._new_tensor(shape, dtype or self.dtype, device)

        def fill() -> None:
            tensor.copy_(derive())

        self.preparations.append(fill)
        return tensor

    def called(self, module: Any) -> Any:
        self._before_foreign_code()
        self.calls_modules = True
        return module

    def _known(self, module: Any) -> Any:
        """For a module whose own `forward` we know."""
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            self._before_foreign_code()
        return module

    def embedding(self, module: Any, replaced: Mapping[int, int]) -> Any:
        """replaced: for some tokens, the one to embed in their place."""
        kind = type(module)
        is_scaled = kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("ScaledWordEmbedding")
        is_plain = (kind is torch.nn.Embedding or is_scaled) and module.max_norm is None
        table = self._known(module) if is_plain else self.called(module)
        return partial(_embed_replacing, table, replaced) if replaced else table

    def norm(self, module: Any) -> Norm:
        weight = module.weight
        if not adds_one(module):
            return norm_of(module)
        return Norm(self.prepared(weight.shape, weight.device, lambda: 1 + weight.float()), eps_of(module))

    def _optional_norm(self, module: Any) -> Norm | None:
        return None if module is None else self.norm(module)

    def _head_norm(self, module: Any, width: int, device: torch.device) -> Norm:
        """It may have no weight."""
        if getattr(module, "weight", None) is not None:
            return self.norm(module)
        return Norm(self.prepared((width,), device, partial(torch.ones, width, device=device)), eps_of(module))

    def _low_rank(self, factors: lora.Adapters) -> tuple[Tensor, Tensor] | None:
        if not factors.terms or self._new_tensor is None:
            return None
        a, b = (self._new_tensor(shape, self.dtype, factors.device) for shape in factors.shapes())
        self.preparations.append(partial(factors.write, a, b))
        return a, b

    def projection(self, module: Any) -> Projection:
        if (product := product_of(module, self.dtype)) is not None:
            return product
        if self._new_tensor is not None and (adapted := lora.of_linear(module)) is not None:
            base, adapters = adapted
            if (product := product_of(base, self.dtype)) is not None:
                product.low_rank = self._low_rank(adapters)
                return product
        return self.called(module)

    def attention(
        self,
        module: Any,
        norm: Any,
        scale: float = 1.0,
        *,
        rotates: bool = True,
        rotation: str | None = None,
        rotates_first: bool = False,
        interleaved: bool = False,
        gate_activation: Callable[[Tensor], Tensor] = torch.sigmoid,
    ) -> Attention:
        """q, k, v and o, perhaps with RMS norms of the heads, with sinks, and with a gate on the result."""
        window = self.window()
        children = children_of(module)
        found = {
            part: children.pop(name) for part, names in _ATTENTION_NAMES.items() for name in names if name in children
        }
        require(
            not children and {"q", "k", "out"} <= found.keys(),
            f"its attention has the parts {', '.join(module._modules)}",
        )
        norms = [self._optional_norm(found.get(part)) for part in ("q_norm", "k_norm")]
        width = module.head_dim
        if "qk_norm" in found:
            norms = [self._head_norm(found["qk_norm"], width, norm.weight.device)] * 2
        epsilons = {each.eps for each in norms if each is not None}
        require(len(epsilons) <= 1, "its q and k norms differ")
        q_norm, k_norm = (None if each is None else each.weight for each in norms)
        sinks = module._parameters.get("sinks", module._buffers.get("sinks"))
        key_heads = found["k"].out_features // width
        value_width = found.get("v", found["k"]).out_features // key_heads
        require(value_width <= width, "its values are wider than its keys")
        attention = Attention(
            index=self.next_state(),
            norm=self._optional_norm(norm),
            qkv=tuple(self.projection(found[part]) for part in "qkv" if part in found),
            out=self.projection(found["out"]),
            query_heads=found["out"].in_features // value_width,
            key_heads=key_heads,
            width=width,
            heads=Heads(q_norm, k_norm, max(epsilons, default=0.0), sinks, window, module.scaling),
            scale=scale,
            angles=self.angles(rotates, rotation),
            interleaved=interleaved,
            value_width=None if value_width == width else value_width,
            query_scale=self.query_scale(),
            rotates_first=rotates_first,
            segmented=self._kind == "chunked_attention",
        )
        if "gate" in found:
            attention.gate = OutputGate(self.projection(found["gate"]), gate_activation)
        elif found["q"].out_features == 2 * attention.query_heads * width:
            attention.gate = OutputGate(None)
        if "v_norm" in found:
            attention.value_norm = self._head_norm(found["v_norm"], width, norm.weight.device)
        return attention

    def mlp(self, module: Any, norm: Any, scale: float = 1.0) -> Mlp | ModuleCall:
        if (activation := _activation_of(module)) is None:
            return ModuleCall(self._optional_norm(norm), self.called(module), scale)
        gate = self.projection(module.gate_proj) if activation in GATED else None
        up = self.projection(module.up_proj)
        return Mlp(self._optional_norm(norm), gate, up, self.projection(module.down_proj), scale, activation)

    def feed_forward(
        self, module: Any, norm: Any, scale: float = 1.0, shared: Any = None, router: Router | None = None
    ) -> Block:
        """A router with its experts, or an MLP, or else a call.

        shared: an expert outside the module. router: the module's, where trying its code cannot show the rule.
        """
        if self._index not in self._called_layers:
            if (moe := self._moe(module, norm, scale, shared, router)) is not None:
                return moe
            if shared is None:
                return self.mlp(module, norm, scale)
        call = ModuleCall(self._optional_norm(norm), self.called(module), scale)
        return call if shared is None else Parallel(call, ModuleCall(call.norm, shared, scale))

    def _shared_expert(self, module: Any, gate: Any, scale: float) -> Block:
        mlp = self.mlp(module, None, scale)
        if not isinstance(mlp, Mlp):
            return WeighedCall(module, gate, scale)
        mlp.weigher = None if gate is None else self.projection(gate)
        return mlp

    def _moe(self, module: Any, norm: Any, scale: float, outside: Any, router: Router | None) -> Moe | None:
        children = children_of(module)
        name = next((name for name in ROUTER_NAMES if name in children), None)
        known = {name, "experts", "shared_expert_gate", *_SHARED_EXPERTS}
        if name is None or "experts" not in children or not children.keys() <= known:
            return None
        if router is None and (rule := rule_of(children[name])) is not None:
            router = rule.of(children[name])
        if router is None or not op_takes(router, self.dtype):
            return None
        inside = [children[name] for name in _SHARED_EXPERTS if name in children]
        shared = [self._shared_expert(each, children.get("shared_expert_gate"), scale) for each in inside]
        if outside is not None:
            shared.append(self._shared_expert(outside, None, scale))
        moe = Moe(self._optional_norm(norm), router, children["experts"], shared=tuple(shared), scale=scale)
        return self.with_adapters(moe)

    def with_adapters(self, moe: Moe) -> Moe:
        """Takes its experts out of PEFT's wrappers."""
        if self._new_tensor is not None and (adapted := lora.of_experts(moe.experts)) is not None:
            base, gate_up, down = adapted
            if not gate_up.terms and not down.terms:
                moe.experts = base
            elif is_whole_and_16_bit(base):
                moe.experts = base
                moe.low_rank = (self._low_rank(gate_up), self._low_rank(down))
        moe.experts = self._known(moe.experts) if type(moe.experts) is Experts else self.called(moe.experts)
        return moe
