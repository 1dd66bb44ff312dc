"""The products of csrc/cpu. A few routes are multiplied as the weights are decoded. For many, BLAS gets the floats."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from .._runtime import host
from .._weights.layout import SLAB_ROWS, TILE_K, Layout, parse_layout

_MAX_ROUTES_AN_EXPERT = 6  # on average; with more, decoding once pays for writing the floats
_EXPANDED_ELEMENTS = 1 << 20  # at a time, so that they stay in the caches
_FIELDS = "data expert_bytes scales zeros row_scales order slabs k_tiles stored_tiles columns stored_columns"


class _Matrix(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS.split())


def _settings(layout: Layout) -> str:
    values = {
        "kCode": f"Code::{layout.format.code.name}",
        "kScale": f"Scale::{layout.scale_type.name if layout.scale_bytes else 'none'}",
        "kGroups": layout.tile_groups,
        "kSpanTiles": layout.span // TILE_K,
        "kHasZeros": str(layout.has_zeros).lower(),
    }
    return "".join(f"constexpr auto {name} = {value};\n" for name, value in values.items())


class Product:
    def __init__(self, library: Any, layout: Layout) -> None:
        self._library, self._layout, self._width = library, layout, layout.k_tiles * TILE_K
        starts = {name: layout.sections[name].start for name in ("scales", "zeros", "row_scales")}
        self._sizes = starts | {
            "order": layout.sections["order"].start if layout.orders else 0,
            "slabs": layout.padded_rows // SLAB_ROWS,
            "k_tiles": layout.k_tiles,
            "stored_tiles": layout.padded_columns // TILE_K,
            "columns": layout.columns,
            "stored_columns": layout.stored_columns,
        }
        for name, count in (("arrange", 6), ("multiply", 5), ("expand", 7)):
            function = getattr(library, name)
            function.argtypes, function.restype = [ctypes.POINTER(_Matrix), *[ctypes.c_int64] * count], None

    def __call__(
        self, x: Tensor, packed: Tensor, sources: Tensor, experts: Tensor, dtype: torch.dtype, row_by_row: bool
    ) -> Tensor:
        """As `project_routes`, without the bias."""
        layout, routes, threads = self._layout, len(experts), torch.get_num_threads()
        x, packed, sources, experts = (each.contiguous() for each in (x.float(), packed, sources, experts))
        matrix = _Matrix(data=packed.data_ptr(), expert_bytes=packed.shape[1], **self._sizes)
        arranged, out = x.new_empty(routes, self._width), x.new_empty(routes, layout.padded_rows)
        pointers = (x.data_ptr(), sources.data_ptr(), experts.data_ptr())
        self._library.arrange(matrix, *pointers, routes, arranged.data_ptr(), threads)
        if row_by_row or routes <= _MAX_ROUTES_AN_EXPERT * len(set(experts.tolist())):
            self._library.multiply(matrix, arranged.data_ptr(), experts.data_ptr(), routes, out.data_ptr(), threads)
        else:
            is_narrow = dtype == torch.bfloat16 and _multiplies_bfloat16()
            self._multiply_many(out, matrix, arranged.bfloat16() if is_narrow else arranged, experts)
        out = out[:, : layout.rows]
        return out.unflatten(1, (-1, 2)).mT.flatten(1) if layout.gated else out

    def _multiply_many(self, out: Tensor, matrix: _Matrix, x: Tensor, experts: Tensor) -> None:
        threads, is_narrow = torch.get_num_threads(), x.itemsize == 2
        step = min(matrix.slabs, max(threads, _EXPANDED_ELEMENTS // (SLAB_ROWS * self._width)))
        floats = x.new_empty(step * SLAB_ROWS, self._width)
        owners, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        for expert, own, own_out in zip(owners, x.split(counts), out.split(counts), strict=True):
            for first in range(0, matrix.slabs, step):
                count = min(step, matrix.slabs - first)
                self._library.expand(matrix, expert, first, count, floats.data_ptr(), self._width, is_narrow, threads)
                own_out[:, first * SLAB_ROWS : (first + count) * SLAB_ROWS] = own @ floats[: count * SLAB_ROWS].T


@functools.cache
def _multiplies_bfloat16() -> bool:
    return host.instruction_set() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def product_for(layout: str) -> Product | None:
    parsed = parse_layout(layout)
    library = host.library("products.cpp", _settings(parsed), host.instruction_set())
    return None if library is None else Product(library, parsed)
