"""The fused step under transformers' own `generate`."""

import pytest
import torch
import transformers
from generating import packed, target
from reference import error

from torch_marlin._generation import in_transformers

STATIC = {"cache_implementation": "static"}


@pytest.fixture
def steps(monkeypatch):
    """Counts the fused steps. What transformers would compile runs as it is, on the CPU too."""
    taken, run = [], in_transformers._Step.run

    def is_static(self, inputs, config):
        return any(isinstance(each, transformers.StaticCache) for each in inputs.values())

    in_transformers.route_steps()
    monkeypatch.setattr(transformers.GenerationMixin, "_valid_auto_compile_criteria", is_static)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(in_transformers._Step, "run", lambda *args: (taken.append(1), run(*args)))
    return taken


@pytest.fixture
def growing_steps(monkeypatch):
    """The step that ran each token on a dynamic cache."""
    taken, run = [], in_transformers._GrowingStep.run
    monkeypatch.setattr(in_transformers._GrowingStep, "run", lambda *args: (taken.append(args[0]), run(*args))[1])
    return taken


def assert_follows_the_model(model, ids, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(input_ids=ids, attention_mask=mask, do_sample=False, pad_token_id=0, **options)
    for row, text in enumerate(result.sequences):
        with torch.no_grad():
            want = model(input_ids=text[None, int((mask[row] == 0).sum()) : -1], use_cache=False).logits[0, -6:]
        assert error(torch.stack(result.logits)[:, row], want) < 0.03
    return result


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "glm4_moe"])
def test_calls_follow_the_model_as_it_changes(device, steps, family):
    model, results = packed(family, device, head_dim=64), []
    for batch, length in ((2, 5), (2, 5), (2, 3), (1, 40)):
        ids = torch.randint(1, 100, (batch, length), device=device)
        results.append(assert_follows_the_model(model, ids, **STATIC))  # so the next cache lies elsewhere
    model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)
    with torch.inference_mode():
        assert_follows_the_model(model, ids, **STATIC)
    assert len(steps) == 5 * 5


def test_the_callers_cache_goes_on(device, steps):
    model, name = packed("qwen3_moe", device), "past_key_values"
    cache = transformers.StaticCache(model.config, max_cache_len=40)
    ids = torch.randint(1, 100, (1, 5), device=device)
    for _ in range(2):
        ids = assert_follows_the_model(model, ids, **{name: cache}).sequences
        assert [int(layer.get_seq_length()) for layer in cache.layers] == [ids.shape[1] - 1] * len(cache.layers)
        ids = torch.cat((ids, ids[:, :2]), 1)
    assert len(steps) == 10


@pytest.mark.parametrize("case", ["padding", "window", "hook", "hidden states", "compile_config"])
def test_what_is_left_to_transformers(device, steps, case):
    model = packed("gpt_oss" if case == "window" else "qwen3_moe", device)
    ids = torch.randint(1, 100, (2, 5), device=device)
    mask, options = torch.ones_like(ids), dict(STATIC)
    if case == "padding":
        mask[0, :2] = 0
    elif case == "hook":
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, y: 2 * y)
    elif case == "hidden states":
        options["output_hidden_states"] = True
    elif case == "compile_config":
        options["compile_config"] = transformers.CompileConfig()
    assert_follows_the_model(model, ids, mask, **options)
    assert not steps


def test_beam_search(steps):
    model, ids = packed("qwen3_moe", "cpu", torch.float32), torch.tensor([[5, 6, 7]])
    want, got = (model.generate(ids, max_new_tokens=6, num_beams=3, **options) for options in ({}, STATIC))
    assert torch.equal(got, want)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "glm4_moe", "olmoe", "granitemoe"])
def test_the_cpu_takes_it_on_the_usual_cache(growing_steps, family):
    model = packed(family, "cpu", torch.float32)
    for batch, length in ((2, 5), (1, 1), (1, 253)):  # the last outgrows its room
        ids = torch.randint(1, 100, (batch, length))
        got, want = (assert_follows_the_model(model, ids, disable_compile=each) for each in (False, True))
        assert torch.equal(got.sequences, want.sequences)
        for mine, theirs in zip(got.past_key_values.layers, want.past_key_values.layers, strict=True):
            torch.testing.assert_close((mine.keys, mine.values), (theirs.keys, theirs.values), atol=1e-4, rtol=1e-4)
    assert len(growing_steps) == 3 * 5 and len(set(growing_steps)) == 4


def test_a_dynamic_cache_is_cropped_and_goes_on_after_the_model_changed(growing_steps):
    model, ids = packed("qwen3_moe", "cpu"), torch.randint(1, 100, (1, 5))
    cache = transformers.DynamicCache(config=model.config)
    ids = assert_follows_the_model(model, ids, past_key_values=cache).sequences
    cache.crop(-2)
    model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)
    with torch.inference_mode():
        assert_follows_the_model(model, ids[:, :-2], past_key_values=cache)
    assert cache.get_seq_length() == ids.shape[1] + 3 and len(growing_steps) == 10


@pytest.mark.parametrize("case", ["padding", "window", "hook", "hidden states", "no cache", "floats"])
def test_what_is_left_to_transformers_on_the_cpu(growing_steps, case):
    model = packed("gpt_oss" if case == "window" else "qwen3_moe", "cpu", torch.float32)
    ids = torch.randint(1, 100, (2, 5))
    mask, options = (
        torch.ones_like(ids),
        {"output_hidden_states": case == "hidden states", "use_cache": case != "no cache"},
    )
    if case == "padding":
        mask[0, :2] = 0
    elif case == "hook":
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, y: 2 * y)
    elif case == "floats":
        model = transformers.AutoModelForCausalLM.from_config(target("qwen3_moe", "cpu").config).eval()
    assert_follows_the_model(model, ids, mask, **options)
    assert not growing_steps


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 3}])
def test_other_ways_to_decode_on_the_cpu(options):
    model, ids = packed("qwen3_moe", "cpu", torch.float32), torch.tensor([[5, 6, 7, 5, 6, 9, 5]])
    got, want = (model.generate(ids, max_new_tokens=12, disable_compile=each, **options) for each in (False, True))
    assert torch.equal(got, want)
