"""Writes tiny random models through llama.cpp's own converter, and transformers' logits for them.

python tests/data/gguf/make.py PATH_TO_LLAMA_CPP
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
sys.path[:0] = [f"{sys.argv[1]}/gguf-py", sys.argv[1], str(HERE.parents[1])]
import conversion  # noqa: E402
import gguf  # noqa: E402
from families import tiny_family  # noqa: E402

SMALL = {"hidden_size": 32, "vocab_size": 40, "num_attention_heads": 4, "intermediate_size": 32}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LATENT = EXPERTS | {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 8}
DELTA = GROUPED | {"head_dim": 32, "linear_key_head_dim": 8, "linear_num_value_heads": 4}
SCALED = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
FAMILIES = {
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "qwen3_moe": GROUPED | EXPERTS | {"norm_topk_prob": True, "rope_parameters": YARN},
    "qwen3_5_text": DELTA | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt_oss": GROUPED,
    "gemma4_text": GROUPED
    | EXPERTS
    | {
        "global_head_dim": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 3.0,
    },
    "glm4_moe": GROUPED | EXPERTS | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": LATENT,
    "deepseek_v2": LATENT | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": LATENT | {"n_group": 2, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "granite": {"num_key_value_heads": 2} | SCALED,
    "granitemoe": {"num_key_value_heads": 2, "tie_word_embeddings": True} | SCALED,
    "llama": GROUPED,
    "mixtral": GROUPED,
}


def convert(model, folder, out):
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": {str(i): i for i in range(40)}}, "added_tokens": []})
    )
    config = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    kind.set_vocab = lambda self: None
    kind.no_mtp = model.config.model_type.startswith("qwen3_5")
    kind(folder, gguf.LlamaFileType.MOSTLY_BF16, out, eager=True, model_name="tiny").write()


expected = {"ids": torch.randint(3, 40, (1, 20), generator=torch.Generator().manual_seed(0))}
for family, settings in FAMILIES.items():
    model = tiny_family(family, **SMALL | settings | {"initializer_range": 0.2})
    for tensor in model.state_dict().values():
        tensor.copy_((tensor + 0.2 * torch.randn_like(tensor) * (tensor.dim() == 1)).bfloat16())
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        convert(model, Path(folder), HERE / f"{family}.gguf")
        expected[family] = model(expected["ids"]).logits
save_file(expected, HERE / "expected.safetensors")
