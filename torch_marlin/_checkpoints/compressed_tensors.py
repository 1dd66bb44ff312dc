"""Reads the compressed-tensors format."""

import functools
import re
from functools import partial

import torch
from torch import Tensor

from .._weights.codes import INTEGERS
from .._weights.formats import FORMATS, FP8_BLOCK, PER_CHANNEL, SUPERBLOCK, Format, ceil_div, group_count
from .files import CPU, FLOATS, Tensors
from .floats import SCALAR_SHAPES, block_rows_of, has_fp8_weight, read_fp4, read_fp8, read_mxfp8, weight_dtype
from .matrix import Decode, Matrix, Reader, split_words, usual_group_size, word_decoder, words_of
from .settings import Settings

OUR_FORMAT = "torch_marlin"  # its weights' `type` names one of ours that compressed-tensors lacks
_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    OUR_FORMAT,
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


def needs_our_format(format: Format) -> bool:
    return not (format.is_integer or format.code.is_float)


def compressed_tensors_reader(tensors: Tensors, settings: Settings) -> Reader:
    if transforms := settings.section("transform_config").values:
        raise ValueError(f"{settings.where}.transform_config: rotations are not supported, got {list(transforms)}")
    settings.section("sparsity_config").choice("format", ("dense",), None)
    groups = settings.section("config_groups")
    schemes: dict[str, tuple[str, Settings]] = {}
    for key in groups.values:
        group = groups.section(key)
        if "weights" in group.values:
            format = group.choice("format", _FORMATS, None) or settings.choice("format", _FORMATS)
            schemes |= {str(target): (format, group.section("weights")) for target in group.get("targets", list)}
    try:
        patterns = {target: re.compile(target[3:]) for target in schemes if target.startswith("re:")}
    except re.error as error:
        raise ValueError(
            f"{groups.where}: targets must be valid expressions, got {error.pattern!r} ({error})"
        ) from None
    return partial(_read, tensors, schemes, patterns)


def _read(
    tensors: Tensors,
    schemes: dict[str, tuple[str, Settings]],
    patterns: dict[str, re.Pattern[str]],
    name: str,
    rows: int,
    columns: int,
) -> Matrix | None:
    unpacked = weight_dtype(tensors, name) == "I8"
    if f"{name}.weight_packed" not in tensors and not has_fp8_weight(tensors, name) and not unpacked:
        return None
    targets = list(schemes)
    if len(schemes) > 1:  # writers name a module as their model did, which need not be its name in the file
        names = [name, *tensors.other_names(name)]
        matching = (target for each in names for target, pattern in patterns.items() if pattern.match(each))
        targets = [*names, *matching, "Linear"]
    target = next((target for target in targets if target in schemes), None)
    if target is None:
        raise ValueError(f"{name}: is stored quantized, but no entry of config_groups targets it")
    format, weights = schemes[target]
    if format == OUR_FORMAT:
        return _read_ours(tensors, weights, name, rows, columns)
    are_integers = format in ("pack-quantized", "int-quantized") or unpacked
    weights.choice("type", ("int",) if are_integers else ("float",), None)
    if are_integers:
        return _read_integers(tensors, weights, name, rows, columns)
    weights.choice("symmetric", (True,), None)
    if format == "nvfp4-pack-quantized":
        scale = tensors.claim(f"{name}.weight_global_scale", FLOATS, *SCALAR_SHAPES)
        return read_fp4(tensors, name, rows, columns, "weight_packed", lambda: scale.read().float().reciprocal())
    if format == "mxfp4-pack-quantized":
        return read_fp4(tensors, name, rows, columns, "weight_packed", None)
    if format == "mxfp8-quantized":
        return read_mxfp8(tensors, name, rows, columns, "weight_scale")
    block_rows = block_rows_of(weights, "block_structure")
    if weights.choice("strategy", _STRATEGIES, None) == "group":
        weights.choice("group_size", (FP8_BLOCK,))
        block_rows = 1
    return read_fp8(tensors, name, rows, columns, "weight_scale", block_rows)


