"""transformers' own `generate` hands a whole call to the engine, or none of it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from generating import PROMPTS, packed, with_lora
from test_generate_options import letters

from torch_marlin._generation import handover, head_start

IDS = torch.tensor([[0, 0, 5, 6, 7], [9, 8, 7, 6, 5], [0, 0, 0, 0, 3]])


@pytest.fixture
def handed(monkeypatch):
    calls, run = [], handover.run_fused
    for module in (handover, head_start):
        monkeypatch.setattr(module, "run_fused", lambda *args: calls.append(run(*args)) or calls[-1])
    return calls


def call(model, ids=IDS, **options):
    torch.manual_seed(0)
    options = {"attention_mask": (ids != 0).long().to(model.device), "max_new_tokens": 12} | options
    return model.generate(input_ids=ids.to(model.device), **options)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"eos_token_id": list(range(1, 30))},
        {"max_new_tokens": None, "max_length": 9},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 0, "eos_token_id": list(range(1, 30)), "min_new_tokens": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[4]], "eos_token_id": 9},
    ],
    ids=lambda options: " ".join(options),
)
def test_it_gives_what_transformers_gives(handed, family, options):
    model = packed(family, "cpu", torch.float32, num_hidden_layers=2)
    got, draws_next = call(model, **options), torch.rand(1)
    assert len(handed) == 1
    assert torch.equal(got, call(model, **options, disable_compile=True)) and torch.equal(torch.rand(1), draws_next)
    assert len(handed) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 3, "eos_token_id": list(range(1, 9))}], ids=["greedy", "sampled"]
)
@torch.no_grad()
def test_on_a_gpu_it_replays_graphs(handed, options):
    model = packed("qwen3_moe", "cuda")
    first, again = (call(model, **options) for _ in range(2))
    assert torch.equal(first, again) and all(outcome.cuda_graph for outcome in handed) and len(handed) == 2
    for row, text in zip(IDS, first, strict=True):
        logits = model(input_ids=text[None, int((row == 0).sum()) : -1]).logits[0, 4 - text.shape[0] + 1 :].float()
        new = text[5:]
        is_real = torch.cat((new[:1] >= 0, new[:-1] >= 9)).cumprod(0).bool() | (not options)
        kth = logits.topk(options.get("top_k", 1)).values[:, -1]
        assert (logits.gather(1, new[:, None])[:, 0] > kth - 0.05)[is_real].all()


def test_stop_strings_and_a_streamer(device, handed):
    model, tokenizer = packed("qwen3_moe", device, torch.float32 if device == "cpu" else torch.bfloat16), letters()
    options = {"repetition_penalty": 2.0, "eos_token_id": 127, "tokenizer": tokenizer}
    free = call(model, **options)
    strings = [tokenizer.decode(free[0, 7:9]), tokenizer.decode(free[1, 12:14]), tokenizer.decode(free[2, 9:11])]
    got = call(model, stop_strings=strings, **options)
    assert got.shape[1] < free.shape[1] and torch.equal(got[1], free[1, : got.shape[1]]) and not got[0, 9:].any()
    if device == "cpu":
        assert torch.equal(got, call(model, stop_strings=strings, disable_compile=True, **options))
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    got = call(model, IDS[1:2], stop_strings=strings[1:2], tokenizer=tokenizer, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(got[0, 5:]) and len(handed) == 3


def test_an_adapter_in_training_mode(handed):
    model = with_lora(packed("qwen3_moe", "cpu", torch.float32)).train()
    assert torch.equal(call(model), call(model, disable_compile=True)) and len(handed) == 1 and model.training


class Streamer(transformers.generation.BaseStreamer):
    def put(self, value=None):
        pass

    end = put


LEFT_TO_TRANSFORMERS = {
    "a processor": lambda model: {"logits_processor": [lambda ids, scores: scores.roll(1, 1)]},
    "a criterion": lambda model: {"stopping_criteria": [lambda ids, scores: ids[:, -1] > 90], "eos_token_id": 1},
    "a streamer": lambda model: {"streamer": Streamer()},
    "allowed tokens": lambda model: {"prefix_allowed_tokens_fn": lambda row, ids: [row + 1]},
    "right padding": lambda model: {"ids": IDS.flip(1)},
    "positions": lambda model: {"position_ids": 3 * torch.arange(5).expand(3, -1)},
    "beams": lambda model: {"num_beams": 2},
    "a cache": lambda model: {"past_key_values": transformers.DynamicCache(config=model.config)},
    "a hook": lambda model: {"use_cache": bool(model.lm_head.register_forward_hook(lambda *args: -args[2]))},
    "dropout": lambda model: {
        "use_cache": not vars(model.train().model.layers[0].self_attn).update(attention_dropout=0.5)
    },
}


@pytest.mark.parametrize("case", LEFT_TO_TRANSFORMERS)
def test_what_is_left_to_transformers(handed, case):
    model = packed("qwen3_moe", "cpu", torch.float32, num_hidden_layers=1)
    got = call(model, **LEFT_TO_TRANSFORMERS[case](model))
    assert not handed and got.shape[0] == 3


def test_a_dictionary_of_outputs_is_left_to_transformers(handed):
    result = call(packed("qwen3_moe", "cpu", num_hidden_layers=1), return_dict_in_generate=True, output_scores=True)
    assert not handed and len(result.scores) == 12


def test_no_class_of_transformers_changes():
    code = """
import sys, transformers, torch, torch_marlin as tm
classes = (transformers.PreTrainedModel, transformers.GenerationMixin, transformers.Qwen3MoeForCausalLM)
def methods():
    return [{name: value for name, value in vars(each).items() if callable(value)} for each in classes]
before = methods()
tm.from_pretrained(sys.argv[1], progress=False).generate(torch.tensor([[1]]), max_new_tokens=2)
assert methods() == before
"""
    folder = Path(__file__).parent / "data/checkpoints/qwen3moe-gptq-int4"
    subprocess.run([sys.executable, "-c", code, folder], check=True, cwd=Path(__file__).parents[1])


def test_a_changed_config_counts_in_the_next_call():
    model, ids = packed("qwen3_moe", "cpu"), torch.tensor(PROMPTS[:1])
    first = model.generate(ids, max_new_tokens=3)[0, -3:].tolist()
    model.generation_config.suppress_tokens = []
    assert model.generate(ids, max_new_tokens=3)[0, -3:].tolist() == first
    model.generation_config.suppress_tokens.append(first[0])
    assert first[0] not in model.generate(ids, max_new_tokens=3)[0, -3:]
    assert model.generate(ids[:, :2], max_new_tokens=3).shape == (1, 5)
    model.config.temperature = 0.5
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        model.generate(ids, max_new_tokens=3)
