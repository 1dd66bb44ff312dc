"""Random layers for `decode_layers`, with their state, and the same through the other ops."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from reference import Scheme, random_weight

import torch_marlin as tm
from torch_marlin import ops


class State(NamedTuple):
    """The op's arguments from `pages` to `sin`, and the scales of FP8 pages."""

    pages: torch.Tensor
    table: torch.Tensor
    positions: torch.Tensor
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    scales: torch.Tensor | None

    def clone(self):
        return State(*(None if each is None else each.clone() for each in self))


@dataclass
class Stack:
    device: str
    layers: int = 2
    hidden: int = 256
    heads: int = 4
    key_heads: int = 2
    width: int = 64
    rotated: int = 64
    experts: int = 6
    inner: int = 128
    top_k: int = 2
    norms_heads: bool = True
    attention: Scheme = field(default=Scheme("int4", 128))
    scheme: Scheme = field(default=Scheme("int4", 128))
    dtype: torch.dtype = torch.bfloat16
    page_tokens: int = 32
    fp8: bool = False
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.weights, self.floats = zip(*(self._layer() for _ in range(self.layers)), strict=True)

    def _random(self, *shape):
        return torch.randn(shape, device=self.device)

    def _layer(self):
        """Its weights, and their float32 values."""
        queries, keys = self.heads * self.width, self.key_heads * self.width
        shapes = {"q": (queries, self.hidden), "k": (keys, self.hidden), "v": (keys, self.hidden)}
        shapes["out"] = (self.hidden, queries)
        pairs = {name: random_weight(shape, self.attention, self.device) for name, shape in shapes.items()}
        gate_up, values = random_weight((self.experts, 2 * self.inner, self.hidden), self.scheme, self.device)
        pairs["gate_up"] = gate_up.with_gating(True), values
        pairs["down"] = random_weight((self.experts, self.hidden, self.inner), self.scheme, self.device)
        sizes = {"attention_norm": self.hidden, "experts_norm": self.hidden}
        sizes |= {"q_norm": self.width, "k_norm": self.width} if self.norms_heads else {}
        small = {name: 1 + self._random(size) / 4 for name, size in sizes.items()}
        small["router"] = self._random(self.experts, self.hidden) / self.hidden**0.5
        pairs |= {name: (value.to(self.dtype), value.to(self.dtype).float()) for name, value in small.items()}
        return [tm.LayerWeights(**{name: pair[which] for name, pair in pairs.items()}) for which in (0, 1)]

    def inputs(self, positions, columns=None):
        """x, and pages in which each request has random keys before its position."""
        used = max(0, *positions) // self.page_tokens + 1
        count = used * len(positions)
        pages = self._random(self.layers, count + 1, self.key_heads, 2, self.page_tokens, self.width)
        scales = torch.randint(-2, 2, pages.shape[:-1], device=self.device).exp2() if self.fp8 else None
        table = torch.full((len(positions), max(used, columns or 0)), -1, dtype=torch.int32, device=self.device)
        table[:, :used] = torch.randperm(count, device=self.device).view(-1, used)
        angles = self._random(len(positions), self.rotated // 2)
        turns = (angles.cos(), angles.sin()) if self.rotated else (None, None)
        pages = pages.to(torch.float8_e4m3fn if self.fp8 else self.dtype)
        state = State(pages, table[:, :columns], torch.tensor(positions, device=self.device), *turns, scales)
        return self._random(len(positions), self.hidden).to(self.dtype), state

    def at_once(self, x, state):
        return ops.decode_layers(x, self.weights, self.top_k, *state[:5], page_scales=state.scales, **self.options)

    def in_turn(self, x, state):
        options = {"eps": 1e-6, "window": None, "scale": None, "activation": "silu", "branch_scale": 1.0} | self.options
        eps, gain = options["eps"], options["branch_scale"]
        turns = [None if table is None else table[:, None] for table in (state.cos, state.sin)]
        for index, layer in enumerate(self.weights):
            qkv = ops.fused_qkv(x, (layer.q, layer.k, layer.v), norm_weight=layer.attention_norm, eps=eps)
            attended = ops.paged_attention(
                *(each.view(len(x), 1, -1, self.width) for each in qkv),
                state.pages[index],
                state.table,
                state.positions,
                *turns,
                page_scales=None if state.scales is None else state.scales[index],
                q_norm=layer.q_norm,
                k_norm=layer.k_norm,
                eps=eps,
                window=options["window"],
                scale=options["scale"],
            )
            x = ops.fused_linear(attended.flatten(1), layer.out, residual=x, scale=gain)
            norm = {"norm_weight": layer.experts_norm, "eps": eps}
            ids, gains, _, normed = ops.fused_router(x, layer.router, self.top_k, scale=gain, **norm)
            x = ops.fused_moe(
                normed, ids, gains, layer.gate_up, layer.down, activation=options["activation"], residual=x
            )
        return x

    def assert_same_bits(self, x, state):
        """Returns the result."""
        other = state.clone()
        want = self.in_turn(x, other)
        got = self.at_once(x, state)
        for ours, theirs in ((got, want), (state.pages, other.pages), (state.scales, other.scales)):
            assert ours is None or torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
        return got
