"""Steps on the CPU that run again without their Python."""

import pytest
import torch
from generating import PROMPTS, packed

import torch_marlin as tm
from torch_marlin._cpu.replay import Replay
from torch_marlin._generation.fused import layers
from torch_marlin._runtime import host

pytestmark = pytest.mark.skipif(host.find_compiler() is None, reason="needs a C++ compiler")


def runs_in_python(work, tokens=2, dtype=torch.float32, between=lambda: None):
    """Of three calls, each of which must give the work's own result."""
    replay, runs = Replay(), []
    for _ in range(3):
        x = torch.randn(tokens, 128).to(dtype)
        assert torch.equal(replay(lambda x: (runs.append(1), work(x))[1], x), work(x))
        between()
    return len(runs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_follows_inputs_and_weights(mode):
    layer, gains = tm.nn.Linear.from_float(torch.randn(128, 128)), torch.randn(128)
    with mode():
        assert runs_in_python(lambda x: layer(layer(x).sigmoid() * gains)[:, 5:], between=gains.normal_) == 1


@pytest.mark.parametrize(
    ("work", "options"),
    [
        (lambda layer, x: layer(x) * x[0, 0].item(), {}),
        (lambda layer, x: layer(x)[x[:, 0] > 0], {}),
        (lambda layer, x: layer(x).add_(1), {}),
        (lambda layer, x: layer(x.T.contiguous().T), {}),
        (lambda layer, x: layer(x), {"tokens": 20}),
        (lambda layer, x: layer(x), {"dtype": torch.float16}),
    ],
    ids=["a number", "a mask", "in place", "a hidden copy", "many tokens", "float16"],
)
def test_other_work_runs_as_it_is(work, options):
    layer = tm.nn.Linear.from_float(torch.randn(128, 128))
    assert runs_in_python(lambda x: work(layer, x), **options) == 3


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("linears", [False, True])
def test_generate_replays_its_steps(family, linears, monkeypatch):
    model, runs, run_step = packed(family, "cpu", linears=linears), [], layers.run_step
    options = {"max_new_tokens": 8, "stop_tokens": [], "logprobs": 4}
    monkeypatch.setattr(layers, "run_step", lambda *args: (runs.append(1), run_step(*args))[1])
    tokens, logprobs = tm.generate(model, PROMPTS, **options)
    assert len(runs) == 1
    monkeypatch.setattr(Replay, "__call__", lambda self, work, *inputs: work(*inputs))
    want_tokens, want = tm.generate(model, PROMPTS, **options)
    assert torch.equal(tokens, want_tokens) and torch.equal(logprobs.top, want.top)
