"""Long prompts and many lengths on a model's own code: its memory, its results, and how often it compiles."""

import functools

import pytest
import torch
import transformers
from families import published, tiny_family
from generating import PROMPTS, Oracle, ours, target, theirs
from memory import Allocations
from models import drafter_config
from turns import share

import torch_marlin as tm
from torch_marlin._engine.replay import Graphs
from torch_marlin._hf.own_code import masks, parts, session
from torch_marlin._hf.own_code.static import static_obstacle

GENERATING = [name for name, row in published().items() if isinstance(row, list) and row[-1] != "no decoder"]
# The family that has each of these language models.
WRAPPERS = {"glm5_next_text": "glm5_next", "hy_v4_vl_text": "hy_v4_vl", "mistral_large4_text": "mistral_large4"}
IN_PARTS = sorted(WRAPPERS.get(name, name) for name in parts._WITH_STATE | parts._WITH_INDEX)
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 200}
LONGROPE |= {"short_factor": [1.0] * 16, "long_factor": [8.0] * 16}


def tiny(family, device="cpu", **overrides):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    return tiny_family(family, max_position_embeddings=4096, **overrides).to(device)


def on_its_own_code(model):
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    return model


def take_index_on_static_cache(monkeypatch):
    """As on a GPU."""

    def obstacle(model):
        reason = static_obstacle(model)
        return None if reason == "its cache has an index" else reason

    monkeypatch.setattr("torch_marlin._generation.own_code.static_obstacle", obstacle)


def shorten_passes(monkeypatch):
    monkeypatch.setattr(parts, "_PASS_TOKENS", 256)
    monkeypatch.setattr(parts, "_PASS_TOKENS_WITH_STATE", 256)
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 256)


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 100, (length,), generator=generator).tolist() for length in lengths]


def assert_memory_follows_the_prompt(model):
    tm.generate(model, [[3]], 1)  # with the trial
    peaks = []
    for length in (510, 1022):
        tm.free_caches(model)
        with Allocations() as allocations:
            tm.generate(model, prompts_of(length, length - 200), 1)
        peaks.append(allocations.peak)
    assert peaks[1] < 2.1 * peaks[0]  # twice the prompt, and a cache that is rounded up
    # A tiny model's square can hide below its other tensors.
    assert [shape for shape in allocations.shapes if sum(size >= length for size in shape) > 1] == []


@pytest.mark.parametrize("family", share(GENERATING, 3))
def test_memory_grows_no_faster_than_the_prompt(family, monkeypatch):
    shorten_passes(monkeypatch)
    model = tiny(family)
    if tm.generate(model, [[3]], 1, return_stats=True)[1].path == "fused":
        assert_memory_follows_the_prompt(model)
    assert_memory_follows_the_prompt(on_its_own_code(model))


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "qwen4_exp_text"])
def test_memory_of_an_index_on_a_static_cache(family, monkeypatch):
    shorten_passes(monkeypatch)
    take_index_on_static_cache(monkeypatch)
    assert_memory_follows_the_prompt(on_its_own_code(tiny(family)))


def test_memory_past_the_length_of_a_scaled_rope(monkeypatch):
    shorten_passes(monkeypatch)
    assert_memory_follows_the_prompt(on_its_own_code(tiny("mixtral", rope_parameters=LONGROPE)))


def test_written_scores_shorten_the_parts(monkeypatch):
    monkeypatch.setattr(parts, "_PASS_SCORES", 4 * 100 * 1024)
    model = on_its_own_code(tiny("gpt_oss"))  # four heads, in eager attention
    with Allocations() as allocations:
        tm.generate(model, prompts_of(1000), 1)
    assert max(shape.numel() for shape in allocations.shapes if shape[-1:] == (1024,)) == 4 * 100 * 1024


def assert_short_passes_change_nothing(model, monkeypatch, *lengths):
    def run():
        tm.free_caches(model)
        return tm.generate(model, prompts_of(*lengths), 3, logprobs=8, stop_tokens=[])

    want_tokens, want = run()
    with monkeypatch.context() as patch:
        shorten_passes(patch)
        tokens, got = run()
    assert torch.equal(tokens, want_tokens)
    torch.testing.assert_close(got.top, want.top, atol=1e-4, rtol=0)  # float32 sums in another order


@pytest.mark.parametrize("family", [*IN_PARTS, "deepseek_v3", "gemma4_text", "jamba", "unlimited_ocr"])
def test_a_prompt_in_parts_or_blocks_gives_what_one_pass_does(family, device, monkeypatch):
    """Padding that ends within a part, and that fills two. The last part is one token."""
    model = on_its_own_code(tiny(family, device))
    assert_short_passes_change_nothing(model, monkeypatch, 257, 100, 1)
    if static_obstacle(model) == "its cache has an index":
        take_index_on_static_cache(monkeypatch)
        assert_short_passes_change_nothing(model, monkeypatch, 257, 100, 1)


