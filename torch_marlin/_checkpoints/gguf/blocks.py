"""Each GGUF type's blocks [..., bytes] as the arguments of `pack`. The places of their fields are facts of ggml."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from ..._weights.formats import FORMATS
from ..files import CPU

Type = gguf.GGMLQuantizationType
Field = Callable[[Tensor], Tensor]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest fields, then their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=CPU)[:, None]
    return (data.unflatten(-1, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(-3)


def _float16(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _first_float(blocks: Tensor) -> Tensor:
    return _float16(blocks[..., :2])


def _second_float(blocks: Tensor) -> Tensor:
    return _float16(blocks[..., 2:4])


def _last_float(blocks: Tensor) -> Tensor:
    return _float16(blocks[..., -2:])


def _last_nibbles(blocks: Tensor) -> Tensor:
    return _fields(blocks[..., -16:], 4, 16)


def _q5_codes(blocks: Tensor) -> Tensor:
    return _last_nibbles(blocks) | _fields(blocks[..., -20:-16], 1, 1) << 4


def _six_bits(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


def _q4_k_multipliers(blocks: Tensor, of_minima: bool) -> Tensor:
    """Four have a byte each. The other four have a nibble, and the top bits of those bytes."""
    first = blocks[..., 8:12] if of_minima else blocks[..., 4:8]
    return torch.cat((first & 63, blocks[..., 12:16] >> 4 * of_minima & 15 | first >> 6 << 4), -1)


def _less_the_second(factors: Tensor) -> Tensor:
    """These types subtract their minima."""
    return _float16(factors) * torch.tensor([1, -1], dtype=torch.float16, device=CPU)


class Kept(NamedTuple):
    """A type's blocks as those of one of our formats."""

    format: str
    group_size: int
    codes: Field
    scales: Field = _first_float
    minima: Field | None = None
    factors: Field | None = None  # of a whole block, which is two of our superblocks
    is_widened: bool = False


def _widened(kind: gguf.GGMLQuantizationType, format: str, group_size: int, steps: Field) -> Kept:
    """The values of these types are small integers times a step, and the gguf package knows the integers."""

    def codes(blocks: Tensor) -> Tensor:
        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)).unflatten(-1, (-1, group_size))
        integers = values.div_(steps(blocks)[..., None]).nan_to_num_(0, 0, 0).round_()
        return integers.add_(FORMATS[format].middle).to(torch.uint8).flatten(-2)

    return Kept(format, group_size, codes, steps, is_widened=True)


def _odd_steps(multipliers: Field, unit: float, factor: Field = _first_float) -> Field:
    return lambda blocks: factor(blocks).float() * (2 * multipliers(blocks) + 1) * unit


def _iq1_m_factor(blocks: Tensor) -> Tensor:
    nibbles = blocks[..., 49::2] >> 4
    return _float16(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)


def _iq1_m_multipliers(blocks: Tensor) -> Tensor:
    words = _float16(blocks[..., 48:]).view(torch.int16)
    return (words[..., None] >> torch.arange(0, 12, 3, device=CPU) & 7).flatten(-2)


def _two_halves(blocks: Tensor) -> Tensor:
    return _last_float(blocks).repeat_interleave(2, -1)


def _q4_k_like(format: str, codes: Field) -> Kept:
    scales, minima = (partial(_q4_k_multipliers, of_minima=each) for each in (False, True))
    return Kept(format, 32, codes, scales, minima, lambda blocks: _less_the_second(blocks[..., :4]))


KEPT = {
    Type.Q4_0: Kept("int4", 32, _last_nibbles),
    Type.Q4_1: Kept("affine4", 32, _last_nibbles, minima=_second_float),
    Type.Q5_0: Kept("int5", 32, _q5_codes),
    Type.Q5_1: Kept("affine5", 32, _q5_codes, minima=_second_float),
    Type.Q8_0: Kept("int8", 32, lambda b: b[..., 2:] ^ 128),
    Type.MXFP4: Kept("mxfp4", 32, _last_nibbles, lambda b: b[..., :1]),
    Type.NVFP4: Kept("nvfp4", 16, lambda b: _fields(b[..., 4:], 4, 8), lambda b: b[..., :4]),
    Type.IQ4_NL: Kept("iq4_nl", 32, _last_nibbles),
    Type.IQ4_XS: Kept(
        "iq4_xs",
        32,
        codes=lambda b: _fields(b[..., 8:], 4, 16),
        scales=lambda b: _six_bits(_fields(b[..., 4:8], 4, 1), _fields(b[..., 2:4], 2, 1)),
        factors=_first_float,
    ),
    Type.Q2_K: Kept(
        "q2_k",
        16,
        codes=lambda b: _fields(b[..., 16:80], 2, 32),
        scales=lambda b: b[..., :16] & 15,
        minima=lambda b: b[..., :16] >> 4,
        factors=lambda b: _less_the_second(b[..., 80:]),
    ),
    Type.Q3_K: Kept(
        "q3_k",
        16,
        codes=lambda b: _fields(b[..., 32:96], 2, 32) | _fields(b[..., :32], 1, 32) << 2,
        scales=lambda b: _six_bits(_fields(b[..., 96:104], 4, 8), _fields(b[..., 104:108], 2, 4)),
        factors=_last_float,
    ),
    Type.Q4_K: _q4_k_like("q4_k", lambda b: _fields(b[..., 16:], 4, 32)),
    Type.Q5_K: _q4_k_like("q5_k", lambda b: _fields(b[..., 48:], 4, 32) | _fields(b[..., 16:48], 1, 32) << 4),
    Type.Q6_K: Kept(
        "q6_k",
        16,
        codes=lambda b: _fields(b[..., :128], 4, 64) | _fields(b[..., 128:192], 2, 32) << 4,
        scales=lambda b: b[..., 192:208].view(torch.int8),
        factors=_last_float,
    ),
    Type.IQ1_S: _widened(Type.IQ1_S, "int5", 32, _odd_steps(lambda b: b[..., 35::2] >> 4 & 7, 1 / 8)),
    Type.IQ1_M: _widened(Type.IQ1_M, "int5", 16, _odd_steps(_iq1_m_multipliers, 1 / 8, _iq1_m_factor)),
    Type.IQ2_XXS: _widened(Type.IQ2_XXS, "int8", 32, _odd_steps(lambda b: b[..., 9::8] >> 4, 1 / 8)),
    Type.IQ2_XS: _widened(Type.IQ2_XS, "int8", 16, _odd_steps(lambda b: _fields(b[..., -8:], 4, 1), 1 / 8)),
    Type.IQ2_S: _widened(Type.IQ2_S, "int8", 16, _odd_steps(lambda b: _fields(b[..., -8:], 4, 1), 1 / 8)),
    Type.IQ3_XXS: _widened(Type.IQ3_XXS, "int8", 32, _odd_steps(lambda b: b[..., 69::4] >> 4, 1 / 4)),
    Type.IQ3_S: _widened(Type.IQ3_S, "int5", 32, _odd_steps(lambda b: _fields(b[..., -4:], 4, 1), 1)),
    Type.TQ1_0: _widened(Type.TQ1_0, "int2", 128, _two_halves),
    Type.TQ2_0: Kept("int2", 128, lambda b: 3 - _fields(b[..., :64], 2, 32), lambda b: -_two_halves(b)),  # -1 to 2
}
