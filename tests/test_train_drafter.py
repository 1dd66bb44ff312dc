"""examples/train_drafter.py, on a tiny random model."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from generating import ours, ours_with_stats
from models import tiny_model

import torch_marlin as tm
from torch_marlin._engine.replay import Replays

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_drafter.py")))
PROMPT = list(range(3, 40))


def test_the_training_pass_gives_the_logits_that_generation_drafts_with(tmp_path, monkeypatch):
    model = tiny_model("mixtral", num_hidden_layers=8)
    tokens = torch.randperm(128)[:50]
    config = example.dspark_config(model, 50) | {"num_hidden_layers": 2}
    drafter = example.new_drafter(model, config, tokens)
    for parameter in drafter.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    example.save(drafter, config, tmp_path)
    laws = []

    def walk(*args, own=tm.ops.markov_walk):
        laws.append(own(*args))
        return laws[-1]

    monkeypatch.setattr(tm.ops, "markov_walk", walk)
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    options = {"temperature": 1.0, "top_k": 1, "seed": 0}  # only sampled drafts come with their probabilities
    whole, stats = ours_with_stats(model, [PROMPT], 6, tm.load_drafter(tmp_path), **options)
    assert stats.steps == 5 and len(laws) == 15
    for step in range(5):
        columns, probs = (torch.cat(parts, 1)[0] for parts in zip(*laws[3 * step : 3 * step + 3], strict=True))
        ids = torch.cat((torch.tensor(whole[0][: len(PROMPT) + step + 1]), tokens[columns]))
        text = example.tapped_text(model, drafter, ids, len(PROMPT))
        logits, _ = example.draft_blocks(drafter, model.get_input_embeddings().weight, text)
        torch.testing.assert_close(logits[-1].log_softmax(1), probs.log(), atol=1e-4, rtol=1e-4)


def test_a_drafter_learns_an_answer():
    model = tiny_model("mixtral", num_hidden_layers=8)
    ids = torch.tensor(ours(model, [PROMPT], 17)[0])
    tokens = ids.unique()
    drafter = example.new_drafter(model, example.dspark_config(model, len(tokens)), tokens)
    text = example.tapped_text(model, drafter, ids, len(PROMPT))
    example.train(drafter, model.get_input_embeddings().weight.detach(), [text], tokens, epochs=60)
    assert ours_with_stats(model, [PROMPT], 17, drafter)[1].acceptance_length == 4