def _read_ours(tensors: Tensors, weights: Settings, name: str, rows: int, columns: int) -> Matrix:
    format = FORMATS[weights.choice("type", [each.name for each in FORMATS.values() if needs_our_format(each)])]
    group_size = weights.choice("group_size", format.group_sizes)
    words = tensors.claim(f"{name}.weight_packed", ("I32",), (rows, ceil_div(columns * format.bits, 32)))
    tensors.claim_if_present(f"{name}.weight_shape", ("I64",), (2,))
    by_group = (("I8",) if format.has_superblocks else FLOATS, (rows, group_count(columns, group_size)))
    by_superblock = (FLOATS, (rows, ceil_div(columns, SUPERBLOCK), 1 + format.has_minima))
    return Matrix(
        name,
        format,
        group_size,
        (rows, columns),
        stored=lambda n, k: words.read(CPU, n, words_of(k, format.bits)),
        decode=word_decoder(format.bits),
        scales=tensors.claim(f"{name}.weight_scale", *by_group).read,
        zeros=tensors.claim(f"{name}.weight_zero_point", *by_group).read if format.has_minima else None,
        global_scale=tensors.claim(f"{name}.weight_global_scale", *by_superblock).read
        if format.has_superblocks
        else None,
    )


@functools.cache
def _unsigned(bits: int) -> Decode:
    return lambda values: values.view(torch.uint8) + 2 ** (bits - 1)


def _read_integers(tensors: Tensors, weights: Settings, name: str, rows: int, columns: int) -> Matrix:
    bits = weights.choice("num_bits", tuple(INTEGERS), 8)
    format = FORMATS[f"int{bits}"]
    strategy = weights.choice("strategy", _STRATEGIES[:3], "group" if "group_size" in weights.values else "channel")
    group_size = weights.get("group_size", int) if strategy == "group" else PER_CHANNEL
    group_size = usual_group_size(group_size, columns, format)
    if group_size not in format.group_sizes:
        raise ValueError(f"{weights.where}.group_size: must be one of {sorted(format.group_sizes)}, got {group_size}")
    groups = group_count(columns, group_size)

    packed = f"{name}.weight" not in tensors
    if packed:
        stored = tensors.claim(f"{name}.weight_packed", ("I32",), (rows, ceil_div(columns * bits, 32)))
    else:
        stored = tensors.claim(f"{name}.weight", ("I8",), (rows, columns))
    scales = tensors.claim(
        f"{name}.weight_scale", FLOATS, *(SCALAR_SHAPES if strategy == "tensor" else [(rows, groups)])
    )
    g_idx = tensors.claim_if_present(f"{name}.weight_g_idx", ("I32", "I64"), (columns,))
    if g_idx is None and str(weights.values.get("actorder")).lower() in ("group", "dynamic", "true"):
        tensors.claim(f"{name}.weight_g_idx", ("I32", "I64"), (columns,))  # raises
    zeros = None
    if not weights.get("symmetric", bool, f"{name}.weight_zero_point" not in tensors):
        as_stored = (("I32",), (ceil_div(rows * bits, 32), groups)) if packed else (("I8",), scales.shape)
        zeros = tensors.claim(f"{name}.weight_zero_point", *as_stored)
    elif (
        not packed
        and (unused := tensors.claim_if_present(f"{name}.weight_zero_point", ("I8",), scales.shape))
        and unused.read().any()
    ):
        raise ValueError(f"{unused.name}: must be zero in a symmetric weight, got {int(unused.read().abs().max())}")
    tensors.claim_if_present(f"{name}.weight_shape", ("I64", "I32"), (2,))

    def zero_points(values: Tensor) -> Tensor:
        return split_words(values.T, bits)[:, :rows].T if packed else _unsigned(bits)(values).expand(rows, groups)

    return Matrix(
        name,
        format,
        group_size,
        (rows, columns),
        stored=lambda n, k: stored.read(CPU, n, words_of(k, bits) if packed else k),
        decode=word_decoder(bits) if packed else _unsigned(bits),
        scales=lambda: scales.read().expand(rows, groups),
        zeros=(lambda: zero_points(zeros.read())) if zeros else None,
        g_idx=g_idx.read if g_idx else None,
    )
