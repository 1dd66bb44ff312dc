"""Real vLLM with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_vllm/run starts it."""

import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch_marlin as tm
import vllm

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
# Each is a checkpoint, more arguments for the engine, and the words of the error that is due, if one is.
# The stand-ins have no latent attention, and vLLM's Mixtral does not take the names of Qwen's tensors.
LEFT_OUT = ("deepseekv3-ct-w4a16", "mixtral-gptq-int4-actorder", "README.md")
CASES = {path.name: (path.name, {}, None) for path in CHECKPOINTS.iterdir() if path.name not in LEFT_OUT}
CASES |= {
    "tensor-parallel": ("olmoe-ct-w4a16-asym", TENSOR, None),
    "tensor-parallel-stacks": ("gptoss-mxfp4", TENSOR, None),
    "expert-parallel": ("qwen2moe-gptqv2-int8-asym", EXPERT, None),
    "dummy": ("qwen3moe-gptq-int4", {"load_format": "dummy"}, None),
    "lora": ("qwen3moe-gptq-int4", {"enable_lora": True}, "does not support LoRA"),
    "load-balancing": ("qwen3moe-gptq-int4", EXPERT | {"enable_eplb": True}, "alancing"),
    "offloading": ("qwen3moe-gptq-int4", {"cpu_offload_gb": 1}, "does not support offloading"),
    "tensor-parallel-within-a-group": ("qwen3moe-gptq-int4", TENSOR, None),
    "tensor-parallel-activation-order": ("qwen3moe-ct-w4a16-actorder", TENSOR, "failed"),  # a worker logs the cause
}
SHORT = ["qwen3moe-gptq-int4", "expert-parallel"]


def check(checkpoint, options, refusal, folder):
    shutil.copytree(CHECKPOINTS / checkpoint, folder, ignore=shutil.ignore_patterns("expected.*"), dirs_exist_ok=True)
    try:
        engine = vllm.LLM(folder, **ENGINE | options)
    except Exception as error:
        if refusal and refusal in str(error):
            return
        raise
    assert refusal is None, "it started"
    sampling = vllm.SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, detokenize=False)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    got = [list(result.outputs[0].token_ids) for result in results]
    engine.llm_engine.engine_core.shutdown()
    if options.get("load_format") == "dummy":
        assert [len(row) for row in got] == [COUNT] * len(PROMPTS)
        return
    model = tm.from_pretrained(CHECKPOINTS / checkpoint, dtype=torch.float32, progress=False)
    want = tm.generate(model, PROMPTS, COUNT, stop_tokens=[])[:, -COUNT:].tolist()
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
