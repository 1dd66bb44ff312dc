"""FP8 and FP4 weights: block FP8, MXFP8, ModelOpt and gpt-oss, and the parts that compressed-tensors shares."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._weights.codes import split_nibbles
from .._weights.formats import FORMATS, FP8_BLOCK, PER_CHANNEL, ceil_div, in_units
from .._weights.scales import scale_values
from .files import FLOATS, Entry, Tensors
from .matrix import Matrix, Reader
from .settings import Settings

E8M0 = ("U8", "F8_E8M0")
SCALAR_SHAPES = ((), (1,), (1, 1))


def _bytes(entry: Entry) -> Callable[..., Tensor]:
    return lambda *where: entry.read(*where).view(torch.uint8)


def has_fp8_weight(tensors: Tensors, name: str) -> bool:
    return f"{name}.weight" in tensors and tensors[f"{name}.weight"].dtype.startswith("F8")


def block_rows_of(settings: Settings, key: str) -> int | None:
    block = settings.get(key, list, None)
    if block is not None and not (
        len(block) == 2 and isinstance(block[0], int) and block[0] > 0 and block[1] == FP8_BLOCK
    ):
        raise ValueError(f"{settings.where}.{key}: blocks must be {FP8_BLOCK} columns wide, got {block}")
    return None if block is None else block[0]


def read_fp8(tensors: Tensors, name: str, rows: int, columns: int, scale_name: str, block_rows: int | None) -> Matrix:
    """With one scale for each block of `block_rows` x 128; without, one for each row or one in all."""
    codes = tensors.claim(f"{name}.weight", ("F8_E4M3",), (rows, columns))
    groups = ceil_div(columns, FP8_BLOCK) if block_rows else 1
    shapes = [(ceil_div(rows, block_rows), groups)] if block_rows else [(rows, 1), (rows,), *SCALAR_SHAPES]
    stored = tensors.claim(f"{name}.{scale_name}", (*FLOATS, *E8M0), *shapes)

    def scales() -> Tensor:
        values = stored.read().reshape(-1, groups)
        values = scale_values(values) if stored.dtype in E8M0 else values
        return values[torch.arange(rows, device=values.device) // block_rows] if block_rows else values.expand(rows, 1)

    return Matrix(
        name, FORMATS["fp8"], FP8_BLOCK if block_rows else PER_CHANNEL, (rows, columns), _bytes(codes), scales
    )


def read_mxfp8(tensors: Tensors, name: str, rows: int, columns: int, scale_name: str) -> Matrix:
    codes = tensors.claim(f"{name}.weight", ("F8_E4M3",), (rows, columns))
    scales = tensors.claim(f"{name}.{scale_name}", E8M0, (rows, columns // 32))
    return Matrix(name, FORMATS["mxfp8"], 32, (rows, columns), _bytes(codes), _bytes(scales))


def read_fp4(
    tensors: Tensors, name: str, rows: int, columns: int, codes_name: str, global_scale: Callable[[], Tensor] | None
) -> Matrix:
    """NVFP4 if there is a global scale, else MXFP4."""
    format = FORMATS["nvfp4" if global_scale else "mxfp4"]
    group_size = format.group_sizes[0]
    pairs = tensors.claim(f"{name}.{codes_name}", ("U8",), (rows, columns // 2))
    scales = tensors.claim(
        f"{name}.weight_scale", ("F8_E4M3",) if global_scale else E8M0, (rows, columns // group_size)
    )
    return Matrix(
        name,
        format,
        group_size,
        (rows, columns),
        codes=lambda device, n, k: split_nibbles(pairs.read(device, n, in_units(k, 2))),
        scales=_bytes(scales),
        global_scale=global_scale,
    )


def _if_fp8(read: Callable[..., Matrix], tensors: Tensors, **options: int | None) -> Reader:
    def reader(name: str, rows: int, columns: int) -> Matrix | None:
        if not has_fp8_weight(tensors, name):
            return None
        # Whatever its name, the scale multiplies.
        scale_name = "weight_scale" if f"{name}.weight_scale" in tensors else "weight_scale_inv"
        return read(tensors, name, rows, columns, scale_name, **options)

    return reader


def fp8_reader(tensors: Tensors, settings: Settings) -> Reader:
    settings.choice("fmt", ("e4m3", "float8_e4m3fn"), None)
    return _if_fp8(read_fp8, tensors, block_rows=block_rows_of(settings, "weight_block_size"))


def mxfp8_reader(tensors: Tensors, settings: Settings) -> Reader:
    return _if_fp8(read_mxfp8, tensors)


def modelopt_reader(tensors: Tensors, settings: Settings) -> Reader:
    algorithm = settings.choice("quant_algo", ("fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4"))
    if algorithm.endswith("nvfp4"):
        return partial(_read_modelopt_nvfp4, tensors)
    return mxfp8_reader(tensors, settings) if algorithm == "mxfp8" else _if_fp8(read_fp8, tensors, block_rows=None)


def _read_modelopt_nvfp4(tensors: Tensors, name: str, rows: int, columns: int) -> Matrix | None:
    if f"{name}.weight" not in tensors or tensors[f"{name}.weight"].dtype != "U8":
        return None
    scale = tensors.claim(f"{name}.weight_scale_2", FLOATS, *SCALAR_SHAPES)
    # The two reciprocals move it by at most one float32 step, to a value that compressed-tensors can save.
    return read_fp4(tensors, name, rows, columns, "weight", lambda: scale.read().float().reciprocal().reciprocal())


def read_stacked_mxfp4(tensors: Tensors, name: str, experts: int, rows: int, columns: int, halves: int) -> list[Matrix]:
    """gpt-oss's `_blocks` and `_scales`. With two halves, the gate's and the up's rows alternate."""
    blocks = tensors.claim(f"{name}_blocks", ("U8",), (experts, halves * rows, columns // 32, 16))
    scales = tensors.claim(f"{name}_scales", E8M0, (experts, halves * rows, columns // 32))

    def matrix(expert: int, half: int) -> Matrix:
        def codes(device: torch.device, n: slice, k: slice) -> Tensor:
            own = slice(halves * n.start + half, halves * n.stop, halves)
            return split_nibbles(blocks.read(device, expert, own, in_units(k, 32)).flatten(1))

        return Matrix(
            f"{name}_blocks[{expert}]",
            FORMATS["mxfp4"],
            32,
            (rows, columns),
            codes=codes,
            scales=lambda: _bytes(scales)()[expert, half::halves],
        )

    return [matrix(expert, half) for expert in range(experts) for half in range(halves)]
