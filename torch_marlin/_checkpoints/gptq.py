"""GPTQ, AWQ and AutoRound: integers in `qweight`, `qzeros` and `scales`.

Bit width and group size can differ by module, and are read off the shapes.
"""

import functools
import re
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._weights.codes import INTEGERS, planes_of
from .._weights.formats import FORMATS, ceil_div, in_units
from .files import CPU, FLOATS, Entry, Tensors
from .matrix import Decode, Matrix, Reader, split_words, usual_group_size, word_decoder, words_of
from .settings import Settings

GPTQ_BITS = (4, 2, 3, 8)
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field that holds each of eight neighbouring columns


class _Packing(NamedTuple):
    """How `qweight` and `qzeros` hold their fields."""

    bits: tuple[int, ...] = tuple(INTEGERS)
    zeros_less_one: bool = False
    in_planes: bool = False  # each 32 fields are cut into planes of whole words; otherwise fields cross words


_BY_VERSION = {
    "gptq": _Packing(GPTQ_BITS, zeros_less_one=True),
    "gptq_v2": _Packing(GPTQ_BITS),
    "gptq_p": _Packing(in_planes=True),
}


def gptq_reader(tensors: Tensors, settings: Settings) -> Reader:
    versions = list(_BY_VERSION)
    version = settings.choice("checkpoint_format", versions, None) or settings.choice("format", versions, "gptq")
    settings.choice("bits", sorted(_BY_VERSION[version].bits), None)
    settings.choice("pack_dtype", ("int32", "torch.int32"), None)
    settings.choice("is_marlin_format", (False,), None)
    return partial(_read_gptq, tensors, settings, _BY_VERSION[version])


def awq_reader(tensors: Tensors, settings: Settings) -> Reader:
    for key, supported in (("bits", 4), ("w_bit", 4), ("version", "gemm"), ("format", "gemm")):
        settings.choice(key, (supported,), None)
    settings.choice("checkpoint_format", ("gemm",), None)
    settings.choice("pack_dtype", ("int32", "torch.int32"), None)
    if str(backend := settings.values.get("backend")).lower() == "llm-awq":
        raise ValueError(f"{settings.where}.backend: must be one that packs as AutoAWQ does, got {backend!r}")
    return partial(_read_awq, tensors, settings)


def autoround_reader(tensors: Tensors, settings: Settings) -> Reader:
    settings.choice("data_type", ("int", "int_sym", "int_asym"), None)
    readers: dict[str, Reader] = {
        "auto_round:auto_gptq": partial(_read_gptq, tensors, settings, _Packing(zeros_less_one=True)),
        "auto_round": partial(_read_gptq, tensors, settings, _Packing()),
        "auto_round:gptqmodel": partial(_read_gptq, tensors, settings, _Packing()),
        "auto_round:auto_awq": partial(_read_awq, tensors, settings),
    }
    key = "packing_format" if "packing_format" in settings.values else "backend"  # its name in older exports
    return readers[settings.choice(key, list(readers), "auto_round:auto_gptq")]


def _claim_groups(
    tensors: Tensors, settings: Settings, name: str, rows: int, columns: int, bits: int
) -> tuple[int, Entry, Entry]:
    shape, format = tensors[f"{name}.scales"].shape, FORMATS[f"int{bits}"]
    groups = shape[0] if shape else 0
    stated = settings.get("group_size", int, 0) or settings.get("q_group_size", int, 0)
    even = columns // groups if groups and columns % groups == 0 else 0
    fitting = [size for size in (stated, even, *format.group_sizes) if size > 0 and ceil_div(columns, size) == groups]
    if not fitting:
        raise ValueError(f"{name}.scales: its groups must cover the {columns} columns, got shape {list(shape)}")
    scales = tensors.claim(f"{name}.scales", FLOATS, (groups, rows))
    zeros = tensors.claim(f"{name}.qzeros", ("I32",), (groups, ceil_div(rows * bits, 32)))
    return usual_group_size(fitting[0], columns, format), scales, zeros


def _own_settings(settings: Settings, tensors: Tensors, name: str) -> Settings:
    """The first entry of `dynamic` that matches overrides the rest."""
    if "dynamic" not in settings.values:
        return settings
    names = [name, *tensors.other_names(name)]
    for pattern, own in settings.get("dynamic", dict, {}).items():
        try:
            found = any(re.match(pattern.removeprefix("+:").removeprefix("-:"), each) for each in names)
        except re.error as error:
            raise ValueError(
                f"{settings.where}.dynamic: must hold valid expressions, got {pattern!r} ({error})"
            ) from None
        if found:
            return Settings(settings.where, settings.values | Settings(f"{settings.where}.dynamic", own or {}).values)
    return settings


