"""Times a whole expert layer beside other libraries and the card's floor, in microseconds."""

import argparse
import csv
import importlib
from functools import partial
from statistics import geometric_mean, mean
from typing import Any

import torch
from layers import SHAPES, Layer, Shape
from timing import Ceilings, replay_us, wall_us
from torch import Tensor

import torch_marlin as tm

PEERS = ("humming", "humming_grouped", "marlin", "torch_bf16")
NO_PEERS = ("shape", "tokens", "floor", "ours", "speedup", "ours_error")  # the other columns of a file of times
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
    """Of the last eight tokens, against float32 arithmetic on the dequantized weights."""
    want = []
    for token, experts, gains in zip(x[-8:].float(), ids[-8:], weights[-8:], strict=True):
        gate, up = (exact[0][experts] @ token).chunk(2, -1)
        want.append(gains @ (exact[1][experts] @ (gate * gate.sigmoid() * up)[..., None])[..., 0])
    return float((layer(x, ids, weights)[-8:] - torch.stack(want)).norm() / torch.stack(want).norm())


def recorded_times(path: str | None, name: str, tokens: int) -> dict[str, float]:
    """Each peer's, from a file of this program's."""
    if path is None:
        return {}
    with open(path, newline="") as file:
        rows = [row for row in csv.DictReader(file) if (row["shape"], int(row["tokens"])) == (name, tokens)]
    return {who: float(time) for row in rows for who, time in row.items() if time and who not in NO_PEERS}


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
        if who == "marlin" and (shape.activations or shape.format not in ("int4", "mxfp4", "fp8")):
            continue
        layers = [make_layer(who, shape, *floats) for _ in range(WEIGHT_COPIES)]
        exact = layers[0].dequantize() if who == "ours" else None
        for row, batch in zip(rows, batches, strict=True):
            calls = [partial(layers[n % WEIGHT_COPIES], *inputs) for n, inputs in enumerate(batch)]
            row[who] = replay_us(calls)
            if row["tokens"] == 1:
                row[f"{who}_without_graph"] = wall_us(calls[0])
            if exact:
                row["ours_error"] = error_of(layers[0], exact, *batch[0])
    for row in rows:
        times = recorded_times(args.recorded, name, row["tokens"]) | {who: row[who] for who in PEERS if who in row}
        if times:
            row["speedup"] = min(times.values()) / row["ours"]
        print(*(f"{key}={value:.4g}" if isinstance(value, float) else value for key, value in row.items()), flush=True)
    return rows


def summarize(rows: list[dict[str, Any]]) -> None:
    subsets = {
        "all points": rows,
        "one token": [row for row in rows if row["tokens"] == 1],
        "from 256 tokens up": [row for row in rows if row["tokens"] >= 256],
    }
    for label, subset in subsets.items():
        if speedups := [row["speedup"] for row in subset if "speedup" in row]:
            print(f"speedup, {label}: geometric mean {geometric_mean(speedups):.2f}, worst {min(speedups):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:5])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--recorded", help="a file of times, such as docs/h100.csv, for the peers that are not run")
    parser.add_argument("--skew", type=float, default=0.0, help="the spread of the experts' popularity")
    parser.add_argument("--csv", help="also write the rows here, for plot.py")
    args = parser.parse_args()
    if args.recorded and args.skew:
        parser.error("--recorded holds times for even routing, so it does not go with --skew")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")

    print(ceilings := Ceilings.measure())
    rows = [row for name in args.shapes for row in measure(name, args, ceilings)]
    summarize(rows)
    if args.csv:
        with open(args.csv, "w", newline="") as file:
            columns = ["shape", "tokens", "floor", "ours", *PEERS, "speedup", "ours_error"]
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows({k: f"{v:.4g}" if isinstance(v, float) else v for k, v in row.items()} for row in rows)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
