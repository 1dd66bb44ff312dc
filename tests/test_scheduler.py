"""Requests that wait, share pages and are computed again all get the tokens that they would get alone."""

import random
import re
from array import array

import pytest
import torch
from generating import Oracle, assert_follows_the_model, ours, ours_with_stats, packed, target, theirs
from models import drafter_config

import torch_marlin as tm
from torch_marlin._decoder.cache import PAGE_TOKENS
from torch_marlin._engine.pages import PagePool
from torch_marlin._engine.request import Request
from torch_marlin._engine.scheduler import Limits, Scheduler, Seat
from torch_marlin._generation.kept import kept_for


def load(count, longest=90, seed=0):
    """Prompts of many lengths, some of which start alike."""
    draw = random.Random(seed)
    stems = [[draw.randrange(1, 128) for _ in range(longest)] for _ in range(3)]
    prompts = [[*draw.choice(stems)[: draw.randrange(longest)], draw.randrange(1, 128)] for _ in range(count)]
    return prompts, [draw.randrange(1, 45) for _ in range(count)]


def least_memory(model, prompts, counts, *args, **options):
    with pytest.raises(ValueError, match=r"cache_memory: must hold request \d+, of \d+ \+ \d+ tokens, in") as refusal:
        ours(model, prompts, counts, *args, cache_memory=1, **options)
    return int(re.search(r"in ([\d,]+) bytes, got 1$", str(refusal.value))[1].replace(",", ""))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_any_limits_give_the_same_tokens(family, monkeypatch):
    model = target(family, "cpu", num_hidden_layers=2, **{"sliding_window": 20} if family == "gpt_oss" else {})
    prompts, counts = load(9)
    want = [theirs(model, [prompt], count)[0] for prompt, count in zip(prompts, counts, strict=True)]
    oracle = Oracle(drafter_config("dflash", target_layer_ids=[0]), want, every=4)
    monkeypatch.setattr("torch_marlin._generation.fused._MIXED_TOKENS", 24)
    for drafter in (None, oracle):
        least = least_memory(model, prompts, counts, drafter)
        for limits in ({"max_concurrent": 3}, {"cache_memory": least}, {"cache_memory": 2 * least}):
            assert ours(model, prompts, counts, drafter, **limits) == want
    assert family == "deepseek_v3" or kept_for(model).workspace[0].cache_bytes <= 2 * least


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("speculative", [False, True])
def test_a_mixed_load_in_16_bits(device, family, speculative):
    """On a GPU the host is a step ahead, and passes are padded to the sizes of their graphs."""
    model = packed(family, device, head_dim=64, **{"sliding_window": 40} if family == "gpt_oss" else {})
    drafter = tm.Drafter(drafter_config("dspark")).to(device, torch.bfloat16) if speculative else None
    prompts, counts = load(40, 700) if device == "cuda" else load(6)
    least = least_memory(model, prompts, counts, drafter)
    for limits in ({"max_concurrent": 11}, {"cache_memory": 1.5 * least}):
        stats = assert_follows_the_model(model, prompts, counts, drafter, **limits)
        assert (stats.path, stats.reason) == ("fused", None)


def test_sampling_does_not_depend_on_the_schedule():
    model, (prompts, counts) = target("qwen3_moe", "cpu", num_hidden_layers=1), load(8)
    options = {
        "temperature": 1.0,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.2,
        "seed": 1,
        "stop_tokens": [3, 4],
    }
    want = ours(model, prompts, counts, **options)
    for limits in ({"max_concurrent": 2}, {"cache_memory": 1.4 * least_memory(model, prompts, counts)}):
        assert ours(model, prompts, counts, **options, **limits) == want


def test_samples_of_a_prompt_run_it_once(device):
    model, prompt = packed("qwen3_moe", device), torch.randint(1, 128, (10 * PAGE_TOKENS + 5,)).tolist()
    memory = 2 * least_memory(model, [prompt], 9)
    got, stats = ours_with_stats(
        model, [prompt, [4]], 9, temperature=1.0, seed=0, num_return_sequences=6, cache_memory=memory
    )
    assert stats.reused_tokens == 5 * 10 * PAGE_TOKENS and len(set(map(tuple, got))) == 12
    assert [row[:-9] for row in got] == 6 * [prompt] + 6 * [[4]]


