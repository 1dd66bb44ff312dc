"""Other libraries' expert layers, called in the sequence and with the settings that vLLM uses.

Their products and routing tables are their own. Sorting, the activation and the final sum, where a library
leaves them to the engine, are the small Triton kernels here. docs/performance.md says what to install.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from layers import Layer, Shape
from torch import Tensor


def ceil_to(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


@triton.jit
def _silu_mul(source, target, width, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(source + row * 2 * width + cols, cols < width).to(tl.float32)
    up = tl.load(source + (row * 2 + 1) * width + cols, cols < width).to(tl.float32)
    tl.store(target + row * width + cols, gate * tl.sigmoid(gate) * up, cols < width)


def silu_mul(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    block = min(1024, triton.next_power_of_2(width))
    _silu_mul[rows, triton.cdiv(width, block)](x, out, width, block, num_warps=max(1, block // 256))
    return out


@triton.jit
def _weighted_sum(source, weights, places, target, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        route = token * TOP_K + slot
        row = route if places is None else tl.load(places + route).to(tl.int64)
        total += tl.load(source + row * width + cols, cols < width) * tl.load(weights + route)
    tl.store(target + token * width + cols, total, cols < width)


def weighted_sum(routes: Tensor, weights: Tensor, places: Tensor | None = None) -> Tensor:
    """places: each route's row, if they are sorted."""
    (tokens, top_k), width = weights.shape, routes.shape[1]
    out = routes.new_empty(tokens, width)
    _weighted_sum[tokens, triton.cdiv(width, 1024)](routes, weights, places, out, width, top_k, 1024)
    return out


def vllm_ops() -> Any:
    if not hasattr(torch.ops._moe_C, "moe_sum"):
        torch.ops.load_library(os.environ["VLLM_MOE_LIBRARY"])
    return torch.ops._moe_C


def align(ids: Tensor, experts: int, block: int) -> tuple[Tensor, ...]:
    rows = min(ids.numel() + experts * (block - 1), ids.numel() * block)
    tables = [ids.new_empty(n) for n in (rows, triton.cdiv(rows, block), 1)]
    vllm_ops().moe_align_block_size(ids, experts, block, *tables, None)
    return tuple(tables)


