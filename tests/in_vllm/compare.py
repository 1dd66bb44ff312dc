"""On a GPU: vLLM's log-probabilities with the plug-in and without, compiled and in CUDA graphs.

python tests/in_vllm/compare.py int4|mxfp4

Rounding is measured by how far stock vLLM lies from float32 arithmetic on the same weights.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_DEEP_GEMM_WARMUP="skip")

import torch
import torch_marlin as tm
import transformers

SIZES = {"vocab_size": 2048, "hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16}
SIZES |= {"num_key_value_heads": 2, "head_dim": 64, "num_experts_per_tok": 4, "eos_token_id": None}
MODELS = {
    "int4": ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 512, "norm_topk_prob": True}),
    "mxfp4": ("gpt_oss", {"num_local_experts": 8, "intermediate_size": 512}),
}
LENGTHS, COUNT = (3, 40, 400), 16
ENGINE = {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 512, "max_num_seqs": 4}
ENGINE |= {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.03, "enable_prefix_caching": False}
ENGINE |= {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 64]}}


def run_engine(folder, options, prompts):
    """For each prompt, its whole text and the log-probability of each token but the first."""
    import vllm

    engine = vllm.LLM(folder, **ENGINE | options)
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=COUNT, ignore_eos=True, detokenize=False, logprobs=0, prompt_logprobs=0
    )
    found = []
    for batch in (prompts[:1], prompts[1:]):
        for each in engine.generate([{"prompt_token_ids": ids} for ids in batch], sampling, use_tqdm=False):
            text = [*each.prompt_token_ids, *each.outputs[0].token_ids]
            tables = [*each.prompt_logprobs[1:], *each.outputs[0].logprobs]
            found.append((text, [table[token].logprob for table, token in zip(tables, text[1:], strict=True)]))
    return found


def errors(model, results):
    """The median distance from float32 in the prompts, and in the steps. A near-tie of experts moves a few far."""
    prompts, steps = [], []
    for text, logprobs in results:
        ids = torch.tensor(text)
        exact = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        distances = (torch.tensor(logprobs) - exact).abs()
        prompts.append(distances[:-COUNT])
        steps.append(distances[-COUNT:])
    return torch.cat(prompts).median().item(), torch.cat(steps).median().item()


@torch.no_grad()
def main(format):
    torch.manual_seed(0)
    family, sizes = MODELS[format]
    floats = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | sizes))
    prompts = [torch.randint(SIZES["vocab_size"], (length,)).tolist() for length in LENGTHS]
    with tempfile.TemporaryDirectory() as folder:
        packed = tm.quantize_model(floats.bfloat16(), format, linears=format == "int4", progress=False)
        tm.save_pretrained(packed, folder, progress=False)
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            jobs = [pool.submit(run_engine, folder, each, prompts) for each in ({"quantization": "torch_marlin"}, {})]
            ours, stock = (job.result() for job in jobs)
            model = tm.from_pretrained(folder, dtype=torch.float32, progress=False)
            own, theirs = errors(model, ours), errors(model, stock)
            apart = (torch.tensor(ours[-1][1]) - torch.tensor(stock[-1][1]))[:-COUNT].abs().median().item()
            print(f"{format}: {apart:.4f} apart; from float32 {own} with the plug-in, {theirs} without", flush=True)
    assert apart < 2 * theirs[0] and all(a < 2 * b for a, b in zip(own, theirs, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=MODELS)
    main(parser.parse_args().format)
