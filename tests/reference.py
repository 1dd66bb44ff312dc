"""Random weights and slow, plain references. Nothing here shares code with the package."""

from dataclasses import dataclass

import torch
from torch.nn import functional

import torch_marlin as tm

# Rounding weights, the inner activations and the result to 16 bits gives about half of these.
LIMITS = {torch.bfloat16: 0.008, torch.float16: 0.0015, torch.float32: 1e-5}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


@dataclass(frozen=True)
class Scheme:
    format: str = "int4"
    group_size: int = 32
    zeros: bool = False
    orders: int = 0  # 1: a shuffled g_idx; 2: one for each half of the rows
    scale_dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        return f"{self.format}-g{self.group_size}" + "-zeros" * self.zeros + f"-order{self.orders}" * bool(self.orders)


SCHEMES = [
    Scheme("int4", 32),
    Scheme("int4", 64, scale_dtype=torch.float32),
    Scheme("int4", 128, scale_dtype=torch.float16),
    Scheme("int4", -1),
    Scheme("int4", 32, zeros=True, scale_dtype=torch.float16),
    Scheme("int4", 128, zeros=True),
    Scheme("int4", -1, zeros=True),
    Scheme("int4", 32, orders=1),
    Scheme("int4", 128, zeros=True, orders=2),
    Scheme("int8", 128),
    Scheme("int8", 32, zeros=True, orders=1),
    Scheme("fp8", 128, scale_dtype=torch.float32),
    Scheme("fp8", -1, scale_dtype=torch.float32),
    Scheme("mxfp4", 32),
    Scheme("nvfp4", 16),
    Scheme("mxfp8", 32),
]
# Between them they have every other width, plane, table and kind of minimum or multiplier.
MORE_SCHEMES = [
    Scheme("int2", 64),
    Scheme("int3", 16, zeros=True, orders=1, scale_dtype=torch.float16),
    Scheme("int5", -1, zeros=True),
    Scheme("int6", 128),
    Scheme("int8", 16, scale_dtype=torch.float32),
    Scheme("affine4", 32, scale_dtype=torch.float16),
    Scheme("affine3", 128),
    Scheme("affine8", 16, scale_dtype=torch.float32),
    Scheme("iq4_nl", 32, scale_dtype=torch.float16),
    Scheme("q2_k", 16, scale_dtype=torch.float16),
    Scheme("q3_k", 16),
    Scheme("q4_k", 32, scale_dtype=torch.float16),
    Scheme("q5_k", 32),
    Scheme("q6_k", 16, scale_dtype=torch.float16),
    Scheme("iq4_xs", 32, scale_dtype=torch.float16),
]


