"""Our recurrent ops beside flash-linear-attention's (`pip install fla-core`), in microseconds for one layer.

A point of one token is a decoding step, and any other a prompt. `difference` is the relative one of the two results.
"""

import argparse
import csv
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from timing import replay_us
from torch import Tensor
from torch.nn.functional import softplus

import torch_marlin as tm

POINTS = ["1x1", "8x1", "32x1", "128x1", "1x128", "1x8192", "1x32768", "8x1024", "128x512"]
TAPS = 4
STEPS = 4  # we write a state at every fourth
LEAST_LAYERS = 8
LEAST_STATE_BYTES = 256 << 20  # over the layers, so that no step finds its state in the L2 cache


class Shape(NamedTuple):
    rule: str
    key_heads: int
    heads: int
    key_width: int
    value_width: int


SHAPES = {
    "qwen3.5-35b": Shape("delta", key_heads=16, heads=32, key_width=128, value_width=128),
    "kimi-linear": Shape("kda", key_heads=32, heads=32, key_width=128, value_width=128),
    "nemotron-3-nano": Shape("mamba", key_heads=8, heads=64, key_width=128, value_width=64),
}


class Batch:
    def __init__(self, point: str, dtype: torch.dtype = torch.bfloat16) -> None:
        self.requests, self.tokens = map(int, point.split("x"))
        self.dtype = dtype
        self.is_step = self.tokens == 1
        slots = torch.arange(self.requests)
        self.positions = torch.zeros_like(slots)
        self.runs = (slots, self.positions, (slots + 1) * self.tokens)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(self.requests, self.tokens, *shape, dtype=self.dtype)

    def advance(self) -> None:
        """A prompt starts anew each time."""
        if self.is_step:
            self.positions += 1


class Layer(NamedTuple):
    ours: Callable[[], Tensor]
    theirs: Callable[[Any], tuple[Tensor, Any]]  # from a state to the result and the next state
    state: Tensor | None


def delta_rule(shape: Shape, batch: Batch) -> Layer:
    """Both sides take the gates before their activations, and normalize q and k themselves."""
    channels = (shape.key_width,) if shape.rule == "kda" else ()
    q, k = (batch.noise(shape.key_heads, shape.key_width) for _ in range(2))
    inputs = (q, k, batch.noise(shape.heads, shape.value_width), batch.noise(shape.heads, *channels))
    beta = batch.noise(shape.heads)
    a_log = torch.randn(shape.heads) - 2
    dt_bias = torch.randn(shape.heads, *channels)
    module = tm.nn.GatedRecurrence(batch.requests, shape.key_width, shape.value_width, a_log, dt_bias)
    ours = partial(module, *(each.flatten(0, 1) for each in inputs), *batch.runs, beta=beta.flatten(0, 1))
    if shape.rule == "kda":
        function = fused_recurrent_kda if batch.is_step else chunk_kda
    else:
        function = fused_recurrent_gated_delta_rule if batch.is_step else chunk_gated_delta_rule
    options = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
    gates = {"beta": beta, "A_log": a_log, "dt_bias": dt_bias.flatten()}

    def theirs(state: Tensor | None) -> tuple[Tensor, Tensor]:
        return function(*inputs, **gates, **options, initial_state=state, output_final_state=True)

    return Layer(ours, theirs, empty_state(shape, batch))