def test_an_fp8_cache_holds_more_and_stays_close(device):
    model, (prompts, counts) = packed("qwen3_moe", device, head_dim=64), load(4)
    assert least_memory(model, prompts, counts, cache_dtype="fp8") < 0.54 * least_memory(model, prompts, counts)
    assert_follows_the_model(model, prompts, counts, cache_dtype="fp8", max_concurrent=3, tolerance=0.1)
    with pytest.raises(ValueError, match="cache_dtype: needs the fused path"):
        ours(packed("deepseek_v3", device), prompts, 2, cache_dtype="fp8")


def test_a_neighbours_nan_is_reported_for_that_request_alone(device):
    model = packed("qwen3_moe", device)
    want = ours(model, [[7, 8, 9], [20]], 5)
    model.model.embed_tokens.weight.data[0] = torch.inf  # padding takes this token
    assert ours(model, [[7, 8, 9], [20]], 5) == want
    for options in ({}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5}):
        with pytest.raises(RuntimeError, match="the scores for new token 0 of request 1 must be finite"):
            ours(model, [[7, 8, 9], [0, 20]], 5, **options)


class Simulation:
    """Stands in for the device: each slot of a page holds the text up to the token that was written there."""

    def __init__(self, pools, limits):
        self.pools, self.limits, self.memory, self.tables, self.texts = pools, limits, {}, {}, {}

    def write_and_read(self, writes):
        for row, text, position in writes:
            for window in self.pools:
                if (page := self.tables[row].get((window, position // PAGE_TOKENS))) is not None:
                    self.memory[window, page, position % PAGE_TOKENS] = hash(tuple(text[: position + 1]))
        for row, text, position in {row: (row, text, position) for row, text, position in writes}.values():
            first = min(at for own, _, at in writes if own == row)
            for window in self.pools:
                for seen in range(max(0, first - (window or first + 1) + 1), position + 1):
                    page = self.tables[row][window, seen // PAGE_TOKENS]
                    assert self.memory[window, page, seen % PAGE_TOKENS] == hash(tuple(text[: seen + 1]))

    def run(self, plan):
        """Returns each request's next token."""
        self.tables |= {target: self.tables[source] for source, target in plan.moves}
        self.tables |= {seat.row: {} for seat in plan.joined}
        for window, source, copy in plan.copies:
            self.memory |= {
                (window, copy, slot): self.memory.get((window, source, slot)) for slot in range(PAGE_TOKENS)
            }
        for seat, window, column, page in plan.entries:
            self.tables[seat.row][window, column] = page
        self.texts |= {seat: list(seat.request.tokens) for seat, _, _ in plan.chunks}
        writes = [(seat.row, self.texts[seat], len(self.texts[seat]) - 1) for seat in plan.decoding]
        writes += [(seat.row, self.texts[seat], start + n) for seat, start, count in plan.chunks for n in range(count)]
        self.write_and_read(writes)
        for seat in plan.decoding + plan.started:
            self.texts[seat].append(sum(self.texts[seat]) % 11)
        return [(seat.request, self.texts[seat][-1]) for seat in plan.decoding + plan.started]


@pytest.mark.parametrize("seed", range(40))
def test_every_token_finds_its_own_keys_while_the_host_is_a_step_behind(seed):
    draw = random.Random(seed)
    windows = draw.choice([[None], [None, 40], [7], [None, 1, 64]])
    limits = Limits(draw.randrange(1, 7), 0, draw.choice([50, 400]), draw.choice([0, 20]), True, seed % 2 == 0)
    pools = {window: PagePool(limits.pages_of(135, window) + draw.choice([0, 1, 5, 40])) for window in windows}
    device = Simulation(pools, limits)
    for call in range(2):
        prompts, counts = load(10, seed=seed)
        stops = frozenset([3] * (seed % 3 == 0))
        requests = [
            Request(index, array("q", prompt[: len(prompt) - call] + [5] * call), None, count, stop_tokens=stops)
            for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True))
        ]
        scheduler, last = Scheduler([Seat(request, windows) for request in requests], pools, limits), []
        while scheduler.has_requests:
            plan = scheduler.next_plan(is_idle=not last)
            assert plan or last
            new = device.run(plan) if plan else []
            for request, _ in new:
                request.in_flight += 1
            for request, token in last:
                request.in_flight -= 1
                if not request.is_finished:
                    request.take([[token, 0.0]])
                    if request.is_finished:
                        scheduler.retire(request)
            last = new
        for request in requests:
            text = request.tokens
            assert all(text[at] == sum(text[:at]) % 11 for at in range(request.prompt_length, len(text)))
            assert request.new_count == request.max_new_tokens or text[-1] in stops
        assert all(pool.available == pool.count for pool in pools.values())
