"""Whole decoder layers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights.weight import QuantizedWeight
from ..meta.checks import as_integer
from ..meta.layers import FLOATS, OPTIONAL, PRODUCTS, PROJECTIONS
from ._moe import _parts


class LayerWeights(NamedTuple):
    """One layer of `ops.decode_layers`: attention and then experts, each after an RMS norm.

    All that is not quantized has the activations' dtype, and all from `q_norm` on may be left out.
    q, k, v, out: [their heads * width, hidden], and [hidden, heads * width] for the last, quantized or not.
    gate_up, down, and their biases: as in `ops.fused_moe`.
    router: [experts, hidden].
    q_norm, k_norm: [width], over each head.
    q_bias, k_bias, v_bias, out_bias, router_bias: [rows].
    sinks: [heads], as in `ops.paged_attention`.
    """

    attention_norm: Tensor
    q: QuantizedWeight | Tensor
    k: QuantizedWeight | Tensor
    v: QuantizedWeight | Tensor
    out: QuantizedWeight | Tensor
    experts_norm: Tensor
    router: Tensor
    gate_up: QuantizedWeight
    down: QuantizedWeight
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    out_bias: Tensor | None = None
    router_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    sinks: Tensor | None = None


def _described(weight: QuantizedWeight) -> str:
    return f"({weight.extra_repr()}, {weight._layout.scale_type.name} scales, gated={weight.gated})"


def _packed(layers: Sequence[LayerWeights], name: str) -> tuple[list[Tensor], str]:
    """Each layer's bytes, and the layout that they share."""
    _, first = _parts(f"layers[0].{name}", getattr(layers[0], name))
    tensors = []
    for index, layer in enumerate(layers):
        weight = getattr(layer, name)
        packed, layout = _parts(f"layers[{index}].{name}", weight)
        if layout != first:
            raise ValueError(
                f"layers[{index}].{name}: must be packed as the first layer's is, "
                f"{_described(getattr(layers[0], name))}, got {_described(weight)}"
            )
        if weight._is_in_host:
            raise ValueError(f"layers[{index}].{name}: must lie on the device, got a weight in host memory")
        tensors.append(packed)
    return tensors, first


def _floats(layers: Sequence[LayerWeights], name: str) -> list[Tensor]:
    tensors = [getattr(layer, name) for layer in layers]
    if name in OPTIONAL and all(tensor is None for tensor in tensors):
        return []
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            rule = " in all layers or in none" if name in (*OPTIONAL, *PROJECTIONS) else ""
            raise TypeError(f"layers[{index}].{name}: must be a tensor{rule}, got {type(tensor).__name__}")
    return tensors


def _product(layers: Sequence[LayerWeights], name: str) -> tuple[list[Tensor], str | None]:
    if name in PROJECTIONS and not isinstance(getattr(layers[0], name), QuantizedWeight):
        return _floats(layers, name), None
    return _packed(layers, name)


def weight_arguments(layers: Sequence[LayerWeights]) -> list[Any]:
    """The op's, from `q` to `sinks`."""
    if not isinstance(layers, Sequence) or not layers or not all(isinstance(each, LayerWeights) for each in layers):
        raise TypeError(f"layers: must be a list of one or more LayerWeights, got {layers!r:.80}")
    products = [_product(layers, name) for name in PRODUCTS]
    floats = [_floats(layers, name) for name in FLOATS]
    return [*(tensors for tensors, _ in products), *(layout for _, layout in products), *floats]


def layer_indices(global_layers: Iterable[int]) -> list[int]:
    if not isinstance(global_layers, Iterable):
        raise TypeError(f"global_layers: must be a list of indices, got {global_layers!r}")
    return [as_integer(f"global_layers[{place}]", index) for place, index in enumerate(global_layers)]


def decode_layers(
    x: Tensor,
    layers: Sequence[LayerWeights],
    top_k: int,
    pages: Tensor,
    page_table: Tensor,
    positions: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    page_scales: Tensor | None = None,
    eps: float = 1e-6,
    window: int | None = None,
    scale: float | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    branch_scale: float = 1.0,
    global_layers: Sequence[int] = (),
    global_pages: Tensor | None = None,
    global_table: Tensor | None = None,
    global_scales: Tensor | None = None,
) -> Tensor:
    """Takes each request's next token x [requests, hidden] through layers that are alike, and stores its keys.

    Alike means that each weight has the same shape, format, group size and kind of scales in all layers, and that what
    may be left out is in all of them or in none.

    It gives the bits of `fused_qkv`, `paged_attention`, `fused_linear`, `fused_router` and `fused_moe` in turn, with a
    renormalized softmax for the router. For one request it is one launch, where the layers and the GPU allow that.

    pages, page_scales: as in `paged_attention`, with a first dimension for the layers, which share the table.
    page_table, positions: as there. Padding stores nothing, and its row of the result means nothing.
    cos, sin: float32 [requests, angles].
    eps: that of all the norms.
    window, scale: those of attention's scores.
    activation, alpha, limit: as in `fused_moe`, for a gated activation.
    branch_scale: it multiplies what attention and the experts add to x.
    global_layers: the rising indices of some, but not all, layers that see all keys in spite of the window. `pages`
        leaves them out. They have `global_pages`, `global_table` and `global_scales`, with pages of the same kind in
        any number. So `page_table` may drop the pages that the window has passed.
    """
    state = (pages, page_table, positions, cos, sin, page_scales)
    settings = (eps, window, scale, activation, alpha, limit, branch_scale)
    global_pool = (layer_indices(global_layers), global_pages, global_table, global_scales)
    return torch.ops.marlin.decode_layers.default(x, *weight_arguments(layers), top_k, *state, *settings, *global_pool)
