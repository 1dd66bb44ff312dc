"""Steps come to read a sketch of the LM head. No token changes."""

from types import SimpleNamespace

import pytest
import torch
from generating import PROMPTS, ours, packed
from test_blocks import in_16_bits
from test_scheduler import least_memory

import torch_marlin as tm
from torch_marlin._engine import screening
from torch_marlin._engine.runner import PagedRunner
from torch_marlin._generation.kept import kept_for
from torch_marlin._runtime import host

pytestmark = pytest.mark.skipif(
    host.instruction_set() == "portable" or host.find_compiler() is None, reason="needs a C++ compiler and AVX2"
)
SAMPLED = {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "seed": 1}


@pytest.fixture
def refined(monkeypatch):
    """Small heads are screened too, after three steps. Lists the top_k of each screened step that Python ran."""
    monkeypatch.setattr(screening, "LEAST_VALUES", 0)
    monkeypatch.setattr(screening, "STEPS_BEFORE_SKETCH", 3)
    seen = []
    op = tm.ops.screened_linear
    monkeypatch.setattr(tm.ops, "screened_linear", lambda *args, **more: seen.append(args[3]) or op(*args, **more))
    return seen


def screened(model, prompts=PROMPTS[:1], **options):
    return ours(model, prompts, 40, stop_tokens=[], **options)


def plain(model, prompts=PROMPTS[:1], **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "LEAST_VALUES", 1 << 62)
        return screened(model, prompts, **options)


def with_close_rows(model):
    """The sketch cannot tell most of them apart."""
    weight = model.get_output_embeddings().weight.data
    weight.copy_(weight[:8].repeat(len(weight) // 8, 1) * (1 + torch.randn_like(weight) / 100))
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gemma4_text"])
@pytest.mark.parametrize(
    ("options", "top_k"),
    [({}, 1), (SAMPLED, 64), ({"valid_vocab": 50}, 1), ({"drafter": "lookup", "draft_tokens": 1}, 1)],
    ids=["greedy", "sampled", "padded", "drafted"],
)
def test_the_same_tokens(refined, device, family, options, top_k):
    model = with_close_rows(in_16_bits(family, device))
    want = plain(model, **options)
    assert not refined
    assert screened(model, **options) == want
    assert set(refined) == {top_k}


def test_as_requests_leave(refined, device):
    model = with_close_rows(packed("qwen3_moe", device, torch.float32 if device == "cpu" else torch.float16))
    prompts = [PROMPTS[index % 3] + [index] for index in range(10)]
    counts = [40, 35, 30, 25, 20, 20, 15, 15, 5, 5]
    options = {"stop_tokens": [], "temperature": [0, 1] * 5, "top_k": 5, "seed": 0}
    got = ours(model, prompts, counts, **options)
    assert refined
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "LEAST_VALUES", 1 << 62)
        assert ours(model, prompts, counts, **options) == got


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 0},
        {"repetition_penalty": 1.3},
        {"presence_penalty": 1.0},
        {"temperature": 1.0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 1.0, "top_k": 65},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"streamer": SimpleNamespace(put=lambda _: None, end=lambda: None)},
    ],
    ids=lambda options: "-".join(options),
)
def test_calls_that_need_the_whole_head(refined, options):
    model = packed("qwen3_moe", "cpu")
    screened(model)
    refined.clear()
    tm.generate(model, PROMPTS[:1], 20, stop_tokens=[], **options)
    assert not refined


def test_a_write_to_the_head_is_noticed(refined, device, monkeypatch):
    made = []
    monkeypatch.setattr(screening, "sketch", lambda weight: made.append(weight) or tm.sketch(weight))
    model = packed("qwen3_moe", device)
    before = screened(model)
    assert screened(model) == before and len(made) == 1
    model.lm_head.weight.data.copy_(model.lm_head.weight.data.flip(0))
    assert screened(model) == plain(model) != before
    assert len(made) == 2
    tm.free_caches(model)
    assert kept_for(model).head_sketch.sketch is None


def test_the_head_is_checked_before_the_first_pass(refined, device, monkeypatch):
    model = packed("qwen3_moe", device)
    want = screened(model)
    events = []
    checksum = tm.ops.checksum
    launch = PagedRunner.launch
    monkeypatch.setattr(tm.ops, "checksum", lambda x: events.append("check") or checksum(x))
    monkeypatch.setattr(PagedRunner, "launch", lambda *args, **more: events.append("pass") or launch(*args, **more))
    assert screened(model) == want
    assert events[0] == "check" and events.count("check") == 1


def test_a_short_call_does_not_check_the_head(refined, monkeypatch):
    model = packed("qwen3_moe", "cpu")
    want = screened(model)[0]
    monkeypatch.setattr(tm.ops, "checksum", None)
    assert ours(model, PROMPTS[:1], 10, stop_tokens=[]) == [want[:-30]]


def test_the_sketch_gives_way_to_requests(refined, monkeypatch):
    model = packed("qwen3_moe", "cpu")
    monkeypatch.setattr(screening, "free_memory", lambda *_: model.lm_head.weight.nbytes)
    want = screened(model)
    assert not refined
    monkeypatch.setattr(screening, "free_memory", lambda *_: 1 << 30)
    assert screened(model) == want and refined

    room = least_memory(model, PROMPTS[:1], [5000], None)
    monkeypatch.setattr(screening, "free_memory", lambda *_: 0)
    monkeypatch.setattr("torch_marlin._generation.fused.free_memory", lambda *_: room)
    ours(model, PROMPTS[:1], 5000, stop_tokens=want[0][-1:])
    assert kept_for(model).head_sketch.sketch is None


def test_plain_generate_is_screened_too(refined, device):
    model = packed("qwen3_moe", device)
    ids = torch.tensor(PROMPTS[:1], device=device)
    tokens = model.generate(ids, max_new_tokens=40, do_sample=False, eos_token_id=None)
    assert refined and tokens.tolist() == plain(model)


def test_the_sketch_outlasts_a_workspace_that_is_made_anew_for_more_rows(refined, monkeypatch):
    monkeypatch.setattr(screening.KeptSketch, "nbytes", 1 << 28)  # as in a real model, more than a short call's pages
    model = packed("qwen3_moe", "cpu")
    screened(model)
    kept = kept_for(model)
    first, sketch = kept.workspace[0], kept.head_sketch.sketch
    ours(model, [[3 + row] for row in range(40)], 2)
    assert kept.workspace[0] is not first and kept.head_sketch.sketch is sketch is not None
