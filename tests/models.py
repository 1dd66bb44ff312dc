"""Tiny random transformers models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_ROUTED = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 160,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_FAMILIES = {
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 160, "head_dim": 48, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": 12, "moe_intermediate_size": 160, "shared_expert_intermediate_size": 64},
    "olmoe": {"num_experts": 12},
    "mixtral": {"num_local_experts": 12},
    "granitemoe": {"num_local_experts": 12},
    "gpt_oss": {"num_local_experts": 12, "head_dim": 48},
    "glm4_moe": _ROUTED | {"head_dim": 48},
    "deepseek_v3": _ROUTED
    | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
}
FAMILIES = list(_FAMILIES)


DRAFTERS = {
    "dflash": {"architectures": ["DFlashDraftModel"]},
    "dflash2": {"architectures": ["DFlash2DraftModel"], "dflash_config": {"selector_rank": 8, "selector_top_k": 4}},
    "dspark": {"architectures": ["Qwen3DSparkModel"], "markov_rank": 32},
}


def drafter_config(kind, **overrides):
    settings = {"hidden_size": 192, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"vocab_size": 128, "num_hidden_layers": 2, "block_size": 4, "mask_token_id": 127}
    return settings | {"target_layer_ids": [-1, 0, 2]} | DRAFTERS[kind] | overrides


def tiny_model(family, **overrides):
    settings = {"vocab_size": 128, "hidden_size": 192, "intermediate_size": 160, "num_hidden_layers": 3}
    settings |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 3,
        "initializer_range": 0.05,
    }
    settings |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **settings | _FAMILIES[family] | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model
