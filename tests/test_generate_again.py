"""What `generate` keeps between calls, and what makes it forget."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generating import PROMPTS, assert_follows_the_model, ours, ours_with_stats, packed, target, theirs
from models import drafter_config

import torch_marlin as tm
from torch_marlin._generation import sessions

each_path = pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])


def small(family, device):
    return packed(family, device, num_key_value_heads=4, num_hidden_layers=2, initializer_range=0.08)


def last(model):
    return model.model.layers[-1]


CHANGES = {
    "hook": lambda model: last(model).self_attn.o_proj.register_forward_hook(lambda _, inputs, y: -y),
    "pre_hook": lambda model: last(model).mlp.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
    "forward": lambda model: setattr(last(model).mlp, "forward", lambda x: x),
    "router": lambda model: vars(last(model).mlp.gate).update(top_k=11, norm_topk_prob=False),
    "activation": lambda model: setattr(last(model).mlp.experts, "activation", "swiglu_oai"),
    "scaling": lambda model: setattr(last(model).self_attn, "scaling", 0.01),
    "eps": lambda model: setattr(model.model.norm, "variance_epsilon", 10.0),
    "in_place": lambda model: model.model.norm.weight.data.mul_(-1),
    "new_tensor": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0)),
}


@each_path
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(device, family, change):
    model = small(family, device)
    before = tm.generate(model, PROMPTS, 6, logprobs=64, stop_tokens=[], compile=False)[1].top
    CHANGES[change](model)
    assert_follows_the_model(model, PROMPTS, 6)
    assert not torch.equal(tm.generate(model, PROMPTS, 6, logprobs=64, stop_tokens=[], compile=False)[1].top, before)


def test_a_hook_runs_at_every_step_until_it_is_removed(device):
    model, calls = small("qwen3_moe", device), []
    with last(model).register_forward_hook(lambda *_: calls.append(1)):
        stats = ours_with_stats(model, PROMPTS, 6)[1]
    assert (len(calls), stats.cuda_graph, stats.reason) == (6, False, "a Qwen3MoeDecoderLayer has a hook")
    model(torch.tensor([[1]], device=device), output_router_logits=True)  # which leaves transformers' idle hooks
    assert ours_with_stats(model, PROMPTS, 6)[1].path == "fused"


def test_adapters(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(packed("qwen3_moe", device, linears=False), config)
    model.add_adapter("other", config)
    model.to(device, torch.bfloat16)
    outputs = []

    def check():
        stats = assert_follows_the_model(model, PROMPTS, 6)
        assert (stats.path, stats.cuda_graph) == ("fused", device == "cuda")
        outputs.append(ours(model, PROMPTS, 6))

    check()
    model.set_adapter("other")
    check()
    with model.disable_adapter():
        check()
    model.merge_adapter()
    check()
    assert outputs[0] != outputs[1] != outputs[2] != outputs[3]


@each_path
def test_alternating_batches_keep_their_sessions(device, family):
    model, memory = small(family, device), []
    for turn in range(12):
        ours(model, PROMPTS[: 1 + turn % 2], 4)
        memory.append(device == "cuda" and torch.cuda.memory_allocated())
        if turn == 1:
            first = [(session, *session.graphs._graphs.values()) for session in sessions._kept[model].sessions]
    assert [(session, *session.graphs._graphs.values()) for session in sessions._kept[model].sessions] == first
    assert len(first) == 2 and max(memory[2:]) <= memory[1]


@pytest.mark.parametrize(("batch", "left"), [(3, [2, 1, 3]), (8, [1, 8])])
def test_a_large_cache_leaves_only_small_ones_beside_it(batch, left, monkeypatch):
    model = small("qwen3_moe", "cpu")
    for count in (2, 1):
        ours(model, count * PROMPTS[:1], 2)
    kept = sessions._kept[model]
    of_one_request = kept.sessions[-1].nbytes
    monkeypatch.setattr(sessions, "_MAX_IDLE_BYTES", 4 * of_one_request)
    monkeypatch.setattr(sessions, "_IDLE_BYTES_BESIDE_A_LARGE_CACHE", of_one_request)
    ours(model, batch * PROMPTS[:1], 2)
    assert [session.setup.batch for session in kept.sessions] == left


def test_threads(device):
    """On one model and on two, while others capture and while the main thread uses the device."""
    models = [small(family, device) for family in ("qwen3_moe", "deepseek_v3")]
    jobs = [(model, PROMPTS[:count]) for count in (1, 2, 3) for model in models] * 2
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(ours, model, prompts, 8) for model, prompts in jobs]
        while device == "cuda" and not all(result.done() for result in results):
            assert torch.ones(4, device=device).sum().item() == 4
    assert [result.result() for result in results] == [ours(model, prompts, 8) for model, prompts in jobs]


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_runs_eagerly():
    model = target("mixtral", "cuda")
    model.set_experts_implementation("eager")
    got, stats = ours_with_stats(model, PROMPTS, 6)
    assert got == theirs(model, PROMPTS, 6) and not stats.cuda_graph and "waits for the device" in stats.reason
    assert torch.rand(3, device="cuda").max() < 1


@pytest.mark.parametrize(("family", "rows"), [("qwen3_moe", 3), ("gpt_oss", 3), ("deepseek_v3", 1)])
@pytest.mark.parametrize("speculative", [False, True])
def test_second_turn(device, family, rows, speculative):
    model = packed(family, device, num_key_value_heads=4, **{"sliding_window": 6} if family == "gpt_oss" else {})
    drafter = tm.Drafter(drafter_config("dspark")).to(device, torch.bfloat16) if speculative else None

    def reused(prompts):
        return assert_follows_the_model(model, prompts, 5, drafter, reuse_cache=True).reused_tokens

    first = ours(model, [prompt * 12 for prompt in PROMPTS[:rows]], 5, drafter, reuse_cache=True, stop_tokens=[])
    assert reused([[*text, 1, 2, 3] for text in first]) == sum(len(text) - 1 for text in first)
    assert reused([[*text[:-3], 127 - text[-3]] for text in first]) == sum(len(text) - 3 for text in first)
    # A window's ring has long forgotten the longest prompt's start.
    assert reused([[*text[:2], 100] for text in first]) == 2 * rows - 2 * (family == "gpt_oss")
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.neg_()
    assert reused([[*text[:2], 100] for text in first]) == 0


@each_path
def test_nothing_outlives_its_model(device, family):
    model = target(family, device).bfloat16()
    before, floats = ours(model, PROMPTS, 12), weakref.ref(last(model).mlp.experts.down_proj)
    tm.quantize_model(model, "int4", 32, linears=True, progress=False)
    assert floats() is None
    assert ours(model, PROMPTS, 12) == ours(torch.compile(model), PROMPTS, 12) != before
    assert model.config._attn_implementation == "sdpa"
    alive, session = weakref.ref(model), weakref.ref(sessions._kept[model].sessions[0])
    del model
    gc.collect()
    assert alive() is None and session() is None