def marlin(shape: Shape, gate_up: Tensor, down: Tensor) -> Layer:
    """vLLM 0.26's Marlin on random packed bits: its time counts, its values do not."""
    if shape.activations:
        raise NotImplementedError("16-bit activations only")
    ops, experts = vllm_ops(), shape.experts
    hidden, inner = ceil_to(shape.hidden, 256), ceil_to(shape.intermediate, 128)
    type_id = {"int4": 1125899907892224, "mxfp4": 562949953487106, "fp8": 2814749767172868}
    bits = 8 if shape.format == "fp8" else 4
    locks = torch.zeros(4 * 132, dtype=torch.int32, device="cuda")

    def projection(n: int, k: int) -> Callable[..., Tensor]:
        size = (experts, k // 16, n * bits // 2)
        packed = torch.randint(-(2**31), 2**31 - 1, size, dtype=torch.int32, device="cuda")
        scales = torch.rand(experts, k // shape.group_size, n, device="cuda").add_(1).div_(256)
        scales = scales.to(torch.float8_e8m0fnu if shape.format == "mxfp4" else shape.dtype)

        def run(
            x: Tensor, tables: tuple[Tensor, ...], weights: Tensor, block: int, top_k: int, weighted: bool
        ) -> Tensor:
            out = x.new_empty(x.shape[0] * top_k, n)
            return ops.moe_wna16_marlin_gemm(
                x, out, packed, None, scales, None, None, None, None, None, locks, *tables,
                weights, block, top_k, weighted, type_id[shape.format], x.shape[0], n, k,
                True, False, True, False, -1, -1, -1,
            )  # fmt: skip

        return run

    first, second = projection(2 * inner, hidden), projection(hidden, inner)

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if hidden != shape.hidden:
            x = torch.nn.functional.pad(x, (0, hidden - shape.hidden))
        block = next((b for b in (8, 16, 32, 48) if ids.numel() / experts / b < 0.9), 64)
        tables = align(ids, experts, block)
        h = silu_mul(first(x, tables, weights, block, shape.top_k, False))
        routes = second(h, tables, weights, block, 1, True)
        out = torch.empty_like(x)
        ops.moe_sum(routes.view(-1, shape.top_k, hidden), out)
        return out

    return layer


SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a*b, 1+__expf(-a))"}


class HummingProjection:
    """One stack of matrices in Humming's layer, with its own tuning for a mode."""

    def __init__(self, shape: Shape, weight: Tensor, mode: str) -> None:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        weights = {"group_size": shape.group_size} | {
            "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
            "fp8": {"dtype": "float8e4m3", "group_size_n": 128},
        }.get(shape.format, {"dtype": shape.format})
        inputs = {"fp8": {"dtype": "float8e4m3", "group_size": 128}, "fp8_token": {"dtype": "float8e4m3"}}
        experts, n, k = weight.shape
        self.module = HummingLayer(
            n, k, weights, inputs.get(shape.activations), num_experts=experts,
            pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=shape.dtype,
        ).cuda()  # fmt: skip
        self.module.load_from_unquantized(weight)
        self.module.transform()
        self.tuning = get_heuristics_config(self.module.humming_config, gemm_type=mode)
        self.configs = {"compute_config": json.dumps({"gemm_type": mode}), "tuning_config": json.dumps(self.tuning)}

    def block(self, routes: int) -> int:
        return next(config["block_shape"][0] for low, high, config in self.tuning if low < routes <= high)

    def __call__(self, x: Tensor, routes: int, tables: dict[str, Any], **preparing: Any) -> Tensor:
        from humming.forward import may_process_input

        x, group_scales, token_scales = may_process_input(self.module.humming_config, x, **preparing)
        scales = token_scales if group_scales is None else group_scales
        return self.module(x, input_scale=scales, valid_shape_m=routes, **self.configs, **tables)


def humming(shape: Shape, gate_up: Tensor, down: Tensor) -> Layer:
    """Its indexed mode."""
    first, second = (HummingProjection(shape, weight, "indexed") for weight in (gate_up, down))

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes, names = ids.numel(), ("sorted_ids", "expert_ids", "num_tokens_padded")
        blocks = first.block(routes), second.block(routes)
        tables = {block: dict(zip(names, align(ids, shape.experts, block), strict=True)) for block in set(blocks)}
        inner = first(x, routes, tables[blocks[0]] | {"top_k": shape.top_k})
        return weighted_sum(second(inner, routes, tables[blocks[1]] | {"top_k": 1}, **SWIGLU), weights)

    return layer


@triton.jit
def _take_turns(ids, counts, turns, routes, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = route < routes
    tl.store(turns + route, tl.atomic_add(counts + tl.load(ids + route, real, 0), 1, real, sem="relaxed"), real)


@triton.jit
def _add_starts(ids, counts, turns, starts, routes, EXPERTS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    route, expert = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED)
    real, sizes = route < routes, tl.load(counts + expert, expert < EXPERTS, 0)
    before = tl.cumsum(sizes, 0) - sizes
    tl.store(starts + expert, before, (expert <= EXPERTS) & (tl.program_id(0) == 0))
    tl.store(turns + route, tl.load(turns + route, real) + tl.gather(before, tl.load(ids + route, real, 0), 0), real)


def humming_grouped(shape: Shape, gate_up: Tensor, down: Tensor) -> Layer:
    """Its mode for rows that are sorted by expert."""
    first, second = (HummingProjection(shape, weight, "grouped_contiguous") for weight in (gate_up, down))

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes, experts, grid = ids.numel(), shape.experts, (triton.cdiv(ids.numel(), 256),)
        counts, places = ids.new_zeros(experts), torch.empty_like(ids)
        tables = {"expert_layout": ids.new_empty(experts + 1, dtype=torch.int64)}
        _take_turns[grid](ids, counts, places, routes, 256)
        _add_starts[grid](
            ids, counts, places, *tables.values(), routes, experts, triton.next_power_of_2(experts + 1), 256
        )
        inner = first(x, routes, tables, layout="scatter", scatter_idx=places)
        return weighted_sum(second(inner, routes, tables, **SWIGLU), weights, places)

    return layer


def torch_bf16(shape: Shape, gate_up: Tensor, down: Tensor) -> Layer:
    """Unquantized weights through PyTorch's grouped product."""
    gate_up, down = (w.to(torch.bfloat16, copy=True).mT for w in (gate_up, down))
    experts = torch.arange(shape.experts, dtype=torch.int32, device="cuda")

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owners, order = ids.flatten().sort()
        ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
        h = silu_mul(torch._grouped_mm(x.bfloat16()[order // shape.top_k], gate_up, ends))
        routes = torch._grouped_mm(h, down, ends)
        return weighted_sum(torch.empty_like(routes).index_copy_(0, order, routes), weights)

    return layer
