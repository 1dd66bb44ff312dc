"""Whole decoder layers."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights.layout import parse_layout
from .checks import check_finite, check_gating, check_tensor, check_weight
from .decoder import check_input, product_flops
from .experts import check_experts
from .pages import PagedAttention, paged_attention
from .registry import op
from .routing import check_rule

PRODUCTS = ("q", "k", "v", "out", "gate_up", "down")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


class Layouts(NamedTuple):
    q: str
    k: str
    v: str
    out: str
    gate_up: str
    down: str


class DecodeLayers(NamedTuple):
    """The op's arguments. The lists of tensors have one for each layer."""

    x: Tensor
    q: Sequence[Tensor]
    k: Sequence[Tensor]
    v: Sequence[Tensor]
    out: Sequence[Tensor]
    gate_up: Sequence[Tensor]
    down: Sequence[Tensor]
    layouts: Sequence[str]
    attention_norm: Sequence[Tensor]
    experts_norm: Sequence[Tensor]
    router: Sequence[Tensor]
    q_norm: Sequence[Tensor]  # or empty
    k_norm: Sequence[Tensor]
    top_k: int
    pages: Tensor
    page_table: Tensor
    positions: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    page_scales: Tensor | None = None
    eps: float = 1e-6
    window: int | None = None
    scale: float | None = None
    activation: str = "silu"
    branch_scale: float = 1.0

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settled: bool = False) -> PagedAttention:
        """One layer's. q, k, v: [requests, their heads * width]."""
        q, k, v = (each.unflatten(1, (1, each.shape[1] // self.width, self.width)) for each in (q, k, v))
        cos, sin = (None if table is None else table[:, None] for table in (self.cos, self.sin))
        scales = None if self.page_scales is None else self.page_scales[layer]
        q_norm, k_norm = (norms[layer] if norms else None for norms in (self.q_norm, self.k_norm))
        heads = (cos, sin, scales, q_norm, k_norm, self.eps)
        scores = (None, self.window, self.scale, True, settled)
        return PagedAttention(q, k, v, self.pages[layer], self.page_table, self.positions, *heads, *scores)

    @property
    def width(self) -> int:
        return self.pages.shape[-1]


def _check_lengths(call: DecodeLayers) -> None:
    layers = len(call.q)
    if layers < 1:
        raise ValueError("q: must have a tensor for each of one or more layers, got none")
    for name in (*PRODUCTS, "attention_norm", "experts_norm", "router", "q_norm", "k_norm"):
        count = len(getattr(call, name))
        if count != layers and (count or name not in ("q_norm", "k_norm")):
            raise ValueError(f"{name}: must have a tensor for each of the {layers} layers of q, got {count}")
    if len(call.layouts) != len(PRODUCTS):
        raise ValueError(f"layouts: must be those of {', '.join(PRODUCTS)}, got {len(call.layouts)}")


def _check_pages(call: DecodeLayers) -> None:
    """As far as `paged_attention`'s checks of one layer cannot."""
    pages = call.pages
    check_tensor(
        "pages", pages, (pages.dtype,), (len(call.q), "pages", "key heads", 2, "tokens", "width"), call.x.device
    )
    if min(pages.shape[2], call.width) < 1:
        raise ValueError(f"pages: must have key heads and a width, got shape {list(pages.shape)}")
    if call.page_scales is not None:
        check_tensor("page_scales", call.page_scales, (torch.float32,), pages.shape[:-1], pages.device)
    for name, tensor in (("pages", pages), ("page_scales", call.page_scales)):
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name}: must be contiguous, got strides {tensor.stride()}")


def _check_sizes(call: DecodeLayers) -> None:
    q, k, v, out, gate_up, _ = map(parse_layout, call.layouts)
    hidden = q.columns
    dtypes = dict.fromkeys((call.router[0].dtype, call.attention_norm[0].dtype))  # x is at fault if it has neither
    check_tensor("x", call.x, list(dtypes), ("requests", hidden), call.x.device)
    if q.rows % call.width:
        raise ValueError(f"q: its rows must be whole heads of the pages' width {call.width}, got {q.rows}")
    key_rows = call.pages.shape[2] * call.width
    for name, layout, shape in (
        ("q", q, (q.rows, hidden)),
        ("k", k, (key_rows, hidden)),
        ("v", v, (key_rows, hidden)),
        ("out", out, (hidden, q.rows)),
        ("gate_up", gate_up, (gate_up.rows, hidden)),
    ):
        check_gating(name, layout, name == "gate_up")
        if (layout.rows, layout.columns) != shape:
            raise ValueError(
                f"{name}: matrices must be {list(shape)} to fit x and the pages, got {[layout.rows, layout.columns]}"
            )


def _check_layer(call: DecodeLayers, layer: int) -> None:
    x = call.x
    layouts = Layouts(*call.layouts)
    experts = call.gate_up[0].shape[0] if call.gate_up[0].dim() else 0
    for name in PRODUCTS:
        count = experts if name in ("gate_up", "down") else 1
        packed = getattr(call, name)[layer]
        check_weight(f"{name}[{layer}]", packed, getattr(layouts, name), "matrices", x.device)
        if packed.shape[0] != count:
            raise ValueError(f"{name}[{layer}]: must hold {count} matrices, got {packed.shape[0]}")
    check_input(x, f"attention_norm[{layer}]", call.attention_norm[layer], call.eps)
    check_input(x, f"experts_norm[{layer}]", call.experts_norm[layer], call.eps)
    check_tensor(f"router[{layer}]", call.router[layer], (x.dtype,), (experts, x.shape[1]), x.device)
    for name in ("q_norm", "k_norm"):
        if norms := getattr(call, name):
            check_tensor(f"{name}[{layer}]", norms[layer], (x.dtype,), (call.width,), x.device)


def _check_blocks(call: DecodeLayers) -> None:
    """What all layers share, through the checks of the first one's ops."""
    x = call.x
    layouts = Layouts(*call.layouts)
    weights = {"gate_up": call.gate_up[0], "down": call.down[0]}
    absent = dict.fromkeys(("gate_up_bias", "down_bias", "expert_map", "alpha", "limit", "activation_format"))
    kinds = {"gate_up_layout": layouts.gate_up, "down_layout": layouts.down, "activation": call.activation}
    check_experts(SimpleNamespace(**weights, **absent, **kinds), x.device)
    check_rule(call.router[0].shape[0], call.top_k, "softmax", False, 1, None, 1.0)
    if call.cos is not None:
        check_tensor("cos", call.cos, (torch.float32,), (x.shape[0], "angles"), x.device)
        if not 1 <= call.cos.shape[1] <= call.width // 2:
            raise ValueError(f"cos: must have rows of 1..{call.width // 2} angles, got {list(call.cos.shape)}")
    if call.sin is not None:
        shape = (x.shape[0], "angles") if call.cos is None else call.cos.shape
        check_tensor("sin", call.sin, (torch.float32,), shape, x.device)
    q, k = (x.new_empty(x.shape[0], parse_layout(layout).rows) for layout in layouts[:2])
    paged_attention(call.attention(0, q, k, k))


def _flops(call: Any) -> int:
    """Those of the products, as for the ops in turn."""
    layouts = [(None, layout) for layout in call.layouts]
    dense = product_flops(call.x, *layouts[:3], (call.router[0], None))
    q, gate_up = (parse_layout(call.layouts[index]) for index in (0, 4))
    others = 2 * call.x[0] * call.x[1] * (q.rows + call.top_k * gate_up.rows * 3 // 2)
    return len(call.q) * (dense + others)


@op(
    "(Tensor x, Tensor[] q, Tensor[] k, Tensor[] v, Tensor[] out, Tensor[] gate_up, Tensor[] down, str[] layouts, "
    "Tensor[] attention_norm, Tensor[] experts_norm, Tensor[] router, Tensor[] q_norm, Tensor[] k_norm, int top_k, "
    "Tensor(a!) pages, Tensor page_table, Tensor positions, Tensor? cos=None, Tensor? sin=None, "
    "Tensor(b!)? page_scales=None, float eps=1e-06, int? window=None, float? scale=None, str activation='silu', "
    "float branch_scale=1.0) -> Tensor",
    record=DecodeLayers,
    flops=_flops,
)
def decode_layers(call: DecodeLayers) -> Tensor:
    x = call.x
    check_tensor("x", x, (x.dtype,), ("requests", "hidden"), x.device)
    check_input(x, "attention_norm", None, call.eps)
    if call.activation not in ACTIVATIONS:
        raise ValueError(f"activation: must be one of {list(ACTIVATIONS)}, got {call.activation!r}")
    check_finite("branch_scale", call.branch_scale)
    _check_lengths(call)
    _check_pages(call)
    _check_sizes(call)
    for layer in range(len(call.q)):
        _check_layer(call, layer)
    _check_blocks(call)
    return x.new_empty(x.shape)
