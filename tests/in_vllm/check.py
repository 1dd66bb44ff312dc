"""Real vLLM with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_vllm/run starts it."""

import importlib
from functools import partial

import served
import vllm
import vllm.plugins
from served import COUNT, PROMPTS, Case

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
QWEN = "qwen3moe-gptq-int4"


def check_dummy(case, folder):
    """Random weights are packed where the checkpoint's would be, so that timings compare with vLLM's own."""
    engine = vllm.LLM(str(folder), **ENGINE | case.options)
    [names] = engine.apply_model(lambda model: [name for name, _ in model.named_modules() if name.endswith(".packed")])
    engine.llm_engine.engine_core.shutdown()
    assert len(names) == 2 and all(".experts." in name for name in names), names


CASES = served.common_cases(TENSOR, EXPERT) | {
    "qwen3.5-with-a-tower": Case(served.QWEN_3_5_WITH_A_TOWER, {"language_model_only": True}),
    "dummy-experts-only": Case(partial(served.of_family, "qwen3_moe"), {"load_format": "dummy"}, check=check_dummy),
    "lora": Case(QWEN, {"enable_lora": True}, "does not support LoRA"),
    "load-balancing": Case(QWEN, EXPERT | {"enable_eplb": True}, "load balancing"),
    "offloading": Case(QWEN, {"cpu_offload_gb": 1}, "does not support offloading (--cpu-offload-gb)"),
    "offloading-in-groups": Case(QWEN, {"offload_group_size": 2}, "offloading (--offload-group-size)"),
}
del CASES["mixtral-gptq-int4-actorder"]  # vLLM's Mixtral does not take the names of Qwen's tensors
del CASES["deepseekv3-ct-w4a16"]  # its latent attention is too narrow for vLLM's on a CPU
SHORT = ["gptq-activation-order", "expert-parallel"]


def check(case, folder):
    engine = vllm.LLM(str(folder), **ENGINE | case.options)
    if case.refusal:
        engine.llm_engine.engine_core.shutdown()
        return
    sampling = vllm.SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, detokenize=False, logprobs=0)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    engine.llm_engine.engine_core.shutdown()
    answers = [result.outputs[0] for result in results]
    tokens = [list(answer.token_ids) for answer in answers]
    logprobs = [
        [table[token].logprob for table, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        for answer in answers
    ]
    if case.options.get("load_format") == "dummy":
        served.assert_finite(logprobs)
    else:
        served.assert_as_our_loader(folder, tokens, logprobs)


if __name__ == "__main__":
    vllm.plugins.load_general_plugins()
    for module in ("entrypoints.llm", "v1.worker.cpu_worker"):  # once, and not in each case
        importlib.import_module(f"vllm.{module}")
    served.main(f"vLLM {vllm.__version__}", check, CASES, SHORT)
