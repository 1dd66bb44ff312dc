"""Whether a family's description computes what the model does.

Both run on a light copy of the model, on the CPU, with random float32 weights. Each of our layers gets the input that
the model's own got, so that errors do not add up. They run twice: on ordinary values, and on ones large enough to meet
any clamp. Ours go through a cache: a prompt, a step whose drafts are wrong, and two steps that take those back.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._decoder.blocks import Attention, Mixer
from .._decoder.cache import KeyShape, PagedCache
from .._decoder.passes import Chunks, Pass, Steps
from ..meta.attention import kernels_take
from ..meta.checks import FLOAT_DTYPES, HALF_DTYPES
from ..nn import Experts
from .experts import is_experts
from .families import describe
from .families.parts import Parts, Unfit, require
from .own_code.passes import needs_growing_cache
from .rotation import angles_at
from .routers import ROUTER_NAMES
from .skeleton import Skeletons, noise, trial_conditions, wrong_rows
from .vocabulary import table_like

_TOKENS = 8
_PROMPT_TOKENS = 4
_WINDOW = 3
_LAST_POSITION = 1 << 17
_LARGE = 1e4
_MAX_STAND_IN_COLUMNS = 1 << 16


@dataclass(frozen=True)
class Fused:
    """What a trial has found out. It holds nothing of the model."""

    states: tuple[KeyShape, ...]
    angles: int  # of RoPE
    called_layers: frozenset[int]  # whose feed-forward module our blocks do not match
    widest: int  # of the activations


class _Columns(torch.nn.Module):
    """Stands in for a linear layer."""

    def __init__(self, in_features: int, out_features: int, salt: int, gain: float) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = min(out_features, _MAX_STAND_IN_COLUMNS)
        self.gains = gain * noise((self.out_features,), salt)
        self.columns = (noise((self.out_features,), salt + 1).abs() * 1e6).long() % in_features

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.columns) * self.gains


class _Embedding(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = noise((_TOKENS, width), 0)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class _Experts(torch.nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.gain * x.flip(-1) * (weights * (2 + ids.float().cos())).sum(-1, keepdim=True)


def _light_copy(model: Any, gain: float) -> Any:
    configs: dict[int, Any] = {}
    table = model.get_input_embeddings()
    routers = {module for name, module in model.named_modules() if name.rpartition(".")[2] in ROUTER_NAMES}

    def stand_in(module: Any, salt: int) -> torch.nn.Module | None:
        if module is table:
            return _Embedding(module.weight.shape[1])
        base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # of an adapter
        if isinstance(base, Experts) or is_experts(base):
            return _Experts(gain**2)
        if module in routers and base is not module:
            return skeletons.of(base)
        is_linear = hasattr(module, "in_features") and hasattr(module, "out_features")
        return _Columns(module.in_features, module.out_features, salt, gain) if is_linear else None

    def setting(name: str, value: Any) -> Any:
        if name == "sliding_window" and value:
            return _WINDOW
        if not hasattr(type(value), "model_type"):
            return value
        if id(value) not in configs:
            config = configs[id(value)] = copy.copy(value)
            vars(config).update({key: setting(key, each) for key, each in vars(value).items()})
            vars(config).update({key: False for key in vars(value) if key.lstrip("_").startswith("output_")})
            config._attn_implementation_internal = "eager"
        return configs[id(value)]

    skeletons = Skeletons(stand_in, setting)
    light = skeletons.of(model)
    for name, module in light.named_modules():
        if name.endswith(("q_norm", "k_norm")) and module._buffers.get("weight") is not None:
            module.weight = gain * module.weight  # or these would keep the scores small
    return light


def _through_cache(mixer: Mixer, x: Tensor, angles: Tensor, cache: PagedCache, takes_steps: bool) -> Tensor:
    tables = {mixer.state.window: torch.zeros(1, 1, dtype=torch.int32)}

    def step(tokens: Tensor, start: int) -> Tensor:
        steps = Steps(torch.tensor([start]), len(tokens))
        return mixer.run(tokens, tokens, Pass(cache, tables, angles[:, start : start + len(tokens)], steps))

    end = _PROMPT_TOKENS if takes_steps else _TOKENS
    chunks = Chunks(torch.zeros(end, dtype=torch.int64), torch.arange(end))
    prompt = mixer.run(x[:end], x[:end], Pass(cache, tables, angles[:, :end], chunks=chunks))
    if not takes_steps:
        return prompt
    with_wrong_drafts = step(x[[end, 0, 1]], end)
    return torch.cat((prompt, with_wrong_drafts[:1], step(x[end + 1 : end + 2], end + 1), step(x[end + 2 :], end + 2)))


def _try(model: Any, gain: float, called_layers: set[int]) -> int:
    """Adds to the `called_layers`. Returns the number of RoPE's angles."""
    light = _light_copy(model, gain)
    modules = light.get_decoder().layers
    ids = torch.arange(_TOKENS)[None]
    last = min(getattr(light.config.get_text_config(), "max_position_embeddings", _TOKENS), _LAST_POSITION)
    positions = ids + max(0, last - _TOKENS)
    passes: list[tuple[Tensor, Tensor]] = []
    for module in modules:
        module.register_forward_hook(lambda _, inputs, output: passes.append((inputs[0][0], output[0])))
    logits = light(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids), use_cache=False).logits

    angles = angles_at(light.get_decoder().rotary_emb, positions[0])
    if torch.equal(*angles[0].tensor_split(2, 1)):
        angles = angles.chunk(2, 2)[0].contiguous()
    decoder = describe(light, Parts(torch.float32, called_layers))
    values = "" if gain == 1 else "large "
    require(len(passes) == len(modules), "it does not run each layer once")
    require(not wrong_rows(decoder.embed(ids[0]), passes[0][0]), "it changes its embeddings")
    require(not wrong_rows(decoder.logits(passes[-1][1]), logits[0]), f"it changes its {values}logits")
    cache = PagedCache(decoder.states, {state.window: 1 for state in decoder.states}, torch.float32, ids.device)
    stepped: set[Any] = set()
    for index, (layer, (x, want)) in enumerate(zip(decoder.layers, passes, strict=True)):
        require(index == 0 or torch.equal(x, passes[index - 1][1]), "it changes the residual stream between layers")
        kind = (type(layer.mixer), layer.mixer.state)
        mixed = _through_cache(layer.mixer, x, angles, cache, takes_steps=kind not in stepped)
        stepped.add(kind)
        tokens = Pass(cache, {}, angles)
        # One token's choice of experts, or of a key, may be a near-tie.
        if wrong_rows(layer.feed_forward.run(mixed, mixed, tokens) - x, want - x) > 1:
            called_layers.add(index)
            called = describe(light, Parts(torch.float32, called_layers)).layers[index].feed_forward
            is_right = wrong_rows(called.run(mixed, mixed, tokens) - x, want - x) <= 1
            require(is_right, f"layer {index} computes something else than ours" + " on large values" * (gain != 1))
    return angles.shape[2]


def try_fusing(model: Any, on_cuda: bool) -> Fused | str:
    """What our blocks need to run the model, or the reason for which they cannot."""
    if reason := needs_growing_cache(model):
        return reason
    table = table_like(model)
    called_layers: set[int] = set()
    try:
        require(table.dtype in (HALF_DTYPES if on_cuda else FLOAT_DTYPES), f"its dtype is {table.dtype}")
        decoder = describe(model, Parts(table.dtype))
        with trial_conditions():
            angles = _try(model, 1.0, called_layers)
            _try(model, _LARGE, called_layers)
        attentions = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, Attention)]
        if on_cuda:
            require(table.shape[1] % 8 == 0, "its hidden size is no multiple of 8")
            for width in {attention.width for attention in attentions}:
                require(kernels_take(width, 2 * angles), f"its heads are {width} wide, {2 * angles} rotated")
    except Unfit as unfit:
        return str(unfit)
    except Exception as error:  # it is other code than we know, and may fail in any way
        return f"its layers are of another kind ({type(error).__name__}: {error})"
    widest = max(table.shape[1], *(attention.query_heads * attention.width for attention in attentions))
    return Fused(tuple(decoder.states), angles, frozenset(called_layers), widest)
