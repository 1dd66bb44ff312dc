"""How far a quantized Granite 1B is from its bf16 self: KL divergence, top-1 agreement and perplexity. It needs no GPU.

    python benchmarks/quality.py int4 int4,linears=True int4,linears=True,calibration=8192

A candidate is a format with options of `tm.quantize_model`, in which `calibration` counts tokens of other text. The
scored text is 4,096 tokens of Python's own documentation and library, so compare figures from one version of Python.
Unlike in `tm.compare`, the LM head runs in float32, since bf16 logits add noise of their own.
"""

import argparse
import ast
import importlib
import inspect
import re
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_marlin as tm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512


class Outputs(NamedTuple):
    """Far smaller than the logits."""

    hidden: Tensor
    head: Tensor


def source_of(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def scored_text() -> Tensor:
    """[8, WINDOW] tokens: four of prose, then four from the middle of modules."""
    prose = [topics[name] for name in ("execmodel", "objects", "debugger", "formatstrings")]
    code = [source[len(source) // 3 :] for source in map(source_of, ("zipapp", "tabnanny", "mailbox", "trace"))]
    return torch.tensor([ids[:WINDOW] for ids in AutoTokenizer.from_pretrained(MODEL)(prose + code)["input_ids"]])


def other_text(tokens: int) -> Tensor:
    """[tokens / WINDOW, WINDOW], half prose and half code, none of it scored."""
    prose = "\n".join(topics[name] for name in ("specialnames", "compound", "sequence-types", "exceptions"))
    code = "\n".join(map(source_of, ("argparse", "tarfile", "difflib")))
    halves = [ids[: tokens // 2] for ids in AutoTokenizer.from_pretrained(MODEL)([prose, code])["input_ids"]]
    return torch.tensor(halves).view(-1, WINDOW)


def load() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)


def run(model: Any, ids: Tensor) -> Outputs:
    hidden = torch.cat([model.model(part, use_cache=False).last_hidden_state for part in ids.split(4)])
    weight = model.lm_head.weight
    head = weight.dequantize() if isinstance(weight, tm.QuantizedWeight) else weight.float()
    return Outputs(hidden, head / model.config.logits_scaling)


def reference(ids: Tensor, cache: Path | None) -> Outputs:
    if cache is not None and cache.exists():
        cached_ids, *outputs = torch.load(cache)
        if torch.equal(cached_ids, ids):
            return Outputs(*outputs)
    want = run(load(), ids)
    if cache is not None:
        torch.save((ids, *want), cache)
    return want


def score(got: Outputs, want: Outputs, ids: Tensor) -> str:
    rows = []
    for window, own in enumerate(ids):
        q, p = ((each.hidden[window].float() @ each.head.T).log_softmax(-1) for each in (got, want))
        divergence = kl_div(q, p, reduction="batchmean", log_target=True)
        agreement = (q.argmax(-1) == p.argmax(-1)).float().mean()
        rows.append([divergence, agreement, nll_loss(q[:-1], own[1:]), nll_loss(p[:-1], own[1:])])
    divergence, agreement, loss, float_loss = torch.tensor(rows).mean(0)
    return f"KL {divergence:.4f}, top-1 {agreement:.1%}, perplexity {loss.exp():.3f} (bf16: {float_loss.exp():.3f})"


def measure(candidate: str, want: Outputs, ids: Tensor) -> str:
    format, *pairs = re.split(r",(?=\w+=)", candidate)
    options = {name: ast.literal_eval(value) for name, value in (pair.split("=", 1) for pair in pairs)}
    if "calibration" in options:
        options["calibration"] = other_text(options["calibration"])
    model = load()
    weights = model.num_parameters()
    start = time.perf_counter()
    tm.quantize_model(model, format, progress=False, **options)
    seconds = time.perf_counter() - start
    bits = 8 * sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / weights
    return f"{bits:.3f} bits a weight, {score(run(model, ids), want, ids)}, quantized in {seconds:.0f} s"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--cache", type=Path, help="a file that keeps the bf16 model's outputs for later runs")
    args = parser.parse_args()
    ids = scored_text()
    want = reference(ids, args.cache)
    for candidate in args.candidates:
        print(f"{candidate}: {measure(candidate, want, ids)}", flush=True)


if __name__ == "__main__":
    main()
