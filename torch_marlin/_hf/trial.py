"""Whether a family's description computes what the model does.

Both run on a light copy of the model, on the CPU, with random float32 weights. Each of our layers gets the input that
the model's own got, so that errors do not add up. They run twice: on ordinary values, and on ones large enough to meet
any clamp. Ours go through a cache: a prompt, a step whose drafts are wrong, and two steps that take those back.

What changes every so many positions gets a third run, with short periods and a text that outlasts them.
"""

import copy
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._decoder.blocks import Mixer
from .._decoder.cache import PAGE_TOKENS, RECURRENT, PagedCache, StateShape, with_step_tokens
from .._decoder.decoder import Decoder, Layer
from .._decoder.passes import Chunks, Pass, Steps, runs_of
from .._weights.formats import ceil_div
from ..meta.checks import FLOAT_DTYPES, HALF_DTYPES
from ..nn import Experts
from .experts import is_experts
from .families import describe
from .families.parts import Parts, Unfit, require
from .own_code.passes import needs_growing_cache
from .rotation import Rotations, angles_at, position_limit, rotary_of, rotations_of
from .routers import ROUTER_NAMES
from .skeleton import MAX_ELEMENTS, Skeletons, noise, trial_conditions, wrong_rows
from .vocabulary import table_like
from .wrappers import text_decoder

_TOKENS = 8
_LONG_TOKENS = PAGE_TOKENS + 3  # so that the step with drafts crosses into the second page
_STEP_TOKENS = 4  # the last of the text, which go through steps
_WINDOW = 3
_SHORT_PERIODS = {"attention_chunk_size": PAGE_TOKENS, "floor_scale": _WINDOW, "log_scaling_n_floor": _WINDOW}
_LAST_POSITION = 1 << 17
_LARGE = 1e4
_MAX_STAND_IN_COLUMNS = 1 << 16
# Those that a model may treat apart from the others lie among the trial's tokens.
_SPECIAL_TOKENS = {"pad_token_id": 0} | {
    f"{kind}_token_{suffix}": token
    for kind, token in (("image", 2), ("video", 4), ("audio", 6))
    for suffix in ("id", "index")
}


