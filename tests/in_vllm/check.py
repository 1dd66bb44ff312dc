"""Real vLLM with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_vllm/run starts it."""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import torch_marlin as tm
import vllm
from safetensors.torch import load_file, save_file

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"
PROMPTS, COUNT = [[5, 6, 7, 8, 9, 10, 11], [3, 90]], 8
ENGINE = {
    "quantization": "torch_marlin",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.1,
}
TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}


def load(folder):
    return tm.from_pretrained(folder, dtype=torch.float32, progress=False)


def copied(checkpoint, folder):
    shutil.copytree(CHECKPOINTS / checkpoint, folder, ignore=shutil.ignore_patterns("expected.*"), dirs_exist_ok=True)


def as_gptq_with_activation_order(checkpoint, folder):
    """Our save of it, which has the names that vLLM's model takes."""
    load(CHECKPOINTS / checkpoint).save_pretrained(folder, progress=False)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["desc_act"]


def without_g_idx(folder):
    as_gptq_with_activation_order("qwen3moe-ct-w4a16-actorder", folder)
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if not name.endswith("g_idx")}, file)


def quantized_again(checkpoint, folder, **options):
    model = load(CHECKPOINTS / checkpoint).dequantize()
    tm.quantize_model(model, "int4", 32, progress=False, **options).save_pretrained(folder, progress=False)


def with_a_quantized_head(folder):
    """Its vocabulary is one that vLLM pads."""
    model = load(CHECKPOINTS / "qwen3moe-gptq-int4").dequantize()
    model.resize_token_embeddings(104)
    tm.quantize_model(model, "int4", 32, overrides={"lm_head": "int8"}, progress=False)
    model.save_pretrained(folder, progress=False)


# Each is a checkpoint or what writes one, more arguments for the engine, and the words of any error that is due.
# The stand-ins have no latent attention, and vLLM's Mixtral does not take the names of Qwen's tensors.
LEFT_OUT = ("deepseekv3-ct-w4a16", "mixtral-gptq-int4-actorder", "README.md")
GPT_OSS_INT4 = partial(quantized_again, "gptoss-mxfp4", linears="int4")
CASES = {path.name: (path.name, {}, None) for path in CHECKPOINTS.iterdir() if path.name not in LEFT_OUT}
CASES |= {
    "gptq-activation-order": (partial(as_gptq_with_activation_order, "qwen3moe-ct-w4a16-actorder"), {}, None),
    "gptq-activation-order-mixtral": (partial(as_gptq_with_activation_order, "mixtral-gptq-int4-actorder"), {}, None),
    "gptq-without-g-idx": (without_g_idx, {}, "g_idx: must be stored, since desc_act is set"),
    "quantized-head": (with_a_quantized_head, {}, None),
    "gptoss-int4": (GPT_OSS_INT4, {}, None),
    "tensor-parallel": ("olmoe-ct-w4a16-asym", TENSOR, None),
    "tensor-parallel-stacks": ("gptoss-mxfp4", TENSOR, None),
    "tensor-parallel-head": (with_a_quantized_head, TENSOR, None),
    "tensor-parallel-biases": (GPT_OSS_INT4, TENSOR, None),
    "expert-parallel": ("qwen2moe-gptqv2-int8-asym", EXPERT, None),
    "expert-parallel-biases": (GPT_OSS_INT4, EXPERT, None),
    "dummy": ("qwen3moe-gptq-int4", {"load_format": "dummy"}, None),
    "lora": ("qwen3moe-gptq-int4", {"enable_lora": True}, "does not support LoRA"),
    "load-balancing": ("qwen3moe-gptq-int4", EXPERT | {"enable_eplb": True}, "load balancing"),
    "offloading": ("qwen3moe-gptq-int4", {"cpu_offload_gb": 1}, "does not support offloading (--cpu-offload-gb)"),
    "offloading-in-groups": ("qwen3moe-gptq-int4", {"offload_group_size": 2}, "offloading (--offload-group-size)"),
    "tensor-parallel-within-a-group": ("qwen3moe-gptq-int4", TENSOR, None),
    "tensor-parallel-activation-order": ("qwen3moe-ct-w4a16-actorder", TENSOR, "columns: must be whole groups of 32"),
}
SHORT = ["gptq-activation-order", "expert-parallel"]


def assert_refused(folder, options, words):
    """A worker only logs its error, so the words are looked for in all that the engine writes."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {number: os.dup(number) for number in (1, 2)}
        for number in streams:
            os.dup2(log.fileno(), number)
        try:
            vllm.LLM(str(folder), **ENGINE | options)
        except Exception as error:
            raised = "".join(traceback.format_exception_only(error))
        else:
            raised = None
        for number, stream in streams.items():
            os.dup2(stream, number)
        log.seek(0)
        lines = [line for line in log if "Error: " in line]
    assert raised is not None, "it started"
    assert any(words in line for line in (raised, *lines)), f"{words!r} is not in {raised} or {lines}"


def check(checkpoint, options, refusal, folder):
    torch.manual_seed(0)
    write = partial(copied, checkpoint) if isinstance(checkpoint, str) else checkpoint
    write(folder := Path(folder))
    if refusal:
        assert_refused(folder, options, refusal)
        return
    engine = vllm.LLM(str(folder), **ENGINE | options)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, detokenize=False)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    got = [list(result.outputs[0].token_ids) for result in results]
    engine.llm_engine.engine_core.shutdown()
    if options.get("load_format") == "dummy":
        assert [len(row) for row in got] == [COUNT] * len(PROMPTS)
        return
    want = tm.generate(load(folder), PROMPTS, COUNT, stop_tokens=[])[:, -COUNT:].tolist()
    assert got == want, f"{got} against {want}"


if __name__ == "__main__":
    failed = []
    for name in SHORT if sys.argv[1:] == ["--short"] else sys.argv[1:] or sorted(CASES):
        with tempfile.TemporaryDirectory() as folder:
            (process := multiprocessing.get_context("fork").Process(target=check, args=(*CASES[name], folder))).start()
            process.join()
        print(f"vLLM {vllm.__version__}, {name}: {'FAILED' if process.exitcode else 'ok'}", flush=True)
        failed += [name] if process.exitcode else []
    sys.exit(f"failed: {failed}" if failed else 0)
