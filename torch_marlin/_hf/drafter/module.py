"""`Drafter`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..._decoder.blocks import Attention, Block
from ..._decoder.feed_forward import Mlp
from ..._decoder.passes import Heads
from ..._engine.drafters import DrafterLayout
from ..._engine.drafters.block import BlockDrafter, Convolved
from ..._engine.drafters.costs import DrafterCost
from ..._taps import are_taps
from ...nn import CandidateSelector, ConfidenceHead, MarkovHead
from ..families.parts import norm_of
from ..vocabulary import lookup_of, table_like
from ..wrappers import decoder_layers
from .config import DrafterConfig, check_supported
from .layers import DrafterLayer
from .pairing import Pairing, check_rules, same_place
from .stored import StoredDrafter
from .weights import weights_of

_UPKEEP = 0.15  # the product over the taps, and each layer's keys


class Drafter(StoredDrafter):
    """A DFlash, DFlash2 or DSpark block drafter for `generate`.

    It uses its target's embedding table, and its LM head too unless the config says `has_own_lm_head`, or has a
    `draft_vocab_size` below its `vocab_size`.
    config: the contents of its `config.json`. The weights are random; `from_pretrained` loads them.
    """

    d2t: Tensor | None

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._source = dict(config)
        own = self._config = DrafterConfig.parse(config)
        hidden = own.hidden_size
        columns = own.draft_vocab_size
        self.slots = own.slots
        self.target_layer_ids = own.target_layer_ids
        self.fc = torch.nn.Linear(len(own.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = torch.nn.RMSNorm(hidden, own.rms_norm_eps)
        self.layers = torch.nn.ModuleList(DrafterLayer(own) for _ in own.windows)
        self.norm = torch.nn.RMSNorm(hidden, own.rms_norm_eps)
        self.candidate_selector = CandidateSelector(hidden, own.vocab_size, **own.selector) if own.selector else None
        self.markov_head = MarkovHead(own.vocab_size, own.markov_rank, columns) if own.markov_rank else None
        self.confidence_head = None if own.confidence_rank is None else ConfidenceHead(hidden, own.confidence_rank)
        self.lm_head = torch.nn.Linear(hidden, columns, bias=False) if own.has_own_lm_head else None
        self.register_buffer("d2t", torch.zeros(columns, dtype=torch.int64) if columns < own.vocab_size else None)
        self._set_rope(own.attention.width, own.rope)

    @classmethod
    def _config_for(cls, raw: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        check_supported(raw)
        return raw

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        has_head = any(key.startswith(f"{prefix}lm_head.") for key in state_dict)
        if not has_head and self.d2t is None:  # release 0.1 saved none
            self.lm_head = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _check_fits(self, target: Any, valid_vocab: int, draft_tokens: int | None) -> None:
        own = self._config
        rows, width = table_like(target).shape
        layers = len(decoder_layers(target))
        taps = own.target_layer_ids
        mask = own.mask_token_id
        check_rules(
            (own.hidden_size == width, f"hidden_size must be the target's {width}", own.hidden_size),
            (
                own.target_layers in (None, layers),
                f"num_target_layers must be the target's {layers}",
                own.target_layers,
            ),
            (are_taps(taps), "target_layer_ids: must rise strictly", list(taps)),
            (max(taps, default=0) < layers, f"target_layer_ids must be below the target's {layers} layers", list(taps)),
            (0 <= mask < rows, f"mask_token_id must be one of the embedding table's {rows} rows", mask),
            (own.vocab_size >= valid_vocab, f"vocab_size must cover the target's {valid_vocab} tokens", own.vocab_size),
            same_place(self.norm.weight, target),
        )
        if draft_tokens is not None and draft_tokens > own.slots:
            raise ValueError(f"draft_tokens: must be at most the drafter's {own.slots}, got {draft_tokens}")

    def _blocks(self, index: int, layer: Any, pairing: Pairing) -> tuple[Attention, list[Block]]:
        own = self._config
        module = layer.self_attn
        window = own.windows[index]
        causal = window is not None if own.is_causal is None else own.is_causal
        q, k, v, out = map(pairing.projection, (module.q_proj, module.k_proj, module.v_proj, module.o_proj))
        q_norm, k_norm = module.norm_weights()
        heads = Heads(q_norm, k_norm, own.rms_norm_eps, module.attention_sink_bias, window, causal=causal)
        sizes = (own.attention.heads, own.attention.key_heads, own.attention.width)
        attention = Attention(index, None, (q, k, v), out, *sizes, heads, value_scale=own.attention_value_scale)
        gate, up, down = map(pairing.projection, (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj))
        mlp = Mlp(None, gate, up, down)
        first_norm = norm_of(layer.input_layernorm)
        second_norm = norm_of(layer.post_attention_layernorm)
        if own.conv:
            return attention, [
                Convolved(first_norm, layer.attention_conv, attention),
                Convolved(second_norm, layer.mlp_conv, mlp),
            ]
        attention.norm = first_norm
        mlp.norm = second_norm
        return attention, [attention, mlp]

    def _describe(self, pairing: Pairing) -> BlockDrafter:
        own = self._config
        layers = [self._blocks(index, layer, pairing) for index, layer in enumerate(self.layers)]
        attentions = [attention for attention, _ in layers]
        states = tuple(attention.state for attention in attentions)
        head, head_weights = pairing.head(self.lm_head, self.d2t)
        block_tokens = own.slots + own.skips_anchor_row
        body = pairing.store.once("weights", lambda: weights_of([self.layers, self.fc], len(layers) + 1))
        return BlockDrafter(
            draft_tokens=pairing.draft_tokens or own.slots,
            layout=DrafterLayout(states, len(self.frequency_bits), block_reach=block_tokens - 1),
            cost=DrafterCost(body, head_weights, block_tokens, _UPKEEP),
            taps=own.target_layer_ids,
            has_confidence=self.confidence_head is not None and pairing.draft_tokens is None,
            fill_angles=self._fill_angles,
            block_tokens=block_tokens,
            skips_anchor_row=own.skips_anchor_row,
            context=pairing.projection(self.fc),
            context_norm=norm_of(self.hidden_norm),
            attentions=attentions,
            blocks=[block for _, blocks in layers for block in blocks],
            norm=norm_of(self.norm),
            embed=lookup_of(pairing.model),
            table_rows=len(pairing.table),
            embedding_scale=own.input_embedding_scale,
            mask_token=own.mask_token_id,
            head=head,
            selector=self.candidate_selector,
            markov_head=self.markov_head,
            confidence_head=self.confidence_head,
        )
