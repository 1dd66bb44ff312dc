"""Whole models with random weights: the first call, the time to the first token, and a decoding step."""

import argparse
import csv
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_marlin as tm

STEPS = 128
POINTS = ["1x128", "1x8192", "1x32768", "8x1024", "32x4096", "128x512"]
MODES = ("greedy", "sampled", "speculative", "in-transformers")


class Model(NamedTuple):
    model_type: str
    format: str
    linears: bool  # whether attention is quantized too, as in the published checkpoints
    sizes: dict[str, Any]
    experts: dict[str, Any]


def _sizes(vocab: int, hidden: int, heads: int, key_heads: int, width: int, layers: int) -> dict[str, int]:
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": width}
    return attention | {"vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers}


MODELS = {
    "qwen3-30b": Model(
        "qwen3_moe",
        "int4",
        True,
        _sizes(vocab=151936, hidden=2048, heads=32, key_heads=4, width=128, layers=48),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "gpt-oss-20b": Model(
        "gpt_oss",
        "mxfp4",
        False,
        _sizes(vocab=201088, hidden=2880, heads=64, key_heads=8, width=64, layers=24),
        {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
    ),
}
DRAFTER = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "intermediate_size": 6144, "block_size": 7}


def build(kind: Model, packed: bool = True) -> Any:
    settings = kind.sizes | kind.experts | {"max_position_embeddings": 131072, "eos_token_id": None}
    config = AutoConfig.for_model(kind.model_type, **settings)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_(std=30)  # tokens then stay distinct, and routing even
    return tm.quantize_model(model.eval(), kind.format, linears=kind.linears, progress=False) if packed else model


def generator(model: Any, kind: Model, mode: str) -> Callable[..., torch.Tensor]:
    if mode == "in-transformers":
        return partial(model.generate, do_sample=False, pad_token_id=0, cache_implementation="static")
    if mode == "sampled":
        return partial(tm.generate, model, temperature=0.8, top_k=50, top_p=0.9)
    if mode == "greedy":
        return partial(tm.generate, model)
    # A random drafter is always wrong, so each token takes a step. That step costs what a trained drafter's does.
    taps = [1 + index * (kind.sizes["num_hidden_layers"] - 4) // 4 for index in range(5)]
    own = {"markov_rank": 256, "mask_token_id": 1, "target_layer_ids": taps}
    with torch.device("cuda"):
        return partial(tm.generate, model, drafter=tm.Drafter(kind.sizes | DRAFTER | own).bfloat16())


def measure(generate: Callable[..., torch.Tensor], point: str) -> dict[str, float]:
    def seconds(count: int) -> float:
        ids = torch.randint(1, 100000, tuple(map(int, point.split("x"))), device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(ids, max_new_tokens=count).cpu()
        return time.perf_counter() - start

    first = seconds(STEPS + 1)
    prefill, whole = (median(seconds(count) for _ in range(3)) for count in (1, STEPS + 1))
    return {"first_call_s": first, "prefill_ms": 1e3 * prefill, "step_ms": 1e3 * (whole - prefill) / STEPS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--mode", choices=MODES, default="greedy")
    parser.add_argument("--points", nargs="+", default=POINTS, help="batch x prompt tokens")
    args = parser.parse_args()
    kind, rows = MODELS[args.model], csv.writer(sys.stdout)
    generate = generator(build(kind), kind, args.mode)
    rows.writerow(["model", "point", "first_call_s", "prefill_ms", "step_ms"])
    for point in args.points:
        rows.writerow([args.model, point, *(f"{value:.4g}" for value in measure(generate, point).values())])


if __name__ == "__main__":
    main()
