"""Times one token through `decode_layers`, beside the ops that it stands for. Microseconds for a layer."""

import argparse
import copy
from typing import Any, NamedTuple

import torch
from timing import replay_us
from torch import Tensor

import torch_marlin as tm
from torch_marlin import ops

LAYERS = 24
PAGE_TOKENS = 32
WINDOW = 128
INT4 = {"format": "int4", "group_size": 128}


class Shape(NamedTuple):
    hidden: int
    heads: int
    key_heads: int
    width: int
    experts: int
    top_k: int
    inner: int
    attention_format: dict[str, Any] | None = INT4
    experts_format: dict[str, Any] = INT4
    is_gpt_oss: bool = False  # it has biases and sinks, no norms of heads, and a window in every other layer


QWEN = Shape(2048, 32, 4, 128, 128, 8, 768)
GPT_OSS = Shape(2880, 64, 8, 64, 32, 4, 2880, None, {"format": "mxfp4"}, is_gpt_oss=True)
AWQ = {"format": "int4", "group_size": 32, "symmetric": False}
SHAPES = {
    "qwen3-30b": QWEN,
    "qwen3-30b-zeros": QWEN._replace(attention_format=AWQ, experts_format=AWQ),
    "qwen3-30b-int8-attention": QWEN._replace(attention_format={"format": "int8"}),
    "qwen3-30b-q4_k": QWEN._replace(attention_format={"format": "q4_k"}, experts_format={"format": "q4_k"}),
    "qwen3-30b-fp8": QWEN._replace(attention_format={"format": "fp8"}, experts_format={"format": "fp8"}),
    "qwen3-30b-bf16-attention": QWEN._replace(attention_format=None),
    "gpt-oss-20b": GPT_OSS,
    "gpt-oss-20b-int8-attention": GPT_OSS._replace(attention_format={"format": "int8", "group_size": 64}),
    "granite-1b": Shape(1024, 16, 8, 64, 32, 8, 512),
    "granite-3b": Shape(1536, 24, 8, 64, 40, 8, 512),
    "largest": Shape(4096, 32, 8, 128, 16, 8, 1536),
}


def floats(*shape: int, std: float = 0.02) -> Tensor:
    return (std * torch.randn(shape)).bfloat16()


def make_layers(shape: Shape) -> list[tm.LayerWeights]:
    """They have the same weights in memory of their own, and routers of their own."""
    hidden, heads, key_heads, width, experts, _, inner, attention_format, experts_format, _ = shape
    rows = (heads * width, key_heads * width, key_heads * width)
    sizes = (*((each, hidden) for each in rows), (hidden, heads * width))
    attention = [
        tm.quantize(floats(*size), **attention_format) if attention_format else floats(*size) for size in sizes
    ]
    gate_up = tm.quantize(floats(experts, 2 * inner, hidden), **experts_format, gated=True)
    down = tm.quantize(floats(experts, hidden, inner), **experts_format)
    others = {"q_norm": 1 + floats(width), "k_norm": 1 + floats(width)}
    if shape.is_gpt_oss:
        others = {f"{name}_bias": floats(size[0]) for name, size in zip(("q", "k", "v", "out"), sizes, strict=True)}
        others |= {"gate_up_bias": floats(experts, 2 * inner), "down_bias": floats(experts, hidden)}
        others |= {"router_bias": floats(experts), "sinks": floats(heads)}
    first = tm.LayerWeights(1 + floats(hidden), *attention, 1 + floats(hidden), None, gate_up, down, **others)
    return [copy.deepcopy(first)._replace(router=floats(experts, hidden)) for _ in range(LAYERS)]


class Step:
    def __init__(self, shape: Shape, layers: list[tm.LayerWeights], keys: int) -> None:
        """The table is as wide as `generate` would make it."""
        self.shape = shape
        self.layers = layers
        self.x = floats(1, shape.hidden, std=1)
        self.activation = "swiglu_oai" if shape.is_gpt_oss else "silu"
        room = 512
        while room <= keys:
            room *= 4
        used = keys // PAGE_TOKENS + 1
        self.pages = torch.randn(LAYERS, used, shape.key_heads, 2, PAGE_TOKENS, shape.width, dtype=torch.bfloat16)
        self.table = torch.arange(room // PAGE_TOKENS, dtype=torch.int32)[None]
        self.positions = torch.tensor([keys])
        angles = torch.randn(1, shape.width // 2)
        self.turns = (angles.cos(), angles.sin())

    def at_once(self) -> Tensor:
        pages = self.pages
        options: dict[str, Any] = {"activation": self.activation}
        if self.shape.is_gpt_oss:
            pages, global_pages = pages.chunk(2)
            options |= {"window": WINDOW, "global_layers": list(range(1, LAYERS, 2))}
            options |= {"global_pages": global_pages, "global_table": self.table}
        state = (pages, self.table, self.positions, *self.turns)
        return ops.decode_layers(self.x, self.layers, self.shape.top_k, *state, **options)

    def attend(self, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        biases = (layer.q_bias, layer.k_bias, layer.v_bias)
        qkv = ops.fused_qkv(x, (layer.q, layer.k, layer.v), biases, norm_weight=layer.attention_norm, settled=True)
        q, k, v = (each.view(1, 1, -1, self.shape.width) for each in qkv)
        pages = self.pages[index]
        options: dict[str, Any] = {"q_norm": layer.q_norm, "k_norm": layer.k_norm, "sinks": layer.sinks}
        if self.shape.is_gpt_oss:
            pages = self.pages.chunk(2)[index % 2][index // 2]
            options["window"] = None if index % 2 else WINDOW
        turns = (each[None] for each in self.turns)
        attended = ops.paged_attention(q, k, v, pages, self.table, self.positions, *turns, **options, settled=True)
        return ops.fused_linear(attended.view(1, -1), layer.out, layer.out_bias, residual=x, settled=True)

    def in_turn(self) -> Tensor:
        x = self.x
        for index, layer in enumerate(self.layers):
            x = self.attend(x, index)
            router = (layer.router, self.shape.top_k, layer.router_bias)
            ids, weights, _, normed = ops.fused_router(x, *router, norm_weight=layer.experts_norm, settled=True)
            options: dict[str, Any] = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias, "residual": x}
            x = ops.fused_moe(normed, ids, weights, layer.gate_up, layer.down, activation=self.activation, **options)
        return x


def time_shape(name: str, key_counts: list[int]) -> None:
    shape = SHAPES[name]
    layers = make_layers(shape)
    for keys in key_counts:
        step = Step(shape, layers, keys)
        assert torch.equal(step.at_once(), step.in_turn())
        at_once, one_by_one = (replay_us([call] * 4) / LAYERS for call in (step.at_once, step.in_turn))
        print(f"{name}, {keys} keys: {at_once:.1f}, in turn {one_by_one:.1f} ({one_by_one / at_once:.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--keys", nargs="+", type=int, default=[200, 500, 2000, 8000, 32000])
    args = parser.parse_args()
    with torch.inference_mode(), torch.device("cuda"):
        for each in args.shapes:
            time_shape(each, args.keys)
