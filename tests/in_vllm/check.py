"""Real vLLM with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_vllm/run starts it."""

import importlib
from functools import partial
from unittest import mock

import served
import torch_marlin as tm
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


def check_the_router(case, folder):
    """With the router that vLLM builds on a GPU, the steps' two tokens go through ours, and the prompts' do not."""
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router, router_factory

    def choose(hidden_states, gating_output, topk, renormalize, **_):
        weights, ids = gating_output.softmax(-1).topk(topk)
        return weights / (weights.sum(-1, keepdim=True) if renormalize else 1), ids.int(), None

    router_factory.current_platform = mock.Mock(wraps=router_factory.current_platform, is_cpu=lambda: False)
    fused_topk_router.fused_topk = choose
    with mock.patch.object(tm.ops, "fused_router", wraps=tm.ops.fused_router) as ours:
        check(case, folder)
    of_the_plug_in = (call for call in ours.call_args_list if "scoring" not in call.kwargs)  # our loader names it
    assert [len(call.args[0]) for call in of_the_plug_in] == [1] + [2] * (COUNT - 1)


CASES = served.common_cases(TENSOR, EXPERT) | {
    "qwen3.5-with-a-tower": Case(served.QWEN_3_5_WITH_A_TOWER, {"language_model_only": True}),
    "dummy-experts-only": Case(partial(served.of_family, "qwen3_moe"), {"load_format": "dummy"}, check=check_dummy),
    "router": Case(QWEN, check=check_the_router),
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
