"""Whether `layers.py` computes what a model does. Names only suggest it; a trial on a light copy decides."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import LayerCache, Place
from ..._hf.experts import is_experts
from ..._hf.fusing import PROJECTIONS
from ..._hf.routers import ROUTER_NAMES, op_takes, rule_of
from ..._hf.skeleton import Skeletons, noise, trial_conditions, wrong_rows
from ...meta.attention import kernels_take
from ...meta.checks import FLOAT_DTYPES, HALF_DTYPES
from ...nn import Experts
from ..products import eps_of
from . import layers
from .layers import Decoder, Layer
from .rotation import angles_at

_TOKENS, _WINDOW, _LAST_POSITION = 8, 3, 1 << 17
_MAX_STAND_IN_COLUMNS = 1 << 16
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward")
_UNSEEN_IN_A_TRIAL = ("clip", "softcap")  # settings that act on large values only


class _Unfit(Exception):
    pass


def _require(holds: Any, reason: str) -> None:
    if not holds:
        raise _Unfit(reason)


class _Columns(torch.nn.Module):
    """Stands in for a linear layer."""

    def __init__(self, in_features: int, out_features: int, salt: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, min(out_features, _MAX_STAND_IN_COLUMNS)
        self.gains = noise((self.out_features,), salt)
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
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return x.flip(-1) * (weights * (2 + ids.float().cos())).sum(-1, keepdim=True)


def _light_copy(model: Any) -> Any:
    configs: dict[int, Any] = {}
    table = model.get_input_embeddings()

    def stand_in(module: Any, salt: int) -> torch.nn.Module | None:
        if module is table:
            return _Embedding(module.weight.shape[1])
        base = module.get_base_layer() if hasattr(module, "get_base_layer") else module  # of an adapter
        if isinstance(base, Experts) or is_experts(base):
            return _Experts()
        is_linear = hasattr(module, "in_features") and hasattr(module, "out_features")
        return _Columns(module.in_features, module.out_features, salt) if is_linear else None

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

    return Skeletons(stand_in, setting).of(model)


def _describe(module: Any, kind: str, config: Any, dtype: torch.dtype) -> Layer:
    _require(kind in ("full_attention", "sliding_attention"), f"it has {kind} layers")
    attention, block = module._modules.get("self_attn"), next((name for name in _BLOCKS if name in module._modules), "")
    expected = {"self_attn", "input_layernorm", "post_attention_layernorm", block}
    _require(set(module._modules) == expected, f"its layers have the parts {', '.join(module._modules)}")
    parts = set(attention._modules) - {"q_norm", "k_norm"}
    _require(parts == {*PROJECTIONS, "o_proj"}, f"its attention has the parts {', '.join(attention._modules)}")
    epsilons = {eps_of(norm) for norm in layers.head_norms(attention) if norm is not None}
    _require(len(epsilons) <= 1, "its q and k norms differ")
    window = config.sliding_window if kind == "sliding_attention" else None

    children = module._modules[block]._modules
    router = next((name for name in ROUTER_NAMES if name in children), None)
    known = {router, "experts", "shared_expert_gate", *layers.SHARED_EXPERTS}
    if router is None or "experts" not in children or set(children) - known:
        return Layer(window, block)
    rule = rule_of(children[router])
    return Layer(window, block, router, rule) if rule and op_takes(children[router], dtype) else Layer(window, block)


def _try(model: Any, described: list[Layer]) -> Decoder:
    """Each layer gets the input that it got in the model's own pass, so that errors do not add up."""
    light = _light_copy(model)
    decoder, ids = light.get_decoder(), torch.arange(_TOKENS)[None]
    last = min(getattr(light.config.get_text_config(), "max_position_embeddings", _TOKENS), _LAST_POSITION)
    positions = ids + max(0, last - _TOKENS)
    passes: list[tuple[Tensor, Tensor]] = []
    for module in decoder.layers:
        module.register_forward_hook(lambda _, inputs, output: passes.append((inputs[0], output)))
    logits = light(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids), use_cache=False).logits

    rotation = angles_at(decoder.rotary_emb, positions[0])
    if torch.equal(*rotation[0].tensor_split(2, 1)):
        rotation = (rotation[0].chunk(2, 1)[0], rotation[1].chunk(2, 1)[0])
    _require(len(passes) == len(described), "it does not run each layer once")
    _require(not wrong_rows(layers.embed(light, ids), passes[0][0]), "it changes its embeddings")
    _require(not wrong_rows(layers.logits_of(light, passes[-1][1]), logits), "it changes its logits")
    checked = []
    for index, (module, layer, (x, want)) in enumerate(zip(decoder.layers, described, passes, strict=True)):
        _require(index == 0 or torch.equal(x, passes[index - 1][1]), "it changes the residual stream between layers")
        _, key_heads = layers.head_counts(module.self_attn)
        cache = LayerCache.empty(x, 1, key_heads, module.self_attn.head_dim, _TOKENS, layer.window and _WINDOW)

        def attend(cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, heads: Any) -> Tensor:
            return cache.prefill(q, k, v, Place(ids[:, 0]), heads)

        attended = layers.run_attention(module, x, rotation, partial(attend, cache))
        for candidate in dict.fromkeys((layer, Layer(layer.window, layer.block))):
            # One token's choice of experts may be a near-tie.
            if wrong_rows(layers.run_block(module, candidate, attended) - x, want - x) <= 1:
                checked.append(candidate)
                break
        else:
            raise _Unfit(f"layer {index} computes something else than ours")
    return Decoder(tuple(checked), angles=rotation[0].shape[1])


def recognize(model: Any, on_cuda: bool) -> Decoder | str:
    """The model's decoder as the fused step needs it, or the reason for which that cannot run it."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    dtype = model.get_input_embeddings().weight.dtype
    try:
        _require(dtype in (HALF_DTYPES if on_cuda else FLOAT_DTYPES), f"its dtype is {dtype}")
        _require({"layers", "norm", "rotary_emb"} <= set(decoder._modules), "it is no decoder with RoPE")
        for name, value in vars(config).items():
            _require(not (any(word in name for word in _UNSEEN_IN_A_TRIAL) and value), f"it has a {name}")
        everywhere = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
        kinds = getattr(config, "layer_types", None) or [everywhere] * len(decoder.layers)
        described = [_describe(*each, config, dtype) for each in zip(decoder.layers, kinds, strict=True)]
        with trial_conditions():
            found = _try(model, described)
        for module in decoder.layers if on_cuda else ():
            width = module.self_attn.head_dim
            _require(kernels_take(width, 2 * found.angles), f"its heads are {width} wide, {2 * found.angles} rotated")
            _require(module.self_attn.q_proj.in_features % 8 == 0, "its hidden size is no multiple of 8")
    except _Unfit as unfit:
        return str(unfit)
    except Exception as error:  # it is other code than we know, and may fail in any way
        return f"its layers are of another kind ({type(error).__name__}: {error})"
    return found
