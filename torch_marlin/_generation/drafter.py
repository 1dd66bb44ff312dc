"""`Drafter`."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from .. import ops
from .._attention import LayerCache, Place, Rotation
from .._checkpoints.files import FLOATS, Tensors
from .._checkpoints.folder import find_folder
from .._checkpoints.sizes import check_sizes
from .._cuda.attention.decode_attention import attention_kernels
from .._cuda.attention.heads import HeadSettings
from .._hf.experts import require_transformers
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._taps import are_taps
from .._warm_up import kernels_of
from ..meta.attention import kernels_take
from ..nn import CandidateSelector, ConfidenceHead, MarkovHead
from .drafter_config import DrafterConfig, check_supported, flattened
from .drafter_layers import DrafterLayer
from .products import normalize, product_kernels, project

_TARGET_COPIES = ("embed_tokens.weight", "lm_head.weight")


class Sampling(NamedTuple):
    uniforms: Tensor  # [B, slots]
    temperatures: Tensor
    greedy_mask: Tensor
    valid_vocab: int
    with_laws: bool


class Draft(NamedTuple):
    """As `ops.verify_sampling` takes them."""

    tokens: Tensor
    probs: Tensor | None = None
    ids: Tensor | None = None


class DrafterCache(NamedTuple):
    layers: list[LayerCache]
    rotation: Rotation

    @property
    def nbytes(self) -> int:
        return 2 * sum(layer.keys.nbytes for layer in self.layers)

    @property
    def has_window(self) -> bool:
        return any(layer.window for layer in self.layers)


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
        self.layers = torch.nn.ModuleList(DrafterLayer(own, index) for index in range(len(own.windows)))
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
        config, tensors = (
            folder.json("config.json"),
            Tensors.in_files(folder.weight_files(), folder.path, folder.weight_map()),
        )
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
        own, table, weight = self._config, target.get_input_embeddings().weight, self.fc.weight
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

    def _new_cache(self, batch: int, capacity: int) -> DrafterCache:
        own, like = self._config, self.hidden_norm.weight
        layers = [
            LayerCache.empty(like, batch, own.key_value_heads, own.head_dim, capacity, window, own.slots + 1)
            for window in own.windows
        ]
        angles = torch.arange(capacity, device=like.device)[:, None] * self.frequency_bits.view(torch.float32)
        return DrafterCache(layers, (angles.cos() * self._rope_scale, angles.sin() * self._rope_scale))

    def _append(self, cache: DrafterCache, taps: Tensor, place: Place) -> None:
        """Adds the context of the target's taps [B, tokens, taps * hidden]."""
        context = normalize(self.hidden_norm, project(self.fc, taps))
        for layer, held in zip(self.layers, cache.layers, strict=True):
            layer.self_attn.store(context, cache.rotation, held, place)  # type: ignore[union-attr, operator]

    def _block(self, cache: DrafterCache, table: Tensor, anchor_ids: Tensor, positions: Tensor) -> Tensor:
        """The final hidden states of the rows that draft. The next context overwrites the block's keys."""
        own = self._config
        ids = pad(anchor_ids[:, None], (0, own.slots + own.skips_anchor_row - 1), value=own.mask_token_id)
        x = embedding(ids, table)
        x = x if own.input_embedding_scale == 1 else x * own.input_embedding_scale
        for layer, held in zip(self.layers, cache.layers, strict=True):
            x = layer(x, cache.rotation, held, positions)
        return normalize(self.norm, x)[:, int(own.skips_anchor_row) :]

    def _propose(
        self, target: Any, cache: DrafterCache, anchor_ids: Tensor, positions: Tensor, sampling: Sampling
    ) -> Draft:
        hidden = self._block(cache, target.get_input_embeddings().weight, anchor_ids, positions)
        if self.lm_head is not None:
            logits = project(self.lm_head, hidden)
        else:
            multiplier = getattr(target.config.get_text_config(), "logits_mup_width_multiplier", None) or 1
            logits = project(target.get_output_embeddings(), hidden if multiplier == 1 else hidden / multiplier)
        if self.candidate_selector is not None:
            return Draft(*self.candidate_selector(hidden, logits, anchor_ids, *sampling[:4]))
        if self.markov_head is not None:
            return Draft(*self.markov_head(logits, anchor_ids, *sampling))
        return Draft(ops.topk_lse(logits, 1, sampling.valid_vocab)[1][..., 0])

    def _kernels(self, model: Any, dtype: torch.dtype, target: Target) -> list[Spec]:
        own, head = self._config, model.get_output_embeddings() if self.lm_head is None else self.lm_head
        needed = [spec for module in self.modules() for spec in kernels_of(module, dtype, target)]
        for linear in (head, *(module for module in self.modules() if hasattr(module, "in_features"))):
            needed += [spec for norm in (None, self.norm) for spec in product_kernels([linear], norm, dtype, target)]
        if kernels_take(own.head_dim, rotated := 2 * len(self.frequency_bits)):
            settings, rows = HeadSettings(dtype, own.head_dim, rotated, "head"), own.slots + own.skips_anchor_row
            needed += attention_kernels(target, settings, own.heads // own.key_value_heads, (rows,))
        return needed
