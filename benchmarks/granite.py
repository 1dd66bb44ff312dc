"""On trained weights: Granite's perplexity in each format, one layer's error on a GPU, and its speed on the CPU.

The text is the start of the "execution model" topic of Python's own documentation, which changes a
little between Python versions.
"""

import argparse
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import torch_marlin as tm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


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


def print_rates(name: str, model: Any, input_ids: Tensor) -> None:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate(input_ids[:, :128], min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return time.perf_counter() - start

    _, first, whole = map(seconds, (2, 1, 17))
    print(f"{name}: prefill {128 / first:.0f}, decoding {16 / (whole - first):.1f} tokens a second")


def speed(args: argparse.Namespace) -> None:
    print_rates("float32", *load("cpu", torch.float32))
    model, input_ids = load("cpu")
    print_rates("bf16", model, input_ids)
    print_rates("int4", tm.quantize_model(model, "int4", linears=True, progress=False), input_ids)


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
    commands.add_parser("speed").set_defaults(run=speed)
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
