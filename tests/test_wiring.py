"""Families that need only other wiring, on texts that outlast their windows, chunks and periods."""

import pytest
import torch
import transformers
from emulator import IS_AVAILABLE, emulated
from generating import Oracle, assert_follows_the_model, ours, ours_with_stats, theirs, whole_blocks, with_lora
from models import drafter_config
from released import TRANSFORMERS
from stand_in import standing_in
from test_blocks import floats
from test_scheduler import least_memory

import torch_marlin as tm
from torch_marlin._decoder import passes
from torch_marlin._decoder.blocks import Build
from torch_marlin._decoder.cache import PagedCache
from torch_marlin._engine.replay import Replays
from torch_marlin._hf.families import describe
from torch_marlin._hf.families.parts import Parts
from torch_marlin._hf.trial import try_fusing
from torch_marlin._runtime.target import target_of

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 20}
LLAMA4 = {"attention_chunk_size": 32, "floor_scale": 10, "attn_scale": 0.5}
SCALED = YARN | {"llama_4_scaling_beta": 0.5}
INKLING = {"layer_types": ["hybrid_sliding", "hybrid"], "sliding_window_size": 8, "swa_num_key_value_heads": 2}
INKLING |= {"rel_extent": 20, "log_scaling_n_floor": 10, "log_scaling_alpha": 0.5, "logits_mup_width_multiplier": 2.0}
NEW_BLOCKS = {
    "llama4_text": LLAMA4 | {"num_key_value_heads": 2},
    "mistral4": {"rope_parameters": SCALED | {"partial_rotary_factor": 0.5}},
    "hunyuan_v1_moe": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 50.0, "factor": 1.0}},
    "mimo_v2_flash": {"head_dim": 192, "v_head_dim": 128},
    "bailing_hybrid": {},
    "granitemoe_swa": {"layer_rope_theta": [1e4, 50.0]},
    "cohere2_moe": {},
    "inkling_text": INKLING,
    "longcat_flash": {"num_layers": 2},
}
VARIANTS = [
    ("llama4", LLAMA4 | {"attention_chunk_size": 96, "use_qk_norm": False, "moe_layers": [1]}),
    ("ministral3", {"rope_parameters": SCALED}),
    ("bailing_hybrid", {"kda_safe_gate": False}),
    ("granite_swa", SLIDING | {"layer_rope_theta": [50.0, 0]}),
    ("hunyuan_v1_dense", {}),
    ("cohere2_moe", {"num_shared_experts": 1, "shared_expert_combination_strategy": "average", "rms_norm_eps": 1e-5}),
    ("cohere2", SLIDING),
    ("flint", {}),
    (
        "inkling_mm_model",
        INKLING | {"unpadded_vocab_size": 128, "vocab_size": 136, "mlp_layer_types": ["dense", "sparse"]},
    ),
    ("gemma3_text", SLIDING),
    ("olmo2", {}),
    ("olmo3", SLIDING),
    ("exaone4", SLIDING),
    ("smollm3", {"no_rope_layer_interval": 2}),
    ("ernie4_5", {}),
    ("ernie4_5_vl_moe", {}),
    ("lfm2", {}),
]


def tiny(family, **overrides):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    return floats(family, **overrides)


def prompts_of(*lengths):
    return [torch.randint(3, 128, (length,)).tolist() for length in lengths]


def packed(family, dtype=torch.bfloat16, **overrides):
    """Each token takes every expert, so that no near-tie sets two ways of computing apart."""
    every_expert = {"moe_topk" if family in ("hunyuan_v1_moe", "longcat_flash") else "num_experts_per_tok": 4}
    model = tiny(family, initializer_range=0.04, **NEW_BLOCKS[family] | every_expert | overrides)
    for name, parameter in model.named_parameters():
        if not any(part in name for part in ("conv1d", "A_log", "dt_bias", ".wg.")):  # as loading leaves them
            parameter.data = parameter.data.to(dtype)
    return tm.quantize_model(model, "int4", 32, progress=False)