def _with_minima_or_multipliers(shape, scheme):
    """The affine formats and those of GGUF."""
    name, top = scheme.format, 2 ** int(next(filter(str.isdigit, scheme.format)))
    has_minima = name.startswith("affine") or name in ("q2_k", "q4_k", "q5_k")
    codes = torch.randint(top, shape)
    values = torch.tensor(IQ4)[codes] if name.startswith("iq4") else codes if has_minima else codes - top // 2
    unit = 3 / ((255 if name.startswith("iq4") else top) * shape[-1] ** 0.5)
    groups = (*shape[:-1], shape[-1] // scheme.group_size)
    if name.endswith(("_k", "_xs")):
        least, most = (0, 15) if name == "q2_k" else (0, 127) if has_minima else (-128, 127)
        scales, minima = torch.randint(least, most + 1, (2, *groups))
        factors = 2 ** (2 * torch.rand(*shape[:-1], -(-shape[-1] // 128), 1) - 1) * unit / most
        factors = (factors * torch.tensor([1, -top / 2][: 1 + has_minima])).to(scheme.scale_dtype)
        by_group = factors.float().repeat_interleave(128 // scheme.group_size, -2)[..., : groups[-1], :]
        steps, offsets = by_group[..., 0] * scales, by_group[..., -1] * minima
    else:
        scales = (2 ** (3 * torch.rand(groups) - 2) * unit * (2 * torch.randint(2, groups) - 1)).to(scheme.scale_dtype)
        minima, factors = (-scales * top * (0.3 + 0.4 * torch.rand(groups))).to(scheme.scale_dtype), None
        steps, offsets = scales.float(), minima.float()
    zeros = minima if has_minima else None
    weight = tm.pack(codes.to(torch.uint8), scales, name, scheme.group_size, zeros, global_scale=factors)
    steps, offsets = (each.repeat_interleave(scheme.group_size, -1) for each in (steps, offsets))
    return weight, values * steps + offsets * has_minima


def random_weight(shape, scheme=Scheme(), device="cpu"):
    """A packed weight whose rows have a norm near 1, and its float32 values by the formats' formulas."""
    if scheme.format.startswith(("affine", "q", "iq")):
        with torch.device(device):
            return _with_minima_or_multipliers(shape, scheme)
    *lead, rows, columns = shape
    width = columns if scheme.group_size == -1 else scheme.group_size
    groups = (*lead, rows, -(-columns // width))
    extras = {}
    with torch.device(device):
        group_of = (torch.arange(columns) // width).expand(shape)
        if scheme.orders:
            g_idx = torch.rand(*lead, scheme.orders, columns).argsort() // width
            extras["g_idx"] = g_idx.squeeze(-2)
            group_of = g_idx.repeat_interleave(rows // scheme.orders, -2)
        if scheme.format.startswith("int"):
            top = 2 ** int(scheme.format[3:])
            codes, zeros = torch.randint(top, shape), top // 2
            if scheme.zeros:
                extras["zeros"] = torch.randint(top, groups)
                zeros = extras["zeros"].gather(-1, group_of)
            values, size = (codes - zeros).float(), top / 3
        elif scheme.format.endswith("fp4"):
            codes = torch.randint(16, shape)
            values, size = torch.tensor(E2M1)[codes], 3
        else:
            codes = (torch.randint(127, shape) + 128 * torch.randint(2, shape)).to(torch.uint8)
            values, size = codes.view(torch.float8_e4m3fn).float(), 100
        unit = 1 / (size * columns**0.5)
        steps = 2 ** (3 * torch.rand(groups) - 2) * unit
        if scheme.format.startswith("mx"):
            scales = (steps.log2().round() + 127).to(torch.uint8)
            steps = 2 ** (scales.float() - 127)
        elif scheme.format == "nvfp4":
            extras["global_scale"] = unit / 100 * (0.5 + torch.rand(*lead, 2))
            scales = (steps / unit * 100).to(torch.float8_e4m3fn)
            steps = scales.float() * extras["global_scale"].repeat_interleave(rows // 2, -1)[..., None]
        else:
            scales = (steps * (2 * torch.randint(2, groups) - 1)).to(scheme.scale_dtype)
            steps = scales.float()
    weight = tm.pack(codes.to(torch.uint8), scales, scheme.format, scheme.group_size, **extras)
    return weight, values * steps.gather(-1, group_of)


def activate(values, activation="silu", alpha=1.702, limit=7.0):
    if activation == "relu2":
        return values.relu() ** 2
    gate, up = values.chunk(2, -1)
    if activation == "swiglu_step":
        return (gate * gate.sigmoid()).clamp(max=limit) * up.clamp(-limit, limit)
    if activation.startswith("swiglu"):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * (alpha * gate).sigmoid() * (up + 1)
    if activation.startswith("gelu"):
        return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
    return gate * gate.sigmoid() * up


def through_fp8(values):
    groups = []
    for group in values.float().split(128, -1):
        largest = group.abs().amax(-1, keepdim=True).clamp(min=1e-10)
        scale = largest / torch.full_like(largest, 448)
        groups.append((group * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(groups, -1)


def moe(
    x,
    ids,
    weights,
    gate_up,
    down,
    gate_up_bias=None,
    down_bias=None,
    expert_map=None,
    activation_format=None,
    apply_router_weight_on_input=False,
    **activation,
):
    def rounded(values):
        return through_fp8(values.to(x.dtype)) if activation_format == "fp8" else values.float()

    out = torch.zeros(x.shape, device=x.device)
    for global_id, expert in enumerate(range(len(down)) if expert_map is None else expert_map.tolist()):
        if 0 <= expert < len(down):
            tokens, slots = torch.where(ids == global_id)
            gains = weights[tokens, slots, None]
            before, after = (gains, 1) if apply_router_weight_on_input else (1, gains)
            inner = rounded(x[tokens]) * before @ gate_up[expert].T + (
                0 if gate_up_bias is None else gate_up_bias[expert]
            )
            y = rounded(activate(inner, **activation)) @ down[expert].T + (
                0 if down_bias is None else down_bias[expert]
            )
            out.index_add_(0, tokens, y * after)
    return out


class Layer:
    """Random experts beside their reference."""

    def __init__(self, device, experts=4, hidden=256, inner=256, scheme=Scheme(), bias=None, **options):
        rows = inner if options.get("activation") == "relu2" else 2 * inner
        gate_up, self.gate_up = random_weight((experts, rows, hidden), scheme, device)
        down, self.down = random_weight((experts, hidden, inner), scheme, device)
        if bias:
            options["gate_up_bias"] = torch.randn(experts, rows, device=device, dtype=bias)
            options["down_bias"] = torch.randn(experts, hidden, device=device, dtype=bias)
        self.module = tm.nn.Experts(gate_up, down, **options)
        self.options = {name: value for name, value in options.items() if name != "batch_invariant"}
        self.device = device

    def inputs(self, tokens, top_k=2, dtype=torch.bfloat16, skew=0.0):
        experts = len(self.options.get("expert_map", self.down))
        with torch.device(self.device):
            weights, ids = (torch.randn(tokens, experts) + skew * torch.randn(experts)).topk(top_k)
            return torch.randn(tokens, self.down.shape[1], dtype=dtype), ids.int(), weights.softmax(-1)

    def want(self, x, ids, weights):
        return moe(x, ids, weights, self.gate_up, self.down, **self.options)

    def check(self, x, ids, weights):
        poison(self.device)
        y = self.module(x, ids, weights)
        assert y.dtype == x.dtype
        assert_right(y, self.want(x, ids, weights))
        return y


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-300)).item()


def assert_right(got, want, limit=None):
    """Within the limit as a whole, and with no row far off."""
    assert got.shape == want.shape
    row_limit = 2 * limit if limit else 4 * LIMITS[got.dtype]
    assert error(got, want) <= (limit or LIMITS[got.dtype])
    if got.dim() == 2 and got.numel():
        sizes = want.double().norm(dim=1)
        assert ((got.double() - want).norm(dim=1) <= row_limit * (sizes + sizes.mean())).all()


def poison(device):
    """Fills recycled device memory with 0xFF, which is NaN and -1; fresh memory would be zero."""
    if torch.device(device).type == "cuda":
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in [1 << 19] * 8 + [1 << 26]]
        del blocks
