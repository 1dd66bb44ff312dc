"""Real SGLang with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_sglang/run starts it."""

import os

import cpu_stand_ins
import served
import sglang
from served import COUNT, PROMPTS, Case

ENGINE = {
    "quantization": "torch_marlin",
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "intel_amx",  # every family accepts this name, and cpu_stand_ins.py answers to it
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "context_length": 64,
    "max_total_tokens": 512,
    "max_running_requests": 4,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    "host": "127.0.0.1",
}
TENSOR = {"tp_size": 2}
EXPERT = TENSOR | {"ep_size": 2}
QWEN = "qwen3moe-gptq-int4"
CASES = served.common_cases(TENSOR, EXPERT)
SHORT = []


def check(case, folder):
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder.parent / "rendezvous").as_uri()
    cpu_stand_ins.fork_workers()
    engine = sglang.Engine(model_path=str(folder), **ENGINE | case.options)
    if case.refusal:
        engine.shutdown()
        return
    sampling = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True}
    answers = engine.generate(input_ids=PROMPTS, sampling_params=sampling, return_logprob=True)
    engine.shutdown()
    tokens = [answer["output_ids"] for answer in answers]
    if case.options.get("load_format") == "dummy":
        assert [len(row) for row in tokens] == [COUNT] * len(PROMPTS)
        return
    logprobs = [[each[0] for each in answer["meta_info"]["output_token_logprobs"]] for answer in answers]
    served.assert_as_our_loader(folder, tokens, logprobs)


cpu_stand_ins.register()  # also in a spawned worker, which imports this file
if __name__ == "__main__":
    cpu_stand_ins.import_for_workers()
    served.main(f"SGLang {sglang.__version__}", check, CASES, SHORT)
