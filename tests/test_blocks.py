"""Generation with recurrent layers, latent attention, wide heads and other wiring."""

import copy
import inspect
import sys

import pytest
import torch
from emulator import IS_AVAILABLE, emulated
from families import tiny_family
from generating import Oracle, assert_follows_the_model, logit_errors, ours, ours_with_stats, theirs, with_lora
from models import drafter_config
from test_scheduler import least_memory, load

import torch_marlin as tm
from torch_marlin._decoder import passes
from torch_marlin._engine.replay import Replays
from torch_marlin._hf.trial import try_fusing

HYBRIDS = ["qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "kimi_linear", "lfm2_moe"]
OTHERS = ["gemma4_text", "glm4_moe_lite", "deepseek_v2"]
WIRED = ["afmoe", "ernie4_5_moe", "flex_olmo", "laguna", "step3p7"]
# Heads as wide as the published models have.
WIDE = {
    "qwen3_5_moe_text": {"head_dim": 256, "num_key_value_heads": 2},
    "qwen3_next": {"head_dim": 64},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe_lite": {"qk_nope_head_dim": 48, "v_head_dim": 64},
}
EVERY_EXPERT = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k")


def floats(family, **overrides):
    model = tiny_family(family, max_position_embeddings=8192, **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, 0)  # so that the state holds on to early tokens
        elif "norm" in name or name.endswith("scale"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = None
    return model


def in_16_bits(family, device, linears=False, top_k=4, hidden=128):
    """By default each token takes every expert, so that no near-tie sets two ways of computing apart."""
    config = tiny_family(family).config.get_text_config()
    every_expert = {name: top_k for name in EVERY_EXPERT if name in type(config).__dataclass_fields__}
    wider = {} if hidden == 128 else {"hidden_size": hidden}
    model = floats(
        family, initializer_range=0.04 * (128 / hidden) ** 0.5, **wider, **WIDE.get(family, {}), **every_expert
    )
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16()
        if family == "gemma4_text" and "q_norm" in name:
            parameter.data *= 0.05  # its scores have no scale of their own
    return tm.quantize_model(model, "int4", 32, linears=linears, progress=False).to(device)


@pytest.mark.parametrize("family", HYBRIDS + OTHERS)
def test_any_limits_and_drafts_give_transformers_tokens(family, monkeypatch):
    model = floats(family)
    prompts, counts = load(7)
    want = [theirs(model, [prompt], count)[0] for prompt, count in zip(prompts, counts, strict=True)]
    oracle = Oracle(drafter_config("dflash", hidden_size=128, target_layer_ids=[0]), want, every=3)
    monkeypatch.setattr("torch_marlin._generation.fused._MIXED_TOKENS", 24)
    for drafter in (None, oracle):
        least = least_memory(model, prompts, counts, drafter)
        for limits in ({}, {"max_concurrent": 3}, {"cache_memory": least}, {"cache_memory": 2.5 * least}):
            got, stats = ours_with_stats(model, prompts, counts, drafter, **limits)
            assert got == want and stats.path == "fused"
    assert stats.acceptance_length > 1.5


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h"])
def test_requests_share_the_state_after_a_common_start(family):
    model = floats(family)
    system, first, second = torch.randint(1, 128, (3, 70)).tolist()
    prompts = [system + first] * 3 + [system + second] * 2
    got, stats = ours_with_stats(model, prompts, 5)
    assert got == theirs(model, prompts, 5) and stats.reused_tokens == 3 * 128 + 64


@pytest.mark.parametrize("speculative", [False, True])
def test_a_conversation_goes_on_from_its_state(speculative):
    model = floats("qwen3_5_moe_text")
    drafter = tm.Drafter(drafter_config("dflash", hidden_size=128, target_layer_ids=[0])) if speculative else None
    text = torch.randint(1, 128, (100,)).tolist()
    answered = ours(model, [text], 9, drafter, reuse_cache=True)[0]
    turns = [([*answered, 5, 6], 64 if speculative else 108), ([*text[:95], 7, 8], 64), (text[:40], 0)]
    for prompt, reused in turns:  # a chat template may write the last turn anew
        got, stats = ours_with_stats(model, [prompt], 6, drafter, reuse_cache=True)
        assert got == theirs(model, [prompt], 6) and stats.reused_tokens == reused


@pytest.mark.parametrize("family", ["glm4_moe_lite", "deepseek_v2"])
def test_long_chunks_expand_their_latents(family, monkeypatch):
    model = floats(family, v_head_dim=16)
    monkeypatch.setattr(passes, "is_long", lambda requests, length: length >= 20)
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 90)
    prompts = [torch.randint(1, 128, (length,)).tolist() for length in (21, 21, 3, 30, 150)]
    assert ours(model, prompts, 4) == theirs(model, prompts, 4)


@pytest.mark.parametrize("family", HYBRIDS + OTHERS + WIRED)
def test_in_16_bits(device, family):
    """On a GPU the host is a step ahead, and passes are padded to the sizes of their graphs."""
    hidden = 256 if family == "qwen3_5_moe_text" else 128  # with 128, rounding alone reaches the limit at one position
    linears = family in ("qwen3_5_moe_text", "glm4_moe_lite", "gemma4_text")
    model = in_16_bits(family, device, linears, hidden=hidden)
    drafter = tm.Drafter(drafter_config("dflash", hidden_size=hidden, target_layer_ids=[0])).to(device, torch.bfloat16)
    prompts, counts = load(12, 300) if device == "cuda" else load(3)
    calls = [(prompts, counts, None), (prompts, counts, drafter)]
    if device == "cuda":
        calls.append((torch.randint(1, 128, (2, 2100)).tolist(), 3, None))
    exact = copy.deepcopy(model).cpu().float()
    for call in calls:
        stats = assert_follows_the_model(model, *call, exact=exact, max_concurrent=5)
        assert (stats.path, stats.reason, stats.cuda_graph) == ("fused", None, device == "cuda")


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text", "glm4_moe_lite"])
def test_a_long_answer_with_experts_really_chosen(device, family):
    """A near-tie gives a few tokens other experts than the model's own pass does, so nine in ten must match."""
    model = in_16_bits(family, device, top_k=2)
    steps = 2000 if device == "cuda" else 40
    prompts = [torch.randint(1, 128, (length,)).tolist() for length in (3, 150, 41)]
    options = {"logprobs": 64, "stop_tokens": [], "temperature": 1.0, "seed": 0}
    tokens, logprobs = tm.generate(model, prompts, steps, **options)
    for row, prompt in enumerate(prompts):
        errors = logit_errors(model, prompt, tokens[row, -steps:], logprobs, row)
        assert errors[-steps // 2 :].quantile(0.9) < 0.03


@pytest.mark.skipif(not IS_AVAILABLE, reason="needs GCC 12 or later on Linux")
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "glm4_moe_lite"])
def test_through_the_emulated_kernels(family, monkeypatch):
    model = in_16_bits(family, "cpu")
    prompts = [[5, 6, 7, 8, 9, 10, 11, 12, 13, 14], [3, 4]]
    options = {"logprobs": 64, "stop_tokens": []}
    _, want = tm.generate(model, prompts, 1, **options)
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    with emulated():
        tokens, got = tm.generate(model, prompts, 3, **options)
    torch.testing.assert_close(got.top[:, 0], want.top[:, 0], atol=0.1, rtol=0)
    _, last = tm.generate(
        model, [prompt + tokens[row, -3:-1].tolist() for row, prompt in enumerate(prompts)], 1, **options
    )
    torch.testing.assert_close(got.top[:, 2], last.top[:, 0], atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_5_moe_text", "mlp.gate"), ("gemma4_text", "pre_feedforward_layernorm_2"), ("gemma4_text", "router.proj")],
)
def test_a_subclass_of_a_quantized_models_part_is_followed(family, name):
    model = tm.quantize_model(floats(family), "int4", 32, progress=False)
    part = model.model.layers[1].get_submodule(name)

    class Halved(type(part)):
        def forward(self, x):
            y = super().forward(x)
            return y / 2 if isinstance(y, torch.Tensor) else (y[0], y[1] / 2, y[2])

    part.__class__ = Halved
    assert_follows_the_model(model, [[5, 6, 7]], 4, tolerance=1e-4)
    assert type(copy.deepcopy(part)) is Halved


