"""Real vLLM with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_vllm/run starts it."""

import served
import vllm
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
CASES = served.common_cases(TENSOR, EXPERT) | {
    "lora": Case(QWEN, {"enable_lora": True}, "does not support LoRA"),
    "load-balancing": Case(QWEN, EXPERT | {"enable_eplb": True}, "load balancing"),
    "offloading": Case(QWEN, {"cpu_offload_gb": 1}, "does not support offloading (--cpu-offload-gb)"),
    "offloading-in-groups": Case(QWEN, {"offload_group_size": 2}, "offloading (--offload-group-size)"),
}
del CASES["mixtral-gptq-int4-actorder"]  # vLLM's Mixtral does not take the names of Qwen's tensors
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
    if case.options.get("load_format") == "dummy":
        assert [len(row) for row in tokens] == [COUNT] * len(PROMPTS)
        return
    logprobs = [
        [table[token].logprob for table, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        for answer in answers
    ]
    served.assert_as_our_loader(folder, tokens, logprobs)


if __name__ == "__main__":
    served.main(f"vLLM {vllm.__version__}", check, CASES, SHORT)
