"""Whole models with random weights: the first call, the time to the first token, a decoding step, a mixed load."""

import argparse
import csv
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_marlin as tm

STEPS = 128
POINTS = ["1x128", "1x8192", "1x32768", "8x1024", "32x4096", "128x512"]
# The drafter and its `draft_tokens`. With None the engine finds out that a random drafter is always wrong.
DRAFTING = {
    "speculative": ("dspark", 7),
    "mtp": ("mtp", 3),
    "dflash": ("dflash", 7),
    "wrong-mtp": ("mtp", None),
    "wrong-dflash": ("dflash", None),
}
MODES = ("greedy", "sampled", "samples", "in-transformers", "lora", "fp8-cache", *DRAFTING)
MIXED_LIMITS = {"max_concurrent": 128, "cache_memory": 14.5e9}
BY_LAYER = ("layer_types", "hybrid_override_pattern")


class Model(NamedTuple):
    model_type: str
    format: str
    linears: bool  # whether attention is quantized too, as in the published checkpoints
    sizes: dict[str, Any]
    experts: dict[str, Any]
    others: Mapping[str, Any] = {}
    group_size: int | None = None  # by default the format's

    def config(self, layers: int | None = None) -> Any:
        """Its LM head is not tied, or a random model would repeat one token."""
        settings = {**self.sizes, **self.experts, **self.others}
        settings |= {"max_position_embeddings": 131072, "eos_token_id": None, "tie_word_embeddings": False}
        if layers is not None:
            settings["num_hidden_layers"] = layers
            settings |= {name: settings[name][:layers] for name in BY_LAYER if name in settings}
        return AutoConfig.for_model(self.model_type, **settings)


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
    "qwen3.5-35b": Model(
        "qwen3_5_moe_text",
        "int4",
        False,
        _sizes(vocab=248320, hidden=2048, heads=16, key_heads=2, width=256, layers=40),
        {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
        {
            "shared_expert_intermediate_size": 512,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        },
    ),
    "gemma-4-26b": Model(
        "gemma4_text",
        "int4",
        False,
        _sizes(vocab=262144, hidden=2816, heads=16, key_heads=8, width=256, layers=30),
        {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        {
            "intermediate_size": 2112,
            "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
            "sliding_window": 1024,
            "global_head_dim": 512,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
        },
        group_size=64,
    ),
    "glm-4.7-flash": Model(
        "glm4_moe_lite",
        "int4",
        False,
        _sizes(vocab=154880, hidden=2048, heads=20, key_heads=20, width=64, layers=47),
        {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_shared_experts": 1},
        {
            "intermediate_size": 10240,
            "q_lora_rank": 768,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64,
            "v_head_dim": 256,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
    ),
    "nemotron-3-nano": Model(
        "nemotron_h",
        "int4",
        False,
        _sizes(vocab=131072, hidden=2688, heads=32, key_heads=2, width=128, layers=52),
        {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856},
        {
            "moe_shared_expert_intermediate_size": 3712,
            "routed_scaling_factor": 2.5,
            "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "n_groups": 8,
            "ssm_state_size": 128,
        },
        group_size=64,
    ),
}
BLOCK_DRAFTERS: dict[str, dict[str, Any]] = {
    "dspark": {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "block_size": 7, "markov_rank": 256},
    "dflash": {  # as published for Qwen3.5-35B
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 8,
        "block_size": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}


@contextmanager
def one_layer_of_experts() -> Iterator[None]:
    """All layers start from the same float experts, so that those fit the card. Each still gets its own packed copy."""
    first: dict[str, torch.Tensor] = {}

    def share(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        if not type(module).__name__.endswith("Experts"):
            return parameter
        return torch.nn.Parameter(
            first.setdefault(name, parameter.data)
        )  # layers with one parameter would be packed once

    with torch.nn.modules.module.register_module_parameter_registration_hook(share):
        yield


def build(
    kind: Model,
    packed: bool = True,
    attention_format: str | None = None,
    layers: int | None = None,
    device: str = "cuda",
) -> Any:
    with torch.device(device), one_layer_of_experts() if packed else nullcontext():
        model = AutoModelForCausalLM.from_config(kind.config(layers), dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_(std=30)  # tokens then stay distinct, and routing even
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):  # some families start their routers at zero
            weight.data.normal_(std=0.02)
    attention = {"self_attn": attention_format or kind.format} if kind.linears and attention_format != "bf16" else None
    if not packed:
        return model
    return tm.quantize_model(model.eval(), kind.format, kind.group_size, overrides=attention, progress=False)


def mixed_lengths(count: int = 512) -> list[tuple[int, int]]:
    """(prompt, new tokens) of a chat-like load: log-normal, with medians of 256 and 160."""
    draw = random.Random(0).lognormvariate
    return [(min(4096, 8 + int(248 * draw(0, 1))), min(1024, 8 + int(152 * draw(0, 0.8)))) for _ in range(count)]


def with_lora(model: Any) -> Any:
    import peft

    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    first = "up_proj" if model.config.model_type == "nemotron_h" else "gate_up_proj"
    config = peft.LoraConfig(
        r=16,
        target_modules=sorted(names & {"q_proj", "q_b_proj", "k_proj", "v_proj", "o_proj"}),
        target_parameters=[f"experts.{first}", "experts.down_proj"],
    )
    return peft.get_peft_model(model, config).eval()


def add_prediction_layer(model: Any) -> None:
    """A random one, as `tm.from_pretrained` keeps Qwen3.5's: in bf16, in host memory."""
    from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeDecoderLayer

    from torch_marlin._hf.prediction_layers import PredictionLayers

    config = model.config
    if config.model_type != "qwen3_5_moe_text":
        raise ValueError(f"--mode: a prediction layer is made only for Qwen3.5, got {config.model_type}")
    with torch.device("meta"):
        layer = Qwen3_5MoeDecoderLayer(config, config.layer_types.index("full_attention"))
    hidden = config.hidden_size
    shapes = {f"layers.0.{name}": tuple(tensor.shape) for name, tensor in layer.state_dict().items()}
    shapes |= {f"{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["fc.weight"] = (hidden, 2 * hidden)
    stored = {}
    for name, shape in shapes.items():
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=model.device).normal_(std=0.02).cpu()
        stored[f"mtp.{name}"] = (tensor.flatten().view(torch.uint8), tensor.dtype, tensor.shape)
    model._prediction_layers = PredictionLayers(("mtp.",), stored, {})


def random_drafter(model: Any, kind: Model, name: str) -> Any:
    """It is always wrong, so each token takes a step. That step costs what a trained drafter's does."""
    if name == "mtp":
        add_prediction_layer(model)
        return name
    taps = [1 + index * (model.config.num_hidden_layers - 4) // 4 for index in range(5)]
    own = {"intermediate_size": 6144, "mask_token_id": 1, "target_layer_ids": taps}
    with model.device:
        return tm.Drafter(kind.sizes | own | BLOCK_DRAFTERS[name]).bfloat16()


def generator(model: Any, kind: Model, mode: str) -> Callable[..., torch.Tensor]:
    if mode == "greedy":
        return partial(tm.generate, model)
    if mode == "sampled":
        return partial(tm.generate, model, temperature=0.8, top_k=50, top_p=0.9)
    if mode == "samples":
        return partial(tm.generate, model, temperature=1.0, num_return_sequences=8)
    if mode == "in-transformers":
        return partial(model.generate, do_sample=False, pad_token_id=0)
    if mode == "lora":
        return partial(tm.generate, with_lora(model))
    if mode == "fp8-cache":
        return partial(tm.generate, model, cache_dtype="fp8")
    name, draft_tokens = DRAFTING[mode]
    return partial(tm.generate, model, drafter=random_drafter(model, kind, name), draft_tokens=draft_tokens)


def timed(call: Callable[[], torch.Tensor]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call().cpu()
    return time.perf_counter() - start


def measure(generate: Callable[..., torch.Tensor], point: str, steps: int = STEPS) -> dict[str, float]:
    def seconds(count: int) -> float:
        ids = torch.randint(1, 100000, tuple(map(int, point.split("x"))), device="cuda")
        return timed(partial(generate, ids, max_new_tokens=count))

    first = seconds(steps + 1)
    prefill, whole = (median(seconds(count) for _ in range(3)) for count in (1, steps + 1))
    return {"first_call_s": first, "prefill_ms": 1e3 * prefill, "step_ms": 1e3 * (whole - prefill) / steps}


def measure_mixed(generate: Callable[..., torch.Tensor], requests: int) -> dict[str, float]:
    def seconds(lengths: list[tuple[int, int]]) -> float:
        prompts = [torch.randint(1, 100000, (length,)).tolist() for length, _ in lengths]
        counts = [count for _, count in lengths]
        return timed(partial(generate, prompts, counts, pad_token_id=0, **MIXED_LIMITS))

    seconds([(length, count // 16 + 1) for length, count in mixed_lengths(128)])  # warms up
    return {"mixed_s": seconds(mixed_lengths(requests))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--mode", choices=MODES, default="greedy")
    parser.add_argument("--points", nargs="+", default=POINTS, help="batch x prompt tokens, or `mixed`")
    parser.add_argument("--steps", type=int, default=STEPS, help="the new tokens over which a step is timed")
    parser.add_argument("--attention", help="bf16 or its format, where it is quantized; by default the experts'")
    parser.add_argument("--requests", type=int, default=512, help="of the mixed load")
    args = parser.parse_args()
    kind = MODELS[args.model]
    model = build(kind, attention_format=args.attention)
    generate = generator(model, kind, args.mode)
    rows = csv.DictWriter(sys.stdout, ["model", "point", "first_call_s", "prefill_ms", "step_ms", "mixed_s", "peak_gb"])
    rows.writeheader()
    for point in args.points:
        tm.free_caches(model)
        torch.cuda.reset_peak_memory_stats()
        figures = measure_mixed(generate, args.requests) if point == "mixed" else measure(generate, point, args.steps)
        figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        rows.writerow({"model": args.model, "point": point} | {key: f"{value:.4g}" for key, value in figures.items()})


if __name__ == "__main__":
    main()
