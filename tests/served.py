"""The checkpoints that tests/in_vllm and tests/in_sglang serve, and how both run their cases."""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from families import tiny_family
from safetensors.torch import load_file, save_file

import torch_marlin as tm

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3, 90]]
COUNT = 8
# The experts hold a small part of a tiny model's result, so the tokens alone would miss a wrong factor. Both sides
# compute in float32 and add in other orders, which moves a log-probability by about 1e-6.
TOLERANCE = 1e-4
SECONDS = 600


@dataclass(frozen=True)
class Case:
    checkpoint: str | Callable[[Path], None]  # one of CHECKPOINTS, or what writes one into a folder
    options: dict = field(default_factory=dict)  # more arguments for the engine
    refusal: str | None = None  # the words of the error that is due
    check: Callable[["Case", Path], None] | None = None  # in place of the engine's usual one


def load(folder):
    return tm.from_pretrained(folder, dtype=torch.float32, progress=False)


def save(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*transformers")  # that it cannot read some of these
        model.save_pretrained(folder, progress=False)


def write(checkpoint, folder):
    torch.manual_seed(0)
    if callable(checkpoint):
        checkpoint(folder)
    else:
        unused = shutil.ignore_patterns("expected.*")
        shutil.copytree(CHECKPOINTS / checkpoint, folder, ignore=unused, dirs_exist_ok=True)


def stored(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@contextlib.contextmanager
def editing_config(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


def in_floats(folder):
    tiny_family("qwen3_moe").save_pretrained(folder)


def without(checkpoint, ending, folder):
    write(checkpoint, folder)
    tensors = stored(folder)
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}
    assert len(kept) < len(tensors), f"no tensor's name ends in {ending}"
    save_file(kept, folder / "model.safetensors")


def with_tensor(checkpoint, name, shape, folder):
    write(checkpoint, folder)
    save_file(stored(folder) | {f"model.layers.0.{name}": torch.rand(shape)}, folder / "model.safetensors")


def as_gptq_with_activation_order(checkpoint, folder):
    """Our save of it, which has the names that the engines' models take."""
    save(load(CHECKPOINTS / checkpoint), folder)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["desc_act"]


def as_floats(checkpoint):
    model = load(CHECKPOINTS / checkpoint).dequantize()
    model.config.torch_marlin_merged = None  # it has no fine-tune to lose
    return model


def quantized_again(checkpoint, folder, **options):
    model = as_floats(checkpoint)
    save(tm.quantize_model(model, "int4", 32, progress=False, **options), folder)


def of_family(family, folder, sizes=None, format="int4", group_size=32, **options):
    model = tiny_family(family, **sizes or {})
    save(tm.quantize_model(model, format, group_size, progress=False, **options), folder)


def with_signed_scales(folder):
    quantized_again("qwen3moe-gptq-int4", folder, linears="int4")
    scales = torch.cat([each.flatten() for name, each in stored(folder).items() if name.endswith("weight_scale")])
    assert (scales < 0).any() and (scales > 0).any()


def calibrated(folder):
    quantized_again("qwen3moe-gptq-int4", folder, linears=True, calibration=torch.randint(96, (8, 32)))


def with_a_quantized_head(folder):
    """Its vocabulary is one that the engines pad."""
    model = as_floats("qwen3moe-gptq-int4")
    model.resize_token_embeddings(104)
    save(tm.quantize_model(model, "int4", 32, overrides={"lm_head": "int8"}, progress=False), folder)


ACTIVATION_ORDER = partial(as_gptq_with_activation_order, "qwen3moe-ct-w4a16-actorder")
GPT_OSS_INT4 = partial(quantized_again, "gptoss-mxfp4", linears="int4")
INT8_ATTENTION = partial(quantized_again, "qwen3moe-gptq-int4", linears=True)
FLOAT_ATTENTION = partial(quantized_again, "qwen3moe-gptq-int4")
# The engines read keys that published configs have and transformers does not write.
QWEN_3_5 = partial(of_family, "qwen3_5_moe_text", sizes={"full_attention_interval": 2})
QWEN_3_5_WITH_A_TOWER = partial(of_family, "qwen3_5_moe", sizes={"full_attention_interval": 2}, linears=True)
# vLLM's latent attention on a CPU takes only the real widths.
GLM_FLASH = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "first_k_dense_replace": 1}
GLM_FLASH |= {"routed_scaling_factor": 1.8}
# These have int8 linear layers beside int4 experts, so each layer must be found by its name in the settings.
FAMILIES = {
    "qwen3.5": partial(QWEN_3_5, linears=True),
    "gemma-4": partial(of_family, "gemma4_text", sizes={"attention_k_eq_v": True}, linears=True),
    "glm-4.7-flash": partial(of_family, "glm4_moe_lite", sizes=GLM_FLASH, linears=True),
    "nemotron": partial(of_family, "nemotron_h", sizes={"routed_scaling_factor": 2.5, "n_groups": 8}, linears=True),
}


def common_cases(tensor, expert):
    """tensor, expert: the engine's arguments for two ranks, each way."""
    cases = {path.name: Case(path.name) for path in CHECKPOINTS.iterdir() if path.is_dir()}
    cases |= {name: Case(checkpoint) for name, checkpoint in FAMILIES.items()}
    return cases | {
        "gptq-activation-order": Case(ACTIVATION_ORDER),
        "gptq-activation-order-mixtral": Case(partial(as_gptq_with_activation_order, "mixtral-gptq-int4-actorder")),
        "quantized-head": Case(with_a_quantized_head),
        "gptoss-int4": Case(GPT_OSS_INT4),
        "int8-attention": Case(INT8_ATTENTION),
        "int8-attention-mixtral": Case(partial(quantized_again, "mixtral-awq-int4", linears=True)),
        "gptoss-other-constants": Case(partial(of_family, "gpt_oss", sizes={"swiglu_limit": 0.5, "swiglu_alpha": 1.0})),
        "tied-head": Case(partial(of_family, "qwen3_moe", sizes={"tie_word_embeddings": True})),
        "calibrated": Case(calibrated),
        "signed-scales": Case(with_signed_scales),
        "tensor-parallel": Case(
            partial(quantized_again, "qwen3moe-gptq-int4", symmetric=False, linears="int4"), tensor
        ),
        "tensor-parallel-one-key-head": Case(
            partial(of_family, "qwen3_moe", sizes={"num_key_value_heads": 1}, linears=True), tensor
        ),
        "tensor-parallel-qwen3.5": Case(FAMILIES["qwen3.5"], tensor),
        "tensor-parallel-nemotron": Case(FAMILIES["nemotron"], tensor),
        "qwen3.5-fp8": Case(partial(QWEN_3_5, format="fp8", group_size=-1, linears="fp8")),
        "tensor-parallel-stacks": Case("gptoss-mxfp4", tensor),
        "tensor-parallel-head": Case(with_a_quantized_head, tensor),
        "tensor-parallel-biases": Case(GPT_OSS_INT4, tensor),
        "tensor-parallel-within-a-group": Case("qwen3moe-gptq-int4", tensor),
        "tensor-parallel-int8-attention": Case(INT8_ATTENTION, tensor),
        "expert-parallel": Case("qwen2moe-gptqv2-int8-asym", expert),
        "expert-parallel-stacks": Case("gptoss-mxfp4", expert),
        "expert-parallel-biases": Case(GPT_OSS_INT4, expert),
        "expert-parallel-scaling-factor": Case("glm4moe-ct-fp8-channel", expert),
        "dummy": Case("qwen3moe-gptq-int4", {"load_format": "dummy"}),
        "tensor-parallel-activation-order": Case(
            "qwen3moe-ct-w4a16-actorder", tensor, "columns: must be whole groups of 32"
        ),
        "packed-embeddings": Case(
            partial(quantized_again, "qwen3moe-gptq-int4", embeddings="int8"),
            refusal="does not support a save with packed embeddings",
        ),
        "not-quantized": Case(in_floats, refusal="needs a checkpoint of one of"),
        "float-experts": Case(
            partial(of_family, "qwen3_moe", ignore=["layers.1"]), refusal="each must be stored quantized"
        ),
        "unknown-tensor": Case(
            partial(with_tensor, "qwen3moe-gptq-int4", "mlp.experts.0.up_proj.pre_quant_scale", 256),
            refusal="up_proj.pre_quant_scale",
        ),
        "unused-bias": Case(
            partial(with_tensor, INT8_ATTENTION, "self_attn.o_proj.bias", 256), refusal="o_proj.bias: must be absent"
        ),
        "unused-bias-of-floats": Case(
            partial(with_tensor, FLOAT_ATTENTION, "self_attn.k_proj.bias", 64), refusal="k_proj.bias: must be absent"
        ),
        "too-many-rows": Case(
            partial(with_tensor, FLOAT_ATTENTION, "self_attn.k_proj.weight", (1024, 256)),
            refusal="k_proj.weight: must be [",
        ),
        "other-activation": Case(
            partial(of_family, "qwen3_moe", sizes={"hidden_act": "gelu"}),
            refusal="hidden_act must be what the engine's",
        ),
        "missing-layer-scalar": Case(
            partial(without, FAMILIES["gemma-4"], "layer_scalar"), refusal="layer_scalar: must be stored"
        ),
        "missing-g-idx": Case(
            partial(without, ACTIVATION_ORDER, "g_idx"), refusal="g_idx: must be stored, since desc_act is set"
        ),
        "missing-scales": Case(
            partial(without, "qwen3moe-gptq-int4", "experts.1.up_proj.scales"), refusal="experts.1.up_proj.scales"
        ),
        "missing-stack": Case(
            partial(without, "gptoss-mxfp4", "down_proj_bias"), refusal="down_proj_bias: must be stored"
        ),
        "missing-floats": Case(
            partial(without, FLOAT_ATTENTION, "k_proj.weight"), refusal="qkv_proj: its weight must be stored"
        ),
        "missing-norm": Case(
            partial(without, "qwen3moe-gptq-int4", "q_norm.weight"), refusal="q_norm.weight: must be stored"
        ),
    }


def assert_finite(logprobs):
    values = torch.tensor(logprobs)
    assert values.shape == (len(PROMPTS), COUNT) and values.isfinite().all(), logprobs


@torch.no_grad()
def assert_as_our_loader(folder, tokens, logprobs):
    """tokens, logprobs: what the engine gave for each prompt."""
    model = load(folder)
    want = tm.generate(model, PROMPTS, COUNT, stop_tokens=[])[:, -COUNT:].tolist()
    assert tokens == want, f"{tokens} against {want}"
    for prompt, answer, got in zip(PROMPTS, tokens, logprobs, strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -COUNT:]
        exact = logits.log_softmax(-1)[range(COUNT), answer]
        torch.testing.assert_close(torch.tensor(got), exact, atol=TOLERANCE, rtol=0)


def _in_process(check, case, folder, log):
    """Its output goes to the log, with that of every process that it starts."""
    os.setpgid(0, 0)
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    write(case.checkpoint, folder)
    (case.check or check)(case, folder)


def _passes(check, case):
    """An engine's workers only log their errors, so a refusal is looked for in all that was written."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("a+", errors="replace") as log:
        folder = Path(scratch) / "model"
        process = multiprocessing.get_context("fork").Process(target=_in_process, args=(check, case, folder, log))
        process.start()
        try:
            process.join(SECONDS)
            has_failed = process.exitcode != 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group of this case alone
        log.seek(0)
        output = log.read()
    passes = not has_failed
    if case.refusal:
        errors = [line for line in output.splitlines() if "Error: " in line or "Value error, " in line]  # or pydantic's
        passes = has_failed and any(case.refusal in line for line in errors)
    if not passes:
        print(output, f"The error that was due: {case.refusal}", sep="\n")
    return passes


def main(engine, check, cases, short):
    """Runs the cases that the command line names, each in a process of its own. check(case, folder) raises."""
    names = short if sys.argv[1:] == ["--short"] else sys.argv[1:] or sorted(cases)
    failed = []
    for name in names:
        start = time.monotonic()
        if not _passes(check, cases[name]):
            failed.append(name)
        print(
            f"{engine}, {name}: {'FAILED' if name in failed else 'ok'} ({time.monotonic() - start:.0f} s)", flush=True
        )
    print(f"{len(names) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))
