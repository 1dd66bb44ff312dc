"""Every kind of drafter under the scheduler, and those that are refused."""

from unittest import mock

import pytest
import torch
import transformers
from encoders import GPTQ, gptq
from families import tiny_family
from generating import assert_follows_the_model, on_own_code, ours, ours_with_stats, theirs
from models import drafter_config, tiny_model
from test_blocks import floats, in_16_bits
from test_drafter import write
from test_drafter_kinds import PROMPTS, assistant_for, eagle, write_with_mtp
from test_scheduler import least_memory, load

import torch_marlin as tm
from torch_marlin.__main__ import main
from torch_marlin._commands import build
from torch_marlin._engine.scheduler import Scheduler
from torch_marlin._generation.kept import kept_for


def pair(kind, folder, device="cpu"):
    """A model in floats, or in 16 bits on a device, and its drafter."""
    family = {"assistant": "gemma4_text", "eagle": "glm4_moe_lite"}.get(kind, "qwen3_5_moe_text")
    model = floats(family) if device is None else in_16_bits(family, "cpu")
    if kind == "mtp":
        write_with_mtp(folder, family, model=model if device is None else model.dequantize())
        packing = {"format": "int4", "group_size": 32, "torch_marlin_merged": None} if device else {}
        model = tm.from_pretrained(folder, progress=False, **packing)
    drafter = {
        "model": lambda: floats("qwen3_next", head_dim=64),
        "assistant": lambda: assistant_for(model),
        "eagle": lambda: eagle(hidden_size=128, draft_vocab_size=40, eagle_aux_hidden_state_layer_ids=[0, 1]),
        "dspark": lambda: tm.Drafter(
            drafter_config("dspark", hidden_size=128, target_layer_ids=[0], enable_confidence_head=True)
        ),
    }.get(kind, lambda: kind)()
    if device is None:
        return model, drafter
    return model.to(device), drafter if isinstance(drafter, str) else drafter.to(device, torch.bfloat16)


KINDS = ["lookup", "mtp", "model", "assistant", "eagle", "dspark"]


@pytest.mark.parametrize("kind", KINDS)
def test_any_limits_give_the_models_tokens(kind, tmp_path, monkeypatch):
    model, drafter = pair(kind, tmp_path, None)
    prompts, counts = load(6)
    want = ours(model, prompts, counts)
    monkeypatch.setattr("torch_marlin._generation.fused._MIXED_TOKENS", 24)
    least = least_memory(model, prompts, counts, drafter)
    for options in ({"draft_tokens": 2}, {"max_concurrent": 3}, {"cache_memory": 1.5 * least}):
        got, stats = ours_with_stats(model, prompts, counts, drafter, **{"draft_tokens": None} | options)
        assert got == want and stats.path == "fused"


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_that_is_computed_again_keeps_its_draws(kind, tmp_path, monkeypatch):
    model, drafter = pair(kind, tmp_path, None)
    prompts = [[0, 1, 2] * 8, [2, 1] * 14]
    options = {"draft_tokens": 3, "temperature": 1.0, "seed": [1, 2], "valid_vocab": 3, "frequency_penalty": 0.1}
    want = ours(model, prompts, 50, drafter, **options)
    # Each request ends with three pages.
    monkeypatch.setattr("torch_marlin._generation.fused.fitted_pages", lambda wanted, *_: dict.fromkeys(wanted, 4))
    with mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt:
        assert ours(model, prompts, 50, drafter, **options) == want
    assert 1 <= preempt.call_count <= 2


@pytest.mark.parametrize("kind", KINDS)
def test_in_16_bits(kind, device, tmp_path):
    model, drafter = pair(kind, tmp_path, device)
    for draft_tokens in (3, None):
        stats = assert_follows_the_model(model, PROMPTS, 12, drafter, draft_tokens=draft_tokens)
        assert stats.path == "fused" and stats.cuda_graph == (device == "cuda")


