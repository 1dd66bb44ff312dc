"""On trained weights: Granite's perplexity in each format, one layer's error on a GPU, and its speed on the CPU.

The text is the start of the "execution model" topic of Python's own documentation, which changes a
little between Python versions.
"""

import argparse
import colorsys
import inspect
import shutil
import time
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torch_marlin as tm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_EDIT = "Rename `{}` to `{}` in this function. Answer with the whole function.\n\n```python\n{}```"
QUESTIONS = {
    "edit of shutil.copyfileobj": _EDIT.format("fsrc", "source", inspect.getsource(shutil.copyfileobj)),
    "edit of colorsys.rgb_to_hsv": _EDIT.format("maxc", "largest", inspect.getsource(colorsys.rgb_to_hsv)),
    "story": "Write a short story about a lighthouse keeper.",
    "explanation": "Explain why the sky is blue, and why sunsets are red.",
}


def load(device: str, dtype: torch.dtype = torch.bfloat16) -> tuple[Any, Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    input_ids = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt")["input_ids"][:, :1024]
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device), input_ids.to(device)


def perplexity(args: argparse.Namespace) -> None:
    model, input_ids = load(args.device)
    if args.format != "none":
        options = {"activation_format": args.activation_format, "search_clipping": args.search_clipping}
        tm.quantize_model(model, args.format, args.group_size, not args.zero_points, progress=False, **options)
    print(f"perplexity {model(input_ids, labels=input_ids).loss.exp():.3f}")


def _clock() -> float:
    """On one thread it is the process's own time, so that other work on the machine counts little."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def speed(args: argparse.Namespace) -> None:
    """It uses nothing that release 0.1.0 lacks, so that PYTHONPATH can name a checkout of that."""
    packing = {"format": "int4", "linears": True, "overrides": {"self_attn": "int4"}}
    model = tm.from_pretrained(args.model, progress=False, **packing if args.model == MODEL else {})
    torch.set_num_threads(args.threads)

    def seconds(length: int, count: int) -> float:
        prompt = torch.randint(1000, 40000, (1, length), generator=torch.Generator().manual_seed(0))
        start = _clock()
        tm.generate(model, prompt, count, stop_tokens=[])
        return _clock() - start

    seconds(128, 256)  # builds the kernels, and the sketch of the LM head

    def rates() -> tuple[float, float, float]:
        """The two calls whose difference is the decoding follow each other, since a shared machine's speed drifts."""
        prompt = seconds(128, 1)
        whole = seconds(128, 65)
        return 128 / prompt, 512 / seconds(512, 1), 64 / (whole - prompt)

    short, long, decoding = map(median, zip(*(rates() for _ in range(9)), strict=True))
    print(f"tokens a second: prompt of 128 {short:.0f}, of 512 {long:.0f}, decoding {decoding:.1f}")


def linears(args: argparse.Namespace) -> None:
    """By turns and in the process's own time, so that other work on the machine counts little."""
    packed = partial(tm.from_pretrained, MODEL, format="int4", progress=False)
    models = {
        "int4 attention": packed(linears="int4"),
        "int8 attention": packed(linears=True),
        "and int8 embeddings": packed(linears=True, embeddings="int8"),
    }
    torch.set_num_threads(1)
    prompt = torch.randint(1000, 40000, (1, 128), generator=torch.Generator().manual_seed(0))

    def seconds(model: Any, count: int) -> float:
        start = time.process_time()
        tm.generate(model, prompt, count, stop_tokens=[])
        return time.process_time() - start

    rounds = [[(seconds(model, 1), seconds(model, 33)) for model in models.values()] for _ in range(4)]
    for name, (first, whole) in zip(models, torch.tensor(rounds[1:]).median(0).values, strict=True):
        print(f"{name}: prefill {128 / first:.0f}, decoding {32 / (whole - first):.1f} tokens a second on one thread")


def head(args: argparse.Namespace) -> None:
    """On the model's own final states. The weights take turns, so that none stays in the caches."""
    model, input_ids = load("cpu")
    states = model.model(input_ids[:, :160]).last_hidden_state[0, 32:]
    weights = [model.lm_head.weight.clone() for _ in range(4)]
    start = time.perf_counter()
    sketches = [tm.sketch(weight) for weight in weights]
    print(f"making a sketch: {(time.perf_counter() - start) / len(weights):.2f} s")

    def milliseconds(tokens: int, top_k: int | None) -> float:
        start = time.perf_counter()
        for turn, x in enumerate(states.split(tokens)[:16]):
            if top_k is None:
                tm.ops.fused_linear(x, weights[turn % 4])
            else:
                tm.ops.screened_linear(x, weights[turn % 4], sketches[turn % 4], top_k)
        return (time.perf_counter() - start) * 1e3 / 16

    for tokens in (1, 2, 4, 8):
        rounds = [[milliseconds(tokens, top_k) for top_k in (None, 1, 64)] for _ in range(15)]
        whole, best, many = map(median, zip(*rounds, strict=True))
        print(f"{tokens} tokens: whole {whole:.2f} ms, screened for the best {best:.2f}, for the best 64 {many:.2f}")


