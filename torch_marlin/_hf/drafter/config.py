"""A drafter's settings, from its `config.json`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._checkpoints.settings import Settings

_ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel", "DSparkDraftModel")
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings")
_ONLY = {"hidden_act": "silu", "attention_mode": "gqa"}


def flattened(raw: dict[str, Any]) -> dict[str, Any]:
    """The speculators library nests the layers' sizes, and counts the taps from the embedding."""
    top = Settings("config", raw)
    flat = top.section("transformer_layer_config").values | top.values
    if "target_layer_ids" not in flat and "aux_hidden_state_layer_ids" in flat:
        flat["target_layer_ids"] = [each - 1 for each in top.get("aux_hidden_state_layer_ids", list)]
    return flat


def check_supported(raw: dict[str, Any]) -> None:
    """For a checkpoint, whose weights would draft badly in layers of another kind."""
    top = Settings("config", flattened(raw))
    settings = Settings("config", top.values | top.section("dflash_config").values)
    for key, value in _ONLY.items():
        settings.choice(key, (value,), value)


def is_block_drafter(raw: dict[str, Any]) -> bool:
    return bool(set(raw.get("architectures") or ()) & set(_ARCHITECTURES)) or "dflash_config" in raw


def size_of(settings: Settings, key: str, *default: int, least: int = 1) -> int:
    if (value := settings.get(key, int, *default)) < least:
        raise ValueError(f"config.{key}: must be at least {least}, got {value}")
    return int(value)


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    width: int
    has_bias: bool
    has_norms: bool
    has_sinks: bool

    @staticmethod
    def of(settings: Settings, has_norms: bool) -> "AttentionShape":
        get = settings.get
        heads = size_of(settings, "num_attention_heads")
        key_heads = size_of(settings, "num_key_value_heads", heads)
        if heads % key_heads:
            raise ValueError(f"config.num_key_value_heads: must divide the {heads} heads, got {key_heads}")
        width = size_of(settings, "head_dim", size_of(settings, "hidden_size") // heads)
        has_sinks = get("attention_sink_bias", bool, get("add_swa_attention_sink_bias", bool, False))
        return AttentionShape(heads, key_heads, width, get("attention_bias", bool, False), has_norms, has_sinks)


@dataclass(frozen=True)
class DrafterConfig:
    hidden_size: int
    intermediate_size: int
    attention: AttentionShape
    vocab_size: int
    draft_vocab_size: int
    rms_norm_eps: float
    windows: tuple[int | None, ...]  # for each layer
    is_causal: bool | None  # None: only the sliding layers are
    rope: dict[str, Any]  # as Qwen3Config takes it
    target_layer_ids: tuple[int, ...]
    target_layers: int | None
    mask_token_id: int
    input_embedding_scale: float
    attention_value_scale: float
    has_own_lm_head: bool
    slots: int
    skips_anchor_row: bool
    conv: tuple[int, int] | None  # kernel size, group size
    selector: dict[str, Any] | None  # as CandidateSelector takes it
    markov_rank: int
    confidence_rank: int | None

    @staticmethod
    def parse(raw: dict[str, Any]) -> "DrafterConfig":
        top = Settings("config", flattened(raw))
        own = top.section("dflash_config")
        settings = Settings("config", top.values | own.values)
        get = settings.get
        size = partial(size_of, settings)

        guess = _ARCHITECTURES[2 if "markov_rank" in settings.values else int("selector_rank" in settings.values)]
        named = (get("architectures", list, None) or [guess])[0]
        if named not in _ARCHITECTURES:
            raise ValueError(
                f"config.architectures: must be one of {list(_ARCHITECTURES)}, got {named!r}. load_drafter takes others"
            )
        dspark, dflash2 = "DSpark" in named, named == "DFlash2DraftModel"
        layers = size("num_hidden_layers")
        hidden = size("hidden_size")
        vocab_size = size("vocab_size")
        if (draft_vocab_size := size("draft_vocab_size", vocab_size)) > vocab_size:
            raise ValueError(f"config.draft_vocab_size: must be at most the vocab_size, got {draft_vocab_size}")
        types = get("layer_types", list, ["full_attention"] * layers)
        if len(types) != layers or set(types) - {"full_attention", "sliding_attention"}:
            raise ValueError(
                f"config.layer_types: must be {layers} of full_attention or sliding_attention, got {types}"
            )
        markov_rank = size("markov_rank", 0, least=0) if dspark else 0
        if markov_rank:
            settings.choice("markov_head_type", ("vanilla",), None)
        conv = selector = confidence_rank = None
        if dflash2:
            conv = size("conv_kernel_size", 2), size("conv_group_size", 16)
            selector = {"rank": size("selector_rank"), "top_k": size("selector_top_k")}
            selector |= {
                key: get(key, float)
                for key in ("output_multiplier", "final_logit_softcapping")
                if key in settings.values
            }
        if dspark and get("enable_confidence_head", bool, False):
            confidence_rank = markov_rank if get("confidence_head_with_markov", bool, False) else 0
        if conv and hidden % conv[1]:
            raise ValueError(f"config.conv_group_size: must divide the hidden size {hidden}, got {conv[1]}")
        return DrafterConfig(
            hidden_size=hidden,
            intermediate_size=size("intermediate_size"),
            attention=AttentionShape.of(settings, has_norms=True),
            vocab_size=vocab_size,
            draft_vocab_size=draft_vocab_size,
            rms_norm_eps=get("rms_norm_eps", float, 1e-6),
            windows=tuple(size("sliding_window") if kind == "sliding_attention" else None for kind in types),
            is_causal=get("is_causal", bool, own.get("causal", bool, None)),
            rope={key: settings.values[key] for key in ROPE_KEYS if key in settings.values},
            target_layer_ids=tuple(get("target_layer_ids", list)),
            target_layers=get("num_target_layers", int, None),
            mask_token_id=get("mask_token_id", int),
            input_embedding_scale=get("input_embedding_scale", float, 1.0),
            attention_value_scale=get("attention_value_scale", float, 1.0),
            has_own_lm_head=get("has_own_lm_head", bool, False) or draft_vocab_size < vocab_size,
            slots=size("block_size") if dspark else size("block_size", least=2) - 1,
            skips_anchor_row=not (dspark and get("sample_from_anchor", bool, True)),
            conv=conv,
            selector=selector,
            markov_rank=markov_rank,
            confidence_rank=confidence_rank,
        )
