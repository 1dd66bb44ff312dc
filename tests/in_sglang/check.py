"""Real SGLang with `quantization="torch_marlin"` on the CPU, against our own loader. tests/in_sglang/run starts it."""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import socket
import sys
import time
import urllib.request
from dataclasses import replace
from functools import partial
from unittest import mock

import cpu_stand_ins
import huggingface_hub
import ops
import served
import sglang
import torch
from safetensors.torch import save_file
from served import COUNT, PROMPTS, Case

cpu_stand_ins.register()  # also in a spawned worker, which imports this file

ENGINE = {
    "quantization": "torch_marlin",
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "intel_amx",  # every family accepts this name, and without AMX it means plain PyTorch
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
SAMPLING = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True}


def meet_in_a_file(folder):
    """PyTorch's store for TCP would listen on all interfaces."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder.parent / "rendezvous").as_uri()


def start(case, folder):
    meet_in_a_file(folder)
    cpu_stand_ins.fork_workers()
    return sglang.Engine(**{"model_path": str(folder)} | ENGINE | case.options)


def ask(engine):
    return engine.generate(input_ids=PROMPTS, sampling_params=SAMPLING, return_logprob=True)


def logprobs_of(answers):
    return [[each[0] for each in answer["meta_info"]["output_token_logprobs"]] for answer in answers]


def assert_as_our_loader(folder, answers):
    served.assert_as_our_loader(folder, [answer["output_ids"] for answer in answers], logprobs_of(answers))


def check(case, folder):
    engine = start(case, folder)
    answers = [] if case.refusal else ask(engine)
    engine.shutdown()
    if case.options.get("load_format") == "dummy":
        served.assert_finite(logprobs_of(answers))
    elif not case.refusal:
        assert_as_our_loader(folder, answers)


def check_the_command(case, folder):
    """`sglang serve` with spawned workers, each of which must find the entry point by itself."""
    from sglang.cli.main import main

    def serve():
        sys.argv = ["sglang", "serve", str(folder), "--port", str(port), "--skip-server-warmup"]
        for key, value in ENGINE.items():
            sys.argv += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
        main()

    meet_in_a_file(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = multiprocessing.get_context("fork").Process(target=serve)
    server.start()
    body = json.dumps({"input_ids": PROMPTS, "sampling_params": SAMPLING, "return_logprob": True}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/generate", body, {"Content-Type": "application/json"})
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    answers = None
    for _ in range(served.SECONDS):
        assert server.is_alive()
        with contextlib.suppress(urllib.error.URLError):
            answers = json.load(client.open(request))
            break
        time.sleep(1)
    server.kill()
    assert_as_our_loader(folder, answers)


def check_unasked(case, folder):
    """The name is known, and any process that went on to the hooks would fail to import them."""
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    sys.modules["torch_marlin.integrations.sglang._hooks"] = None
    check(case, folder)
    assert "torch_marlin" in QUANTIZATION_METHODS


def check_scaling_as_on_cuda(case, folder):
    """There GLM's block leaves the routed scaling factor to its experts."""
    from sglang.srt.models import glm4_moe

    from torch_marlin.integrations.sglang import _experts

    block = glm4_moe.Glm4MoeSparseMoeBlock
    block.forward_normal = mock.patch.object(glm4_moe, "_is_cuda", True)(block.forward_normal)
    _experts.is_cuda = lambda: True
    check(case, folder)


