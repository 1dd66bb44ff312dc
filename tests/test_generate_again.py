"""What `generate` keeps between calls, and what makes it forget."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from families import tiny_family
from generating import (
    PROMPTS,
    assert_follows_the_model,
    keep_routing_columns,
    ours,
    ours_with_stats,
    packed,
    target,
    theirs,
)
from models import drafter_config
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import torch_marlin as tm
from torch_marlin._engine.request import Request
from torch_marlin._engine.runner import PagedRunner
from torch_marlin._generation import fused
from torch_marlin._generation.kept import kept_for

each_path = pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])


def small(family, device):
    return packed(family, device, num_key_value_heads=4, num_hidden_layers=2, initializer_range=0.08)


def last(model):
    return model.model.layers[-1]


CHANGES = {
    "hook": lambda model: last(model).self_attn.o_proj.register_forward_hook(lambda _, inputs, y: -y),
    "pre_hook": lambda model: last(model).mlp.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
    "forward": lambda model: setattr(last(model).mlp, "forward", lambda x: x),
    "router": lambda model: vars(last(model).mlp.gate).update(top_k=2, norm_topk_prob=False),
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


@pytest.mark.parametrize("change", [None, *CHANGES, "freed"])
def test_a_head_start_leaves_no_trace(device, change, monkeypatch):
    """Such a call has drawn numbers and shared pages by the time that it meets a change."""
    if device == "cpu":
        monkeypatch.setattr(fused.Described, "touches_only_tensors_of", lambda self, found: True)
    model = small("qwen3_moe", device)
    options = {"temperature": 1.0, "seed": 3, "stop_tokens": [], "compile": False, "num_return_sequences": 2}
    prompts = [list(range(1, 70)), [5, 6]]
    ours(model, prompts, 6, **options)
    assert kept_for(model).can_replay
    if change == "freed":
        storage = model.lm_head.weight.untyped_storage()
        storage.resize_(2 * storage.nbytes())
    elif change:
        CHANGES[change](model)
    assert kept_for(model).can_replay == (change not in ("new_tensor", "freed"))
    got, stats = ours_with_stats(model, prompts, 6, **options)
    tm.free_caches(model)
    assert (got, stats) == ours_with_stats(model, prompts, 6, **options)


@pytest.mark.parametrize(
    "name", ["model.embed_tokens", "model.layers.1.mlp.experts", "model.layers.1.self_attn.o_proj"]
)
def test_a_head_start_calls_no_new_hook(device, name, monkeypatch):
    """A long prompt is no graph, so it runs on the model as that is now."""
    if device == "cpu":
        monkeypatch.setattr(fused.Described, "touches_only_tensors_of", lambda self, found: True)
    monkeypatch.setattr("torch_marlin._engine.runner.GRAPH_TOKENS", 0)
    monkeypatch.setattr(PagedRunner, "_prepare", lambda self: setattr(self, "_drafting", None))  # as if replayed
    model, calls = small("qwen3_moe", device), []
    ours(model, [[5, 6, 7]], 1)
    assert kept_for(model).can_replay
    model.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    ours(model, [[5, 6, 7]], 1)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["rotate_half", "apply_rotary_pos_emb"])
def test_a_patched_function_is_noticed(device, name, monkeypatch):
    model = small("qwen3_moe", device)
    assert ours_with_stats(model, PROMPTS, 6)[1].path == "fused"
    patch = {"rotate_half": lambda x: x.flip(-1), "apply_rotary_pos_emb": lambda q, k, *_, **__: (q, -k)}[name]
    with monkeypatch.context() as patched:
        patched.setattr(f"{type(model.model).__module__}.{name}", patch)
        assert assert_follows_the_model(model, PROMPTS, 6).path != "fused"
    assert ours_with_stats(model, PROMPTS, 6)[1].path == "fused"


def test_a_hook_runs_at_every_step_until_it_is_removed(device):
    model, calls = small("qwen3_moe", device), []
    with last(model).register_forward_hook(lambda *_: calls.append(1)):
        stats = ours_with_stats(model, PROMPTS, 6)[1]
    assert (len(calls), stats.cuda_graph, stats.reason) == (6, False, "a Qwen3MoeDecoderLayer has a hook")
    model(torch.tensor([[1]], device=device), output_router_logits=True)  # which leaves transformers' idle hooks
    assert ours_with_stats(model, PROMPTS, 6)[1].path == "fused"


def test_adapters(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(packed("qwen3_moe", device, linears=False), config)
    model.add_adapter("other", config)
    model.to(device, torch.bfloat16)
    keep_routing_columns(model)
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


def kept_parts(model):
    kept = kept_for(model)
    spaces = [*kept.sessions, *(kept.workspace[:1] if kept.workspace else ())]
    return {each for space in spaces for each in (space, *getattr(space.replays, "_graphs", {}).values())}


@each_path
def test_alternating_batches_keep_their_caches_and_graphs(device, family):
    model, memory = small(family, device), []
    for turn in range(12):
        ours(model, PROMPTS[: 1 + turn % 2], 4)
        memory.append(device == "cuda" and torch.cuda.memory_allocated())
        if turn == 2:
            first = kept_parts(model)
    assert kept_parts(model) == first != set() and max(memory[3:]) <= memory[2]


@each_path
@pytest.mark.parametrize("way", ["free_caches", "to"])
def test_what_is_kept_can_be_freed(device, family, way):
    model = small(family, device)
    ours(model, PROMPTS, 4)
    parts = [*map(weakref.ref, kept_parts(model))]
    if way == "to":
        parts.append(weakref.ref(last(model).mlp.experts.down.packed))
        model.to("meta")
    else:
        tm.free_caches(model)
    gc.collect()
    assert len(parts) > 0 and all(part() is None for part in parts)


@each_path
def test_a_call_gives_the_same_bits_whatever_came_before(device, family):
    model = packed(family, device, num_key_value_heads=4, num_hidden_layers=2, max_position_embeddings=4096)

    def call():
        return tm.generate(model, PROMPTS, 30, temperature=1.0, seed=0, logprobs=8, compile=False)

    first = call()
    ours(model, [[7] * 900, *PROMPTS[1:]], 3)
    ours(model, PROMPTS * 5, 3)
    torch.testing.assert_close(call(), first, rtol=0, atol=0)


@each_path
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_call_leaves_the_next_right(device, family, error, monkeypatch):
    model = small(family, device)
    want = ours(model, PROMPTS[:1], 9, reuse_cache=True)
    for step in (0, 3):

        def fail(self, report, step=step, own=Request.take):
            if self.new_count == step:
                raise error
            own(self, report)

        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(Request, "take", fail)
            ours(model, [PROMPTS[0][:3] + PROMPTS[2]], 9, reuse_cache=True)
        assert ours(model, PROMPTS[:1], 9, reuse_cache=True) == want


@each_path
@pytest.mark.parametrize("change", ["scaling", "new_tensor", "move"])
def test_a_processor_may_change_the_model(device, family, change):
    def run(generate):
        torch.manual_seed(0)
        model = small(family, device)

        def processor(ids, scores):
            if ids.shape[1] == 10 and change == "move":
                model.share_memory() if device == "cpu" else model.cpu().cuda()
            elif ids.shape[1] == 10:
                CHANGES[change](model)
            seen.append(scores.clone())
            return scores.masked_fill(torch.arange(128, device=device) != ids.shape[1], -torch.inf)

        seen = []
        generate(model, PROMPTS[:1], 8, logits_processor=[processor])
        return torch.cat(seen)

    got, want = run(ours), run(theirs)
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < 0.03


def test_a_hook_that_comes_during_a_fused_call_is_not_passed_over():
    model = small("qwen3_moe", "cpu")
    with pytest.raises(RuntimeError, match="model: must stay one that the fused path can run .* has a hook"):
        ours(model, PROMPTS, 4, logits_processor=[lambda ids, scores: (CHANGES["hook"](model), scores)[1]])


@each_path
def test_a_registered_attention_function_is_used(device, family):
    def without_a_head(*args, **options):
        out, weights = sdpa_attention_forward(*args, **options)
        return torch.cat((0 * out[:, :, :1], out[:, :, 1:]), 2), weights

    transformers.AttentionInterface.register("without_a_head", without_a_head)
    transformers.AttentionMaskInterface.register("without_a_head", transformers.masking_utils.sdpa_mask)
    model = small(family, device)
    model.set_attn_implementation("without_a_head")
    assert assert_follows_the_model(model, PROMPTS, 4).path == "static"


def test_threads(device):
    """On one model and on two, while others capture and while the main thread draws on the device."""
    models = [small(family, device) for family in ("qwen3_moe", "deepseek_v3")]
    jobs = [(model, PROMPTS[:count]) for count in (1, 2, 3) for model in models] * 2
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(ours, model, prompts, 8) for model, prompts in jobs]
        while device == "cuda" and not all(result.done() for result in results):
            assert torch.rand(4, device=device).sum().item() < 4
    assert [result.result() for result in results] == [ours(model, prompts, 8) for model, prompts in jobs]


class Meddler:
    """A streamer that calls a function at each step."""

    def __init__(self, call):
        self.call = call

    def put(self, ids):
        self.call()

    def end(self):
        pass


@each_path
def test_a_drafter_reads_no_pass_of_a_streamer(family, device):
    model = target(family, device, num_hidden_layers=2)
    drafter = tm.Drafter(drafter_config("dspark", target_layer_ids=[-1, 0])).to(device)
    ids = torch.tensor([[1, 2]], device=device)
    for call in (lambda: model(ids), lambda: tm.generate(model, ids, 2, compile=False)):
        assert ours(model, PROMPTS, 6, drafter, streamer=Meddler(call)) == theirs(model, PROMPTS, 6)


def test_a_drafter_reads_no_pass_of_another_thread():
    model = target("deepseek_v3", "cpu", num_hidden_layers=2)
    drafter = tm.Drafter(drafter_config("dspark", target_layer_ids=[0]))
    want = theirs(model, PROMPTS, 6)

    def in_mid_pass(module, inputs):
        if len(inputs[0]) == len(PROMPTS):
            pool.submit(model, torch.tensor([[1, 2]])).result()

    with ThreadPoolExecutor(1) as pool, model.model.norm.register_forward_pre_hook(in_mid_pass):
        assert ours(model, PROMPTS, 6, drafter) == want


@each_path
def test_a_model_that_is_not_causal(family, device):
    model = target(family, device, num_hidden_layers=2)
    ours(model, PROMPTS, 2)
    model.config.is_causal = False
    assert ours(model, PROMPTS, 6) == theirs(model, PROMPTS, 6)
    drafter = tm.Drafter(drafter_config("dspark", target_layer_ids=[0])).to(device)
    with pytest.raises(ValueError, match="drafter: needs a model whose tokens do not see later ones"):
        ours(model, PROMPTS, 6, drafter)


EDITS = {
    "not causal": lambda model: setattr(model.model.layers[0].self_attn, "is_causal", False),
    "sliding_window": lambda model: setattr(model.config, "sliding_window", 3),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("family", ["deepseek_v3", "olmoe"])
def test_an_edit_whose_effect_depends_on_the_cache(family, edit):
    model = target(family, "cpu", num_hidden_layers=2)
    EDITS[edit](model)
    tokens, stats = ours_with_stats(model, PROMPTS[:1], 12)
    assert tokens == theirs(model, PROMPTS[:1], 12) and stats.path == "growing"


@each_path
def test_a_layer_that_is_used_twice(family):
    model = packed(family, "cpu", torch.float32, num_key_value_heads=4)
    model.model.layers[2] = model.model.layers[1]
    with pytest.raises(ValueError, match="its own place in the cache, got two with layer_idx=1"):
        ours(model, PROMPTS, 2)


def test_a_drafter_for_llama4():
    model = tiny_family("llama4_text")
    sizes = {"hidden_size": model.config.hidden_size, "vocab_size": model.config.vocab_size}
    drafter = tm.Drafter(drafter_config("dflash", target_layer_ids=[0, 1], **sizes))
    assert ours(model, PROMPTS[:1], 6, drafter) == theirs(model, PROMPTS[:1], 6)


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
    """On the CPU it runs in float32, since each kind of CPU rounds bfloat16 products in its own way."""
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.03)
    model = packed(family, device, dtype, num_key_value_heads=4, **{"sliding_window": 6} if family == "gpt_oss" else {})
    drafter = tm.Drafter(drafter_config("dspark")).to(device, dtype) if speculative else None

    def reused(prompts):
        return assert_follows_the_model(model, prompts, 5, drafter, reuse_cache=True, tolerance=tolerance).reused_tokens

    first = ours(model, [prompt * 12 for prompt in PROMPTS[:rows]], 5, drafter, reuse_cache=True, stop_tokens=[])
    assert reused([[*text, 1, 2, 3] for text in first]) == sum(len(text) - 1 for text in first)
    assert reused([[*text[:-3], 127 - text[-3]] for text in first]) == sum(len(text) - 3 for text in first)
    # A window has given up the first page of the two long prompts, of which only the whole can still be found.
    assert reused([[*text[:2], 100] for text in first]) == (2 if family == "gpt_oss" else 2 * rows)
    model.model.layers[0].input_layernorm.weight.data.neg_()  # which leaves no trace, like a fused optimizer's step
    assert reused([[*text[:2], 100] for text in first]) == 0


@each_path
def test_nothing_outlives_its_model(device, family):
    model = target(family, device).bfloat16()
    before, floats = ours(model, PROMPTS, 12), weakref.ref(last(model).mlp.experts.down_proj)
    tm.quantize_model(model, "int4", 32, linears=True, progress=False)
    assert floats() is None
    assert ours(model, PROMPTS, 12) == ours(torch.compile(model), PROMPTS, 12) != before
    assert model.config._attn_implementation == "sdpa"
    alive, session = weakref.ref(model), weakref.ref(kept_parts(model).pop())
    del model
    gc.collect()
    assert alive() is None and session() is None