@pytest.mark.parametrize("kind", ["mtp", "stored mtp", "model", "assistant", "eagle", "dspark"])
def test_build_finds_a_drafters_kernels_without_weights(kind, tmp_path, monkeypatch):
    folder = tmp_path / "drafter"
    folder.mkdir()
    model = floats("gemma4_text" if kind == "assistant" else "glm4_moe", head_dim=64)
    options = ["--drafter", "mtp" if "mtp" in kind else str(folder), "--arch", "9.0a", "--output", str(tmp_path)]
    if kind == "stored mtp":
        write_with_mtp(tmp_path, "glm4_moe", gptq(), GPTQ, model)
    else:
        options += ["--format", "int4", "--group-size", "32"]
        model.bfloat16().save_pretrained(tmp_path)
    if kind == "mtp":
        write_with_mtp(tmp_path, "glm4_moe", model=model)
    elif kind in ("model", "assistant"):
        (model if kind == "model" else assistant_for(model)).save_pretrained(folder)
    elif kind in ("eagle", "dspark"):
        drafter = pair(kind, None, None)[1]
        write(folder, drafter._source, drafter.state_dict())
    built = []
    monkeypatch.setattr(build.prebuilt, "write", lambda needed, *_: built.append(set(needed)))
    main(["build", str(tmp_path), *options])
    monkeypatch.setattr(build, "from_pretrained", lambda name, _, **options: tm.from_pretrained(name, **options))
    main(["build", str(tmp_path), *options])
    on_meta, with_weights = built
    assert on_meta == with_weights


def test_a_model_drafts_for_itself_without_a_miss(monkeypatch):
    """Through rows that move, prompts in chunks beside steps, shared starts and a conversation's next turn."""
    model = floats("qwen3_5_moe_text")
    prompts, counts = load(6)
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 24)
    for _ in range(2):
        texts, stats = ours_with_stats(
            model, prompts, counts, model, draft_tokens=3, max_concurrent=3, reuse_cache=True
        )
        assert stats.acceptance_length == 4
        prompts = [[*text, 5] for text in texts]
    assert stats.reused_tokens


def test_a_large_head_is_copied_into_4_bits(monkeypatch):
    monkeypatch.setattr("torch_marlin._hf.drafter.pairing._LEAST_PACKED_VALUES", 1)
    model = floats("qwen3_moe", vocab_size=131)
    got, stats = ours_with_stats(model, PROMPTS, 30, model, draft_tokens=1)
    assert got == theirs(model, PROMPTS, 30) and stats.acceptance_length > 1.5
    assert kept_for(model).drafter_store.once("head", None).weight.format == "int4"


@pytest.mark.parametrize(
    ("drafter", "options", "message"),
    [
        (lambda: "mtp", {}, "drafter: 'mtp' needs a multi-token-prediction layer, got a model without one"),
        (lambda: "eagle", {}, r"drafter: must be one of \['lookup', 'mtp'\].* got 'eagle'. load_drafter"),
        (lambda: None, {"draft_tokens": 3}, "draft_tokens: needs a drafter, got 3"),
        (lambda: "lookup", {"draft_tokens": 32}, r"draft_tokens: must be None or in 0..31, got 32"),
        (lambda: tm.Drafter(drafter_config("dflash")), {"draft_tokens": 4}, "at most the drafter's 3, got 4"),
        (lambda: tiny_model("mixtral", vocab_size=200), {}, "must have the target's tokenizer.* got 200"),
        (lambda: tiny_model("mixtral").bfloat16(), {}, "drafter: must be .* like the target"),
        (lambda: on_own_code(tiny_model("mixtral")), {}, "drafter: must be a model for the fused path"),
        (lambda: assistant_for(tiny_family("gemma4_text")), {}, "assistant needs a Gemma-4, got mixtral"),
        (eagle, {}, r"eagle_aux_hidden_state_layer_ids must rise strictly.* got \[2, 1, 0\]"),
        (lambda: eagle(target_hidden_size=64), {}, "target_hidden_size must be the target's 192, got 64"),
    ],
)
def test_refusals(drafter, options, message):
    with pytest.raises(ValueError, match=message):
        tm.generate(tiny_model("mixtral"), [[1]], 2, drafter(), **options)


def test_a_reduced_vocabulary_must_name_each_token_once():
    drafter = eagle(draft_vocab_size=40, eagle_aux_hidden_state_layer_ids=[0, 1])
    drafter.d2t[1] = drafter.d2t[0] - 1
    with pytest.raises(ValueError, match="d2t must lead to 40 tokens, got 39"):
        tm.generate(tiny_model("mixtral"), [[1]], 2, drafter)


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_exp_text"])
def test_a_block_drafter_is_refused_several_residual_streams(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    model = tiny_family(family)
    drafter = tm.Drafter(drafter_config("dflash", hidden_size=model.config.hidden_size, target_layer_ids=[0]))
    with pytest.raises(ValueError, match="drafter: needs one residual stream"):
        tm.generate(model, [[1, 2]], 2, drafter)
