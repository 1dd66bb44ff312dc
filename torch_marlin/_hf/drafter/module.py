"""`Drafter`."""

import os
from typing import Any

import torch
from torch import Tensor

from ..._checkpoints.files import FLOATS, Tensors
from ..._checkpoints.folder import Folder, find_folder
from ..._checkpoints.sizes import check_sizes
from ..._decoder.blocks import Attention, Block, GatedMlp
from ..._decoder.passes import Heads
from ..._decoder.products import Projection
from ..._engine.drafters.block import BlockDrafter, Convolved
from ..._taps import are_taps
from ...nn import CandidateSelector, ConfidenceHead, MarkovHead
from ..experts import require_transformers
from ..families.parts import norm_of, product_of
from ..vocabulary import lookup_of, table_like
from .config import DrafterConfig, check_supported, flattened
from .layers import DrafterLayer

_TARGET_COPIES = ("embed_tokens.weight", "lm_head.weight")


class Drafter(torch.nn.Module):
    """A DFlash, DFlash2 or DSpark block drafter for `generate`.

    It uses its target's embedding table, and its LM head too unless the config says `has_own_lm_head`.
    config: the contents of its `config.json`. The weights are random; `from_pretrained` loads them.
    """

    frequency_bits: Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._source, self._config = dict(config), DrafterConfig.parse(config)
        own, hidden = self._config, self._config.hidden_size
        self.slots, self.target_layer_ids = own.slots, own.target_layer_ids
        self.fc = torch.nn.Linear(len(own.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = torch.nn.RMSNorm(hidden, own.rms_norm_eps)
        self.layers = torch.nn.ModuleList(DrafterLayer(own) for _ in own.windows)
        self.norm = torch.nn.RMSNorm(hidden, own.rms_norm_eps)
        self.candidate_selector = CandidateSelector(hidden, own.vocab_size, **own.selector) if own.selector else None
        self.markov_head = MarkovHead(own.vocab_size, own.markov_rank) if own.markov_rank else None
        self.confidence_head = None if own.confidence_rank is None else ConfidenceHead(hidden, own.confidence_rank)
        self.lm_head = torch.nn.Linear(hidden, own.vocab_size, bias=False) if own.has_own_lm_head else None

        transformers = require_transformers()
        with torch.device("cpu"):
            rope = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(
                transformers.Qwen3Config(head_dim=own.head_dim, **own.rope)
            )
        self._rope_scale = float(rope.attention_scaling)
        # Held as integers, so that a change of dtype cannot round them.
        self.register_buffer("frequency_bits", rope.inv_freq.float().view(torch.int32), persistent=False)
        if not self.fc.weight.is_meta:
            self.to(self.fc.weight.device)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        revision: str | None = None,
    ) -> "Drafter":
        """Loads a folder, or a name on the Hugging Face Hub. `dtype` is the checkpoint's unless given."""
        folder = find_folder(name_or_folder, revision=revision)
        return folder.read_whole(lambda files: cls._read(files, device, dtype))

    @classmethod
    def _read(cls, folder: Folder, device: torch.device | str | None, dtype: torch.dtype | None) -> "Drafter":
        config = folder.json("config.json")
        tensors = Tensors.in_files(folder.weight_files(), folder.path, folder.weight_map())
        check_supported(config)
        check_sizes(
            {key: value for key, value in flattened(config).items() if key != "num_target_layers"},
            folder.path / "config.json",
            len(tensors),
        )
        with torch.device("meta"):
            drafter = cls(config)
        entries = {}
        for key, empty in drafter.state_dict().items():
            names = [f"{prefix}{key}{suffix}" for prefix in ("", "model.") for suffix in ("", ".weight")]
            entries[key] = tensors.claim(next((name for name in names if name in tensors), key), FLOATS, empty.shape)
        tensors.check_all_used(lambda name: name.removeprefix("model.") in _TARGET_COPIES)
        device = torch.empty(0, device=device).device
        dtype = dtype or entries["fc.weight"].read().dtype
        drafter.load_state_dict(
            {key: entry.read().to(device, dtype, copy=True) for key, entry in entries.items()}, assign=True
        )
        return drafter.to(device).eval()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,), self.state_dict()

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        self.load_state_dict(state, assign=True)
        self.to(self.fc.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not any(key.startswith(f"{prefix}lm_head.") for key in state_dict):  # release 0.1 saved none
            self.lm_head = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _check_fits(self, target: Any, layers: int, valid_vocab: int) -> None:
        own, table, weight = self._config, table_like(target), self.fc.weight
        taps, mask, place = own.target_layer_ids, own.mask_token_id, (table.dtype, table.device)
        rules = (
            (own.hidden_size == table.shape[1], f"hidden_size must be the target's {table.shape[1]}", own.hidden_size),
            (
                own.target_layers in (None, layers),
                f"num_target_layers must be the target's {layers}",
                own.target_layers,
            ),
            (are_taps(taps), "target_layer_ids: must rise strictly", list(taps)),
            (max(taps, default=0) < layers, f"target_layer_ids must be below the target's {layers} layers", list(taps)),
            (0 <= mask < len(table), f"mask_token_id must be one of the embedding table's {len(table)} rows", mask),
            (own.vocab_size >= valid_vocab, f"vocab_size must cover the target's {valid_vocab} tokens", own.vocab_size),
            ((weight.dtype, weight.device) == place, f"must be {place} like the target", (weight.dtype, weight.device)),
        )
        for holds, rule, value in rules:
            if not holds:
                raise ValueError(f"drafter: {rule}, got {value}")

    def _projection(self, module: Any) -> Projection:
        return product_of(module, self.hidden_norm.weight.dtype) or module

    def _blocks(self, index: int, layer: Any) -> tuple[Attention, list[Block]]:
        own = self._config
        module = layer.self_attn
        window = own.windows[index]
        causal = window is not None if own.is_causal is None else own.is_causal
        q, k, v, out = map(self._projection, (module.q_proj, module.k_proj, module.v_proj, module.o_proj))
        heads = Heads(module.q_norm.weight, module.k_norm.weight, own.rms_norm_eps, window=window, causal=causal)
        sizes = (own.heads, own.key_value_heads, own.head_dim)
        attention = Attention(index, None, (q, k, v), out, *sizes, heads, value_scale=own.attention_value_scale)
        gate, up, down = map(self._projection, (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj))
        mlp = GatedMlp(None, gate, up, down)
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

    def _describe(self, target: Any) -> BlockDrafter:
        own = self._config
        layers = [self._blocks(index, layer) for index, layer in enumerate(self.layers)]
        head = self.lm_head
        head_divisor = 1
        if head is None:
            head = target.get_output_embeddings()
            head_divisor = getattr(target.config.get_text_config(), "logits_mup_width_multiplier", None) or 1
        return BlockDrafter(
            draft_tokens=own.slots,
            taps=own.target_layer_ids,
            context=self._projection(self.fc),
            context_norm=norm_of(self.hidden_norm),
            attentions=[attention for attention, _ in layers],
            blocks=[block for _, blocks in layers for block in blocks],
            norm=norm_of(self.norm),
            frequencies=self.frequency_bits.view(torch.float32),
            rotation_scale=self._rope_scale,
            embed=lookup_of(target),
            embedding_scale=own.input_embedding_scale,
            mask_token=own.mask_token_id,
            skips_anchor_row=own.skips_anchor_row,
            head=self._projection(head),
            head_divisor=head_divisor,
            selector=self.candidate_selector,
            markov_head=self.markov_head,
        )
