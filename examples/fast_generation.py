"""Generation with each step as one CUDA graph. Pass a quantized checkpoint, or nothing for a tiny random model."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import torch_marlin as tm

device = "cuda" if torch.cuda.is_available() else "cpu"
if len(sys.argv) > 1:
    model = tm.from_pretrained(sys.argv[1], device)
else:
    sizes = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = Qwen3MoeConfig(num_experts=16, moe_intermediate_size=128, **sizes)
    model = tm.quantize_model(
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), linears=True, device=device
    )

prompts = [[5, 6, 7, 8], [9, 10]]  # token ids; the lengths may differ
for call in ("first call, which builds kernels and a graph on a GPU", "second call"):
    start = time.perf_counter()
    tokens = tm.generate(model, prompts, max_new_tokens=16, temperature=0.8, top_k=50, seed=0)
    print(f"{call}: {time.perf_counter() - start:.3f} s")
print(tokens)
