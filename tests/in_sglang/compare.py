"""On a GPU: SGLang with the plug-in and its CUDA graphs against float32 arithmetic, and our kernels beside its own.

python tests/in_sglang/compare.py int4|mxfp4|scaled [--stock] [--stand-in] [--engine JSON]
python tests/in_sglang/compare.py ops

torch_marlin must be installed, for its entry point. Rounding is measured by how far our own loader in bfloat16 lies
from float32 on the same weights. With SGLANG_USE_CPU_ENGINE=1 the first form runs on a CPU, to try the script itself.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]
os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", SGLANG_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import cpu_stand_ins  # noqa: E402
import gpu_stand_ins  # noqa: E402
import ops  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from timing import replay_us  # noqa: E402

import torch_marlin as tm  # noqa: E402

DEVICE = "cpu" if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1" else "cuda"
SIZES = {"vocab_size": 2048, "hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16}
SIZES |= {"num_key_value_heads": 2, "head_dim": 64, "num_experts_per_tok": 4, "eos_token_id": None}
SCALED = {"n_routed_experts": 8, "moe_intermediate_size": 512, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
MODELS = {
    "int4": ("qwen3_moe", "int4", {"num_experts": 8, "moe_intermediate_size": 512, "norm_topk_prob": True}),
    "mxfp4": ("gpt_oss", "mxfp4", {"num_local_experts": 8, "intermediate_size": 512, "swiglu_limit": 7.0}),
    "scaled": ("glm4_moe", "int4", SCALED),
}
LENGTHS = (3, 40, 400)
COUNT = 16
TIMED_TOKENS = (1, 8, 64, 512) if DEVICE == "cpu" else (1, 8, 64, 512, 4096)
ENGINE = {"device": DEVICE, "dtype": "bfloat16", "skip_tokenizer_init": True, "grammar_backend": "none"}
ENGINE |= {"context_length": 512, "max_total_tokens": 4096, "max_running_requests": 4, "disable_radix_cache": True}
ON_A_CPU = {"attention_backend": "intel_amx", "sampling_backend": "pytorch"}
ON_A_GPU = {"cuda_graph_bs_prefill": [16, 448], "mem_fraction_static": 0.8}


def time_experts(model, label):
    """The first expert layer, with whichever method it has. Each of its calls has other routes."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    layer = next(module for module in model.modules() if isinstance(module, FusedMoE))
    torch.manual_seed(0)
    for tokens in TIMED_TOKENS:
        x = torch.randn(tokens, layer.hidden_size, dtype=torch.bfloat16, device=DEVICE)
        calls = []
        for logits in torch.randn(24 if tokens < 128 else 6, tokens, layer.num_experts, device=DEVICE):
            weights, ids = logits.softmax(-1).topk(layer.top_k)
            calls.append(partial(layer, x.clone(), StandardTopKOutput(weights, ids.int(), logits)))
        us = replay_us(calls) if DEVICE == "cuda" else 1e6 * min(timeit.repeat(calls[0], number=1))
        print(f"{label} experts, {type(layer.quant_method).__name__}, {tokens} tokens: {us:.1f} us", flush=True)


def count_replays(file):
    """From now on the file's length is the number of CUDA graphs that have run."""
    replay = torch.cuda.CUDAGraph.replay
    marks = file.open("wb", buffering=0)

    def counted(graph):
        marks.write(b".")
        replay(graph)

    torch.cuda.CUDAGraph.replay = counted


def prepare_process(args):
    """SGLang spawns its workers, which import this file with the same command line."""
    if DEVICE == "cpu":
        cpu_stand_ins.register()
    else:
        if args.stand_in:
            gpu_stand_ins.register()
        cpu_stand_ins.stay_on_the_loopback()
    from sglang.srt.model_executor.model_runner import ModelRunner

    load = ModelRunner.load_model

    def load_and_time(runner):
        load(runner)
        with torch.no_grad():
            time_experts(runner.model, args.what)
        count_replays(Path(os.environ["REPLAYS_FILE"]))

    ModelRunner.load_model = load_and_time


