"""`generate` gives the model's own tokens, on each of its paths."""

import copy

import pytest
import torch
from families import tiny_family
from generating import (
    PROMPTS,
    Oracle,
    assert_follows_the_model,
    described_as,
    on_own_code,
    ours,
    ours_with_stats,
    packed,
    target,
    theirs,
)
from models import DRAFTERS, FAMILIES, drafter_config, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

import torch_marlin as tm
from torch_marlin._engine.drafters.block import BlockDrafter
from torch_marlin._engine.drafters.policy import Choice, DraftPolicy

SMALL = {"hidden_size": 128, "vocab_size": 128, "target_layer_ids": [-1, 1]}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_transformers(device, family):
    model = target(family, device, **{"sliding_window": 5} if family in ("gpt_oss", "mixtral") else {})
    want = theirs(model, PROMPTS, 12)
    assert ours(model, PROMPTS, 12) == want
    assert ours(model, PROMPTS, 12, Oracle(drafter_config("dflash"), want, every=5).to(device)) == want


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("broken", [False, True])
def test_any_drafter_leaves_greedy_output_alone(device, kind, broken):
    model, drafter = target("qwen3_moe", device), tm.Drafter(drafter_config(kind)).to(device)
    if broken:
        drafter.fc.weight.data.fill_(torch.nan)
    assert ours(model, PROMPTS, 10, drafter) == theirs(model, PROMPTS, 10)


def test_acceptance_length(device):
    model = target("olmoe", device)
    oracle = Oracle(drafter_config("dspark"), theirs(model, PROMPTS, 21)).to(device)
    _, stats = tm.generate(model, PROMPTS, 21, oracle, draft_tokens=4, compile=False, return_stats=True)
    assert (stats.steps, stats.acceptance_length) == (3 * 4, 5.0)


@pytest.mark.parametrize("speculative", [False, True])
def test_stop_tokens_padding_and_streaming(device, speculative):
    model = target("qwen3_moe", device)
    free = theirs(model, PROMPTS, 30)
    stops = [free[0][9], free[1][14], free[2][19]]
    drafter = Oracle(drafter_config("dflash"), free, every=7).to(device) if speculative else None
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, PROMPTS)], True, 0, "left").to(device)
    want = model.generate(ids, attention_mask=ids != 0, max_new_tokens=30, do_sample=False, eos_token_id=stops)

    class Streamer(list):
        put = list.append

        def end(self):
            self.whole = torch.cat(self, 1)

    options = {"stop_tokens": stops, "streamer": (streamer := Streamer()), "compile": False}
    assert torch.equal(tm.generate(model, ids, 30, drafter, attention_mask=ids != 0, **options), want)
    assert torch.equal(streamer.whole, want.cpu()) and len(streamer) > 2 and want.shape[1] < 37


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_long_prompts_go_in_parts(monkeypatch, family):
    model, drafter = (
        target(family, "cpu", sliding_window=9 if family == "gpt_oss" else None),
        tm.Drafter(drafter_config("dspark")),
    )
    prompts, contexts = [list(range(1, 100)), [4, 5]], []

    def hidden(self, *args, own=BlockDrafter.hidden):
        contexts.append(own(self, *args))
        return contexts[-1]

    monkeypatch.setattr(BlockDrafter, "hidden", hidden)
    ours(model, prompts, 2, drafter)
    monkeypatch.setattr("torch_marlin._hf.own_code.parts._PASS_TOKENS", 80)
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 40)
    tm.free_caches(model)
    ours(model, prompts, 2, drafter)  # a further step would be a replay, which overwrites the first one's tensors
    torch.testing.assert_close(contexts[1], contexts[0], atol=1e-4, rtol=1e-4)
    assert ours(model, prompts, 4, drafter) == theirs(model, prompts, 4)


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_drafter_reads_the_residual_stream(device, family, monkeypatch):
    model = packed(family, device, num_key_value_heads=4)
    drafter = tm.Drafter(drafter_config("dspark", target_layer_ids=[-1, 1])).to(device, torch.bfloat16)
    seen = torch.zeros(3, 64, 2 * 192, dtype=torch.bfloat16, device=device)

    class Noting(BlockDrafter):
        def observe(self, cache, what, anchors):
            chunks = what.chunks or what.steps.as_chunks()
            seen[chunks.rows, chunks.positions.clamp(min=-1)] = what.tapped
            BlockDrafter.observe(self, cache, what, anchors)

    def describe(self, target, own=tm.Drafter._describe):
        return described_as(Noting, own(self, target))

    monkeypatch.setattr(tm.Drafter, "_describe", describe)
    for prompts in (PROMPTS, PROMPTS[::-1]):  # the second time, in graphs
        for taps, text in zip(seen, ours(model, prompts, 6, drafter), strict=True):
            states = model(torch.tensor([text[:-1]], device=device), output_hidden_states=True).hidden_states
            want = torch.cat((states[0], states[2]), -1)[0].float()
            assert ((taps[: len(want)] - want).norm(dim=-1) / want.norm(dim=-1)).max() < 0.03


