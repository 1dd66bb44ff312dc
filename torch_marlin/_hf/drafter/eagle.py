"""`Eagle3Drafter`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, ModuleList, RMSNorm

from ..._checkpoints.settings import Settings
from ..._decoder.blocks import Attention
from ..._decoder.feed_forward import Mlp
from ..._decoder.passes import Heads
from ..._engine.drafters import Carried, DrafterLayout
from ..._engine.drafters.chain import Eagle3
from ..._engine.drafters.costs import DrafterCost
from ..._taps import are_taps
from ..families.parts import norm_of
from ..vocabulary import lookup_of, table_like
from ..wrappers import decoder_layers
from . import layers
from .config import ROPE_KEYS, AttentionShape, flattened, size_of
from .pairing import USUAL_DRAFTS, Pairing, check_rules, same_place
from .stored import StoredDrafter
from .weights import weights_of

_ONLY = {"hidden_act": "silu", "num_hidden_layers": 1, "use_aux_hidden_state": True, "parallel_drafting": False}
_UPKEEP = 0.5


def is_eagle3(raw: dict[str, Any]) -> bool:
    names = [*(raw.get("architectures") or ()), raw.get("speculators_model_type")]
    return any("eagle3" in str(name).lower() for name in names)


def _settings(raw: dict[str, Any]) -> Settings:
    top = Settings("config", flattened(raw))
    return Settings("config", top.values | top.section("eagle_config").values)


class Eagle3Layer(torch.nn.Module):
    def __init__(self, hidden: int, inner: int, shape: AttentionShape, eps: float) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(hidden, eps)
        self.hidden_norm = RMSNorm(hidden, eps)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.self_attn = layers.Attention(2 * hidden, hidden, shape, eps)
        self.mlp = layers.Mlp(hidden, inner)


class Eagle3Drafter(StoredDrafter):
    """An EAGLE-3 drafter for `generate`: one layer on three of its target's residual streams.

    config: the contents of its `config.json`. The weights are random; `from_pretrained` loads them. It uses its
        target's embedding table unless the config says `has_own_embedding`, and its head if `has_own_lm_head` is false.
    """

    d2t: Tensor | None

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._source = dict(config)
        settings = _settings(config)
        for key, value in _ONLY.items():
            settings.choice(key, (value,), value)
        get = settings.get
        hidden = size_of(settings, "hidden_size")
        eps = get("rms_norm_eps", float, 1e-6)
        self._vocab_size = size_of(settings, "vocab_size")
        self._target_hidden = size_of(settings, "target_hidden_size", hidden)
        self._entering = get("eagle_aux_hidden_state_layer_ids", list, None)
        self._shape = AttentionShape.of(settings, has_norms=get("model_type", str, "llama") == "qwen3")
        self._norms_residual = get("norm_before_residual", bool, "speculators_model_type" in config)
        self._passes_normed_state = get("norm_output", bool, False)
        self._logit_scale = get("logit_scale", float, 1.0)
        taps = len(self._entering) if self._entering else 3
        self.fc = Linear(taps * self._target_hidden, hidden, bias=False)
        self.input_norm = RMSNorm(self.fc.in_features, eps) if get("norm_before_fc", bool, False) else None
        self.fc_norm = ModuleList(RMSNorm(self._target_hidden, eps) for _ in range(taps * get("fc_norm", bool, False)))
        self.midlayer = Eagle3Layer(hidden, size_of(settings, "intermediate_size"), self._shape, eps)
        self.norm = RMSNorm(hidden, eps)
        self.embed_tokens = Embedding(self._vocab_size, hidden) if get("has_own_embedding", bool, False) else None
        columns = size_of(settings, "draft_vocab_size", self._vocab_size)
        is_reduced = columns < self._vocab_size
        self.lm_head = Linear(hidden, columns, bias=False) if is_reduced or get("has_own_lm_head", bool, True) else None
        self.register_buffer("d2t", torch.zeros(columns, dtype=torch.int64) if is_reduced else None)
        self._set_rope(self._shape.width, {key: settings.values[key] for key in ROPE_KEYS if key in settings.values})

    @classmethod
    def _config_for(cls, raw: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        if not is_eagle3(raw):
            raise ValueError(f"config.architectures: must name EAGLE-3, got {raw.get('architectures')}")
        has_head = any(name.startswith("lm_head.") for name in names)
        return raw | {"has_own_embedding": "embed_tokens.weight" in names, "has_own_lm_head": has_head}

    @classmethod
    def _stored_names(cls, key: str) -> list[str]:
        return [*super()._stored_names(key), *super()._stored_names(key.replace("midlayer.", "layers.0."))]

    def _taps(self, target: Any) -> tuple[int, ...]:
        count = len(decoder_layers(target))
        return tuple(entering - 1 for entering in self._entering or (2, count // 2, count - 3))

    def _check_fits(self, target: Any, valid_vocab: int, draft_tokens: int | None) -> None:
        width = table_like(target).shape[1]
        count = len(decoder_layers(target))
        taps = self._taps(target)
        hidden = self.fc.out_features
        is_whole = self.embed_tokens is not None and self.lm_head is not None
        check_rules(
            (self._target_hidden == width, f"target_hidden_size must be the target's {width}", self._target_hidden),
            (is_whole or hidden == width, f"hidden_size must be the target's {width}", hidden),
            (
                are_taps(taps) and taps[-1] < count,
                f"eagle_aux_hidden_state_layer_ids must rise strictly, up to the target's {count} layers",
                [tap + 1 for tap in taps],
            ),
            (self._vocab_size >= valid_vocab, f"vocab_size must cover the target's {valid_vocab}", self._vocab_size),
            same_place(self.norm.weight, target),
        )

    def _embed(self, ids: Tensor) -> Tensor:
        assert self.embed_tokens is not None
        return self.embed_tokens(ids.clamp(max=self._vocab_size - 1))

    def _describe(self, pairing: Pairing) -> Eagle3:
        pairing.fused("EAGLE-3")
        layer = self.midlayer
        module = layer.self_attn
        shape = self._shape
        q, k, v, out = map(pairing.projection, (module.q_proj, module.k_proj, module.v_proj, module.o_proj))
        q_norm, k_norm = module.norm_weights()
        heads = Heads(q_norm, k_norm, self.norm.eps or 0.0, module.attention_sink_bias)
        attention = Attention(0, None, (q, k, v), out, shape.heads, shape.key_heads, shape.width, heads)
        gate, up, down = map(pairing.projection, (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj))
        head, head_weights = pairing.head(self.lm_head, self.d2t)
        head.divisor /= self._logit_scale
        carried = Carried(self.norm.weight.dtype, self.fc.out_features)
        return Eagle3(
            draft_tokens=pairing.draft_tokens or USUAL_DRAFTS,
            layout=DrafterLayout((attention.state,), len(self.frequency_bits), carried),
            cost=DrafterCost(weights_of([layer], 1.5), head_weights, upkeep=_UPKEEP),
            taps=self._taps(pairing.model),
            fill_angles=self._fill_angles,
            embed=lookup_of(pairing.model) if self.embed_tokens is None else self._embed,
            embedding_norm=norm_of(layer.input_layernorm),
            hidden_norm=norm_of(layer.hidden_norm),
            join=pairing.projection(self.fc),
            mixer=attention,
            feed_forward=Mlp(norm_of(layer.post_attention_layernorm), gate, up, down),
            norm=norm_of(self.norm),
            passes_normed_state=self._passes_normed_state,
            head=head,
            tap_norms=list(map(norm_of, self.fc_norm)),
            joined_norm=None if self.input_norm is None else norm_of(self.input_norm),
            norms_residual=self._norms_residual,
        )