@pytest.mark.parametrize("lengths", [(300,), (300, 150)])
@pytest.mark.parametrize("family", ["jamba", "mixtral"])
def test_one_pass_in_blocks(family, lengths, device, monkeypatch):
    overrides = {"rope_parameters": LONGROPE} if family == "mixtral" else {}
    assert_short_passes_change_nothing(on_its_own_code(tiny(family, device, **overrides)), monkeypatch, *lengths)


def test_a_window_that_only_the_cache_keeps_runs_in_one_pass():
    model = tiny("deepseek_v32")
    assert parts.can_run_in_parts(model, 300, has_only_keys=False)
    model.config.sliding_window = 8
    assert not parts.can_run_in_parts(model, 300, has_only_keys=False)


def test_a_model_may_use_a_mask_by_rows_as_a_plain_one(monkeypatch):
    padding = torch.arange(300) >= torch.tensor([[0], [40]])
    want = masks.sdpa_mask(2, 300, 300, attention_mask=padding)
    shorten_passes(monkeypatch)
    got = masks.sdpa_mask(2, 300, 300, attention_mask=padding)
    assert isinstance(got, masks.MaskByRows) and not isinstance(want, masks.MaskByRows)
    assert torch.equal(~got[:, :, 5:], ~want[:, :, 5:])
    assert torch.equal(torch.cat([got, got]), torch.cat([want, want]))


class PretendedGraphs(Graphs):
    """Lets a session on the CPU take the course that it takes on a GPU."""

    def __init__(self):
        self._graphs = {}
        self._failures = {}

    def run(self, key, work, **options):
        self._graphs.setdefault(key, work)()

    def replace(self, key, compiled):
        compiled()
        self._graphs[key] = compiled


def as_on_a_gpu(model, monkeypatch, backend="eager"):
    """There a model in float32 runs its own code anyway, and Inductor compiles it."""
    if model.device.type == "cpu":
        monkeypatch.setattr(session, "Replays", PretendedGraphs)
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
        take_index_on_static_cache(monkeypatch)
        on_its_own_code(model)
    model.set_experts_implementation("batched_mm")
    return model


def builds_of(model, prompts, *args, **options):
    """The graphs that one call compiles. Its tokens must be those of the step that is not compiled."""
    want = ours(model, prompts, 5, *args, stop_tokens=[], **options)
    torch._dynamo.utils.counters.clear()
    assert ours(model, prompts, 5, *args, stop_tokens=[], compile=True, **options) == want
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("family", ["deepseek_v32", "gemma4_text", "nemotron_h", "qwen3_next"])
def test_one_build_serves_all_lengths_batches_and_samplers(family, device, monkeypatch):
    model = as_on_a_gpu(tiny(family, device), monkeypatch)
    if static_obstacle(model) not in (None, "its cache has an index"):
        pytest.skip(f"transformers {transformers.__version__} has no static cache for it")
    assert builds_of(model, prompts_of(5, 3)) == 1
    assert builds_of(model, prompts_of(300, 3)) == 0
    assert builds_of(model, prompts_of(600, 3, 8, 2, 1), temperature=1.0, top_k=5, seed=0) == 0


def test_a_single_request_has_a_build_of_its_own(device, monkeypatch):
    model = as_on_a_gpu(tiny("deepseek_v3", device, num_hidden_layers=1), monkeypatch)
    calls = [(5,), (300,), (5, 3), (600,), (300, 1, 2)]
    assert [builds_of(model, prompts_of(*lengths)) for lengths in calls] == [1, 0, 1, 0, 0]


@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_one_build_serves_all_lengths_with_a_drafter(kind, device, monkeypatch):
    model = target("deepseek_v3", device, num_hidden_layers=1, first_k_dense_replace=0, max_position_embeddings=1024)
    model = as_on_a_gpu(model, monkeypatch, "aot_eager")
    drafter = tm.Drafter(drafter_config(kind, num_hidden_layers=1, target_layer_ids=[-1, 0])).to(device)
    assert [builds_of(model, prompts, drafter) for prompts in (PROMPTS, prompts_of(300, 2))] == [1, 0]


def test_the_step_stays_right_as_drafts_are_taken_back(monkeypatch):
    model = tiny("lfm2_moe")
    want = theirs(model, PROMPTS, 12, eos_token_id=None)
    drafter = Oracle(drafter_config("dflash", hidden_size=128, target_layer_ids=[0]), want, every=3)
    model = as_on_a_gpu(model, monkeypatch, "aot_eager")
    assert ours(model, PROMPTS, 12, drafter, stop_tokens=[], compile=True) == want


def test_a_step_that_does_not_compile_is_tried_once(monkeypatch):
    tries = []

    def refuse(graph, inputs):
        tries.append(graph)
        raise RuntimeError("no compiler")

    model = as_on_a_gpu(target("deepseek_v3", "cpu", max_position_embeddings=1024), monkeypatch, refuse)
    for prompts in (PROMPTS, prompts_of(300, 2)):
        assert ours(model, prompts, 4, compile=True) == theirs(model, prompts, 4)
    assert len(tries) == 1
