"""The products of csrc/cpu. A few routes are multiplied as the weights are decoded. Many share expanded slabs."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from .._runtime import host
from .._weights.layout import SLAB_ROWS, TILE_K, Layout, parse_layout

MAX_ROUTES_AN_EXPERT = 6  # on average; with more, decoding once pays for writing the floats
FEW_TOKENS = 32  # up to here an op is one native call, if its routes share the reading of the weights
_EXPANDED_ELEMENTS = 1 << 20  # at a time, so that they stay in the caches


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class _Matrix(ctypes.Structure):
    _fields_ = _integers(
        "data expert_bytes scales zeros row_scales order slabs k_tiles stored_tiles "
        "experts rows columns stored_columns is_gated"
    )


class _Routes(ctypes.Structure):
    _fields_ = _integers("x is_bfloat16 experts numbers count per_row")


def _settings(layout: Layout) -> str:
    values = {
        "kCode": f"Code::{layout.format.code.name}",
        "kScale": f"Scale::{layout.scale_type.name if layout.scale_bytes else 'none'}",
        "kStoredGroups": layout.tile_groups,
        "kStoredSpanTiles": layout.span // TILE_K,
        "kHasZeros": str(layout.has_zeros).lower(),
        "kHasMinima": str(layout.format.has_minima).lower(),
        "kMultiplied": layout.multiplied_groups,
        "kMultiplierBits": layout.format.multiplier_bits,
    }
    members = "".join(f"static constexpr auto {name} = {value};\n" for name, value in values.items())
    return f"struct Settings {{\n{members}}};\n"


class Product:
    def __init__(self, library: Any, layout: Layout, instructions: str) -> None:
        self.library, self._width = library, layout.k_tiles * TILE_K
        self._has_bfloat16 = instructions.startswith("AVX512") and torch.cpu._is_avx512_bf16_supported()
        self._is_portable = instructions == "portable"
        self._has_integers = not self._is_portable and layout.format.code.name != "e4m3"  # see integers.h
        starts = {name: layout.sections[name].start for name in ("scales", "zeros", "row_scales")}
        self._matrix = _Matrix(
            **starts,
            expert_bytes=layout.expert_bytes,
            order=layout.sections["order"].start if layout.orders else 0,
            slabs=layout.padded_rows // SLAB_ROWS,
            k_tiles=layout.k_tiles,
            stored_tiles=layout.padded_columns // TILE_K,
            rows=layout.rows,
            columns=layout.columns,
            stored_columns=layout.stored_columns,
            is_gated=layout.gated,
        )
        matrix, routes, integer = ctypes.POINTER(_Matrix), ctypes.POINTER(_Routes), ctypes.c_int64
        library.arrange.argtypes = library.multiply.argtypes = [matrix, routes, integer, integer]
        library.multiply_for_bfloat16.argtypes = library.multiply.argtypes
        library.multiply_many.argtypes = [matrix, routes, *3 * [integer]]
        library.place.argtypes = [matrix, *8 * [integer]]
        library.expand.argtypes = [matrix, *7 * [integer]]

    def takes_whole_op(self, tokens: int, dtype: torch.dtype) -> bool:
        """Whether one native call is the fastest way."""
        if self._has_integers and dtype == torch.bfloat16:
            return tokens <= FEW_TOKENS or not (self._has_bfloat16 and torch.cpu._is_amx_tile_supported())
        return tokens <= MAX_ROUTES_AN_EXPERT

    def matrix_of(self, packed: Tensor) -> _Matrix:
        matrix = _Matrix.from_buffer_copy(self._matrix)
        matrix.data, matrix.experts = packed.data_ptr(), packed.shape[0]
        return matrix

    def __call__(
        self, x: Tensor, packed: Tensor, experts: Tensor | None, per_row: int, dtype: torch.dtype, row_by_row: bool
    ) -> Tensor:
        """As `project_routes`."""
        x, packed = (x.float() if x.dtype == torch.float16 else x).contiguous(), packed.contiguous()
        matrix, count = self.matrix_of(packed), x.numel() // x.shape[-1] * per_row
        experts = None if experts is None else experts.contiguous()
        routes = _Routes(x.data_ptr(), x.dtype == torch.bfloat16, 0, 0, count, per_row)
        out, threads = x.new_empty(count, matrix.rows, dtype=torch.float32), torch.get_num_threads()
        if row_by_row or count <= MAX_ROUTES_AN_EXPERT * (1 if experts is None else len(set(experts.tolist()))):
            routes.experts = 0 if experts is None else experts.data_ptr()
            self.library.multiply(matrix, routes, out.data_ptr(), threads)
            return out
        if self.takes_whole_op(count, dtype):
            routes.experts = 0 if experts is None else experts.data_ptr()
            self.library.multiply_for_bfloat16(matrix, routes, out.data_ptr(), threads)
            return out
        is_narrow = dtype == torch.bfloat16 and self._has_bfloat16 and not self._has_tiny_rows(packed)
        experts, numbers = (x.new_zeros(count, dtype=torch.int64) if experts is None else experts).sort(stable=True)
        if self._is_portable or (is_narrow and torch.cpu._is_amx_tile_supported()):  # BLAS has wider instructions
            with torch.autocast("cpu", enabled=False):  # `place` must get the dtype that it is told
                self._by_blas(out, matrix, routes, experts, numbers, is_narrow)
        else:
            routes.experts, routes.numbers = experts.data_ptr(), numbers.data_ptr()
            self.library.multiply_many(matrix, routes, out.data_ptr(), is_narrow, threads)
        return out

    def _has_tiny_rows(self, packed: Tensor) -> bool:
        """The CPU's bfloat16 products take subnormal numbers for zero."""
        scales = packed[:, self._matrix.row_scales :][:, : 4 * self._matrix.rows].view(torch.float32)
        return bool((scales.abs() < 2.0**-100).any())

    def _by_blas(
        self, out: Tensor, matrix: _Matrix, routes: _Routes, experts: Tensor, numbers: Tensor, is_narrow: bool
    ) -> None:
        library, threads, dtype = self.library, torch.get_num_threads(), torch.bfloat16 if is_narrow else torch.float32
        owners, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        step = min(matrix.slabs, max(threads, _EXPANDED_ELEMENTS // (SLAB_ROWS * self._width)))
        floats = experts.new_empty(step * SLAB_ROWS, self._width, dtype=dtype)
        for expert, same, own in zip(owners, experts.split(counts), numbers.split(counts), strict=True):
            if not 0 <= expert < matrix.experts:
                out[own] = 0
                continue
            x = out.new_empty(len(own), self._width)
            routes.experts, routes.numbers, routes.count = same.data_ptr(), own.data_ptr(), len(x)
            library.arrange(matrix, routes, x.data_ptr(), threads)
            x = x.to(dtype)
            for first in range(0, matrix.slabs, step):
                slabs = min(step, matrix.slabs - first)
                library.expand(matrix, expert, first, slabs, floats.data_ptr(), self._width, is_narrow, threads)
                y = x @ floats[: slabs * SLAB_ROWS].T
                place = (own.data_ptr(), len(y), first * SLAB_ROWS, y.shape[1])
                library.place(matrix, y.data_ptr(), is_narrow, *place, out.data_ptr(), threads)


@functools.cache
def product_for(layout: str) -> Product | None:
    parsed, instructions = parse_layout(layout), host.instruction_set()
    library = host.library("products.cpp", _settings(parsed), instructions)
    return None if library is None else Product(library, parsed, instructions)
