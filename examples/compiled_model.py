"""A whole transformers model, quantized and run under torch.compile."""

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import torch_marlin as tm

device = "cuda" if torch.cuda.is_available() else "cpu"
config = Qwen3MoeConfig(
    vocab_size=1000,
    hidden_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_experts=16,
    moe_intermediate_size=128,
)
# With a trained model: AutoModelForCausalLM.from_pretrained(name), or tm.from_pretrained(name) if it is quantized.
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
tm.quantize_model(model, "int4", linears=True, device=device)
tm.warm_up(model)

compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
input_ids = torch.randint(1000, (1, 16), device=device)
with torch.inference_mode():
    got, want = (run(input_ids, use_cache=False).logits for run in (compiled, model))
print(f"relative difference: {(got - want).norm() / want.norm():.4f}")