def _chat(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def _decoding(model: Any, prompt: list[int], count: int, *drafter: str) -> tuple[float, Any]:
    """The tokens a second after the first, and the call's stats."""
    times: list[float] = []
    streamer = SimpleNamespace(put=lambda _: times.append(_clock()), end=lambda: None)
    tokens, stats = tm.generate(model, [prompt], count, *drafter, streamer=streamer, return_stats=True)
    return (tokens.shape[1] - len(prompt) - 1) / (times[-1] - times[1]), stats


def lookup(args: argparse.Namespace) -> None:
    """With and without the drafter, by turns."""
    from transformers import AutoTokenizer

    model = tm.from_pretrained(args.model, progress=False, **({"format": "int4"} if args.model == MODEL else {}))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    torch.set_num_threads(args.threads)
    tm.generate(model, [[1, 2]], 2)  # builds the kernels
    for name, question in QUESTIONS.items():
        prompt = _chat(tokenizer, question)
        runs = [[_decoding(model, prompt, 200, *each) for each in ((), ("lookup",))] for _ in range(args.rounds)]
        plain, drafted = (median(rate for rate, _ in own) for own in zip(*runs, strict=True))
        length = runs[0][1][1].acceptance_length
        gain = drafted / plain
        print(f"{name}: {plain:.1f} -> {drafted:.1f} tokens a second, {gain:.2f}, acceptance length {length:.2f}")


def record_layer(args: argparse.Namespace) -> None:
    model, input_ids = load("cpu")
    experts = tm.quantize_model(model).model.layers[12].block_sparse_moe.experts
    calls: list[tuple[Tensor, ...]] = []
    hook = experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    model(input_ids)
    hook.remove()
    torch.save((experts, calls[0]), args.file)


def check_layer(args: argparse.Namespace) -> None:
    experts, (x, ids, weights) = torch.load(args.file, "cuda", weights_only=False)
    gate_up, down = experts.dequantize()
    for dtype in (torch.bfloat16, torch.float16):
        gate, up = torch.einsum("tk,enk->ten", x.to(dtype).float(), gate_up).chunk(2, -1)
        every = torch.einsum("tek,enk->ten", gate * gate.sigmoid() * up, down)
        want = (every.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)
        for batch in (1, 4, 16, 64, 1024):
            got = torch.cat(
                [experts(*part) for part in zip(*(t.split(batch) for t in (x.to(dtype), ids, weights)), strict=True)]
            )
            worst = ((got - want).norm(dim=1) / want.norm(dim=1)).max()
            print(
                f"{dtype} in batches of {batch}: error {(got - want).norm() / want.norm():.5f}, worst token {worst:.5f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("linears", help="what 8-bit attention costs on the CPU").set_defaults(run=linears)
    commands.add_parser("head", help="the LM head on the CPU, whole and screened").set_defaults(run=head)
    for name, run, subject in (("speed", speed, "prompts and decoding"), ("lookup", lookup, "drafting by lookup")):
        command = commands.add_parser(name, help=f"{subject} on the CPU")
        command.set_defaults(run=run)
        command.add_argument("--model", default=MODEL, help="or a quantized save of it")
        command.add_argument("--threads", type=int, default=torch.get_num_threads())
    command.add_argument("--rounds", type=int, default=3)
    command = commands.add_parser("perplexity")
    command.set_defaults(run=perplexity)
    command.add_argument("--format", default="int4", help="a weight format, or none")
    command.add_argument("--group-size", type=int)
    command.add_argument("--zero-points", action="store_true")
    command.add_argument("--search-clipping", action="store_true")
    command.add_argument("--activation-format")
    command.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, run in (("record-layer", record_layer), ("check-layer", check_layer)):
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("file", help="holds the int4 layer and its inputs")
    args = parser.parse_args()
    with torch.no_grad():
        args.run(args)


if __name__ == "__main__":
    main()