@pytest.mark.parametrize("family", NEW_BLOCKS)
def test_any_limits_and_drafts_give_transformers_tokens(family, monkeypatch):
    model = tiny(family, **NEW_BLOCKS[family])
    prompts = prompts_of(3, 27, 62, 100)
    counts = [5, 12, 8, 4]
    want = [theirs(model, [prompt], count)[0] for prompt, count in zip(prompts, counts, strict=True)]
    oracle = Oracle(drafter_config("dflash", hidden_size=128, target_layer_ids=[0]), want, every=5)
    monkeypatch.setattr("torch_marlin._generation.fused._MIXED_TOKENS", 40)
    for drafter in (None, oracle):
        for limits in ({"max_concurrent": 2}, {"cache_memory": least_memory(model, prompts, counts, drafter)}):
            got, stats = ours_with_stats(model, prompts, counts, drafter, **limits)
            assert got == want and stats.path == "fused"
    assert stats.acceptance_length > 1.5
    assert_follows_the_model(model, prompts, counts, oracle, tolerance=1e-4)
    assert_follows_the_model(model, prompts, counts, max_concurrent=2, tolerance=1e-4)


@pytest.mark.parametrize(("family", "overrides"), VARIANTS, ids=[family for family, _ in VARIANTS])
def test_their_variants_and_dense_kin(family, overrides):
    if family == "inkling_mm_model" and TRANSFORMERS == "5.17":
        pytest.skip("there it normalizes its embeddings twice, and so runs its own code")
    stats = assert_follows_the_model(tiny(family, **overrides), prompts_of(5, 93), 6, tolerance=1e-4)
    assert (stats.path, stats.reason) == ("fused", None)


@pytest.mark.parametrize("family", NEW_BLOCKS)
def test_in_16_bits(device, family):
    model = packed(family).to(device)
    assert try_fusing(model, on_cuda=True).called_layers == set()
    drafter = tm.Drafter(drafter_config("dflash", hidden_size=128, target_layer_ids=[0])).to(device, torch.bfloat16)
    calls = [(prompts_of(4, 30, 70), 5, drafter)]
    if device == "cuda":
        calls += [(prompts_of(4, 30, 70, 500), 40, None), (prompts_of(2100, 2100), 3, None)]
    for call in calls:
        stats = assert_follows_the_model(model, *call)
        assert (stats.path, stats.reason, stats.cuda_graph) == ("fused", None, device == "cuda")


@pytest.mark.skipif(not IS_AVAILABLE, reason="needs GCC 12 or later on Linux")
@pytest.mark.parametrize("family", ["llama4_text", "hunyuan_v1_moe", "mimo_v2_flash", "bailing_hybrid", "inkling_text"])
def test_through_the_emulated_kernels(family, monkeypatch):
    model = packed(family)
    drafter = None
    if family == "llama4_text":  # whose step then crosses into the next chunk
        drafter = tm.Drafter(drafter_config("dflash", hidden_size=128, target_layer_ids=[0])).bfloat16()
    prompts = prompts_of(30, 2)
    options = {"logprobs": 64, "stop_tokens": []}
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    with emulated():
        tokens, got = tm.generate(model, prompts, 4, drafter, **whole_blocks(drafter), **options)
    texts = [prompt + tokens[row, -4:-1].tolist() for row, prompt in enumerate(prompts)]
    _, want = tm.generate(model, texts, 1, **options)
    torch.testing.assert_close(got.top[:, 3], want.top[:, 0], atol=0.1, rtol=0)


@pytest.mark.parametrize("family", NEW_BLOCKS)
@torch.no_grad()
def test_a_pass_launches_only_what_is_listed(family):
    model = packed(family)
    fused = try_fusing(model, on_cuda=True)
    decoder = describe(model, Parts(torch.bfloat16, rotations=fused.rotations))
    tables = {state.window: torch.zeros(2, 16, dtype=torch.int32) for state in fused.states}
    cache = PagedCache(fused.states_for(5), dict.fromkeys(tables, 1), torch.bfloat16, model.device)
    ids = torch.ones(80, dtype=torch.int64)
    steps = passes.Steps(ids[:2], 5)
    chunks = passes.Chunks(ids[:70], ids[:70], bounds=torch.tensor([[1], [0], [70]]))
    runs = passes.runs_of(tables, steps, chunks)
    with standing_in("H100") as stand_in:
        listed = decoder.kernels(Build(torch.bfloat16, target_of(-1), fused.angles, (5,)))
        decoder.run(
            decoder.embed(ids), passes.Pass(cache, tables, torch.zeros(2, 80, fused.angles), steps, chunks, runs)
        )
    assert {launch.spec for launch in stand_in.take()} <= set(listed)


