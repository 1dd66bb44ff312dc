"""FP8 and FP4 weights: block FP8, MXFP8, ModelOpt and gpt-oss, and the parts that compressed-tensors shares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .._weights.codes import split_nibbles
from .._weights.formats import FORMATS, FP8_BLOCK, PER_CHANNEL, ceil_div, in_units
from .._weights.scales import scale_values
from .files import CPU, FLOATS, Entry, Tensors
from .matrix import Matrix, Reader
from .settings import Settings

E8M0 = ("U8", "F8_E8M0")
SCALAR_SHAPES = ((), (1,), (1, 1))
_MODELOPT_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4")


def _bytes(entry: Entry) -> Callable[..., Tensor]:
    return lambda *where: entry.read(CPU, *where).view(torch.uint8)


def _as_they_are(codes: Tensor) -> Tensor:
    return codes


def weight_dtype(tensors: Tensors, name: str) -> str:
    return tensors[f"{name}.weight"].dtype if f"{name}.weight" in tensors else ""


def has_fp8_weight(tensors: Tensors, name: str) -> bool:
    return weight_dtype(tensors, name).startswith("F8")


def _scale_name(tensors: Tensors, name: str) -> str:
    return next((key for key in ("weight_scale", "scale") if f"{name}.{key}" in tensors), "weight_scale_inv")


def block_rows_of(settings: Settings, key: str) -> int | None:
    block = settings.get(key, list, None)
    if block is None:
        return None
    if (
        len(block) != 2
        or not isinstance(block[0], int | float)
        or block[0] < 1
        or block[0] % 1
        or block[1] != FP8_BLOCK
    ):
        raise ValueError(f"{settings.where}.{key}: blocks must be {FP8_BLOCK} columns wide, got {block}")
    return int(block[0])


def scales_divide(settings: Settings) -> bool:
    """Whatever its name, a scale multiplies, except where GPTQModel says otherwise. It always says which."""
    if not {"weight_scale_method", "weight_scale_semantics"} & settings.values.keys():
        return False
    return settings.choice("weight_scale_semantics", ("inverse", "multiplier")) == "inverse"


def read_fp8(
    tensors: Tensors, name: str, rows: int, columns: int, scale_name: str, block_rows: int | None, divide: bool = False
) -> Matrix:
    """With one scale for each block of `block_rows` x 128; without, one for each row or one in all."""
    codes = tensors.claim(f"{name}.weight", ("F8_E4M3",), (rows, columns))
    groups = ceil_div(columns, FP8_BLOCK) if block_rows else 1
    shapes = [(ceil_div(rows, block_rows), groups)] if block_rows else [(rows, 1), (rows,), *SCALAR_SHAPES]
    stored = tensors.claim(f"{name}.{scale_name}", (*FLOATS, *E8M0), *shapes)

    def scales() -> Tensor:
        values = stored.read().reshape(-1, groups)
        values = scale_values(values.view(torch.uint8)) if stored.dtype in E8M0 else values
        if divide:
            values = values.float().reciprocal()
        return values[torch.arange(rows, device=values.device) // block_rows] if block_rows else values.expand(rows, 1)

    return Matrix(
        name,
        FORMATS["fp8"],
        FP8_BLOCK if block_rows else PER_CHANNEL,
        (rows, columns),
        _bytes(codes),
        _as_they_are,
        scales,
    )


def read_mxfp8(tensors: Tensors, name: str, rows: int, columns: int, scale_name: str) -> Matrix:
    codes = tensors.claim(f"{name}.weight", ("F8_E4M3",), (rows, columns))
    scales = tensors.claim(f"{name}.{scale_name}", E8M0, (rows, columns // 32))
    return Matrix(name, FORMATS["mxfp8"], 32, (rows, columns), _bytes(codes), _as_they_are, _bytes(scales))


def read_fp4(
    tensors: Tensors,
    name: str,
    rows: int,
    columns: int,
    codes_name: str,
    global_scale: Callable[[], Tensor] | None,
    scale_name: str = "weight_scale",
) -> Matrix:
    """NVFP4 if there is a global scale, else MXFP4."""
    format = FORMATS["nvfp4" if global_scale else "mxfp4"]
    group_size = format.group_sizes[0]
    pairs = tensors.claim(f"{name}.{codes_name}", ("U8", "I8"), (rows, columns // 2))
    scales = tensors.claim(
        f"{name}.{scale_name}", ("F8_E4M3",) if global_scale else E8M0, (rows, columns // group_size)
    )
    return Matrix(
        name,
        format,
        group_size,
        (rows, columns),
        stored=lambda n, k: _bytes(pairs)(n, in_units(k, 2)),
        decode=split_nibbles,
        scales=_bytes(scales),
        global_scale=global_scale,
    )


def fp8_reader(tensors: Tensors, settings: Settings) -> Reader:
    for key in ("fmt", "format", "checkpoint_format"):
        settings.choice(key, ("e4m3", "float8_e4m3fn", "fp8"), None)
    settings.choice("weight_scale_method", ("tensor", "row", "block"), None)
    divide = scales_divide(settings)
    block_rows = block_rows_of(settings, "weight_block_size")

    def reader(name: str, rows: int, columns: int) -> Matrix | None:
        if weight_dtype(tensors, name) in ("I8", "U8"):  # DeepSeek-V4's experts
            return read_fp4(tensors, name, rows, columns, "weight", None, _scale_name(tensors, name))
        if has_fp8_weight(tensors, name):
            return read_fp8(tensors, name, rows, columns, _scale_name(tensors, name), block_rows, divide)
        return None

    return reader


def mxfp8_reader(tensors: Tensors, settings: Settings) -> Reader:
    def reader(name: str, rows: int, columns: int) -> Matrix | None:
        is_fp8 = has_fp8_weight(tensors, name)
        return read_mxfp8(tensors, name, rows, columns, _scale_name(tensors, name)) if is_fp8 else None

    return reader


def modelopt_reader(tensors: Tensors, settings: Settings) -> Reader:
    """Each module's tensors tell its algorithm. The settings only rule out those that are not read."""
    if settings.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "mixed_precision")) == "mixed_precision":
        layers = settings.section("quantized_layers")
        for key in layers.values:
            layers.section(key).choice("quant_algo", _MODELOPT_ALGORITHMS)
    return partial(_read_modelopt, tensors)


