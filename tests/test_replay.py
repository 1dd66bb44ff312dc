"""Steps on the CPU that run again without their Python."""

import pytest
import torch
from generating import PROMPTS, packed, with_lora

import torch_marlin as tm
from torch_marlin._decoder.decoder import Decoder
from torch_marlin._engine import replay


def runs_in_python(work, tokens=2, dtype=torch.float32, between=lambda: None):
    """Of three calls, each of which must give the work's own result."""
    replays, runs = replay.new_replays(torch.device("cpu")), []
    x = torch.empty(tokens, 128, dtype=dtype)
    out = torch.empty(128, dtype=dtype)
    for _ in range(3):
        x.normal_()
        replays.run("work", lambda: (runs.append(1), out.copy_(work(x).sum(0))), tokens=2)
        assert torch.equal(out, work(x).sum(0))
        between()
    return len(runs)


@pytest.mark.parametrize(
    ("work", "options"),
    [
        (lambda layer, x: layer(layer(x).sigmoid())[1:], {}),
        (lambda layer, x: layer(x).add_(1), {}),
        (lambda layer, x: layer(x.T.contiguous().T), {}),
        (lambda layer, x: layer(x).sort().values, {"tokens": 20}),
        (lambda layer, x: layer(x), {"dtype": torch.float16}),
    ],
    ids=["plain", "in place", "a hidden copy", "many tokens", "float16"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_follows_inputs_and_weights(work, options, mode):
    layer, gains = tm.nn.Linear.from_float(torch.randn(128, 128)), torch.randn(128, dtype=options.get("dtype"))
    with mode():
        assert runs_in_python(lambda x: work(layer, x * gains), between=gains.normal_, **options) == 1


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * x[0, 0].item(),
        lambda x: x * x[0].tolist()[0],
        lambda x: x[x[:, 0] > 0],
        lambda x: torch.tensor([1.0]).add_(x[0, 0]) * x,
    ],
    ids=["a number", "a list", "a mask", "a constant"],
)
def test_work_in_which_python_takes_part_runs_as_it_is(work):
    assert runs_in_python(work) == 3


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("kind", ["floats", "packed", "sampled", "adapted"])
def test_generate_replays_its_steps(family, kind, monkeypatch):
    model, runs, run = packed(family, "cpu", linears=kind != "floats"), [], Decoder.run
    if kind == "adapted":
        model = with_lora(model, target_parameters=None)
    options = {"max_new_tokens": 8, "stop_tokens": [], "logprobs": 4}
    options |= {"temperature": 1.0, "top_p": 0.9, "seed": 0, "repetition_penalty": 1.2} if kind == "sampled" else {}
    monkeypatch.setattr(Decoder, "run", lambda *args, **kwargs: (runs.append(1), run(*args, **kwargs))[1])
    tokens, logprobs = tm.generate(model, PROMPTS, **options)
    assert len(runs) == 2  # the prompts, and the first step
    monkeypatch.setattr(replay, "record", lambda work: work())
    want_tokens, want = tm.generate(model, PROMPTS, **options)
    assert torch.equal(tokens, want_tokens) and torch.equal(logprobs.top, want.top)