def test_derived_weights_follow_the_model():
    """1 + w, and the latents' expansion under an adapter, are made anew for each call."""
    qwen = floats("qwen3_5_moe_text")
    glm = with_lora(floats("glm4_moe_lite"), target_modules=["kv_b_proj", "q_a_proj"], target_parameters=None)
    for model, changing in ((qwen, "layernorm"), (glm, "lora_B")):
        for _ in range(2):
            assert assert_follows_the_model(model, [[5, 6, 7]], 4, tolerance=1e-4).path == "fused"
            for name, parameter in model.named_parameters():
                if changing in name:
                    parameter.data.neg_()


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("granitemoehybrid", {"time_step_limit": (0.0, 0.5)}, "its time steps are held to (0.0, 0.5)"),
        ("qwen3_5_moe_text", {"hidden_act": "gelu"}, "layer 0 computes something else than ours"),
        ("gemma4_text", {"hidden_size_per_layer_input": 16}, "its layers have embeddings of their own"),
    ],
)
def test_other_variants_run_their_own_code(family, overrides, reason):
    model = floats(family, **overrides)
    got, stats = ours_with_stats(model, [[5, 6, 7]], 4)
    assert got == theirs(model, [[5, 6, 7]], 4) and stats.path != "fused" and reason in stats.reason


