"""transformers' `generate` hands its drafters to the engine."""

import pytest
import torch
from models import drafter_config, tiny_model
from test_blocks import floats
from test_drafter_kinds import PROMPTS, eagle, write_with_mtp
from test_drafting import pair

import torch_marlin as tm
from torch_marlin._generation.kept import kept_for


@pytest.mark.parametrize("asked", ["use_mtp", "prompt_lookup_num_tokens", "assistant_model"])
def test_transformers_generate_hands_its_drafters_over(asked, tmp_path, monkeypatch):
    write_with_mtp(tmp_path, "qwen3_5_moe_text")
    model = tm.from_pretrained(tmp_path, format="int8", progress=False)
    drafter = {asked: {"use_mtp": True, "prompt_lookup_num_tokens": 4, "assistant_model": floats("mixtral")}[asked]}
    ids = torch.tensor(PROMPTS[:1])
    options = {"max_new_tokens": 9, "repetition_penalty": 1.3}
    want = model.generate(ids, **options)
    monkeypatch.setattr(type(model), "_get_candidate_generator", None)
    assert torch.equal(model.generate(ids, **options, **drafter), want)
    assert torch.equal(model.generate(ids, do_sample=True, top_k=1, temperature=0.7, **options, **drafter), want)
    assert kept_for(model).drafter_store is not None


@pytest.mark.parametrize("kind", ["assistant", "eagle", "dspark", "padded"])
def test_transformers_generate_takes_assistants_that_its_own_loop_lacks(kind, tmp_path):
    model, drafter = pair(kind, tmp_path, None)
    if kind == "padded":
        drafter = floats("mixtral", vocab_size=132)
    tm.quantize_model(model, "int8", progress=False)
    ids = torch.tensor(PROMPTS[:1])
    want = model.generate(ids, max_new_tokens=5)
    assert torch.equal(model.generate(ids, max_new_tokens=5, assistant_model=drafter), want)
    assert kept_for(model).drafter_store is not None


@pytest.mark.parametrize(
    ("drafter", "options", "message"),
    [
        (lambda: tm.Drafter(drafter_config("dflash")), {"no_repeat_ngram_size": 2}, "assistant_model: Drafter needs"),
        (lambda: tm.Drafter(drafter_config("dflash")), {"num_beams": 2}, "assistant_model: Drafter needs"),
        (lambda: eagle(target_hidden_size=64), {}, "target_hidden_size must be the target's 192, got 64"),
        (lambda: tiny_model("mixtral", vocab_size=200), {}, "have different tokenizers"),
    ],
)
def test_transformers_generate_refuses_an_assistant_by_name(drafter, options, message):
    model = tm.quantize_model(tiny_model("mixtral"), "int8", 32, progress=False)
    with pytest.raises(ValueError, match=message):
        model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=2, assistant_model=drafter(), **options)
