"""The roundings of `activation_format="fp8_token"`. csrc/formats/decode_folded.cuh has the weights'."""

from dataclasses import replace

import torch
from torch import Tensor

from .._weights.codes import E4M3
from .._weights.layout import Layout, parse_layout
from .._weights.tiling import untile, untile_row_scales
from .quantization import quantize_groups


def round_rows(x: Tensor) -> Tensor:
    codes, scales = quantize_groups(x.float()[..., None, :], torch.float8_e4m3fn)
    return codes[..., 0, :].float() * scales


def _gain(layout: Layout) -> float:
    """It brings a row's largest weights near the top of E4M3."""
    if layout.format.is_integer:
        return 8.0
    if layout.format.has_global_scale:
        return 32.0
    return 0.5 if layout.scale_bytes > 1 else 1.0


def expand_folded(packed: Tensor, layout_text: str, expert: int) -> Tensor:
    layout, own = parse_layout(layout_text), packed[expert : expert + 1]
    plain, row_scales = untile(own, layout), untile_row_scales(own, layout)
    if layout.format.name == "mxfp4":
        return plain.dequantize()[0]
    if layout.scale_bytes > 1:
        relative = (plain.scales.float() / row_scales * _gain(layout)).half()
        values = replace(plain, scales=relative).dequantize()
    else:
        values = (plain.dequantize() / row_scales * _gain(layout)).nan_to_num(0)  # a row's scale may be zero
    rounded = values.half().clamp(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn)
    return (rounded.float() * (row_scales / _gain(layout)))[0]
