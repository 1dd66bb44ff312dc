"""The models and points of models.py in vLLM 0.26, on its own kernels or on our plug-in. Times are milliseconds."""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

# No usage statistics, no address but the loopback's, and the engine in this process.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VLLM_ENABLE_V1_MULTIPROCESSING="0")
# Neither is used here, and both are slow to start.
os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", VLLM_USE_FLASHINFER_SAMPLER="0")
os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(4 << 30))  # for the PTX of vLLM's wheel, which the driver compiles

import numpy
import torch
import vllm
from models import MODELS, POINTS, STEPS, Model, mixed_lengths
from torch import Tensor
from transformers import PreTrainedConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.transformers_utils.config import _CONFIG_REGISTRY

BACK_ENDS = {
    "default": {},
    "marlin": {"moe_backend": "marlin"},
    "humming": {"moe_backend": "humming"},
    "torch_marlin": {"quantization": "torch_marlin"},
}


class Setup(NamedTuple):
    architecture: str
    cache_gib: float  # each fixed point fits, so no request of one is computed again
    published: Mapping[str, Any] = {}  # keys that vLLM reads, and that transformers does not write
    engine: Mapping[str, Any] = {}


SETUPS = {
    "qwen3-30b": Setup("Qwen3MoeForCausalLM", 13.5),
    "gpt-oss-20b": Setup("GptOssForCausalLM", 7),
    "qwen3.5-35b": Setup(
        "Qwen3_5MoeForConditionalGeneration",
        12,
        {"attn_output_gate": True, "mamba_ssm_dtype": "float32"},
        {"language_model_only": True, "gdn_prefill_backend": "triton"},
    ),
    "gemma-4-26b": Setup(
        "Gemma4ForCausalLM",
        18.5,
        {"global_head_dim": 512, "num_global_key_value_heads": 2},
        {"attention_backend": "TRITON_ATTN"},
    ),
    "glm-4.7-flash": Setup("Glm4MoeLiteForCausalLM", 7.5, {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}),
}
# The decoding batches and their tails. Those above vLLM's default of 256 keep the mixed load's steps off the host.
GRAPH_TOKENS = [1, 2, 4, 8, 16, 24, 32, 40, 56, 72, 96, 112, 128, 144, 256, 384, 512, 768, 1024, 1536, 2048]
GROUP_SIZE = 128
COLUMNS = ["model", "back_end", "point", "prefill_ms", "step_ms", "mixed_ms", "distinct_share"]

random = numpy.random.default_rng(0)


