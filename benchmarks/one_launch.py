"""Times one token through `decode_layers`, beside the ops that it stands for. Microseconds for a layer."""

import argparse
import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import replay_us
from torch import Tensor

import torch_marlin as tm
from torch_marlin import ops

LAYERS = 24
PAGE_TOKENS = 32
INT4 = {"format": "int4", "group_size": 128}


class Shape(NamedTuple):
    hidden: int
    heads: int
    key_heads: int
    width: int
    experts: int
    top_k: int
    inner: int
    attention_format: dict[str, Any] = INT4
    experts_format: dict[str, Any] = INT4


QWEN = Shape(2048, 32, 4, 128, 128, 8, 768)
AWQ = {"format": "int4", "group_size": 32, "symmetric": False}
SHAPES = {
    "qwen3-30b": QWEN,
    "qwen3-30b-zeros": QWEN._replace(attention_format=AWQ, experts_format=AWQ),
    "qwen3-30b-int8-attention": QWEN._replace(attention_format={"format": "int8"}),
    "qwen3-30b-q4_k": QWEN._replace(attention_format={"format": "q4_k"}, experts_format={"format": "q4_k"}),
    "qwen3-30b-fp8": QWEN._replace(attention_format={"format": "fp8"}, experts_format={"format": "fp8"}),
    "granite-1b": Shape(1024, 16, 8, 64, 32, 8, 512),
    "granite-3b": Shape(1536, 24, 8, 64, 40, 8, 512),
    "largest": Shape(4096, 32, 8, 128, 16, 8, 1536),
}


def floats(*shape: int, std: float = 0.02) -> Tensor:
    return (std * torch.randn(shape)).bfloat16()


def make_layers(shape: Shape) -> list[tm.LayerWeights]:
    """They have the same weights in memory of their own, and routers of their own."""
    hidden, heads, key_heads, width, experts, _, inner, attention_format, experts_format = shape
    rows = (heads * width, key_heads * width, key_heads * width)
    sizes = (*((each, hidden) for each in rows), (hidden, heads * width))
    attention = [tm.quantize(floats(*size), **attention_format) for size in sizes]
    gate_up = tm.quantize(floats(experts, 2 * inner, hidden), **experts_format, gated=True)
    down = tm.quantize(floats(experts, hidden, inner), **experts_format)
    norms = [1 + floats(size) for size in (hidden, hidden, width, width)]
    first = tm.LayerWeights._make((norms[0], *attention, norms[1], None, gate_up, down, *norms[2:]))
    return [copy.deepcopy(first)._replace(router=floats(experts, hidden)) for _ in range(LAYERS)]


def make_state(shape: Shape, keys: int) -> tuple[Tensor, ...]:
    """The table is as wide as `generate` would make it."""
    room = 512
    while room <= keys:
        room *= 4
    used = keys // PAGE_TOKENS + 1
    pages = torch.randn(LAYERS, used, shape.key_heads, 2, PAGE_TOKENS, shape.width, dtype=torch.bfloat16)
    table = torch.arange(room // PAGE_TOKENS, dtype=torch.int32)[None]
    angles = torch.randn(1, shape.width // 2)
    return pages, table, torch.tensor([keys]), angles.cos(), angles.sin()


def in_turn(x: Tensor, layers: list[tm.LayerWeights], top_k: int, pages: Tensor, *places: Tensor) -> Tensor:
    table, positions, cos, sin = places
    for layer, own_pages in zip(layers, pages, strict=True):
        qkv = ops.fused_qkv(x, (layer.q, layer.k, layer.v), norm_weight=layer.attention_norm, settled=True)
        q, k, v = (each.view(1, 1, -1, pages.shape[-1]) for each in qkv)
        options: dict[str, Any] = {"q_norm": layer.q_norm, "k_norm": layer.k_norm, "settled": True}
        attended = ops.paged_attention(q, k, v, own_pages, table, positions, cos[None], sin[None], **options)
        x = ops.fused_linear(attended.view(1, -1), layer.out, residual=x, settled=True)
        ids, weights, _, normed = ops.fused_router(x, layer.router, top_k, norm_weight=layer.experts_norm, settled=True)
        x = ops.fused_moe(normed, ids, weights, layer.gate_up, layer.down, residual=x)
    return x


def time_shape(name: str, key_counts: list[int]) -> None:
    shape = SHAPES[name]
    layers = make_layers(shape)
    for keys in key_counts:
        arguments = (floats(1, shape.hidden, std=1), layers, shape.top_k, *make_state(shape, keys))
        calls = [partial(run, *arguments) for run in (ops.decode_layers, in_turn)]
        assert torch.equal(calls[0](), calls[1]())
        at_once, one_by_one = (replay_us([call] * 4) / LAYERS for call in calls)
        print(f"{name}, {keys} keys: {at_once:.1f}, in turn {one_by_one:.1f} ({one_by_one / at_once:.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--keys", nargs="+", type=int, default=[200, 500, 2000, 8000, 32000])
    args = parser.parse_args()
    with torch.inference_mode(), torch.device("cuda"):
        for each in args.shapes:
            time_shape(each, args.keys)