def check_a_hub_name(case, folder):
    """From the Hub's cache, offline."""
    repository = folder.parent / "hub" / "models--tiny--model"
    shutil.copytree(folder, repository / "snapshots" / (revision := "0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    huggingface_hub.constants.HF_HUB_CACHE = str(repository.parent)
    check(Case(case.checkpoint, {"model_path": "tiny/model"}), folder)


def check_an_update(case, folder):
    """It is refused, and the model still answers as before."""
    engine = start(case, folder)
    succeeded, message, *_ = engine.update_weights_from_disk(str(folder))
    answers = ask(engine)
    engine.shutdown()
    assert not succeeded and "does not support updating the weights" in message, message
    assert_as_our_loader(folder, answers)


def check_a_moved_target(case, folder):
    from sglang.srt.model_loader import loader

    build = loader._initialize_model
    loader._initialize_model = lambda *arguments, **options: build(*arguments, **options)
    check(case, folder)


def check_ops_asked(names, case, folder, without=None):
    from sglang.kernels.ops.speculative import dflash

    if without:
        delattr(dflash, without)
    os.environ["TORCH_MARLIN_SGLANG_OPS"] = names
    try:
        check(case, folder)
    except SystemExit as stop:
        raise RuntimeError(stop) from None


def with_all_key_heads(checkpoint, folder):
    """SGLang's OLMoE takes no grouped queries, so the stored key and value heads are repeated."""
    served.write(checkpoint, folder)
    tensors = served.stored(folder)
    for name, tensor in tensors.items():
        if not re.search(r"\.(k_proj|v_proj|k_norm)\.", name) or tensor.numel() == 1:
            continue
        if name.endswith("weight_shape"):
            tensor[0] *= 2
        else:
            tensors[name] = torch.cat([tensor, tensor])
    save_file(tensors, folder / "model.safetensors")
    with served.editing_config(folder) as config:
        config["num_key_value_heads"] *= 2


def with_routing_keys(folder):
    """SGLang reads these keys, which published configs have and transformers does not write."""
    served.write("deepseekv3-ct-w4a16", folder)
    with served.editing_config(folder) as config:
        config |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def declared_float32(folder):
    """SGLang's gpt-oss takes some layers' type from the config, whatever `dtype` says."""
    served.write("gptoss-mxfp4", folder)
    with served.editing_config(folder) as config:
        config["dtype"] = "float32"


def with_settings_apart(folder):
    served.write(QWEN, folder)
    with served.editing_config(folder) as config:
        (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))


def with_cache_scales(folder):
    served.write("qwen3moe-ct-nvfp4", folder)
    with served.editing_config(folder) as config:
        config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}


CASES = served.common_cases(TENSOR, EXPERT)
CASES |= {name: Case(partial(with_all_key_heads, name)) for name in CASES if name.startswith("olmoe")}
CASES |= {
    "deepseekv3-ct-w4a16": Case(with_routing_keys),
    "gptoss-mxfp4": Case(declared_float32),
    "tensor-parallel-stacks": Case(declared_float32, TENSOR),
    "expert-parallel-stacks": Case(declared_float32, EXPERT),
    "tensor-parallel-one-key-head": replace(
        CASES["tensor-parallel-one-key-head"], refusal="padded num_attention_heads"
    ),
    "tensor-parallel-odd-width": Case(
        partial(served.of_family, "qwen3_moe", sizes={"moe_intermediate_size": 96}),
        TENSOR,
        refusal="padded moe_intermediate_size from 96 to 128",
    ),
    "command": Case(served.INT8_ATTENTION, check=check_the_command),
    "unasked": Case(served.in_floats, {"quantization": None}, check=check_unasked),
    "scaling-factor-as-on-cuda": Case("glm4moe-ct-fp8-channel", check=check_scaling_as_on_cuda),
    "settings-apart": Case(with_settings_apart),
    "hub-name": Case(QWEN, check=check_a_hub_name),
    "ops": Case(QWEN, check=ops.check),
    "ops-beside-a-model": Case(QWEN, check=partial(check_ops_asked, "group_quant,selector_walk")),
    "ops-unknown": Case(QWEN, {}, "each name must be one of", partial(check_ops_asked, "walk")),
    "ops-moved": Case(
        QWEN,
        refusal="selector_walk_triton, but in SGLang",
        check=partial(check_ops_asked, "selector_walk", without="selector_walk_triton"),
    ),
    "moved-hook": Case(QWEN, refusal="_initialize_model, but in SGLang", check=check_a_moved_target),
    "update": Case(QWEN, check=check_an_update),
    "lora": Case(QWEN, {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}, "support LoRA"),
    "load-balancing": Case(QWEN, EXPERT | {"enable_eplb": True}, "does not support load balancing"),
    "redundant-experts": Case(QWEN, EXPERT | {"ep_num_redundant_experts": 2}, "does not support redundant experts"),
    "runner": Case(QWEN, {"moe_runner_backend": "deep_gemm"}, "does not support --moe-runner-backend deep_gemm"),
    "load-format": Case(QWEN, {"load_format": "layered"}, "does not support --load-format layered"),
    "offloading": Case(QWEN, {"cpu_offload_gb": 1}, "does not support offloading (--cpu-offload-gb)"),
    "cache-scales": Case(with_cache_scales, {"kv_cache_dtype": "fp8_e4m3"}, "scales for an FP8 cache"),
}
SHORT = ["int8-attention", "gptoss-mxfp4", "expert-parallel-scaling-factor", "missing-norm", "moved-hook", "ops"]

if __name__ == "__main__":
    cpu_stand_ins.import_for_workers()
    served.main(f"SGLang {sglang.__version__}", check, CASES, SHORT)
