import gc
import weakref

import pytest
import torch
from models import DRAFTERS, FAMILIES, drafter_config, tiny_model
from torch_marlin._generation.attention import PositionCache
from torch_marlin._generation.target import run_target
from transformers import AutoConfig, AutoModelForCausalLM

import torch_marlin as tm
from torch_marlin._generation.drafter import Draft
from torch_marlin._generation.loop import Loop

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [20, 21, 22]]


class Oracle(tm.Drafter):
    """Knows the right continuations, but spoils each token whose position is a multiple of `every`."""

    def __init__(self, config, sequences, every=10**6):
        super().__init__(config)
        known = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, sequences), torch.zeros(2048).long()], True)[:-1]
        self.register_buffer("known", torch.where(torch.arange(2048) % every == 0, (known + 1) % 100, known))

    def _propose(self, target, cache, anchor_ids, positions, sampling):
        return Draft(self.known.gather(1, positions[:, None] + 1 + torch.arange(self.slots, device=positions.device)))


def theirs(model, prompts, count, **options):
    """transformers' greedy tokens, a prompt at a time."""
    options |= {"max_new_tokens": count, "do_sample": False}
    inputs = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    return [model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist() for ids in inputs]


def ours(model, prompts, count, *args, **options):
    width = max(map(len, prompts))
    tokens = tm.generate(model, prompts, count, *args, **{"compile": False, "pad_token_id": -7} | options).tolist()
    return [
        [token for token in row[width - len(prompt) :] if token != -7]
        for row, prompt in zip(tokens, prompts, strict=True)
    ]


def target(family, device, **overrides):
    """float32, with a way through the experts that a CUDA graph can hold."""
    model = tiny_model(family, **overrides).to(device)
    model.set_experts_implementation("batched_mm")
    return model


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
    _, stats = tm.generate(model, PROMPTS, 21, oracle, compile=False, return_stats=True)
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


def test_long_prompts_go_in_chunks(monkeypatch):
    monkeypatch.setattr("torch_marlin._generation.loop._PREFILL_TOKENS", 80)
    model, prompts = target("qwen3_moe", "cpu"), [list(range(1, 100)), [4, 5]]
    assert ours(model, prompts, 4, tm.Drafter(drafter_config("dspark"))) == theirs(model, prompts, 4)


@torch.no_grad()
@pytest.mark.parametrize("kind", [None, *DRAFTERS])
def test_sampling_follows_the_target(device, kind):
    sizes = {
        "vocab_size": 8,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    config = AutoConfig.for_model("llama", num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes)
    model = AutoModelForCausalLM.from_config(config).to(device)
    drafter = kind and tm.Drafter(
        drafter_config(kind, mask_token_id=7, target_layer_ids=[0], block_size=2, **sizes)
    ).to(device)

    def law(prefix):
        best, ids = (model(torch.tensor([prefix], device=device)).logits[0, -1, :6].cpu() / 1.5).topk(4)
        kept = best.softmax(-1).cumsum(-1) - best.softmax(-1) < 0.85
        return torch.zeros(6).index_put((ids[kept],), best[kept].softmax(-1))

    pairs = torch.stack([chance * law([1, a]) for a, chance in enumerate(law([1]))])
    want = torch.stack([pairs[a, b] * law([1, a, b]) for a in range(6) for b in range(6)]).flatten()
    options = {"temperature": 1.5, "top_k": 4, "top_p": 0.85, "valid_vocab": 6, "compile": False}
    tokens, other, again = (
        tm.generate(model, [[1]] * 4000, 3, drafter, seed=seed, **options).cpu() for seed in (0, 1, 0)
    )
    assert torch.equal(tokens, again) and not torch.equal(tokens, other) and tokens.max() < 6
    got = (torch.cat((tokens, other))[:, 1:] @ torch.tensor([36, 6, 1])).bincount(minlength=216) / 8000
    assert ((got - want).abs() <= 5 * (want * (1 - want) / 8000).sqrt() + (want > 0) / 8000).all()


@torch.no_grad()
def test_taps_on_graph_replay(device):
    model = target("qwen3_moe", device)
    capture = tm.nn.AuxHiddenCapture([-1, 1], 192, 16, torch.float32, device)
    replays = {}
    with capture.attached(model.model.layers):
        for count in (12, 1):  # a prefill and a decoding step
            ids, positions = (
                torch.ones(1, count, dtype=torch.int64, device=device),
                torch.arange(count, device=device)[None],
            )
            arguments = (model, PositionCache(16), ids, positions, positions, 1)
            run_target(*arguments)
            if device == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    run_target(*arguments)
            replays[count] = arguments, graph if device == "cuda" else None
        for count in (12, 1, 12):
            arguments, graph = replays[count]
            states = model(arguments[2].random_(128), output_hidden_states=True).hidden_states
            capture.buffer.fill_(torch.nan)
            graph.replay() if graph else run_target(*arguments)
            torch.testing.assert_close(
                capture.read(count), torch.cat((states[0], states[2]), -1)[0], atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize("kind", [None, "dflash2", "dspark"])
def test_step_compiles_as_one_graph(device, kind):
    model, drafter = target("qwen3_moe", device, num_hidden_layers=1), None
    if kind:
        drafter = tm.Drafter(drafter_config(kind, num_hidden_layers=1, target_layer_ids=[-1, 0])).to(device)
    options = {"temperature": 1.0, "top_k": 5, "top_p": 0.9, "seed": 0} if kind == "dspark" else {}
    want = ours(model, PROMPTS, 8, drafter, stop_tokens=[1], **options)
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":  # where generate does not compile by itself
            patch.setattr(Loop, "step", torch.compile(Loop.step, fullgraph=True, backend="aot_eager"))
        assert ours(model, PROMPTS, 8, drafter, stop_tokens=[1], compile=True, **options) == want


def test_a_changed_model_is_noticed_and_a_dropped_one_freed(device):
    model = target("qwen3_moe", device).bfloat16()
    before = ours(model, PROMPTS, 12)
    tm.quantize_model(model, "int4", 32, linears=True, progress=False)
    assert ours(model, PROMPTS, 12) == ours(model, PROMPTS, 12) != before
    assert model.config._attn_implementation == "sdpa"
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[1] * 60]}, "must fit the model's 64 positions, got 60 \\+ 5"),
        ({"input_ids": [[1], []]}, "prompt 1 must have tokens"),
        ({"input_ids": [[128]]}, "all in 0..127"),
        ({"input_ids": [1, 2]}, "input_ids: must be a tensor, or lists"),
        ({"temperature": -1.0}, "temperature: "),
        ({"top_p": 0.0}, "top_p: "),
        ({"max_new_tokens": -1}, "max_new_tokens: "),
    ],
)
def test_refusal(arguments, message):
    with pytest.raises(ValueError, match=message):
        tm.generate(
            tiny_model("mixtral", max_position_embeddings=64), **{"input_ids": [[1]], "max_new_tokens": 5} | arguments
        )


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_cache_that_cannot_be_rolled_back(family):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, hidden_size=16, num_hidden_layers=2, vocab_size=16)
    )
    with pytest.raises(ValueError, match="cache that can be rolled back"):
        tm.generate(model, [[1]], 5)


def test_nothing_to_generate():
    assert tm.generate(tiny_model("mixtral"), [[1, 2]], 0).tolist() == [[1, 2]]
