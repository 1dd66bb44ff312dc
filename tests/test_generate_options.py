"""What `generate` takes and gives besides greedy tokens."""

import numpy as np
import pytest
import torch
from generating import PROMPTS, Oracle, assert_follows_the_model, ours, packed, target, theirs
from models import drafter_config, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BatchEncoding, GenerationConfig, PreTrainedTokenizerFast
from transformers.generation import logits_process

import torch_marlin as tm


@pytest.fixture
def model(device):
    return target("qwen3_moe", device, num_hidden_layers=2)


def letters():
    """Each token is two letters, so a stop string can begin and end inside one."""
    pairs = [first + second for first in "abcdefgh" for second in "ijklmnopqrstuvwx"]
    pairs[0] = "abcdef"  # which transformers' stop strings put before each token to read it
    tokenizer = Tokenizer(models.WordLevel({pair: index for index, pair in enumerate(pairs)}, unk_token="aj"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def test_repetition_penalty(model, device):
    want = theirs(model, PROMPTS, 20, repetition_penalty=1.5)
    assert ours(model, PROMPTS, 20, repetition_penalty=1.5) == want != theirs(model, PROMPTS, 20)
    drafter = Oracle(drafter_config("dflash", target_layer_ids=[0]), want, every=7).to(device)
    assert ours(model, PROMPTS, 20, drafter, repetition_penalty=1.5) == want


@pytest.mark.parametrize(("presence", "frequency"), [(0.4, 0.0), (0.0, 0.1), (-0.5, 0.3)])
def test_presence_and_frequency_penalties(model, device, presence, frequency):
    def penalize(ids, scores):
        counts = ids[0, len(PROMPTS[0]) :].bincount(minlength=128)
        return scores - presence * (counts > 0) - frequency * counts

    want = theirs(model, PROMPTS[:1], 30, logits_processor=[penalize])
    drafter = Oracle(drafter_config("dflash", target_layer_ids=[0]), want, every=9).to(device)
    for helper in (None, drafter):
        assert ours(model, PROMPTS[:1], 30, helper, presence_penalty=presence, frequency_penalty=frequency) == want
    assert want != theirs(model, PROMPTS[:1], 30)


@torch.no_grad()
@pytest.mark.parametrize(
    "options", [{"min_p": 0.3}, {"top_k": 100, "top_p": 0.5}, {"top_k": 9, "top_p": 0.8, "min_p": 0.2}, {"top_k": 0}]
)
def test_filters_are_those_of_transformers(device, options):
    model = target("mixtral", device, hidden_size=16, intermediate_size=16, num_hidden_layers=1, initializer_range=0.2)
    ids, kinds = torch.tensor([[5]], device=device), {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = model(ids).logits[:, -1] / 0.5
    for name, kind in kinds.items():
        if options.get(name):
            scores = getattr(logits_process, f"{kind}LogitsWarper")(options[name])(ids, scores)
    want = scores.softmax(-1)[0]
    got = tm.generate(model, [[5]] * 3000, 1, temperature=0.5, seed=0, **options)[:, 1].bincount(minlength=128) / 3000
    assert ((got - want).abs() <= 5 * (want * (1 - want) / 3000).sqrt() + (want > 0) / 3000).all()


def test_options_for_each_request(model):
    each = {
        "temperature": [0.0, 1.0, 0.7],
        "top_k": [None, 5, 100],
        "top_p": [1.0, 0.9, 0.8],
        "repetition_penalty": [1.3, 1.0, 1.1],
        "seed": [1, 2, 3],
        "stop_tokens": [[], [9, 10], [4]],
    }
    counts = [4, 0, 11]
    for _ in range(2):
        alone = [
            ours(model, [PROMPTS[row]], counts[row], **{name: values[row] for name, values in each.items()})[0]
            for row in range(3)
        ]
        assert ours(model, PROMPTS, counts, **each) == alone
        counts = [9, 12, 1]


@pytest.mark.parametrize("speculative", [False, True])
def test_stop_strings(model, device, speculative):
    tokenizer, free = letters(), theirs(model, PROMPTS, 30, repetition_penalty=2.0)
    texts = [tokenizer.decode(row) for row in free]
    # Within the new text; begun in the prompt; and one that the prompt holds.
    strings = [[texts[0][2 * 7 + 21 : 2 * 7 + 25]], [texts[1][1:3], "zz"], [texts[2][1:5]]]
    drafter = Oracle(drafter_config("dflash", target_layer_ids=[0]), free).to(device) if speculative else None
    got = ours(model, PROMPTS, 30, drafter, stop_strings=strings, tokenizer=tokenizer, repetition_penalty=2.0)
    assert got == [free[0][: 7 + 13], free[1][:2], free[2]]


@torch.no_grad()
def test_logprobs(model, device):
    options = {"temperature": 2.0, "top_k": 5, "seed": 0, "repetition_penalty": 1.5, "logprobs": 3, "compile": False}
    drafter = tm.Drafter(drafter_config("dspark", target_layer_ids=[0])).to(device)
    for helper in (None, drafter):
        tokens, logprobs = tm.generate(model, [[5, 6], [7, 8]], [6, 4], helper, **options)
        want = model(tokens[:, :-1]).logits[:, 1:].log_softmax(-1)
        chosen, (top, ids) = want.gather(2, tokens[:, 2:, None])[..., 0], want.topk(3)
        chosen[1, 4:], top[1, 4:], ids[1, 4:] = 0, 0, 0
        torch.testing.assert_close(tuple(logprobs), (chosen, top, ids), atol=1e-4, rtol=1e-4)


def test_generation_config_is_opt_in():
    model = target("mixtral", "cpu")
    greedy, settings = ours(model, PROMPTS, 9), {"temperature": 3.0, "top_k": 7, "repetition_penalty": 1.2}
    model.generation_config.update(do_sample=True, **settings)
    assert ours(model, PROMPTS, 9) == greedy
    opted = {"use_generation_config": True, "seed": 0}
    assert ours(model, PROMPTS, 9, **opted) == ours(model, PROMPTS, 9, seed=0, **settings) != greedy
    assert ours(model, PROMPTS, 9, temperature=0.0, repetition_penalty=1.0, **opted) == greedy


@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": list(range(0, 128, 2))},
        {"no_repeat_ngram_size": 1},
        {"min_new_tokens": 4, "eos_token_id": [*range(99)]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_generation_configs_rules_are_applied(settings):
    model, ids = target("mixtral", "cpu"), torch.tensor([[5, 6, 7], [8, 9, 10], [3, 2, 1]])
    model.generation_config.update(**settings)
    want = model.generate(ids, max_new_tokens=9, disable_compile=True)
    for limit in (None, 2):
        assert torch.equal(tm.generate(model, ids, 9, use_generation_config=True, max_concurrent=limit), want)
    assert not torch.equal(tm.generate(model, ids, 9), want)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_length": 6, "eos_token_id": [*range(120)]},
        {"min_length": 12, "min_new_tokens": 2, "eos_token_id": [*range(120)]},
        {"forced_eos_token_id": 0},
        {"forced_bos_token_id": 9, "begin_suppress_tokens": [*range(99)]},
        {"no_repeat_ngram_size": 1, "suppress_tokens": [*range(1, 110)]},
        {"sequence_bias": [[[5], 6.0], [[3], 6.0]], "repetition_penalty": 50.0},
    ],
    ids="+".join,
)
def test_a_generation_configs_rules_see_each_request_alone(settings):
    model = target("mixtral", "cpu", num_hidden_layers=1)
    model.generation_config.update(**settings)
    counts = [8, 6, 7]
    want = [theirs(model, [prompt], count)[0] for prompt, count in zip(PROMPTS, counts, strict=True)]
    for options in ({}, {"max_concurrent": 2}, {"logits_processor": lambda ids, scores: scores}):
        assert ours(model, PROMPTS, counts, use_generation_config=True, **options) == want


def test_a_generation_configs_rules_go_by_the_calls_stop_tokens():
    model = target("mixtral", "cpu", num_hidden_layers=1)
    model.generation_config.update(min_new_tokens=3, eos_token_id=127)
    for stops in ([[*range(120)]] * 3, [[*range(120)], [*range(8, 128)], []]):
        pairs = zip(PROMPTS, stops, strict=True)
        want = [theirs(model, [prompt], 6, eos_token_id=own or None)[0] for prompt, own in pairs]
        assert ours(model, PROMPTS, 6, use_generation_config=True, stop_tokens=stops) == want


def test_a_generation_config_samples_as_transformers_or_is_refused():
    model = target("mixtral", "cpu", num_hidden_layers=1)
    model.generation_config.do_sample = True
    assert len(tm.generate(model, [[5]] * 1000, 1, use_generation_config=True, seed=0)[:, 1].unique()) == 50
    for name, value in (("num_beams", 4), ("typical_p", 0.5)):
        model.generation_config = GenerationConfig(do_sample=True, **{name: value})
        with pytest.raises(ValueError, match=f"cannot apply the generation config's {name}, got {value}"):
            tm.generate(model, [[5]], 1, use_generation_config=True)


class Grammar:
    """Keeps a state for each row, as the grammar libraries do, and so must see each step once."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append(ids.clone())
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        return scores.masked_fill((torch.arange(128, device=ids.device) + rows) % 5 != len(self.seen) % 5, -torch.inf)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_shared_processor_sees_what_it_would_in_transformers(device, family, monkeypatch):
    model = target(family, device, num_hidden_layers=2)
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10], [0, 1, 2, 3]], device=device)
    theirs, ours, stops = Grammar(), Grammar(), list(range(1, 20))
    want = model.generate(
        ids, attention_mask=ids != 0, max_new_tokens=20, logits_processor=[theirs], eos_token_id=stops
    )
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 3)
    got = tm.generate(model, ids, 20, logits_processor=[ours], stop_tokens=stops, compile=False)
    assert torch.equal(got, want) and (want[:, -1] == 0).any() and len(ours.seen) == want.shape[1] - 4
    torch.testing.assert_close(ours.seen, theirs.seen[: len(ours.seen)])
    with pytest.raises(ValueError, match="max_concurrent: must be at least the 3 requests .* got 2"):
        tm.generate(model, ids, 20, logits_processor=[ours], max_concurrent=2)


def test_processors_for_each_request_run_under_any_schedule(model):
    want = [theirs(model, [prompt], 9, logits_processor=[Grammar()])[0] for prompt in PROMPTS[:2]] + theirs(
        model, PROMPTS[2:], 9
    )
    assert ours(model, PROMPTS, 9, logits_processor=[[Grammar()], [Grammar()], []], max_concurrent=2) == want


def test_processors_in_16_bits(device):
    model, grammar = packed("qwen3_moe", device), Grammar()
    stats = assert_follows_the_model(model, PROMPTS, [9, 3, 6], logits_processor=[grammar], temperature=1.0)
    assert (stats.path, stats.cuda_graph, len(grammar.seen)) == ("fused", device == "cuda", 9)
    assert [int(token) % 5 for token in grammar.seen[-1][0, 7:]] == [step % 5 for step in range(1, 9)]


def test_draws_do_not_depend_on_a_neighbours_filters(device):
    model = packed("qwen3_moe", device, vocab_size=8000, num_hidden_layers=1)
    for own in ({"top_k": 64}, {"top_k": 0}):
        rows = [
            tm.generate(model, [[5, 6]] * 2, 12, temperature=1.0, top_k=[own["top_k"], other], seed=[0, 1])[0]
            for other in (5, 0, 200)
        ]
        assert torch.equal(rows[0], rows[1]) and torch.equal(rows[0], rows[2])


def test_yarn_extends_the_positions():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
    model, prompt = target("qwen3_moe", "cpu", rope_parameters=rope, max_position_embeddings=20), [*range(1, 51)]
    assert ours(model, [prompt], 4) == theirs(model, [prompt], 4)
    with pytest.raises(ValueError, match="must fit the model's 64 positions"):
        ours(model, [prompt], 15)


def test_arguments_as_transformers_takes_them():
    model, ids = target("mixtral", "cpu"), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    want = model.generate(ids, max_new_tokens=6, do_sample=False)
    stop = int(want[0, 6])
    assert torch.equal(tm.generate(model, ids, 6), want)
    assert torch.equal(tm.generate(model, ids.numpy(), np.int64(6), top_p=None, top_k=np.int32(3)), want)
    assert torch.equal(tm.generate(model, ids, torch.tensor(6), temperature=np.float32(1), top_p=1e-50), want)
    want = model.generate(ids, attention_mask=ids != 0, max_new_tokens=6, do_sample=False, eos_token_id=stop)
    for stops in (np.int64(stop), torch.tensor(stop), torch.tensor([stop]), np.array([stop, stop]), {stop}):
        for encoding in ({"input_ids": ids, "attention_mask": ids != 0}, {"input_ids": [[5, 6], [7, 8, 9, 10]]}):
            assert torch.equal(tm.generate(model, BatchEncoding(encoding), 6, stop_tokens=stops), want)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_options_kept_from_training(device, family):
    model = target(family, device, attention_dropout=0.5)
    want = theirs(model, PROMPTS, 6)
    model.config.update({"output_router_logits": True, "output_hidden_states": True, "use_cache": False})
    model.gradient_checkpointing_enable()
    got = ours(model.train(), PROMPTS, 6)
    assert got == want and all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[1] * 60]}, "must fit the model's 64 positions, got 60 \\+ 5"),
        ({"input_ids": [[1], []]}, "prompt 1 must have tokens"),
        ({"input_ids": [[128]]}, "all in 0..127"),
        ({"input_ids": [1, 2]}, "input_ids: must be a tensor, or lists"),
        ({"input_ids": "Hello"}, "input_ids: must be a tensor, or lists of ids, got 'Hello'"),
        ({"input_ids": {"input_ids": [[1]], "pixel_values": 0}}, "input_ids: must hold only text"),
        ({"attention_mask": [[1, 1]]}, "attention_mask: "),
        ({"temperature": -1.0}, "temperature: "),
        ({"temperature": [1.0, 1.0]}, "temperature: must be one value, or one for each of the 1 prompts, got 2"),
        ({"top_p": 0.0}, "top_p: "),
        ({"top_k": 2.5}, "top_k: "),
        ({"min_p": 2}, "min_p: must be in 0..1, got 2"),
        ({"repetition_penalty": 0}, "repetition_penalty: "),
        ({"presence_penalty": float("nan")}, "presence_penalty: "),
        ({"max_new_tokens": -1}, "max_new_tokens: "),
        ({"seed": "a"}, "seed: "),
        ({"logprobs": 65}, "logprobs: must be None or in 0..64, got 65"),
        ({"num_return_sequences": 0}, "num_return_sequences: must be None or an integer from 1 up, got 0"),
        ({"max_concurrent": 1.5}, "max_concurrent: "),
        ({"cache_memory": "1GB"}, "cache_memory: must be None or a number of bytes from 1 up, got '1GB'"),
        ({"cache_dtype": "int8"}, "cache_dtype: must be None or 'fp8', got 'int8'"),
        ({"logits_processor": [3]}, "logits_processor: must be functions"),
        ({"logits_processor": [[], []]}, "logits_processor: must have a list for each of the 1 rows, got 2"),
        ({"logits_processor": lambda ids, scores: None}, "logits_processor: must return scores of shape"),
        ({"stop_tokens": "a"}, "stop_tokens: "),
        ({"stop_strings": "a"}, "tokenizer: stop_strings need the model's, got None"),
    ],
)
def test_refusal(arguments, message):
    with pytest.raises(ValueError, match=message):
        tm.generate(
            tiny_model("mixtral", max_position_embeddings=64), **{"input_ids": [[1]], "max_new_tokens": 5} | arguments
        )


@pytest.mark.parametrize(("name", "value"), [("streamer", print), ("logprobs", False), ("logprobs", True)])
def test_a_streamer_or_logprobs_of_another_kind_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}: must .*, got {value!r}"):
        tm.generate(target("mixtral", "cpu", num_hidden_layers=1), PROMPTS, 1, **{name: value})