def run_engine(folder, options, prompts, file):
    """Writes, for each prompt, its whole text and the log-probability of each token but the first."""
    import sglang

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = file.with_suffix(".rendezvous").as_uri()
    os.environ["REPLAYS_FILE"] = str(replays := file.with_suffix(".replays"))
    engine = sglang.Engine(model_path=folder, **ENGINE | options)
    before = replays.stat().st_size
    sampling = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True}
    found = []
    for batch in (prompts[:1], prompts[1:]):
        answers = engine.generate(input_ids=batch, sampling_params=sampling, return_logprob=True, logprob_start_len=0)
        for prompt, answer in zip(batch, answers, strict=True):
            rows = [*answer["meta_info"]["input_token_logprobs"][1:], *answer["meta_info"]["output_token_logprobs"]]
            found.append((prompt + answer["output_ids"], [row[0] for row in rows]))
    graphs = replays.stat().st_size - before
    print(f"{graphs} CUDA graphs ran", flush=True)
    if DEVICE == "cpu" or graphs >= 2 * (COUNT - 1):
        file.write_text(json.dumps(found))
    engine.shutdown()


def served(folder, options, prompts):
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "found.json"
        process = multiprocessing.get_context("spawn").Process(target=run_engine, args=(folder, options, prompts, file))
        process.start()
        process.join()
        assert file.exists(), f"SGLang failed, or ran steps without graphs, with {options}"
        return json.loads(file.read_text())


def logprobs(model, text):
    ids = torch.tensor(text, device=model.device)
    return model(ids[None, :-1]).logits[0].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()


def errors(exact, results):
    """The median distance from float32 in the prompts, and in the steps. A near-tie of experts moves a few far."""
    distances = [(torch.as_tensor(found) - logprobs(exact, text)).abs() for text, found in results]
    prompts = torch.cat([each[:-COUNT] for each in distances])
    steps = torch.cat([each[-COUNT:] for each in distances])
    return prompts.median().item(), steps.median().item()


@torch.no_grad()
def compare_model(args):
    torch.manual_seed(0)
    family, format, sizes = MODELS[args.what]
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes | args.config)
    with torch.device(DEVICE):
        floats = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in LENGTHS]
    options = (ON_A_CPU if DEVICE == "cpu" else ON_A_GPU) | (gpu_stand_ins.ENGINE if args.stand_in else {})
    options |= args.engine
    with tempfile.TemporaryDirectory() as folder:
        packed = tm.quantize_model(floats, format, linears=args.what == "int4", progress=False)
        tm.save_pretrained(packed, folder, progress=False)
        exact = tm.from_pretrained(folder, dtype=torch.float32, progress=False)
        rounded = tm.from_pretrained(folder, DEVICE, dtype=torch.bfloat16, progress=False)
        results = served(folder, options | ({} if args.stock else {"quantization": "torch_marlin"}), prompts)
        own = errors(exact, results)
        rounding = errors(exact, [(text, logprobs(rounded, text)) for text, _ in results])
        print(f"{args.what}: from float32 {own} in SGLang, {rounding} with our own loader", flush=True)
        assert all(a < 2 * b for a, b in zip(own, rounding, strict=True))


def compare_ops():
    quantize, walk = ops.hooked()
    with torch.device("cuda"):
        ops.assert_same_walks(walk)
        ops.assert_same_codes(quantize)
        layout = {"column_major_scales": True, "scale_tma_aligned": True, "scale_ue8m0": True}
        timed = [(f"walk {shape}", walk, (), ops.walk_arguments(*shape)) for shape in ops.WALKS]
        for tokens in TIMED_TOKENS:
            x = torch.randn(tokens, 7168, dtype=torch.bfloat16)
            timed.append((f"group quantization, {tokens} tokens", quantize, (x, 128), layout))
    for label, op, arguments, options in timed:
        ours, theirs = (replay_us([partial(each, *arguments, **options)] * 24) for each in (op, op.__wrapped__))
        print(f"{label}: the same results; {ours:.2f} us, and SGLang's {theirs:.2f} us")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("what", choices=[*MODELS, "ops"])
parser.add_argument("--stock", action="store_true", help="run and time SGLang's own experts instead")
parser.add_argument("--stand-in", action="store_true", help=gpu_stand_ins.__doc__)
parser.add_argument("--engine", type=json.loads, default={}, help="JSON: more arguments for sglang.Engine")
parser.add_argument("--config", type=json.loads, default={}, help="JSON: other sizes, such as a real model's experts")
ARGS = parser.parse_args()
prepare_process(ARGS)
if __name__ == "__main__":
    if ARGS.what == "ops":
        compare_ops()
    else:
        compare_model(ARGS)
