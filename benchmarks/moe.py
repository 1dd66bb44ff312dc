"""Times a whole expert layer beside other libraries and the card's floor, in microseconds."""

import argparse
import csv
import importlib
from functools import partial
from statistics import geometric_mean, mean
from typing import Any

import torch
from layers import SHAPES, Layer, Shape
from timing import Ceilings, replay_us
from torch import Tensor

import torch_marlin as tm

PEERS = ("humming", "humming_grouped", "marlin", "torch_bf16")
WEIGHT_COPIES = 3  # taken in turn, so that no call finds its weights in L2


def make_layer(who: str, shape: Shape, gate_up: Tensor, down: Tensor) -> Layer:
    if who != "ours":
        return getattr(importlib.import_module("peers"), who)(shape, gate_up, down)
    return tm.nn.Experts.from_float(gate_up, down, shape.format, shape.group_size, activation_format=shape.activations)


def make_inputs(shape: Shape, tokens: int, skew: float) -> tuple[Tensor, ...]:
    logits = torch.randn(tokens, shape.experts, device="cuda") + skew * torch.randn(shape.experts, device="cuda")
    return torch.randn(tokens, shape.hidden, device="cuda", dtype=shape.dtype), *tm.ops.topk_route(logits, shape.top_k)


def floor_us(shape: Shape, ids: Tensor, ceilings: Ceilings) -> float:
    moved = len(ids.unique()) * shape.expert_bytes + 4 * len(ids) * shape.hidden
    return ceilings.floor_us(moved, 2 * ids.numel() * shape.expert_weights / (2 if shape.activations else 1))


def error_of(layer: Any, exact: tuple[Tensor, Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> float:
    """Of the first four tokens, against float32 arithmetic on the dequantized weights."""
    want = []
    for token, experts, gains in zip(x[:4].float(), ids, weights, strict=False):
        gate, up = (exact[0][experts] @ token).chunk(2, -1)
        want.append(gains @ (exact[1][experts] @ (gate * gate.sigmoid() * up)[..., None])[..., 0])
    return float((layer(x, ids, weights)[:4] - torch.stack(want)).norm() / torch.stack(want).norm())


def measure(name: str, args: argparse.Namespace, ceilings: Ceilings) -> list[dict[str, Any]]:
    shape = SHAPES[name]
    torch.manual_seed(0)
    sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
    floats = [torch.randn(shape.experts, *size, device="cuda", dtype=shape.dtype) / size[1] ** 0.5 for size in sizes]
    batches = [[make_inputs(shape, n, args.skew) for _ in range(24 if n <= 128 else 6)] for n in args.tokens]
    rows: list[dict[str, Any]] = [
        {"shape": name, "tokens": tokens, "floor": mean(floor_us(shape, ids, ceilings) for _, ids, _ in batch)}
        for tokens, batch in zip(args.tokens, batches, strict=True)
    ]
    for who in ("ours", *args.peers):
        if who == "marlin" and shape.activations:
            continue
        layers = [make_layer(who, shape, *floats) for _ in range(WEIGHT_COPIES)]
        exact = layers[0].dequantize() if who == "ours" else None
        for row, batch in zip(rows, batches, strict=True):
            row[who] = replay_us([partial(layers[n % WEIGHT_COPIES], *inputs) for n, inputs in enumerate(batch)])
            if exact:
                row["ours_error"] = error_of(layers[0], exact, *batch[0])
    for row in rows:
        if times := [row[who] for who in PEERS if who in row]:
            row["speedup"] = min(times) / row["ours"]
        print(*(f"{key}={value:.4g}" if isinstance(value, float) else value for key, value in row.items()), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:5])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--skew", type=float, default=0.0, help="the spread of the experts' popularity")
    parser.add_argument("--csv", help="also write the rows here, for plot.py")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")

    print(ceilings := Ceilings.measure())
    rows = [row for name in args.shapes for row in measure(name, args, ceilings)]
    if speedups := [row["speedup"] for row in rows if "speedup" in row]:
        print(
            f"speedup over the fastest peer: geometric mean {geometric_mean(speedups):.2f}, worst {min(speedups):.2f}"
        )
    if args.csv:
        with open(args.csv, "w", newline="") as file:
            writer = csv.DictWriter(file, ["shape", "tokens", "floor", "ours", *PEERS, "speedup", "ours_error"])
            writer.writeheader()
            writer.writerows({k: f"{v:.4g}" if isinstance(v, float) else v for k, v in row.items()} for row in rows)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
