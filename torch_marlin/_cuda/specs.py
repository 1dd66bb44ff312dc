"""Every kernel's parameter struct and compile-time settings. None depends on a token count or a width."""

import functools
import struct

import torch

from .._weights.formats import PER_CHANNEL
from .._weights.layout import TILE_K, Layout
from .arguments import FLOAT_TYPES
from .compiler import Spec
from .target import Target
from .tuning import FewTile, GroupedTile

_WEIGHTS = "P4qP3i0P"
_TOKENS = "PPIi"
_ROUTING = "3P6i"
_OUTPUT = "Pi2fP"  # and its scales


def make_spec(name: str, params: str, dynamic_shared: bool = False, **defines: int | str) -> Spec:
    defines["params_bytes"] = struct.calcsize(params + "0P")  # the kernel asserts that its struct agrees
    return Spec(
        name,
        params,
        tuple((key.upper(), value if isinstance(value, str) else int(value)) for key, value in defines.items()),
        dynamic_shared,
    )


SORT_ROUTES = make_spec("sort_routes", _ROUTING + "5Pi")
MOE_ALIGN_BLOCK_SIZE = make_spec("moe_align_block_size", _ROUTING + "3P2i")
ADOPT_TABLES = make_spec("adopt_tables", "10P7i")
REORDER_COLUMNS = make_spec("reorder_columns", _ROUTING + "PqPqPP4i", True)
TOPK_ROUTE = make_spec("topk_route", "4P9if", True)


def sum_routes(dtype: torch.dtype) -> Spec:
    return make_spec("sum_routes", "3P2i", bf16=dtype == torch.bfloat16)


def quantize_tokens(dtype: torch.dtype) -> Spec:
    return make_spec("quantize_tokens", "PqP2q2Pi3Ii", bf16=dtype == torch.bfloat16)


def _product(
    name: str, params: str, layout: Layout, dtype: torch.dtype, activation: str, fp8: bool, **tile: int | str
) -> Spec:
    per_channel = layout.group_size == PER_CHANNEL
    return make_spec(
        name,
        params,
        True,
        bf16=dtype == torch.bfloat16,
        code=layout.format.code,
        scale="none" if per_channel else layout.scale_type,
        group=TILE_K if per_channel else layout.group_size,
        zeros=layout.has_zeros,
        activation=activation,
        fp8=fp8,
        **tile,
    )


def few_tokens(layout: Layout, dtype: torch.dtype, activation: str, fp8: bool, tile: FewTile) -> Spec:
    params = _WEIGHTS + _ROUTING + _OUTPUT + _TOKENS + "Pq3i"
    return _product("few_tokens", params, layout, dtype, activation, fp8, **vars(tile))


def grouped_gemm(
    layout: Layout, dtype: torch.dtype, activation: str, fp8: bool, tile: GroupedTile, target: Target
) -> Spec:
    settings = vars(tile.fitted_to(layout, fp8)) | {"shared_bytes": target.shared_bytes}
    return _product("grouped_gemm", _WEIGHTS + _OUTPUT + _TOKENS + "5P4i", layout, dtype, activation, fp8, **settings)


def per_token_group_quant(
    input_dtype: torch.dtype, group_size: int, dtype: torch.dtype, silu_mul: bool, target: Target
) -> Spec:
    if dtype != torch.int8:
        target.require_fp8("dtype")
    settings = {"input": FLOAT_TYPES[input_dtype], "int8": dtype == torch.int8, "silu_mul": silu_mul}
    return make_spec("per_token_group_quant", "P2q3P3q5I3if", False, group=group_size, **settings)


_ROWS = "P3q2i"
_VERDICT = "5Pi0P"
SUMMARIZE_ROWS = make_spec("summarize_rows", _ROWS + "P3i")
TOPK_LSE = make_spec("topk_lse", _ROWS + "5P5i")
SELECTOR_WALK = make_spec("selector_walk", "7P4i", True)
DRAW_TOKENS = make_spec("draw_tokens", "7P5i")
SCHEDULE_VERIFY_LENS = make_spec("schedule_verify_lens", _ROWS + "2P3if")
VERIFY_GREEDY = make_spec("verify_greedy", _VERDICT + "Pi")
VERIFY_SAMPLING = make_spec("verify_sampling", _VERDICT + 2 * _ROWS + "4P5i")
CAPTURE_HIDDEN = make_spec("capture_hidden", 3 * _ROWS + "i")


@functools.cache
def markov_scores(tensor_core_dtype: torch.dtype | None) -> Spec:
    settings = {"bf16": tensor_core_dtype == torch.bfloat16, "tensor_cores": tensor_core_dtype is not None}
    return make_spec("markov_scores", 3 * _ROWS + "Pq3P5i", False, **settings)
