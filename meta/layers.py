"""Whole decoder layers."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import GATED
from .._weights.layout import parse_layout
from .checks import check_finite, check_gating, check_tensor, check_weight
from .decoder import Projection, check_input, product_flops
from .experts import check_experts
from .pages import PagedAttention, paged_attention
from .registry import op
from .routing import check_rule

PROJECTIONS = ("q", "k", "v", "out")  # which may be unquantized
PRODUCTS = (*PROJECTIONS, "gate_up", "down")
EXTRAS = ("q_bias", "k_bias", "v_bias", "out_bias", "router_bias", "gate_up_bias", "down_bias", "sinks")
OPTIONAL = ("q_norm", "k_norm", *EXTRAS)
FLOATS = ("attention_norm", "experts_norm", "router", *OPTIONAL)


class Layouts(NamedTuple):
    """None: those weights are floats [rows, columns]."""

    q: str | None
    k: str | None
    v: str | None
    out: str | None
    gate_up: str
    down: str


class Pool(NamedTuple):
    """The keys of the layers that have one window."""

    pages: Tensor
    table: Tensor
    scales: Tensor | None
    window: int | None


class DecodeLayers(NamedTuple):
    """The op's arguments. The lists of tensors have one for each layer, and those from `q_norm` on may be empty."""

    x: Tensor
    q: Sequence[Tensor]
    k: Sequence[Tensor]
    v: Sequence[Tensor]
    out: Sequence[Tensor]
    gate_up: Sequence[Tensor]
    down: Sequence[Tensor]
    q_layout: str | None
    k_layout: str | None
    v_layout: str | None
    out_layout: str | None
    gate_up_layout: str
    down_layout: str
    attention_norm: Sequence[Tensor]
    experts_norm: Sequence[Tensor]
    router: Sequence[Tensor]
    q_norm: Sequence[Tensor]
    k_norm: Sequence[Tensor]
    q_bias: Sequence[Tensor]
    k_bias: Sequence[Tensor]
    v_bias: Sequence[Tensor]
    out_bias: Sequence[Tensor]
    router_bias: Sequence[Tensor]
    gate_up_bias: Sequence[Tensor]
    down_bias: Sequence[Tensor]
    sinks: Sequence[Tensor]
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
    alpha: float | None = None
    limit: float | None = None
    branch_scale: float = 1.0
    global_layers: Sequence[int] = ()
    global_pages: Tensor | None = None
    global_table: Tensor | None = None
    global_scales: Tensor | None = None

    @property
    def layouts(self) -> Layouts:
        return Layouts(*(getattr(self, f"{name}_layout") for name in PRODUCTS))

    @property
    def width(self) -> int:
        return self.pages.shape[-1]

    def optional(self, name: str, layer: int) -> Tensor | None:
        tensors = getattr(self, name)
        return tensors[layer] if tensors else None

    def projection(self, name: str, layer: int = 0) -> Projection:
        layout = getattr(self, f"{name}_layout")
        return Projection(getattr(self, name)[layer], layout, self.optional(f"{name}_bias", layer))

    def pool(self, is_global: bool) -> Pool:
        if not is_global:
            return Pool(self.pages, self.page_table, self.page_scales, self.window)
        assert self.global_pages is not None and self.global_table is not None
        return Pool(self.global_pages, self.global_table, self.global_scales, None)

    def place(self, layer: int) -> tuple[bool, int]:
        """Whether the layer is global, and its index in its pool."""
        earlier = len([each for each in self.global_layers if each < layer])
        return (True, earlier) if layer in self.global_layers else (False, layer - earlier)

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settled: bool = False) -> PagedAttention:
        """One layer's. q, k, v: [requests, their heads * width]."""
        q, k, v = (each.unflatten(1, (1, each.shape[1] // self.width, self.width)) for each in (q, k, v))
        cos, sin = (None if table is None else table[:, None] for table in (self.cos, self.sin))
        is_global, place = self.place(layer)
        pool = self.pool(is_global)
        scales = None if pool.scales is None else pool.scales[place]
        heads = (cos, sin, scales, self.optional("q_norm", layer), self.optional("k_norm", layer), self.eps)
        scores = (self.optional("sinks", layer), pool.window, self.scale, True, settled)
        return PagedAttention(q, k, v, pool.pages[place], pool.table, self.positions, *heads, *scores)

    def attention_in(self, is_global: bool) -> PagedAttention:
        """That of a pool's first layer, with q, k and v that hold nothing."""
        layer = next(each for each in range(len(self.q)) if (each in self.global_layers) == is_global)
        q, k = (self.x.new_empty(()).expand(self.x.shape[0], self.projection(name).rows) for name in "qk")
        return self.attention(layer, q, k, k)


def _check_lengths(call: DecodeLayers) -> None:
    layers = len(call.q)
    if layers < 1:
        raise ValueError("q: must have a tensor for each of one or more layers, got none")
    for name in (*PRODUCTS, *FLOATS):
        count = len(getattr(call, name))
        if count != layers and (count or name not in OPTIONAL):
            raise ValueError(f"{name}: must have a tensor for each of the {layers} layers of q, got {count}")


def check_global_layers(global_layers: Sequence[int], layers: int, window: int | None) -> None:
    listed = list(global_layers)
    if listed != [layer for layer in range(layers) if layer in listed] or len(listed) == layers:
        raise ValueError(f"global_layers: must be some but not all of 0..{layers - 1}, rising, got {listed}")
    if listed and window is None:
        raise ValueError(f"global_layers: needs a window for the other layers, got {listed} and none")


def _check_pool(pool: Pool, name: str, scales_name: str, layers: int, like: Tensor) -> None:
    """As far as `paged_attention`'s checks of one layer cannot."""
    check_tensor(name, pool.pages, (like.dtype,), (layers, "pages", *like.shape[2:]), like.device)
    if pool.scales is not None:
        check_tensor(scales_name, pool.scales, (torch.float32,), pool.pages.shape[:-1], like.device)
    for own, tensor in ((name, pool.pages), (scales_name, pool.scales)):
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{own}: must be contiguous, got strides {tensor.stride()}")


def _check_pages(call: DecodeLayers) -> None:
    pages = call.pages
    check_global_layers(call.global_layers, len(call.q), call.window)
    local = len(call.q) - len(call.global_layers)
    check_tensor("pages", pages, (pages.dtype,), (local, "pages", "key heads", 2, "tokens", "width"), call.x.device)
    if min(pages.shape[2], call.width) < 1:
        raise ValueError(f"pages: must have key heads and a width, got shape {list(pages.shape)}")
    _check_pool(call.pool(False), "pages", "page_scales", local, pages)
    for name, local_name in (
        ("global_pages", "pages"),
        ("global_table", "page_table"),
        ("global_scales", "page_scales"),
    ):
        is_needed = bool(call.global_layers) and getattr(call, local_name) is not None
        if (getattr(call, name) is not None) != is_needed:
            rule = "is needed beside global_layers and" if is_needed else "must be None without global_layers or"
            raise ValueError(f"{name}: {rule} {local_name}, got {'None' if is_needed else 'a tensor'}")
    if call.global_layers:
        pool = call.pool(True)
        check_tensor("page_table", call.page_table, (torch.int32,), ("requests", "columns"), pages.device)
        _check_pool(pool, "global_pages", "global_scales", len(call.global_layers), pages)
        check_tensor("global_table", pool.table, (torch.int32,), (call.page_table.shape[0], "columns"), pages.device)
        for name, tensor in (("global_pages", pool.pages), ("global_table", pool.table)):
            if tensor.shape[1] < 1:
                raise ValueError(f"{name}: must have a page, got shape {list(tensor.shape)}")


def _matrix_shapes(call: DecodeLayers) -> dict[str, tuple[int, int]]:
    """Those that the first q and the pages call for."""
    hidden = parse_layout(call.gate_up_layout).columns
    if call.q_layout is None:
        check_tensor("q[0]", call.q[0], (call.q[0].dtype,), ("rows", "hidden"), call.x.device)
    rows = call.projection("q").rows
    if rows % call.width:
        raise ValueError(f"q: its rows must be whole heads of the pages' width {call.width}, got {rows}")
    key_rows = call.pages.shape[2] * call.width
    return {"q": (rows, hidden), "k": (key_rows, hidden), "v": (key_rows, hidden), "out": (hidden, rows)}


def _check_projections(call: DecodeLayers, shapes: dict[str, tuple[int, int]]) -> None:
    x = call.x
    for name, shape in shapes.items():
        text = getattr(call, f"{name}_layout")
        if text is not None:
            layout = parse_layout(text)
            check_gating(name, layout, False)
            if (layout.rows, layout.columns) != shape:
                raise ValueError(
                    f"{name}: matrices must be {list(shape)} to fit the experts and the pages, "
                    f"got {[layout.rows, layout.columns]}"
                )
        for layer, weight in enumerate(getattr(call, name)):
            if text is None:
                check_tensor(f"{name}[{layer}]", weight, (x.dtype,), shape, x.device)
            else:
                check_weight(f"{name}[{layer}]", weight, text, 1, x.device)


def _check_experts(call: DecodeLayers) -> int:
    """Returns their number."""
    experts = call.gate_up[0].shape[0] if call.gate_up[0].dim() else 0
    for name in ("gate_up", "down"):
        for layer, packed in enumerate(getattr(call, name)):
            check_weight(f"{name}[{layer}]", packed, getattr(call, f"{name}_layout"), "matrices", call.x.device)
            if packed.shape[0] != experts:
                raise ValueError(f"{name}[{layer}]: must hold {experts} matrices, got {packed.shape[0]}")
    shared = {name: getattr(call, name) for name in ("gate_up_layout", "down_layout", "activation", "alpha", "limit")}
    absent = dict.fromkeys(("gate_up_bias", "down_bias", "expert_map", "activation_format"))
    check_experts(SimpleNamespace(gate_up=call.gate_up[0], down=call.down[0], **shared, **absent), call.x.device)
    check_rule(experts, call.top_k, "softmax", False, 1, None, 1.0)
    return experts


def _check_floats(call: DecodeLayers, matrices: dict[str, tuple[int, int]], experts: int) -> None:
    query_rows, hidden = matrices["q"]
    shapes: dict[str, tuple[int, ...]] = {f"{name}_bias": shape[:1] for name, shape in matrices.items()}
    shapes |= {
        "attention_norm": (hidden,),
        "experts_norm": (hidden,),
        "router": (experts, hidden),
        "q_norm": (call.width,),
        "k_norm": (call.width,),
        "router_bias": (experts,),
        "gate_up_bias": (experts, parse_layout(call.gate_up_layout).rows),
        "down_bias": (experts, hidden),
        "sinks": (query_rows // call.width,),
    }
    for name in FLOATS:
        for layer, tensor in enumerate(getattr(call, name)):
            check_tensor(f"{name}[{layer}]", tensor, (call.x.dtype,), shapes[name], call.x.device)


def _check_attention(call: DecodeLayers) -> None:
    """What a pool's layers share, through the checks of the first one's op."""
    x = call.x
    if call.cos is not None:
        check_tensor("cos", call.cos, (torch.float32,), (x.shape[0], "angles"), x.device)
        if not 1 <= call.cos.shape[1] <= call.width // 2:
            raise ValueError(f"cos: must have rows of 1..{call.width // 2} angles, got {list(call.cos.shape)}")
    if call.sin is not None:
        shape = (x.shape[0], "angles") if call.cos is None else call.cos.shape
        check_tensor("sin", call.sin, (torch.float32,), shape, x.device)
    paged_attention(call.attention_in(False))
    if call.global_layers:
        paged_attention(call.attention_in(True))


def _flops(call: Any) -> int:
    """Those of the products, as for the ops in turn."""
    dense = [(getattr(call, name)[0], getattr(call, f"{name}_layout")) for name in ("q", "q", "k", "v")]  # out is as q
    routed = call.top_k * parse_layout(call.gate_up_layout).rows * 3 // 2
    return len(call.q) * (product_flops(call.x, *dense, (call.router[0], None)) + 2 * call.x[0] * call.x[1] * routed)


def _declared(kind: str, names: Sequence[str], suffix: str = "") -> str:
    return ", ".join(f"{kind} {name}{suffix}" for name in names)


@op(
    f"(Tensor x, {_declared('Tensor[]', PRODUCTS)}, {_declared('str?', PROJECTIONS, '_layout')}, "
    f"str gate_up_layout, str down_layout, {_declared('Tensor[]', FLOATS)}, int top_k, "
    "Tensor(a!) pages, Tensor page_table, Tensor positions, Tensor? cos=None, Tensor? sin=None, "
    "Tensor(b!)? page_scales=None, float eps=1e-06, int? window=None, float? scale=None, str activation='silu', "
    "float? alpha=None, float? limit=None, float branch_scale=1.0, int[] global_layers=[], "
    "Tensor(c!)? global_pages=None, Tensor? global_table=None, Tensor(d!)? global_scales=None) -> Tensor",
    record=DecodeLayers,
    flops=_flops,
)
def decode_layers(call: DecodeLayers) -> Tensor:
    x = call.x
    _check_lengths(call)
    dtypes = dict.fromkeys((call.router[0].dtype, call.attention_norm[0].dtype))  # x is at fault if it has neither
    check_tensor("x", x, list(dtypes), ("requests", parse_layout(call.gate_up_layout).columns), x.device)
    check_input(x, "attention_norm", None, call.eps)
    if call.activation not in GATED:
        raise ValueError(f"activation: must be one of {list(GATED)}, got {call.activation!r}")
    check_finite("branch_scale", call.branch_scale)
    _check_pages(call)
    matrices = _matrix_shapes(call)
    _check_projections(call, matrices)
    _check_floats(call, matrices, _check_experts(call))
    _check_attention(call)
    return x.new_empty(x.shape)
