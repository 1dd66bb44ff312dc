"""Speculative generation. Pass a target and its drafter, or nothing for a tiny random pair.

python examples/speculative_generation.py Qwen/Qwen3-4B z-lab/Qwen3-4B-DFlash-b16
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

import torch_marlin as tm

device = "cuda" if torch.cuda.is_available() else "cpu"
if len(sys.argv) == 3:
    model = tm.from_pretrained(sys.argv[1], device)
    drafter = tm.load_drafter(sys.argv[2], device, model.dtype)
    prompt = AutoTokenizer.from_pretrained(sys.argv[1])("def fibonacci(n):")["input_ids"]
else:
    sizes = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(Qwen3Config(**sizes)).to(device)
    drafter = tm.Drafter(sizes | {"block_size": 4, "mask_token_id": 999, "target_layer_ids": [0, 1]}).to(device)
    prompt = [5, 6, 7]

tokens, stats = tm.generate(model, [prompt], max_new_tokens=32, drafter=drafter, return_stats=True)
print(tokens)
print(f"acceptance length {stats.acceptance_length:.2f} (a random drafter gets about 1)")