FUSED = [family for family in FAMILIES if family != "deepseek_v3"]


@pytest.mark.parametrize("family", FUSED)
def test_fused_logits(device, family):
    """At unequal lengths, across a window's edge and around its ring, and again from the graphs."""
    options = {"sliding_window": 12} if family in ("gpt_oss", "mixtral") else {}
    options |= {"partial_rotary_factor": 0.5, "head_dim": 64, "use_qk_norm": True} if family == "glm4_moe" else {}
    if family == "granitemoe":  # at its config's default of 1, attention is so sharp that the reference errs by 0.02
        options |= {"attention_multiplier": 0.1, "residual_multiplier": 0.3, "embedding_multiplier": 4.0}
    model = packed(family, device, linears=family != "gpt_oss", **options)
    drafter = tm.Drafter(drafter_config("dspark")).to(device, torch.bfloat16)
    for lengths, helper in (((70, 1, 9), None), ((11, 75, 2), None), ((70, 1, 9), drafter)):
        prompts = [torch.randint(128, (length,)).tolist() for length in lengths]
        stats = assert_follows_the_model(model, prompts, 12, helper)
        assert (stats.path, stats.cuda_graph, stats.reason) == ("fused", device == "cuda", None)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_fused_logits_after_long_prompts(family, dtype, monkeypatch):
    model = packed(family, "cuda", dtype, head_dim=64, max_position_embeddings=16384, num_hidden_layers=2)
    prompts = [torch.randint(128, (length,)).tolist() for length in (2300, 2300, 700, 5)]
    assert assert_follows_the_model(model, prompts, 5).path == "fused"
    for tokens in (1000, 4200):  # the second leaves a long chunk with a past
        monkeypatch.setattr("torch_marlin._generation.fused._PASS_ELEMENTS", tokens * 256)
        assert_follows_the_model(model, [torch.randint(128, (8500,)).tolist(), *prompts[2:]], 5)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("olmoe", {"clip_qkv": 0.5}, "layer 0 computes something else than ours"),
        ("olmoe", {"clip_qkv": 500.0}, "layer 0 computes something else than ours on large values"),
        ("ernie4_5_moe", {}, "layer 0 computes something else than ours"),  # its RoPE turns neighbouring columns
        ("exaone_moe", {}, "layer 1 computes something else than ours"),  # which has no RoPE
    ],
)
def test_a_lookalike_is_not_fused(family, overrides, reason, monkeypatch):
    monkeypatch.setattr("torch_marlin._hf.families.FAMILIES", {})  # so that each is tried as the usual kind
    model = tiny_family(family, **overrides)
    got, stats = ours_with_stats(model, PROMPTS, 6, stop_tokens=[])
    assert (got, stats.path, stats.reason) == (theirs(model, PROMPTS, 6, eos_token_id=None), "static", reason)


OWN_STATE = ["qwen3_next", "qwen3_5_moe", "nemotron_h", "deepseek_v32", "minimax", "lfm2_moe", "llama4_text", "gemma4"]