@dataclass(frozen=True)
class Fused:
    """What a trial has found out. It holds nothing of the model."""

    states: tuple[StateShape, ...]
    rotations: Rotations
    called_layers: frozenset[int]  # whose feed-forward module our blocks do not match
    widest: int  # of the activations

    @property
    def angles(self) -> int:
        return sum(self.rotations.values())

    def states_for(self, step_tokens: int) -> tuple[StateShape, ...]:
        return with_step_tokens(self.states, step_tokens)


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

    def forward(self, x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if ids is None or weights is None:  # Llama 4 gives its float experts every token
            return self.gain * x.flip(-1)
        # Neither the input's size nor the routes' weights only scale it, since a norm after it would hide that.
        by_column = 2 + (ids[..., None] + torch.arange(x.shape[-1])).cos()
        return self.gain * (x.flip(-1) + x.tanh()) * (weights[..., None] * by_column).sum(-2)


def _dense(in_features: int, out_features: int, gain: float) -> torch.nn.Module:
    """Stands in for a linear layer whose matrix our blocks read."""
    linear = torch.nn.Linear(in_features, out_features, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(gain * in_features**-0.5 * noise((out_features, in_features), 0))
    return linear


def _routers_products(routers: set[Any]) -> set[Any]:
    """Routers that are linear layers with a rule of their own, and the linear layers within others."""
    inner = (getattr(router, name, None) for router in routers for name in ("proj", "wg", "classifier"))
    own = (router for router in routers if isinstance(router, torch.nn.Linear) and hasattr(router, "top_k"))
    return {*own, *(each for each in inner if type(each) is torch.nn.Linear)}


def _light_copy(model: Any, gain: float, short_periods: bool) -> Any:
    configs: dict[int, Any] = {}
    table = model.get_input_embeddings()
    routers = {module for name, module in model.named_modules() if name.rpartition(".")[2] in ROUTER_NAMES}
    routers_products = _routers_products(routers)
    expansions = {module for name, module in model.named_modules() if name.endswith(".kv_b_proj")}
    dense = functools.cache(_dense)  # making one for each layer would take most of the trial's time

    def stand_in(module: Any, salt: int) -> torch.nn.Module | None:
        if module is table:
            return _Embedding(module.weight.shape[1])
        base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # of an adapter
        if isinstance(base, Experts) or is_experts(base):
            return _Experts(gain**2)
        if module in routers and base is not module:
            return skeletons.of(base)
        if module in routers_products:
            return None
        is_linear = hasattr(module, "in_features") and hasattr(module, "out_features")
        if is_linear and module in expansions and module.in_features * module.out_features <= MAX_ELEMENTS:
            return dense(module.in_features, module.out_features, gain)
        return _Columns(module.in_features, module.out_features, salt, gain) if is_linear else None

    def setting(name: str, value: Any) -> Any:
        if name in ("sliding_window", "sliding_window_size") and value:
            return _WINDOW
        if name == "rel_extent":  # the distances that have a bias
            return min(value, _WINDOW + 2)
        if name in _SHORT_PERIODS and short_periods and value:
            return _SHORT_PERIODS[name]
        if name == "rope_parameters" and value and value.get("llama_4_scaling_beta"):
            # Our scale goes by the place in the cache, which only with short periods is the trial's position.
            return value | (
                {"original_max_position_embeddings": _WINDOW} if short_periods else {"llama_4_scaling_beta": 0}
            )
        if name in _SPECIAL_TOKENS and value is not None:
            return _SPECIAL_TOKENS[name]
        if name == "chunk_size":  # Mamba pads its tokens to this
            return _TOKENS
        if name == "time_step_limit":  # transformers 5.17 gives Nemotron one, for prompts only, that its config lacks
            return 0.0, math.inf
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
        if "A_log" in module._buffers:
            module.A_log = module.A_log - 2 - math.log(gain)  # or the state would be forgotten at once
        if "conv1d" in module._modules:
            for part in module.modules():
                if isinstance(part, _Columns):
                    part.gains /= math.sqrt(gain)  # five such values meet in a product, which is then squared
    return light


def _pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


def _through_cache(mixer: Mixer, x: Tensor, angles: Tensor, cache: PagedCache, takes_steps: bool) -> Tensor:
    tables = dict.fromkeys(cache.windows, torch.arange(_pages_for(len(x)), dtype=torch.int32)[None])

    def run(start: int, tokens: Tensor, steps: Steps | None, chunks: Chunks | None) -> Tensor:
        own_angles = angles[:, start : start + len(tokens)]
        return mixer.run(tokens, tokens, Pass(cache, tables, own_angles, steps, chunks, runs_of(tables, steps, chunks)))

    def step(tokens: Tensor, start: int) -> Tensor:
        return run(start, tokens, Steps(torch.tensor([start]), len(tokens)), None)

    end = len(x) - _STEP_TOKENS if takes_steps else len(x)
    chunks = Chunks(torch.zeros(end, dtype=torch.int64), torch.arange(end), bounds=torch.tensor([[0], [0], [end]]))
    prompt = run(0, x[:end], None, chunks)
    if not takes_steps:
        return prompt
    with_wrong_drafts = step(x[[end, 0, 1]], end)
    return torch.cat((prompt, with_wrong_drafts[:1], step(x[end + 1 : end + 2], end + 1), step(x[end + 2 :], end + 2)))


def _is_right(layer: Layer, x: Tensor, want: Tensor, angles: Tensor, cache: PagedCache, takes_steps: bool) -> bool:
    mixed = x if layer.mixer is None else _through_cache(layer.mixer, x, angles, cache, takes_steps)
    # One token's choice of experts, or of a key, may be a near-tie.
    return wrong_rows(layer.finish(mixed, Pass(cache, {}, angles)) - x, want - x) <= 1


def _described(light: Any, called_layers: set[int], rotations: Rotations) -> Decoder:
    parts = Parts(torch.float32, called_layers, rotations=rotations)
    decoder = describe(light, parts)
    for preparation in parts.preparations:
        preparation()
    return decoder


def _try(model: Any, gain: float, called_layers: set[int], short_periods: bool = False) -> Rotations:
    """Adds to the `called_layers`."""
    light = _light_copy(model, gain, short_periods)
    modules = text_decoder(light).layers
    last = min(position_limit(model.config.get_text_config()) or _TOKENS, _LAST_POSITION)
    positions = torch.arange(_LONG_TOKENS if short_periods else _TOKENS)[None]
    ids = positions % _TOKENS
    if not short_periods:
        positions += max(0, last - _TOKENS)
    passes: list[tuple[Tensor, Tensor]] = []
    for module in modules:
        module.register_forward_hook(lambda _, inputs, output: passes.append((inputs[0][0], output[0])))
    logits = light(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids), use_cache=False).logits

    rotations = rotations_of(light, positions[0])
    angles = angles_at(rotary_of(light), positions[0], rotations)
    decoder = _described(light, called_layers, rotations)
    values = "" if gain == 1 else "large "
    require(len(passes) == len(modules), "it does not run each layer once")
    require(not wrong_rows(decoder.embed(ids[0]), passes[0][0]), "it changes its embeddings")
    our_logits = decoder.logits(passes[-1][1])[:, : logits.shape[2]]  # the sampler leaves out a vocabulary's padding
    require(not wrong_rows(our_logits, logits[0]), f"it changes its {values}logits")
    states = with_step_tokens(decoder.states, _STEP_TOKENS)
    cache = PagedCache(states, {state.window: _pages_for(ids.shape[1]) for state in states}, torch.float32, ids.device)
    stepped: set[Any] = set()
    for index, (layer, (x, want)) in enumerate(zip(decoder.layers, passes, strict=True)):
        require(index == 0 or torch.equal(x, passes[index - 1][1]), "it changes the residual stream between layers")
        kind = None if layer.mixer is None else (type(layer.mixer), layer.mixer.state)
        takes_steps = kind not in stepped
        stepped.add(kind)
        if not _is_right(layer, x, want, angles, cache, takes_steps):
            called_layers.add(index)
            called = _described(light, called_layers, rotations).layers[index]
            is_right = _is_right(called, x, want, angles, cache, takes_steps)
            where = " on large values" * (gain != 1) + " on long texts" * short_periods
            require(is_right, f"layer {index} computes something else than ours{where}")
    return rotations


def try_fusing(model: Any, on_cuda: bool) -> Fused | str:
    """What our blocks need to run the model, or the reason for which they cannot."""
    if reason := needs_growing_cache(model):
        return reason
    table = table_like(model)
    called_layers: set[int] = set()
    try:
        require(table.dtype in (HALF_DTYPES if on_cuda else FLOAT_DTYPES), f"its dtype is {table.dtype}")
        parts = Parts(table.dtype)
        states = describe(model, parts).states
        require(any(state.window != RECURRENT for state in states), "it has no attention")
        with trial_conditions():
            rotations = _try(model, 1.0, called_layers)
            _try(model, _LARGE, called_layers)
            if parts.has_periods:
                _try(model, 1.0, called_layers, short_periods=True)
        mixers = describe(model, Parts(table.dtype, rotations=rotations)).mixers
        widest = max(table.shape[1], *(mixer.widest for mixer in mixers))
        fused = Fused(tuple(states), rotations, frozenset(called_layers), widest)
        if on_cuda:
            require(table.shape[1] % 8 == 0, "its hidden size is no multiple of 8")
            for obstacle in (mixer.cuda_obstacle(fused.angles) for mixer in mixers):
                require(obstacle is None, str(obstacle))
    except Unfit as unfit:
        return str(unfit)
    except Exception as error:  # it is other code than we know, and may fail in any way
        return f"its layers are of another kind ({type(error).__name__}: {error})"
    return fused