def fill(name: str, data: Tensor) -> None:
    """Gives quantized weights values of about 0.02, like the floats'."""
    leaf = name.rpartition(".")[2]
    if "g_idx" in leaf:
        data.copy_(torch.arange(data.shape[-1], device=data.device) // (1 if "sort" in leaf else GROUP_SIZE))
    elif "qzeros" in leaf:
        data.fill_(0x77777777 if data.dtype == torch.int32 else 0)
    elif leaf.endswith("weight_scale") and data.dtype == torch.uint8:
        data.fill_(120)  # 2**-7
    elif not data.is_floating_point():
        codes = data.view(torch.uint8).random_(0, 256)
        if "qweight" in leaf or "weight_packed" in leaf:
            # Code 0 becomes 8. Weights with a mean would send all tokens to the same experts.
            codes |= ((codes & 15) == 0).to(torch.uint8) * 8 | (codes < 16).to(torch.uint8) * 128
    elif leaf.endswith(("scales", "weight_scale")):
        data.uniform_(0.003, 0.005)
    elif "scale" in leaf or "norm" in name:
        data.fill_(1)
    elif "bias" in leaf:
        data.zero_()
    else:
        data.normal_(std=30 if "embed" in name else 0.02)


def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
    """In place of the dummy loader's. It runs before any repacking, so every back end gets the same weights."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        fill(name, weight.data)


def quantization_config(kind: Model) -> dict[str, Any]:
    if kind.format == "mxfp4":
        floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    attention = [f"self_attn.{part}_proj" for part in "qkvo" if kind.linears]
    return {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": kind.group_size or GROUP_SIZE,
        "sym": True,
        "desc_act": False,
        "lm_head": False,
        "modules_in_block_to_quantize": [*attention, "mlp.experts"],
    }


def model_config(name: str, layers: int | None) -> dict[str, Any]:
    kind, setup = MODELS[name], SETUPS[name]
    config = kind.config(layers).to_diff_dict() | setup.published | {"dtype": "bfloat16"}
    if kind.model_type == "gemma4_text":  # this vLLM cannot read transformers' settings by layer
        config.pop("per_layer_config", None)
        _CONFIG_REGISTRY[kind.model_type] = type("PlainConfig", (PreTrainedConfig,), {"model_type": kind.model_type})
    if kind.model_type == "qwen3_5_moe_text":  # it knows this model only with its tower, and so with three positions
        config["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
        tower = {"deepstack_visual_indexes": [], "out_hidden_size": config["hidden_size"]}
        config = {"model_type": "qwen3_5_moe", "text_config": config, "vision_config": tower}
    whole = {"architectures": [setup.architecture], "tie_word_embeddings": False}
    return config | whole | {"quantization_config": quantization_config(kind)}


def start_engine(args: argparse.Namespace, folder: str) -> Any:
    setup = SETUPS[args.model]
    Path(folder, "config.json").write_text(json.dumps(model_config(args.model, args.layers)))
    DummyModelLoader.load_weights = load_weights
    options = {
        "skip_tokenizer_init": True,
        "load_format": "dummy",
        "dtype": "bfloat16",
        "enable_prefix_caching": False,
        "max_model_len": 33000,
        "max_num_seqs": 128,
        "gpu_memory_utilization": 0.1,  # beside a cache size, only what must be free at the start
        "kv_cache_memory_bytes": int(setup.cache_gib * 2**30),
        "compilation_config": {"cudagraph_capture_sizes": GRAPH_TOKENS},
    }
    return vllm.LLM(folder, **options | setup.engine | BACK_ENDS[args.back_end] | args.engine)


def generate(engine: Any, lengths: list[tuple[int, int]]) -> tuple[float, list[int]]:
    """lengths: each request's prompt and new tokens. Returns the seconds, and all new tokens."""
    prompts = [{"prompt_token_ids": random.integers(1, 100000, length).tolist()} for length, _ in lengths]
    counts = [count for _, count in lengths]
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    by_count = {count: vllm.SamplingParams(max_tokens=count, **greedy) for count in set(counts)}
    sampling = [by_count[count] for count in counts]
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = engine.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    answers = [result.outputs[0].token_ids for result in results]
    assert [len(answer) for answer in answers] == counts
    return seconds, [token for answer in answers for token in answer]


def warm_up(engine: Any, point: str) -> None:
    """Whatever compiles on first use does so here."""
    if point == "mixed":
        generate(engine, [(length, count // 16 + 1) for length, count in mixed_lengths(192)])
        return
    batch, prompt = map(int, point.split("x"))
    generate(engine, [(prompt, 12)] * batch)
    if batch > 1:
        generate(engine, [(prompt, 1)] * batch)


def measure(engine: Any, point: str) -> dict[str, float]:
    """Trust a row only if a large share of its tokens is distinct: few tokens would use few experts."""
    if point == "mixed":
        seconds, tokens = generate(engine, mixed_lengths())
        return {"mixed_ms": 1e3 * seconds, "distinct_share": len(set(tokens)) / len(tokens)}
    batch, prompt = map(int, point.split("x"))
    repeats = 1 if batch * prompt >= 32768 else 3
    prefill = median(generate(engine, [(prompt, 1)] * batch)[0] for _ in range(repeats))
    runs = [generate(engine, [(prompt, STEPS + 1)] * batch) for _ in range(repeats)]
    whole = median(seconds for seconds, _ in runs)
    tokens = runs[-1][1]
    return {
        "prefill_ms": 1e3 * prefill,
        "step_ms": 1e3 * (whole - prefill) / STEPS,
        "distinct_share": len(set(tokens)) / len(tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SETUPS)
    parser.add_argument("--back-end", choices=BACK_ENDS, default="default", help="of the experts")
    parser.add_argument("--points", nargs="+", default=POINTS, help="batch x prompt tokens, or mixed")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick look")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON: more arguments for vllm.LLM")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(args, folder)
        for point in args.points:
            warm_up(engine, point)
        generate(engine, [(128, 32)])
        results = [(point, measure(engine, point)) for point in args.points]
    rows = csv.DictWriter(sys.stdout, COLUMNS)  # only now, since vLLM logs to the same stream
    rows.writeheader()
    for point, figures in results:
        cells = {name: f"{value:.5g}" for name, value in figures.items()}
        rows.writerow({"model": args.model, "back_end": args.back_end, "point": point} | cells)


if __name__ == "__main__":
    main()