def mamba(shape: Shape, batch: Batch) -> Layer:
    """Their nearest op is simple GLA. It gets its gates, and q and k for each head, made beforehand and untimed."""
    q, k = (batch.noise(shape.key_heads, shape.key_width) for _ in range(2))
    v = batch.noise(shape.heads, shape.value_width)
    dt = batch.noise(shape.heads)
    a_log = torch.randn(shape.heads) - 2
    dt_bias = torch.randn(shape.heads)
    module = tm.nn.GatedRecurrence(batch.requests, shape.key_width, shape.value_width, a_log, dt_bias, delta=False)
    ours = partial(module, *(each.flatten(0, 1) for each in (q, k, v, dt)), *batch.runs)
    steps = softplus(dt + dt_bias)
    repeated = [each.repeat_interleave(shape.heads // shape.key_heads, 2) for each in (q, k)]
    inputs = (*repeated, (v * steps[..., None]).to(v.dtype), -a_log.exp() * steps)
    function = fused_recurrent_simple_gla if batch.is_step else chunk_simple_gla

    def theirs(state: Tensor | None) -> tuple[Tensor, Tensor]:
        return function(*inputs, scale=1.0, initial_state=state, output_final_state=True)

    return Layer(ours, theirs, empty_state(shape, batch))


def empty_state(shape: Shape, batch: Batch) -> Tensor | None:
    return torch.zeros(batch.requests, shape.heads, shape.key_width, shape.value_width) if batch.is_step else None


def recurrence(shape: Shape, batch: Batch) -> Layer:
    return (mamba if shape.rule == "mamba" else delta_rule)(shape, batch)


def convolution(shape: Shape, batch: Batch) -> Layer:
    channels = 2 * shape.key_heads * shape.key_width + shape.heads * shape.value_width
    x = batch.noise(channels)
    weight = torch.randn(channels, TAPS, dtype=x.dtype)
    bias = torch.randn(channels, dtype=x.dtype) if shape.rule == "mamba" else None
    ours = partial(tm.nn.CausalConv(batch.requests, weight, bias, silu=True), x.flatten(0, 1), *batch.runs)
    options = {"weight": weight, "bias": bias, "activation": "silu"}
    if batch.is_step:
        return Layer(ours, partial(causal_conv1d_update, x, **options), x.new_zeros(batch.requests, channels, TAPS))
    return Layer(ours, lambda state: causal_conv1d(x, **options, output_final_state=True), None)


def norm(shape: Shape, batch: Batch) -> Layer:
    groups = shape.key_heads if shape.rule == "mamba" else shape.heads
    width = shape.heads * shape.value_width // groups
    x, gate = (batch.noise(groups, width).flatten(0, 1) for _ in range(2))
    if shape.rule == "mamba":
        weight = torch.randn(groups, width, dtype=x.dtype)
        module = tm.nn.GatedNorm(weight, gate_first=True)
        grouped = {"group_size": width, "norm_before_gate": False}
        theirs = partial(rmsnorm_fn, x.flatten(1), weight.flatten(), None, gate.flatten(1), **grouped)
    else:
        weight = torch.randn(width, dtype=x.dtype)
        activation = "sigmoid" if shape.rule == "kda" else "silu"
        module = tm.nn.GatedNorm(weight, activation=activation)
        theirs = partial(rms_norm_gated, x, gate, weight, None, activation)
    return Layer(partial(module, x, gate), lambda state: (theirs(), None), None)


OPS = {"gated_recurrence": recurrence, "causal_conv": convolution, "gated_norm": norm}
Maker = Callable[[Shape, Batch], Layer]


def difference(make: Maker, shape: Shape, batch: Batch) -> float:
    """After a prompt, or after enough steps that we have written the state."""
    layer = make(shape, batch)
    state = layer.state
    for _ in range(STEPS + 2 if batch.is_step else 1):
        got = layer.ours()
        want, state = layer.theirs(state)
        batch.advance()
    return float(torch.dist(got.flatten().float(), want.flatten().float()) / want.float().norm())


def first_call_seconds(make: Maker, shape: Shape, batch: Batch) -> float:
    """Theirs, in which Triton compiles and tunes whatever its cache lacks."""
    layer = make(shape, batch)
    start = time.perf_counter()
    layer.theirs(layer.state)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def times(make: Maker, shape: Shape, batch: Batch) -> tuple[float, float]:
    """Ours and theirs. Ours includes a launch for all the layers that counts the positions up."""
    state_bytes = 4 * batch.requests * shape.heads * shape.key_width * shape.value_width
    count = max(LEAST_LAYERS, LEAST_STATE_BYTES // state_bytes) if batch.is_step else 1
    layers = [make(shape, batch) for _ in range(count)]
    written: list[Any] = [None] * count  # so that each layer writes its state to memory of its own

    def ours() -> None:
        for layer in layers:
            layer.ours()
        batch.advance()

    def theirs() -> None:
        for index, layer in enumerate(layers):
            written[index] = layer.theirs(layer.state)[1]

    return replay_us([ours] * STEPS) / count, replay_us([theirs] * STEPS) / count


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--points", nargs="+", default=POINTS, help="requests x tokens")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    rows = csv.writer(sys.stdout)
    rows.writerow(["card", "shape", "op", "point", "ours_us", "fla_us", "speedup", "difference", "fla_first_s"])
    for shape, op, point in product(args.shapes, args.ops, args.points):
        first = first_call_seconds(OPS[op], SHAPES[shape], Batch(point))
        apart = difference(OPS[op], SHAPES[shape], Batch(point))
        ours, theirs = times(OPS[op], SHAPES[shape], Batch(point))
        figures = (f"{figure:.4g}" for figure in (ours, theirs, theirs / ours, apart, first))
        rows.writerow([torch.cuda.get_device_name(), shape, op, point, *figures])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
