"""Random layers for `decode_layers`, with their state, and the same through the other ops."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from reference import Scheme, random_weight

import torch_marlin as tm
from torch_marlin import ops
from torch_marlin.meta.layers import EXTRAS

LIKE_GPT_OSS = {
    "layers": 3,
    "attention": None,
    "scheme": Scheme("mxfp4", 32),
    "extras": EXTRAS,
    "options": {"window": 50, "global_layers": [1], "activation": "swiglu_oai", "limit": 2.0, "branch_scale": 0.5},
}


class State(NamedTuple):
    """The op's arguments from `pages` to `sin`, the scales of FP8 pages, and the global layers' pool."""

    pages: torch.Tensor
    table: torch.Tensor
    positions: torch.Tensor
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    scales: torch.Tensor | None
    global_pages: torch.Tensor | None = None
    global_table: torch.Tensor | None = None
    global_scales: torch.Tensor | None = None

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
    attention: Scheme | None = field(default=Scheme("int4", 128))  # None leaves it unquantized
    unquantized: tuple = ()  # or only these
    extras: tuple = ()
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
        floats = shapes if self.attention is None else self.unquantized
        packed = {name: shape for name, shape in shapes.items() if name not in floats}
        pairs = {name: random_weight(shape, self.attention, self.device) for name, shape in packed.items()}
        gate_up, values = random_weight((self.experts, 2 * self.inner, self.hidden), self.scheme, self.device)
        pairs["gate_up"] = gate_up.with_gating(True), values
        pairs["down"] = random_weight((self.experts, self.hidden, self.inner), self.scheme, self.device)
        sizes = {"attention_norm": self.hidden, "experts_norm": self.hidden}
        sizes |= {"q_norm": self.width, "k_norm": self.width} if self.norms_heads else {}
        small = {name: 1 + self._random(size) / 4 for name, size in sizes.items()}
        small["router"] = self._random(self.experts, self.hidden) / self.hidden**0.5
        small |= {name: self._random(*shapes[name]) / shapes[name][1] ** 0.5 for name in floats}
        extras = {f"{name}_bias": shape[:1] for name, shape in shapes.items()}
        extras |= {"gate_up_bias": (self.experts, 2 * self.inner), "down_bias": (self.experts, self.hidden)}
        extras |= {"router_bias": (self.experts,), "sinks": (self.heads,)}
        small |= {name: self._random(*extras[name]) * (4 if name == "sinks" else 0.5) for name in self.extras}
        pairs |= {name: (value.to(self.dtype), value.to(self.dtype).float()) for name, value in small.items()}
        return [tm.LayerWeights(**{name: pair[which] for name, pair in pairs.items()}) for which in (0, 1)]

    def _pool(self, layers, positions, columns, spare):
        """Pages in which each request has random keys before its position, their table and their scales."""
        used = max(0, *positions) // self.page_tokens + 1
        count = used * len(positions)
        pages = self._random(layers, count + spare, self.key_heads, 2, self.page_tokens, self.width)
        scales = torch.randint(-2, 2, pages.shape[:-1], device=self.device).exp2() if self.fp8 else None
        table = torch.full((len(positions), max(used, columns or 0)), -1, dtype=torch.int32, device=self.device)
        table[:, :used] = torch.randperm(count, device=self.device).view(-1, used)
        return pages.to(torch.float8_e4m3fn if self.fp8 else self.dtype), table[:, :columns], scales

    def inputs(self, positions, columns=None):
        """x and the state."""
        global_count = len(self.options.get("global_layers", ()))
        pages, table, scales = self._pool(self.layers - global_count, positions, columns, spare=1)
        global_pool = self._pool(global_count, positions, columns, spare=2) if global_count else ()
        angles = self._random(len(positions), self.rotated // 2)
        turns = (angles.cos(), angles.sin()) if self.rotated else (None, None)
        state = State(pages, table, torch.tensor(positions, device=self.device), *turns, scales, *global_pool)
        return self._random(len(positions), self.hidden).to(self.dtype), state

    def pools(self, state):
        """Each layer's pages, table, scales and window."""

        def layers_of(pages, table, scales, window):
            yield from ((own, table, None if scales is None else scales[i], window) for i, own in enumerate(pages))

        local = layers_of(state.pages, state.table, state.scales, self.options.get("window"))
        others = layers_of(*state[-3:], None)
        return [next(others if i in self.options.get("global_layers", ()) else local) for i in range(self.layers)]

    def at_once(self, x, state):
        pools = {"page_scales": state.scales} | dict(list(state._asdict().items())[-3:])
        return ops.decode_layers(x, self.weights, self.top_k, *state[:5], **pools, **self.options)

    def in_turn(self, x, state):
        eps = self.options.get("eps", 1e-6)
        gain = self.options.get("branch_scale", 1.0)
        activation = {name: self.options[name] for name in ("activation", "alpha", "limit") if name in self.options}
        turns = [None if table is None else table[:, None] for table in (state.cos, state.sin)]
        for layer, (pages, table, scales, window) in zip(self.weights, self.pools(state), strict=True):
            biases = (layer.q_bias, layer.k_bias, layer.v_bias)
            qkv = ops.fused_qkv(x, (layer.q, layer.k, layer.v), biases, norm_weight=layer.attention_norm, eps=eps)
            attended = ops.paged_attention(
                *(each.view(len(x), 1, -1, self.width) for each in qkv),
                pages,
                table,
                state.positions,
                *turns,
                page_scales=scales,
                q_norm=layer.q_norm,
                k_norm=layer.k_norm,
                eps=eps,
                sinks=layer.sinks,
                window=window,
                scale=self.options.get("scale"),
            )
            x = ops.fused_linear(attended.flatten(1), layer.out, layer.out_bias, residual=x, scale=gain)
            norm = {"norm_weight": layer.experts_norm, "eps": eps}
            ids, gains, _, normed = ops.fused_router(x, layer.router, self.top_k, layer.router_bias, scale=gain, **norm)
            biases = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias}
            x = ops.fused_moe(normed, ids, gains, layer.gate_up, layer.down, residual=x, **biases, **activation)
        return x

    def assert_same_bits(self, x, state):
        """Returns the result."""
        other = state.clone()
        want = self.in_turn(x, other)
        got = self.at_once(x, state)
        names = ("pages", "scales", "global_pages", "global_scales")
        for ours, theirs in ((got, want), *((getattr(state, name), getattr(other, name)) for name in names)):
            assert ours is None or torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
        return got