def _has_activation_order(own: Settings) -> bool:
    """With static groups the columns keep theirs."""
    is_static = own.values.get("static_groups") or own.section("meta").values.get("static_groups")
    return own.get("desc_act", bool, False) and not is_static


def _check_three_bit_zeros(own: Settings, name: str) -> None:
    """Earlier releases of GPTQModel subtract other numbers than 1 from such zero points."""
    for writer in re.finditer(r"gptqmodel:(\d+)\.(\d+)", str(own.section("meta").values.get("quantizer")).lower()):
        if (int(writer[1]), int(writer[2])) < (7, 7):
            raise ValueError(
                f"{name}.qzeros: asymmetric 3-bit zero points of GPTQ version 1 must be written by gptqmodel 7.7 or "
                f"later, got {writer[0]}. Save the model as gptq_v2 with the release that made it"
            )


def _split_planes(words: Tensor, bits: int) -> Tensor:
    blocks = words.unflatten(-1, (-1, bits))
    planes = (split_words(blocks[..., low : low + width], width) << low for width, low in planes_of(bits))
    return functools.reduce(torch.bitwise_or, planes).flatten(-2)


@functools.cache
def _plane_decoder(bits: int) -> Decode:
    return lambda words: _split_planes(words.mT, bits)


def _read_gptq(
    tensors: Tensors, settings: Settings, packing: _Packing, name: str, rows: int, columns: int
) -> Matrix | None:
    shapes = {(columns * bits // 32, rows): bits for bits in packing.bits if columns % (32 if 32 % bits else 16) == 0}
    words = tensors.claim_if_present(f"{name}.qweight", ("I32",), *shapes or [(columns // 8, rows)])
    if words is None:
        return None
    bits = shapes.get((words.shape[0], rows), 4)
    format = FORMATS[f"int{bits}"]
    group_size, scales, zeros = _claim_groups(tensors, settings, name, rows, columns, bits)
    g_idx = tensors.claim_if_present(f"{name}.g_idx", ("I32", "I64"), (columns,))
    own = _own_settings(settings, tensors, name)
    if g_idx is None and scales.shape[0] > 1 and _has_activation_order(own):
        raise ValueError(f"{name}.g_idx: must be stored, since desc_act is set, and {tensors.where} does not hold it")
    symmetric = own.values.get("sym") is True
    crosses_words = 32 % bits != 0
    in_planes = packing.in_planes and crosses_words
    if in_planes and rows % 32:
        raise ValueError(f"{name}.qzeros: planes must hold a multiple of 32 rows, got {rows}")
    if bits == 3 and packing.zeros_less_one and not symmetric:
        _check_three_bit_zeros(own, name)
    has_unsound_zeros = bits == 3 and symmetric and "gptqmodel" in str(own.values.get("meta")).lower()

    def stored_zero_points() -> Tensor:
        if in_planes:
            return _split_planes(zeros.read(), bits)
        if crosses_words:
            return split_words(zeros.read(), bits) + packing.zeros_less_one & 2**bits - 1
        # Version 1 subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
        return split_words((zeros.read().long() + ones_in_a_word(bits) * packing.zeros_less_one).int(), bits)

    def zero_points() -> Tensor:
        values = stored_zero_points()[:, :rows].T
        # Some writers name one version and store the other. A symmetric weight has only one right answer.
        first = int(values[0, 0])
        is_off_by_one = symmetric and abs(first - format.middle) == 1 and (values == first).all()
        return torch.full_like(values, format.middle) if is_off_by_one or has_unsound_zeros else values

    return Matrix(
        name,
        format,
        group_size,
        (rows, columns),
        stored=lambda n, k: words.read(CPU, words_of(k, bits), n),
        decode=_plane_decoder(bits) if in_planes else word_decoder(bits, transposed=True),
        scales=lambda: scales.read().T,
        zeros=zero_points,
        g_idx=g_idx.read if g_idx else None,
    )


def ones_in_a_word(bits: int) -> int:
    return (2**32 - 1) // (2**bits - 1)


def _split_awq(words: Tensor) -> Tensor:
    return split_words(words, 4).unflatten(-1, (-1, 8))[..., _AWQ_FIELDS].flatten(-2).mT


def _read_awq(tensors: Tensors, settings: Settings, name: str, rows: int, columns: int) -> Matrix | None:
    words = tensors.claim_if_present(f"{name}.qweight", ("I32",), (columns, ceil_div(rows, 8)))
    if words is None:
        return None
    # The zero points are stored and used whatever `zero_point` says.
    group_size, scales, zeros = _claim_groups(tensors, settings, name, rows, columns, 4)
    return Matrix(
        name,
        FORMATS["int4"],
        group_size,
        (rows, columns),
        stored=lambda n, k: words.read(CPU, k, in_units(n, 8)),
        decode=_split_awq,
        scales=lambda: scales.read().T,
        zeros=lambda: _split_awq(zeros.read())[:rows],
    )
