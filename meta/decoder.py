"""The products around attention and the experts, with the norm before and the residual after."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights.layout import parse_layout
from .checks import FLOAT_DTYPES, ID_DTYPES, activation_dtypes, check_finite, check_gating, check_tensor, check_weight
from .registry import op
from .routing import check_rule

NORM = "Tensor? norm_weight=None, float eps=1e-06"


class Projection(NamedTuple):
    weight: Tensor
    layout: str | None  # None: the weight is floats [rows, columns]
    bias: Tensor | None
    a: Tensor | None = None  # [rank, columns]
    b: Tensor | None = None  # [rank, rows]

    @property
    def rows(self) -> int:
        return self.weight.shape[0] if self.layout is None else parse_layout(self.layout).rows


class FusedLinear(NamedTuple):
    x: Tensor
    weight: Tensor
    layout: str | None
    bias: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    residual: Tensor | None = None
    scale: float = 1.0
    settled: bool = False
    a: Tensor | None = None
    b: Tensor | None = None

    @property
    def projection(self) -> Projection:
        return Projection(self.weight, self.layout, self.bias, self.a, self.b)


class FusedQkv(NamedTuple):
    x: Tensor
    q: Tensor
    q_layout: str | None
    k: Tensor
    k_layout: str | None
    v: Tensor | None
    v_layout: str | None
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    settled: bool = False
    q_a: Tensor | None = None
    q_b: Tensor | None = None
    k_a: Tensor | None = None
    k_b: Tensor | None = None
    v_a: Tensor | None = None
    v_b: Tensor | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        q = Projection(self.q, self.q_layout, self.q_bias, self.q_a, self.q_b)
        k = Projection(self.k, self.k_layout, self.k_bias, self.k_a, self.k_b)
        return (q, k) if self.v is None else (q, k, Projection(self.v, self.v_layout, self.v_bias, self.v_a, self.v_b))


class FusedRouter(NamedTuple):
    x: Tensor
    weight: Tensor
    top_k: int
    bias: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    scoring: str = "softmax"
    renormalize: bool = True
    correction_bias: Tensor | None = None
    groups: int = 1
    kept_groups: int | None = None
    scale: float = 1.0
    float32_logits: bool = False
    ids_dtype: torch.dtype | None = None
    settled: bool = False
    expert_scales: Tensor | None = None


def check_eps(eps: float) -> None:
    if not (hasattr(eps, "__float__") and 0 <= eps < math.inf):
        raise ValueError(f"eps: must be finite and not negative, got {eps!r}")


def check_input(x: Tensor, norm_name: str, norm_weight: Tensor | None, eps: float) -> None:
    check_tensor("x", x, activation_dtypes(x.device), (*x.shape[:-1], "columns"), x.device)
    if x.shape[-1] == 0 or (x.is_cuda and x.shape[-1] % 8):
        raise ValueError(f"x: last dimension must be positive, and a multiple of 8 on CUDA, got {x.shape[-1]}")
    check_eps(eps)
    if norm_weight is not None:
        check_tensor(norm_name, norm_weight, (x.dtype,), x.shape[-1:], x.device)


def product_of(x: Tensor, projection: Projection, name: str, prefix: str) -> Tensor:
    """prefix: of the names of its other arguments."""
    weight, layout, bias, a, b = projection
    if layout is None:
        check_tensor(name, weight, (x.dtype,), ("rows", x.shape[-1]), x.device)
    else:
        shape = check_weight(name, weight, layout, 1, x.device)
        check_gating(name, shape, False)
        check_tensor("x", x, (x.dtype,), (*x.shape[:-1], shape.columns), x.device)
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, FLOAT_DTYPES, (projection.rows,), x.device)
    if a is not None and b is not None:
        check_tensor(f"{prefix}a", a, (x.dtype,), ("rank", x.shape[-1]), x.device)
        check_tensor(f"{prefix}b", b, (x.dtype,), (a.shape[0], projection.rows), x.device)
        if a.shape[0] < 1:
            raise ValueError(f"{prefix}a: its rank must be at least 1, got shape {list(a.shape)}")
    elif a is not b:
        raise ValueError(f"{prefix}{'a' if a is None else 'b'}: both factors must be given together, got None")
    return x.new_empty(*x.shape[:-1], projection.rows)


def product_flops(x: Any, *projections: Any) -> int:
    rows = sum(weight[0] if layout is None else parse_layout(layout).rows for weight, layout, *_ in projections)
    factors = sum(math.prod(shape) for projection in projections for shape in projection[3:] if shape is not None)
    return 2 * math.prod(x) * rows + 2 * math.prod(x[:-1]) * factors


@op("(Tensor x, Tensor weight, float eps=1e-06, Tensor? residual=None, Tensor? scale=None) -> Tensor")
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    check_input(x, "weight", weight, eps)
    if residual is not None:
        check_tensor("residual", residual, (x.dtype,), x.shape, x.device)
    if scale is not None:
        check_tensor("scale", scale, FLOAT_DTYPES, (1,), x.device)
        if residual is None:
            raise ValueError("scale: must be None without a residual, got a tensor")
    return x.new_empty(x.shape)


@op(
    f"(Tensor x, Tensor weight, str? layout, Tensor? bias=None, {NORM}, Tensor? residual=None, float scale=1.0, "
    "bool settled=False, Tensor? a=None, Tensor? b=None) -> Tensor",
    record=FusedLinear,
    flops=lambda call: product_flops(call.x, call.projection),
)
def fused_linear(call: FusedLinear) -> Tensor:
    check_input(call.x, "norm_weight", call.norm_weight, call.eps)
    out = product_of(call.x, call.projection, "weight", "")
    check_finite("scale", call.scale)
    if call.residual is not None:
        check_tensor("residual", call.residual, (out.dtype,), out.shape, out.device)
    elif call.scale != 1:
        raise ValueError(f"scale: must be 1 without a residual, got {call.scale}")
    return out


@op(
    "(Tensor x, Tensor q, str? q_layout, Tensor k, str? k_layout, Tensor? v, str? v_layout, Tensor? q_bias=None, "
    f"Tensor? k_bias=None, Tensor? v_bias=None, {NORM}, bool settled=False, Tensor? q_a=None, "
    "Tensor? q_b=None, Tensor? k_a=None, Tensor? k_b=None, Tensor? v_a=None, Tensor? v_b=None) "
    "-> (Tensor, Tensor, Tensor)",
    record=FusedQkv,
    flops=lambda call: product_flops(call.x, *call.projections),
)
def fused_qkv(call: FusedQkv) -> tuple[Tensor, ...]:
    check_input(call.x, "norm_weight", call.norm_weight, call.eps)
    named = zip("qkv", call.projections, strict=False)
    outs = tuple(product_of(call.x, projection, name, f"{name}_") for name, projection in named)
    return outs if call.v is not None else (*outs, call.x.new_empty(*call.x.shape[:-1], 0))


@op(
    f"(Tensor x, Tensor weight, int top_k, Tensor? bias=None, {NORM}, str scoring='softmax', bool renormalize=True, "
    "Tensor? correction_bias=None, int groups=1, int? kept_groups=None, float scale=1.0, bool float32_logits=False, "
    "ScalarType? ids_dtype=None, bool settled=False, Tensor? expert_scales=None) -> (Tensor, Tensor, Tensor, Tensor)",
    record=FusedRouter,
    flops=lambda call: product_flops(call.x, (call.weight, None, None)),
)
def fused_router(call: FusedRouter) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, device = call.x, call.x.device
    check_tensor("x", x, activation_dtypes(device), ("tokens", "hidden"), device)
    check_input(x, "norm_weight", call.norm_weight, call.eps)
    check_tensor("weight", call.weight, (x.dtype, torch.float32), ("experts", x.shape[1]), device)
    tokens, experts = x.shape[0], call.weight.shape[0]
    has_correction = call.correction_bias is not None
    check_rule(experts, call.top_k, call.scoring, has_correction, call.groups, call.kept_groups, call.scale)
    for name in ("bias", "correction_bias", "expert_scales"):
        if (values := getattr(call, name)) is not None:
            check_tensor(name, values, FLOAT_DTYPES, (experts,), device)
    if call.ids_dtype not in (None, *ID_DTYPES):
        raise ValueError(f"ids_dtype: must be torch.int32 or torch.int64, got {call.ids_dtype}")
    return (
        x.new_empty(tokens, call.top_k, dtype=call.ids_dtype or torch.int32),
        x.new_empty(tokens, call.top_k, dtype=torch.float32),
        x.new_empty(tokens, experts, dtype=torch.float32 if call.float32_logits else call.weight.dtype),
        x.new_empty(0 if call.norm_weight is None else tokens, x.shape[1]),
    )