@pytest.mark.parametrize("family", OWN_STATE)
def test_models_on_their_own_state(device, family):
    model = on_own_code(tiny_family(family, **{"index_topk": 32} if family == "deepseek_v32" else {})).to(device)
    model.set_experts_implementation("batched_mm" if family != "llama4_text" else "eager")
    for prompts in (PROMPTS, PROMPTS[::-1]):
        got, stats = ours_with_stats(model, prompts, 10, stop_tokens=[])
        assert got == theirs(model, prompts, 10, eos_token_id=None)
    assert stats.path != "fused" and stats.reason
    if family in ("qwen3_next", "qwen3_5_moe", "nemotron_h", "lfm2_moe"):
        assert (stats.path, stats.cuda_graph) == ("static", device == "cuda"), stats


@pytest.mark.parametrize("family", ["inkling_text", "lfm2_moe", "glm_moe_dsa"])
def test_drafts_roll_back(device, family):
    """Short convolutions, and a sparse attention's index."""
    model = on_own_code(tiny_family(family, **{"index_topk": 32} if family == "glm_moe_dsa" else {})).to(device)
    model.set_experts_implementation("batched_mm")
    want = theirs(model, PROMPTS, 16, eos_token_id=None)
    config = drafter_config("dspark", architectures=["DSparkDraftModel"], **SMALL)
    got, stats = ours_with_stats(model, PROMPTS, 16, Oracle(config, want, every=7).to(device), stop_tokens=[])
    assert got == want and stats.acceptance_length > 1.5
    assert ours(model, PROMPTS, 16, tm.Drafter(config).to(device), stop_tokens=[]) == want


def dense(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 128, "initializer_range": 0.3}
    if family not in ("mamba", "rwkv"):
        sizes |= {"num_attention_heads": 2}
    sizes |= {"opt": {"word_embed_proj_dim": 32, "init_std": 0.3}, "gptj": {"rotary_dim": 8}}.get(family, {})
    config = AutoConfig.for_model(family, eos_token_id=None, bos_token_id=None, pad_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("family", ["opt", "falcon", "bloom", "gpt2", "gptj", "gpt_neox", "phi3", "mamba", "rwkv"])
def test_dense_models(device, family):
    model = dense(family).to(device)
    prompts = PROMPTS[:1] if family == "rwkv" else PROMPTS  # it takes no mask
    assert ours(model, prompts, 8) == theirs(model, prompts, 8)


ROPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 8.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 16},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
    "longrope": {"short_factor": [1.0] * 24, "long_factor": [8.0] * 24, "original_max_position_embeddings": 12},
}


def with_rope(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0} | ROPES[kind]
    return {"rope_parameters": rope, "head_dim": 48, "max_position_embeddings": 12 if kind == "dynamic" else 64}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scaling(device, kind):
    """Requests cross the length at which some kinds change, each at another step."""
    model, prompts = target("mixtral", device, initializer_range=0.15, **with_rope(kind)), [*PROMPTS, [*range(1, 16)]]
    for count in (3, 14, 3):
        # A dynamic module remembers the longest text that it has seen.
        want = [theirs(copy.deepcopy(model), [prompt], count)[0] for prompt in prompts]
        if device == "cpu":
            assert ours(model, prompts, count) == want
            assert ours(model, prompts, count, Oracle(drafter_config("dflash"), want, every=5)) == want
        assert [ours(copy.deepcopy(model), [prompt], count)[0] for prompt in prompts] == want


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@torch.no_grad()
def test_rope_scaling_in_16_bits(device, kind):
    """The reference runs step by step on a cache, since earlier keys keep the frequencies that they got."""
    model = packed("mixtral", device, **with_rope(kind))
    tokens, logprobs, stats = tm.generate(model, PROMPTS, 14, logprobs=64, return_stats=True)
    assert (stats.path, stats.cuda_graph) == ("fused", device == "cuda")
    for row, prompt in enumerate(PROMPTS):
        forced = prompt + tokens[row, -14:].tolist()
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 14}
        options["disable_compile"] = True
        options["prefix_allowed_tokens_fn"] = lambda _, ids, forced=forced: [forced[len(ids)]]
        logits = torch.cat(model.generate(torch.tensor([prompt], device=device), **options).logits)
        want = logits.gather(1, logprobs.top_ids[row])
        got = logprobs.top[row] + logits.logsumexp(-1, keepdim=True)
        assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < 0.03


