"""The number of drafts, for drafters that are accepted by chance and cost what the policy believes."""

import random
from array import array

import pytest
import torch
from generating import ours_with_stats, theirs
from models import tiny_model

from torch_marlin._engine.drafters import DrafterLayout, Proposer
from torch_marlin._engine.drafters.costs import GPU, DrafterCost, Weights
from torch_marlin._engine.drafters.policy import DraftPolicy, Verdict
from torch_marlin._engine.request import Request
from torch_marlin._hf.drafter.weights import model_weights

# Those of Qwen3.5-35B with int4 experts, and of its drafters.
MODEL = Weights(40, 3_900_000_000, 1_950_000_000, 16_600_000_000, 32_200_000_000, 8 / 256)
HEAD = Weights(0, 262_000_000, 508_000_000)
COSTS = {
    "mtp": DrafterCost(Weights(1.5, 76_000_000, 38_000_000, 415_000_000, 805_000_000, 8 / 256), HEAD, upkeep=0.5),
    "block": DrafterCost(Weights(6, 600_000_000, 300_000_000), HEAD, 8, 0.15),
    "model": DrafterCost(Weights(24, 1_000_000_000, 500_000_000), HEAD, upkeep=1.0),
}


def run(kind, rows, chance_at, count=256):
    """The speed over that without a drafter, and each step's drafts."""
    policy = DraftPolicy(Proposer(draft_tokens=7, layout=DrafterLayout(), cost=COSTS[kind]), MODEL, GPU, 0, 4096)
    requests = [Request(row, array("q", [0]), torch.zeros(1), count) for row in range(rows)]
    draws, cost, drafts = random.Random(0), 0.0, []
    while running := [request for request in requests if request.wants_step]:
        choice = policy.choose(running)
        verdicts = []
        for request in running:
            misses = (depth for depth in range(choice.drafts) if draws.random() >= chance_at(request.new_count))
            verdicts.append(Verdict(choice.drafts, next(misses, choice.drafts)))
            request.tokens.extend([0] * (1 + verdicts[-1].accepted))
        policy.learn(choice, verdicts)
        cost += choice.steps * MODEL.time(GPU, len(running))
        drafts.append(choice.drafts)
    return count * MODEL.time(GPU, rows) / cost, drafts


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("kind", COSTS)
def test_a_drafter_that_is_always_wrong_costs_little(kind, rows):
    speed, drafts = run(kind, rows, lambda _: 0)
    assert speed > 1 / 1.1 and drafts.count(0) > 240


@pytest.mark.parametrize("kind", ["mtp", "block"])
def test_better_drafts_get_more_and_a_large_batch_fewer(kind):
    poor, good, perfect = (run(kind, 1, lambda _, chance=chance: chance) for chance in (0.5, 0.8, 1))
    assert poor[0] < good[0] < perfect[0] and good[0] > 1.3
    assert sum(poor[1]) / len(poor[1]) < sum(good[1]) / len(good[1]) and perfect[1][-2] == 7
    assert max(run(kind, 1024, lambda _: 0.8, count=8)[1]) < 2


@pytest.mark.parametrize("kind", ["mtp", "block"])
def test_drafting_returns_when_the_text_gets_easy(kind):
    _, drafts = run(kind, 1, lambda position: float(position > 200), count=600)
    assert len(drafts) < 380 and drafts[-2] == 7


def test_a_dear_drafter_is_let_go_and_leaves_nothing_to_reuse():
    model, small = (tiny_model("mixtral", num_hidden_layers=layers, eos_token_id=None) for layers in (3, 2))
    prompt = list(range(3, 50))
    for _ in range(2):
        got, stats = ours_with_stats(model, [prompt], 40, small, reuse_cache=True)
        assert got == theirs(model, [prompt], 40) and "let go" in stats.reason and not stats.reused_tokens


def test_the_weights_of_a_model():
    model = tiny_model("mixtral")
    weights = model_weights(model)
    experts = sum(each.numel() for name, each in model.named_parameters() if "experts" in name)
    rest = model.num_parameters(exclude_embeddings=True) - experts - model.model.norm.weight.numel()
    assert weights == Weights(3, 4 * rest, rest, 4 * experts, experts, model.config.num_experts_per_tok / 12)
