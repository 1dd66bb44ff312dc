"""How often the cache of experts hits on Granite 1B's own routes, a token at a time. It needs no GPU.

The text is that of quality.py. The cache starts empty, and is kept from each of its eight parts to the next.
"""

import argparse
import json
from pathlib import Path

import torch
from quality import WINDOW, load, scored_text
from torch import Tensor

from torch_marlin._weights.cache import ExpertCache


def routes_of(ids: Tensor) -> tuple[Tensor, int]:
    """[layers, tokens, top_k], and the number of experts."""
    model = load()
    routes = []
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda module, args: routes.append(args[1]))
    model.model(ids, use_cache=False)
    return torch.stack(routes), model.config.num_local_experts


def hit_rate(routes: Tensor, experts: int, slots: int) -> float:
    """Of one layer's routes."""
    cache = ExpertCache(experts, (16, 16), slots, routes.device)
    weights = torch.zeros(experts, 16, dtype=torch.uint8)
    hits = 0
    for ids in routes.split(1):
        hits += int(torch.isin(ids, cache.holders).sum())
        torch.ops.marlin._fetch_experts(*cache.tensors, weights, weights, ids)
    return hits / routes.numel()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=Path, help="writes the routes of two parts, for the tests")
    args = parser.parse_args()
    routes, experts = routes_of(scored_text())
    for slots in (experts // 8, experts // 4, experts // 2):
        rate = sum(hit_rate(layer, experts, slots) for layer in routes) / len(routes)
        print(f"{slots} of {experts} experts held: {rate:.1%} hits", flush=True)
    if args.sample:
        masks = (1 << routes[:, 3 * WINDOW : 5 * WINDOW]).sum(-1)  # a bit for each expert
        args.sample.write_text(json.dumps({"layers": masks.tolist()}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