def _read_modelopt(tensors: Tensors, name: str, rows: int, columns: int) -> Matrix | None:
    if has_fp8_weight(tensors, name):
        scale_name = _scale_name(tensors, name)
        if tensors[f"{name}.{scale_name}"].dtype in E8M0:
            return read_mxfp8(tensors, name, rows, columns, scale_name)
        return read_fp8(tensors, name, rows, columns, scale_name, block_rows=None)
    if weight_dtype(tensors, name) != "U8":
        return None
    scale = tensors.claim(f"{name}.weight_scale_2", FLOATS, *SCALAR_SHAPES)
    # The two reciprocals move it by at most one float32 step, to a value that compressed-tensors can save.
    return read_fp4(tensors, name, rows, columns, "weight", lambda: scale.read().float().reciprocal().reciprocal())


def read_stacked_fp8(
    tensors: Tensors, name: str, experts: int, rows: int, columns: int, transposed: bool, divide: bool
) -> list[Matrix]:
    """One tensor for all experts, with a scale for each block, row or expert."""
    codes = tensors.claim(name, ("F8_E4M3",), (experts, columns, rows) if transposed else (experts, rows, columns))
    blocks = (ceil_div(rows, FP8_BLOCK), ceil_div(columns, FP8_BLOCK))
    shapes = [(experts, *(shape[::-1] if transposed else shape)) for shape in (blocks, (rows, 1), (1, 1))]
    names = [name + suffix for suffix in ("_scale_inv", "_scale", "_weight_scale")]
    scales = tensors.claim(
        next((each for each in names if each in tensors), names[0]), (*FLOATS, *E8M0), *shapes, (experts,)
    )

    def matrix(expert: int) -> Matrix:
        def part(entry: Entry) -> Entry:
            shape = entry.shape[:0:-1] if transposed else entry.shape[1:]
            flip = transposed and len(shape) == 2
            return replace(
                entry, shape=shape, fetch=lambda key: entry.fetch(key)[expert].T if flip else entry.fetch(key)[expert]
            )

        own = {f"{name}[{expert}].weight": part(codes), f"{name}[{expert}].scale": part(scales)}
        block_rows = FP8_BLOCK if scales.shape == shapes[0] else None
        return read_fp8(
            Tensors(own, own.__getitem__, tensors.where),
            f"{name}[{expert}]",
            rows,
            columns,
            "scale",
            block_rows,
            divide,
        )

    return [matrix(expert) for expert in range(experts)]


def read_stacked_mxfp4(tensors: Tensors, name: str, experts: int, rows: int, columns: int, halves: int) -> list[Matrix]:
    """gpt-oss's `_blocks` and `_scales`. With two halves, the gate's and the up's rows alternate."""
    blocks = tensors.claim(f"{name}_blocks", ("U8",), (experts, halves * rows, columns // 32, 16))
    scales = tensors.claim(f"{name}_scales", E8M0, (experts, halves * rows, columns // 32))

    def matrix(expert: int, half: int) -> Matrix:
        def stored(n: slice, k: slice) -> Tensor:
            own = slice(halves * n.start + half, halves * n.stop, halves)
            return blocks.read(CPU, expert, own, in_units(k, 32)).flatten(1)

        return Matrix(
            f"{name}_blocks[{expert}]",
            FORMATS["mxfp4"],
            32,
            (rows, columns),
            stored=stored,
            decode=split_nibbles,
            scales=lambda: _bytes(scales)()[expert, half::halves],
        )

    return [matrix(expert, half) for expert in range(experts) for half in range(halves)]
