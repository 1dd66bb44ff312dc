"""The fused step under transformers' own `generate`."""

import pytest
import torch
import transformers
from generating import packed
from reference import error

from torch_marlin._generation import in_transformers

STATIC = {"cache_implementation": "static"}


@pytest.fixture
def steps(monkeypatch):
    """Counts the fused steps. What transformers would compile runs as it is, on the CPU too."""
    taken, run = [], in_transformers._Step.run

    def is_static(self, inputs, config):
        return any(isinstance(each, transformers.StaticCache) for each in inputs.values())

    monkeypatch.setattr(transformers.GenerationMixin, "_valid_auto_compile_criteria", is_static)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(in_transformers._Step, "run", lambda *args: (taken.append(1), run(*args)))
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
