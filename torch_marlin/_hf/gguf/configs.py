"""The transformers config of a GGUF file. A setting that no family here reads is refused."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..._checkpoints.gguf.weights import Weight
from .tensors import IN_LAYER

Config = dict[str, Any]
_REQUIRED = object()
_MAX_LAYERS = 4096
# What the tensors' shapes tell too, and what changes no result.
_SPARE = ("vocab_size", "rope.scaling.finetuned", "attention.causal")
_ANY_FILE = ("GGUF.", "general.", "tokenizer.", "split.", "quantize.")
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# A file often gives one id where its model ends with several. llama.cpp, too, knows the others by their text.
_STOP_TOKENS = frozenset(
    {"<|endoftext|>", "<|im_end|>"}  # Qwen, GLM, Kimi
    | {"<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}  # Llama, Granite
    | {"<|return|>", "<|call|>"}  # gpt-oss
    | {"<eos>", "<turn|>", "<|tool_response>"}  # Gemma
)


class _Source:
    """The settings of one architecture, which keeps track of those that are read."""

    def __init__(
        self, settings: Mapping[str, Any], weights: Mapping[str, Weight], architecture: str, path: Path
    ) -> None:
        self.weights = weights
        self._prefix = f"{architecture}."
        self._path = path
        self._settings = {key: value for key, value in settings.items() if key.startswith(self._prefix)}
        self._read = {self._prefix + key for key in _SPARE}
        self.layers = self.get("block_count") - self.get("nextn_predict_layers", 0)
        self.require("block_count", 1 <= self.layers <= _MAX_LAYERS, f"in 1..{_MAX_LAYERS}")
        self.require("attention.causal", self.get("attention.causal", True), "true")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(self._prefix + key)
        value = self._settings.get(self._prefix + key, default)
        if value is _REQUIRED:
            raise ValueError(f"{self._path}: must have the setting {self._prefix}{key}")
        if isinstance(value, str) and key != "rope.scaling.type":
            raise ValueError(f"{self._path}: {self._prefix}{key} must be a number, got the text {value!r}")
        return float(f"{value:.7g}") if isinstance(value, float) else value  # as it was before float32

    def require(self, key: str, holds: Any, rule: str) -> None:
        if not holds:
            raise ValueError(f"{self._path}: {self._prefix}{key} must be {rule}, got {self.get(key, None)}")

    def expect(self, key: str, value: Any) -> None:
        self.require(key, self.get(key, value) == value, f"{value} or absent")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.weights:
            raise ValueError(f"{self._path}: must hold the tensor {name}")
        return self.weights[name].shape

    def has(self, name: str, layer: int | None = None) -> bool:
        return any(f"blk.{each}.{name}" in self.weights for each in (range(self.layers) if layer is None else [layer]))

    def check_all_read(self) -> None:
        for key, value in self._settings.items():
            if value and key not in self._read:
                raise ValueError(
                    f"{self._path}: {key} must be absent, since torch_marlin does not apply it, got {value}"
                )


def _rope(source: _Source, **yarn_defaults: Any) -> Config:
    kind = source.get("rope.scaling.type", "none")
    source.require("rope.scaling.type", kind in ("none", "linear", "yarn"), "none, linear or yarn")
    rope = {"rope_theta": source.get("rope.freq_base", 10000.0), "rope_type": "default" if kind == "none" else kind}
    source.require("rope.freq_base", 0 < rope["rope_theta"] < math.inf, "positive and finite")
    if kind != "none":
        rope["factor"] = source.get("rope.scaling.factor")
    if kind == "yarn":
        rope |= yarn_defaults | {"original_max_position_embeddings": source.get("rope.scaling.original_context_length")}
        for name in ("beta_fast", "beta_slow", "truncate"):
            if (value := source.get(f"rope.scaling.yarn_{name}", None)) is not None:
                rope[name] = value
    return rope


def _common(source: _Source) -> Config:
    return {
        "vocab_size": source.shape("token_embd.weight")[0],
        "hidden_size": source.get("embedding_length"),
        "num_hidden_layers": source.layers,
        "num_attention_heads": source.get("attention.head_count"),
        "max_position_embeddings": source.get("context_length"),
        "rms_norm_eps": source.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in source.weights,
    }


def _usual(source: _Source, model_type: str, rotates_partly: bool = False) -> Config:
    config: Config = _common(source) | {"model_type": model_type, "rope_parameters": _rope(source)}
    heads = config["num_attention_heads"]
    source.require("attention.head_count", isinstance(heads, int) and heads > 0, "one positive number")
    width = source.get("attention.key_length", config["hidden_size"] // heads)
    source.expect("attention.value_length", width)
    if rotates_partly:
        config["rope_parameters"]["partial_rotary_factor"] = source.get("rope.dimension_count") / width
    else:
        source.expect("rope.dimension_count", width)
    config |= {"head_dim": width, "num_key_value_heads": source.get("attention.head_count_kv", heads)}
    if inner := source.get("feed_forward_length", None):
        config["intermediate_size"] = inner
    return config | {"attention_bias": source.has("attn_q.bias")}


def _experts(source: _Source, count_key: str) -> Config:
    source.require(
        "expert_used_count", 0 < source.get("expert_used_count") <= source.get("expert_count"), "in 1..expert_count"
    )
    return {count_key: source.get("expert_count"), "num_experts_per_tok": source.get("expert_used_count")}


def _llama(source: _Source) -> Config:
    if not source.get("expert_count", 0):
        return _usual(source, "llama")
    return _usual(source, "mixtral") | _experts(source, "num_local_experts")


def _granite(source: _Source) -> Config:
    has_experts = source.get("expert_count", 0)
    config = _usual(source, "granitemoe" if has_experts else "granite")
    source.require("logit_scale", source.get("logit_scale"), "other than 0")
    config |= {  # llama.cpp takes a scale of 0 for none
        "attention_multiplier": source.get("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": source.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": source.get("residual_scale", 0) or 1.0,
        "logits_scaling": source.get("logit_scale"),
    }
    return config | (_experts(source, "num_local_experts") if has_experts else {})


def _qwen3(source: _Source) -> Config:
    if not source.get("expert_count", 0):
        return _usual(source, "qwen3")
    config = _usual(source, "qwen3_moe") | _experts(source, "num_experts")
    source.expect("expert_weights_norm", True)
    return config | {"moe_intermediate_size": source.get("expert_feed_forward_length"), "norm_topk_prob": True}


def _qwen35(source: _Source) -> Config:
    has_experts = source.get("expert_count", 0)
    config = _usual(source, "qwen3_5_moe_text" if has_experts else "qwen3_5_text", rotates_partly=True)
    config["rope_parameters"]["mrope_section"] = source.get("rope.dimension_sections")[:3]
    for key in ("full_attention_interval", "attention.recurrent_layers"):  # the tensors tell the same
        source.get(key, None)
    kinds = ("linear_attention" if source.has("ssm_a", each) else "full_attention" for each in range(source.layers))
    value_heads = source.get("ssm.time_step_rank")
    key_heads = source.get("ssm.group_count")
    source.require("ssm.group_count", key_heads > 0 and value_heads > 0 and value_heads % key_heads == 0, "a divisor")
    config |= {
        "layer_types": list(kinds),
        "linear_conv_kernel_dim": source.get("ssm.conv_kernel"),
        "linear_key_head_dim": source.get("ssm.state_size"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": source.get("ssm.inner_size") // value_heads,
    }
    if has_experts:
        config |= _experts(source, "num_experts")
        config["moe_intermediate_size"] = source.get("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = source.get("expert_shared_feed_forward_length")
    return config


def _gpt_oss(source: _Source) -> Config:
    return {
        **_usual(source, "gpt_oss"),
        **_experts(source, "num_local_experts"),
        "rope_parameters": _rope(source, truncate=False),
        "intermediate_size": source.get("expert_feed_forward_length"),
        "sliding_window": source.get("attention.sliding_window"),
        "layer_types": ["full_attention" if each % 2 else "sliding_attention" for each in range(source.layers)],
    }


def _grouped_experts(source: _Source) -> Config:
    """DeepSeek's and GLM's. A file without groups has one, as llama.cpp reads it."""
    has_bias = source.has("exp_probs_b.bias")
    source.expect("expert_gating_func", 2 if has_bias else 1)  # sigmoid, or softmax
    source.get("leading_dense_block_count", None)  # some writers leave it at 0
    routed = (each for each in range(source.layers) if source.has("ffn_gate_inp.weight", each))
    return _experts(source, "n_routed_experts") | {
        "first_k_dense_replace": next(routed, source.layers),
        "moe_intermediate_size": source.get("expert_feed_forward_length"),
        "n_shared_experts": source.get("expert_shared_count"),
        "n_group": source.get("expert_group_count", 1) or 1,
        "topk_group": source.get("expert_group_used_count", 1) or 1,
        "routed_scaling_factor": source.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": source.get("expert_weights_norm", False),
        "num_nextn_predict_layers": 0,
    }


def _glm(source: _Source) -> Config:
    config = _usual(source, "glm4_moe", rotates_partly=True) | _grouped_experts(source)
    return config | {"use_qk_norm": source.has("attn_q_norm.weight")}


def _deepseek(source: _Source) -> Config:
    """GLM-4.7-Flash and Kimi-K2 have this architecture too."""
    config: Config = _common(source) | _grouped_experts(source) | {"model_type": "deepseek_v3"}
    if not source.has("exp_probs_b.bias"):
        source.expect("expert_weights_norm", False)
        method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
        config |= {"model_type": "deepseek_v2", "topk_method": method}
    rope = _rope(source)
    if log_multiplier := source.get("rope.scaling.yarn_log_multiplier", 0):
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * log_multiplier, 6)
    source.get("attention.head_count_kv", None)  # which is 1 where the file is laid out for latents
    rotated = source.get("rope.dimension_count")
    return config | {
        "rope_parameters": rope,
        "intermediate_size": source.get("feed_forward_length"),
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": source.get("attention.q_lora_rank", None) or None,
        "kv_lora_rank": source.get("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": source.get("attention.key_length_mla", source.get("attention.key_length")) - rotated,
        "v_head_dim": source.get("attention.value_length_mla", source.get("attention.value_length")),
    }


def _gemma(source: _Source) -> Config:
    slides = source.get("attention.sliding_window_pattern")
    source.require("attention.sliding_window_pattern", isinstance(slides, list) and {*slides} == {True, False}, "mixed")
    key_heads = source.get("attention.head_count_kv")
    key_heads = key_heads if isinstance(key_heads, list) else [key_heads] * len(slides)
    full = slides.index(False)
    width = source.get("attention.key_length_swa")
    full_width = source.get("attention.key_length")
    for key in ("attention.value_length", "rope.dimension_count"):
        source.expect(key, full_width)
        source.expect(f"{key}_swa", width)
    source.shape("rope_freqs.weight")
    divisors = source.weights["rope_freqs.weight"].floats()  # 1 for a pair that turns, and huge for the others
    turning = int((divisors == 1).sum())
    source.require(
        "rope.dimension_count",
        len(divisors) * 2 == full_width and (divisors[turning:] > 1e20).all(),
        "that of rope_freqs",
    )
    config = _common(source) | {
        "model_type": "gemma4_text",
        "intermediate_size": source.get("feed_forward_length"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": source.get("attention.sliding_window"),
        "head_dim": width,
        "global_head_dim": full_width,
        "num_key_value_heads": key_heads[slides.index(True)],
        "num_global_key_value_heads": key_heads[full],
        "attention_k_eq_v": not source.has("attn_v.weight", full),
        "final_logit_softcapping": source.get("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": bool(source.get("expert_count", 0)),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": source.get("rope.freq_base_swa", 10000.0)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": source.get("rope.freq_base"),
                "partial_rotary_factor": turning / len(divisors),
            },
        },
    }
    if config["enable_moe_block"]:
        config["num_experts"] = source.get("expert_count")
        config["top_k_experts"] = source.get("expert_used_count")
        config["moe_intermediate_size"] = source.get("expert_feed_forward_length")
    return config


ARCHITECTURES: dict[str, Callable[[_Source], Config]] = {
    "deepseek2": _deepseek,
    "gemma4": _gemma,
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}


def config_of(settings: Mapping[str, Any], weights: Mapping[str, Weight], path: Path) -> Config:
    architecture = settings.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise ValueError(f"{path}: general.architecture must be one of {list(ARCHITECTURES)}, got {architecture!r}")
    if (kind := settings.get("general.type", "model")) != "model":
        raise ValueError(f"{path}: general.type must be 'model', got {kind!r}")
    if other := next((key for key in settings if not key.startswith((f"{architecture}.", *_ANY_FILE))), None):
        raise ValueError(f"{path}: {other} must be absent, since torch_marlin does not apply it")
    source = _Source(settings, weights, architecture, path)
    config = ARCHITECTURES[architecture](source)
    source.check_all_read()
    blocks = source.get("block_count")
    if extra := next(
        (name for name in weights if (match := IN_LAYER.fullmatch(name)) and int(match[1]) >= blocks), None
    ):
        raise ValueError(f"{extra}: {path} holds this, but its model of {blocks} blocks does not use it")
    tokens = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    stops = [tokens[key] for key in _STOP_KEYS if key in tokens]
    stops += [index for index, token in enumerate(tokens.get("tokens", ())) if token in _STOP_TOKENS]
    return config | {
        "bos_token_id": tokens.get("bos_token_id"),
        "eos_token_id": list(dict.fromkeys(stops)) or None,
        "pad_token_id": None,  # a file's is often a real token, which generation would then take for padding
    }
