"""Milliseconds per decoding step on 12 layers of Qwen3-30B-A3B with random weights, at batch 1."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import torch_marlin as tm

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
DRAFTER = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "intermediate_size": 6144, "block_size": 7}
DRAFTER |= {"markov_rank": 256, "target_layer_ids": [1, 3, 5, 7, 9], "mask_token_id": 151669}
MODES = ("ours", "speculative", "ours-in-transformers", "transformers")


def step_ms(run: Callable[[int], int]) -> float:
    """`run` generates that many tokens and returns its steps. The difference of two lengths leaves the prompt out."""

    def timed(tokens: int) -> torch.Tensor:
        start, steps = time.perf_counter(), run(tokens)
        torch.cuda.synchronize()
        return torch.tensor([time.perf_counter() - start, steps], dtype=torch.float64)

    for tokens in (264, 264, 8):
        timed(tokens)
    return median(1e3 * float(seconds / steps) for seconds, steps in (timed(264) - timed(8) for _ in range(3)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    mode = parser.parse_args().mode
    with torch.device("cuda"):
        config = Qwen3MoeConfig(num_hidden_layers=12, eos_token_id=None, **SIZES, **EXPERTS)
        model, prompt = (
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(),
            torch.randint(1000, (1, 128)),
        )
        # A random drafter is nearly always wrong, but its step costs what a trained one's does.
        drafter = tm.Drafter(SIZES | DRAFTER).bfloat16() if mode == "speculative" else None
    if mode != "transformers":
        tm.quantize_model(model, "int4", linears=True, progress=False)
    theirs = partial(model.generate, prompt, do_sample=False, pad_token_id=0, cache_implementation="static")

    def run(tokens: int) -> int:
        if mode.endswith("transformers"):
            return theirs(max_new_tokens=tokens).shape[1]
        return tm.generate(model, prompt, tokens, drafter, return_stats=True)[1].steps

    print(f"{torch.cuda.get_device_name()}: {mode} {step_ms(run):.3f} ms a step")


if __name__ == "__main__":
    main()