def test_llama4_with_an_image():
    model = tiny("llama4", **LLAMA4)
    vision = model.config.vision_config
    vision.update({"image_size": 8, "patch_size": 2, "intermediate_size": 128})
    model = type(model)(model.config).eval()
    model.config.image_token_id = 120
    inputs = {"input_ids": torch.tensor([[*range(3, 33), *[120] * 4, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    want = model.generate(**inputs, max_new_tokens=6, do_sample=False, disable_compile=True, eos_token_id=None)
    got, stats = tm.generate(model, inputs, 6, stop_tokens=[], return_stats=True)
    assert stats.path == "fused" and torch.equal(got, want)


def test_long_prompts_are_cut_at_llama4s_chunks(monkeypatch):
    """As on a GPU, where the long pieces go to PyTorch's kernels."""
    spans_of = passes.spans_of
    monkeypatch.setattr(passes, "spans_of", lambda chunks, q, takes_long: spans_of(chunks, q, True))
    monkeypatch.setattr(passes, "is_long", lambda requests, length: length >= 10)
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 110)
    model = tiny("llama4_text", **LLAMA4)
    prompts = prompts_of(64, 32, 3, 45, 250)
    assert_follows_the_model(model, [*prompts, prompts[0] + [5, 6]], 2, tolerance=1e-4)


def test_llama4_within_its_first_chunk_and_with_an_adapter():
    model = with_lora(packed("llama4_text", torch.float32, attention_chunk_size=8192, num_experts_per_tok=1))
    assert assert_follows_the_model(model, prompts_of(5, 40), 4, tolerance=1e-4).path == "fused"


@pytest.mark.parametrize(
    ("family", "name", "other"),
    [
        ("llama4_text", "_decoder.blocks.attend_in_segments", passes.Pass.attend),
        ("llama4_text", "_decoder.positions.QueryScale.apply", lambda *args: None),
        ("mistral4", "_decoder.positions.QueryScale.apply", lambda *args: None),
    ],
)
def test_the_trial_reaches_past_the_published_periods(family, name, other, monkeypatch):
    model = tiny(family)
    monkeypatch.setattr(f"torch_marlin.{name}", other)
    assert try_fusing(model, on_cuda=False).endswith("computes something else than ours on long texts")


def test_the_trial_notices_a_missing_bias_or_scale(monkeypatch):
    model = tiny("inkling_text", **INKLING)
    with pytest.raises(ValueError, match="cache_dtype: must be None for a model whose scores have a bias"):
        tm.generate(model, [[1, 2]], 2, cache_dtype="fp8")
    monkeypatch.setattr("torch_marlin._decoder.convolved.LogScale.factors", lambda *args: torch.ones(1, 1, 1))
    assert try_fusing(model, on_cuda=False).endswith("on long texts")
    monkeypatch.setattr("torch_marlin._cpu.attention._by_key", lambda bias, behind: behind.new_zeros(4, *behind.shape))
    assert try_fusing(model, on_cuda=False) == "layer 0 computes something else than ours"


def test_what_is_turned_down_by_name():
    models = {
        "its attention chunks of 40 tokens are not of whole pages": tiny("llama4_text", attention_chunk_size=40),
    }
    for reason, model in models.items():
        assert try_fusing(model, on_cuda=False) == reason
    half = tiny("bailing_hybrid").half()
    assert try_fusing(half, on_cuda=False) == "its bounded decay needs more range than float16 has"


def test_an_adapter_on_all_linear_layers_of_longcat():
    model = tm.quantize_model(tiny("longcat_flash", zero_expert_num=0), "int4", 32, progress=False)
    model = with_lora(model, target_modules="all-linear", target_parameters=None)
    assert_follows_the_model(model, prompts_of(5), 3, tolerance=1e-4)


class InTurn:
    """A second stream, as far as the arithmetic goes."""

    def __init__(self):
        self.uses = 0

    def both(self, aside, main):
        self.uses += 1
        second = main()
        return aside(), second


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "gemma4_text", "nemotron_h", "qwen3_5_moe_text"])
def test_branches_side_by_side_give_transformers_tokens(family, monkeypatch):
    model = floats(family)
    prompts = [list(range(3, 40))]  # so many that its projections part too
    want = theirs(model, prompts, 8)
    monkeypatch.setattr(Replays, "second_stream", stream := InTurn())
    assert ours(model, prompts, 8) == want
    assert stream.uses