@torch.no_grad()
@pytest.mark.parametrize("kind", [None, *DRAFTERS, "reduced", "confident", "lookup", "model", "eagle"])
def test_sampling_follows_the_target(device, kind, monkeypatch):
    sizes = {
        "vocab_size": 8,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    config = AutoConfig.for_model("llama", num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes)
    model = AutoModelForCausalLM.from_config(config).to(device)
    block = {"mask_token_id": 7, "target_layer_ids": [0], "block_size": 2, "confidence_head_with_markov": True} | sizes
    drafter = {
        **{name: lambda: tm.Drafter(drafter_config(kind, **block)) for name in DRAFTERS},
        "reduced": lambda: tm.Drafter(drafter_config("dspark", draft_vocab_size=5, **block)),
        "confident": lambda: tm.Drafter(drafter_config("dspark", enable_confidence_head=True, **block)),
        "model": lambda: AutoModelForCausalLM.from_config(config),
        "eagle": lambda: tm.Eagle3Drafter(sizes | {"draft_vocab_size": 5, "eagle_aux_hidden_state_layer_ids": [0, 1]}),
    }.get(kind, lambda: kind)()
    if kind in ("reduced", "eagle"):
        drafter.d2t.copy_(torch.tensor([0, 1, 1, 2, 3]))
    if kind == "confident":  # half of its drafts are verified, by a confidence that depends on its tokens
        drafter.confidence_head.proj.weight.normal_()
        monkeypatch.setattr(DraftPolicy, "choose", lambda _, rows: Choice(2, len(rows), [(1, 1)] * len(rows)))
    if device == "cuda" and kind in ("model", "eagle"):
        pytest.skip("these need the fused path, and so 16 bits on a GPU")
    drafter = drafter.to(device) if isinstance(drafter, torch.nn.Module) else drafter
    fixed = {} if kind in (None, "confident") else {"draft_tokens": 1 if kind == "dflash" or kind == "dflash2" else 2}

    def law(prefix):
        best, ids = (model(torch.tensor([prefix], device=device)).logits[0, -1, :6].cpu() / 1.5).topk(4)
        kept = best.softmax(-1).cumsum(-1) - best.softmax(-1) < 0.85
        return torch.zeros(6).index_put((ids[kept],), best[kept].softmax(-1))

    pairs = torch.stack([chance * law([1, a]) for a, chance in enumerate(law([1]))])
    want = torch.stack([pairs[a, b] * law([1, a, b]) for a in range(6) for b in range(6)]).flatten()
    options = {"temperature": 1.5, "top_k": 4, "top_p": 0.85, "valid_vocab": 6, "compile": False} | fixed
    tokens, other, again = (
        tm.generate(model, [[1]] * 4000, 3, drafter, seed=seed, **options).cpu() for seed in (0, 1, 0)
    )
    assert torch.equal(tokens, again) and not torch.equal(tokens, other) and tokens.max() < 6
    got = (torch.cat((tokens, other))[:, 1:] @ torch.tensor([36, 6, 1])).bincount(minlength=216) / 8000
    assert ((got - want).abs() <= 5 * (want * (1 - want) / 8000).sqrt() + (want > 0) / 8000).all()


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_cache_that_cannot_be_rolled_back(family):
    drafter = tm.Drafter(drafter_config("dflash", hidden_size=32, target_layer_ids=[0]))
    with pytest.raises(ValueError, match="drafter: needs a cache that can be rolled back"):
        tm.generate(dense(family), [[1]], 5, drafter)


def test_nothing_to_generate():
    assert tm.generate(tiny_model("mixtral"), [[1, 2]], 0).tolist() == [[1, 2]]