def test_a_scale_of_the_queries_that_starts_after_the_trials_positions():
    """transformers' `generate` goes on past the model's last position."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    model = tiny_family("ministral3", max_position_embeddings=16, rope_parameters=rope | {"llama_4_scaling_beta": 2.0})
    prompt = list(range(3, 60))
    got = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    assert got.tolist() == theirs(model, [prompt], 8)
    assert not isinstance(try_fusing(model, on_cuda=False), str)


def test_an_adapter_with_a_bias_on_the_latents_expansion():
    model = with_lora(floats("kimi_linear"), target_modules=["kv_b_proj"], target_parameters=None, lora_bias=True)
    assert assert_follows_the_model(model, [[5, 6, 7]], 4, tolerance=1e-4).reason == "its kv_b_proj has a bias"


def test_a_limit_on_the_time_steps_of_one_layer():
    model = floats("granitemoehybrid")
    model.model.layers[0].mamba.time_step_limit = (0.0, 0.1)
    assert try_fusing(model, on_cuda=False) == "its time steps are held to (0.0, 0.1)"


@pytest.mark.parametrize("family", ["gemma4", "kimi_k25"])
def test_placeholders_without_an_image(family, monkeypatch):
    model = floats(family)
    model.config.image_token_id = 120
    model.config.video_token_id = 121
    assert assert_follows_the_model(model, [[5, 120, 6, 121], [9, 121]], 4, tolerance=1e-4).path == "fused"
    monkeypatch.setattr("torch_marlin._hf.families._replaced_tokens", lambda config: {})
    assert try_fusing(model, on_cuda=False) == "it changes its embeddings"


def test_a_growing_cache_gets_the_arguments_that_transformers_gives():
    """Mllama has no default for `is_encoder_decoder`."""
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = tiny_family("mllama", cross_attention_layers=[1], max_position_embeddings=4, rope_parameters=rope)
    got, stats = ours_with_stats(model, [[5, 6, 7]], 4)
    assert got == theirs(model, [[5, 6, 7]], 4) and stats.path == "growing"


def test_a_trial_builds_no_cpu_kernel(monkeypatch):
    """A model on a GPU would wait for the C++ compiler in its first call."""
    monkeypatch.setattr("torch_marlin._cpu.calls._decoder_library", None)
    assert try_fusing(floats("qwen3_moe"), on_cuda=False).widest == 128


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "granitemoehybrid", "kimi_linear", "lfm2_moe"])
def test_a_trial_calls_no_kernel_of_another_package(family, monkeypatch):
    """Such as flash-linear-attention's, which take no CPU tensors."""

    def kernel(*args, **kwargs):
        raise RuntimeError("needs a GPU")

    model = floats(family)
    for function in vars(sys.modules[type(model).__module__]).values():
        if isinstance(function, torch.nn.Module):
            function = inspect.getclosurevars(function.forward).nonlocals["func"]
        if inspect.isfunction(function) and "implementation" in function.__code__.co_freevars:
            cell = function.__closure__[function.__code__.co_freevars.index("implementation")]
            monkeypatch.setattr(cell, "cell_contents", kernel)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        model(torch.tensor([[5, 6, 7]]))
    assert not isinstance(try_fusing(model, on_cuda=False), str)


def test_no_fp8_cache_for_latents_or_wide_heads():
    with pytest.raises(ValueError, match="cache_dtype: must be None for a model with latent attention"):
        ours(floats("deepseek_v2"), [[1]], 1, cache_dtype="fp8")
    with pytest.raises(ValueError, match="cache_dtype: 'fp8' takes heads of up to 128 columns, got a model with 256"):
        ours(floats("qwen3_5_moe_text", head_dim=256), [[1]], 1, cache_dtype="fp8")
    assert assert_follows_the_model(floats("nemotron_h"), [[5, 6, 7]], 9, cache_dtype="fp8").path == "fused"
