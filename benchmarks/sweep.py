"""Times candidate tiles against this GPU's table in torch_marlin/_cuda/tuning/tables.py.

A line for each layer and token count gives the table's time, and the best candidates. A candidate that wins over a
range of tokens on several layers belongs in the table.
"""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from layers import SHAPES, Shape
from timing import replay_us

import torch_marlin as tm
from torch_marlin._cuda.tuning import tables
from torch_marlin._cuda.tuning.tiles import GroupedTile
from torch_marlin._runtime import driver
from torch_marlin._runtime.target import Target, target_of


def grouped_candidates(table: tables.Table, target: Target, fp8: bool) -> Iterator[tuple[str, tables.Table]]:
    """Each of the table's tiles alone, and with one setting changed."""
    field = "grouped_fp8" if fp8 else "grouped"
    tiles: list[GroupedTile] = []
    for tile in getattr(table, field):
        changes = [{}, {"max_stages": 3}, {"max_stages": 6}, {"max_tokens": tile.max_tokens + 16}]
        if not fp8:
            changes.append({"depth": 3 - tile.depth})
        if target.has_wgmma and not fp8:
            changes.append({"wgmma_steps": 2 if tile.wgmma_steps == 1 else 1})
        tiles += [tile._replace(**change) for change in changes]
    for tile in dict.fromkeys(tiles):
        yield repr(tile), replace(table, **{field: (tile,)})


def few_candidates(table: tables.Table, target: Target, fp8: bool) -> Iterator[tuple[str, tables.Table]]:
    for up_warps, other_warps in itertools.product((16, 32, 48), (12, 20, 32)):
        yield f"{up_warps=} {other_warps=}", replace(table, up_warps=up_warps, other_warps=other_warps)
    for stages in (2, 6):
        up = tuple(tile._replace(stages=stages) for tile in table.few_up)
        yield f"few_up {stages=}", replace(table, few_up=up)
        yield f"few_down {stages=}", replace(table, few_down=table.few_down._replace(stages=stages))


def timed_calls(shape: Shape, token_counts: list[int]) -> dict[int, list[partial]]:
    """Three layers take turns, so that no call finds its weights in L2."""
    sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
    floats = [torch.randn(shape.experts, n, k, dtype=shape.dtype) / k**0.5 for n, k in sizes]
    options = {"activation_format": shape.activations}
    layers = [tm.nn.Experts.from_float(*floats, shape.format, shape.group_size, **options) for _ in range(3)]

    def call(layer: tm.nn.Experts, tokens: int) -> partial:
        weights, ids = torch.randn(tokens, shape.experts).topk(shape.top_k)
        return partial(layer, torch.randn(tokens, shape.hidden, dtype=shape.dtype), ids.int(), weights.softmax(-1))

    return {tokens: [call(layer, tokens) for layer in 2 * layers] for tokens in token_counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", choices=["few", "grouped"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-30b", "mixtral"])
    parser.add_argument("--tokens", nargs="+", type=int, help="by default a range that takes this kernel")
    args = parser.parse_args()
    candidates = few_candidates if args.kernel == "few" else grouped_candidates
    token_counts = args.tokens or ([1, 2] if args.kernel == "few" else [16, 64, 256, 1024, 4096])
    target = target_of(torch.cuda.current_device())
    name, current = tables.table_name(target), tables.table_for(target)

    for label in args.shapes:
        calls, times = timed_calls(SHAPES[label], token_counts), {}
        for title, table in (("table", current), *candidates(current, target, bool(SHAPES[label].activations))):
            tables.TABLES[name] = table
            driver.forget()
            try:
                times[title] = {tokens: replay_us(each) for tokens, each in calls.items()}
            except RuntimeError as error:
                if "could not compile" not in str(error):
                    raise
                print(f"{title} does not compile for {target.arch}")
        for tokens in token_counts:
            print(f"{label}, {tokens} tokens: the {name} table takes {times['table'][tokens]:.1f} us")
            for title in sorted(times, key=lambda title: times[title][tokens])[:3]:
                print(f"  {times[title][tokens]:8.1f} us  {title}")


if __name__ == "__main__":
    with torch.inference_mode(), torch.device("cuda"):
        main()
