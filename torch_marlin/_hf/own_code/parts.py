"""Cuts prompts into parts, so that a pass's masks and scores grow with the text, and not with its square."""

from typing import Any

from ..rotation import fixed_rope_length
from .passes import masks_windows, needs_growing_cache

_PASS_TOKENS = 4096  # over the whole batch
_PASS_TOKENS_WITH_STATE = 2048  # without their kernels, transformers' scans take up to 3 MB for a token
LEAST_BLOCK_TOKENS = 128  # of each request; a scan pads its tokens to a multiple of up to this many
_PASS_SCORES = 1 << 28  # of a pass that writes its scores out: 1 GiB in float32
_LEAST_TOKENS = 64  # in a pass, however long the text

# Models that cache more than keys and values, and are known to go on from that with several tokens. Mamba-1 does
# not: its scan starts from zero. The tests compare each of these with a whole pass.
_WITH_STATE = frozenset({
    "bailing_hybrid", "bamba", "falcon_h1", "glm5_next_text", "granitemoehybrid", "inkling_text", "kimi_linear",
    "lara_mini", "lfm2", "lfm2_moe", "mamba2", "minimax", "nemotron_h", "olmo_hybrid", "qwen3_5_moe_text",
    "qwen3_5_text", "qwen3_next", "qwen4_exp_text", "qwen4_moe_text", "zaya",
})  # fmt: skip
_WITH_INDEX = frozenset({
    "axk2", "deepseek_v32", "deepseek_v4", "dots3_note_text", "glm5_next_text", "glm_moe_dsa", "hy_v4",
    "hy_v4_vl_text", "kolibri1_1", "mistral_large4_text", "qwen4_exp_text", "qwen4_moe_text",
})  # fmt: skip


def can_run_in_parts(model: Any, width: int, has_only_keys: bool) -> bool:
    """width: the prompts' tokens. has_only_keys: whether the cache is a static one of keys and values alone."""
    config = model.config.get_text_config()
    fixed = fixed_rope_length(config)
    if needs_growing_cache(model) or (fixed is not None and width > fixed):  # a pass's end sets the frequencies
        return False
    if has_only_keys:
        return True
    if any(getattr(layer, "sliding_window", None) for layer in _layer_configs(config)) and not masks_windows(model):
        return False  # its cache drops keys between passes that one pass would see
    return config.model_type in _WITH_STATE | _WITH_INDEX


def part_tokens(model: Any, requests: int, keys: int) -> int:
    """Of each request in one pass. keys: the most that a token is scored against."""
    config = model.config.get_text_config()
    has_state = config.model_type in _WITH_STATE
    tokens = _PASS_TOKENS_WITH_STATE if has_state else _PASS_TOKENS
    if config._attn_implementation == "eager" or config.model_type in {"inkling_text", *_WITH_INDEX}:
        heads = max(getattr(layer, "num_attention_heads", 1) for layer in _layer_configs(config))
        tokens = min(tokens, max(_LEAST_TOKENS, _PASS_SCORES // (heads * keys)))
    each = max(1, tokens // requests)
    return max(1, each // LEAST_BLOCK_TOKENS) * LEAST_BLOCK_TOKENS if has_state else each


def block_tokens(requests: int) -> int:
    """The queries of each request that attention takes at once, in a pass that is longer than any part."""
    return max(LEAST_BLOCK_TOKENS, _PASS_TOKENS // requests)


def _layer_configs(config: Any) -> Any:
    return config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
