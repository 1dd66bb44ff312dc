"""The formats that are written. Each turns a stack of matrices into stacks of tensors, and describes what it wrote."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._weights.codes import join_fields, join_nibbles
from .._weights.formats import FP8_BLOCK, PER_CHANNEL, Format, ceil_div
from .._weights.plain import Plain
from .compressed_tensors import OUR_FORMAT, needs_our_format
from .gptq import GPTQ_BITS, ones_in_a_word

Scheme = dict[str, Any]
Encoded = tuple[dict[str, Tensor], Scheme]  # tensors [E, ...] by their suffixes
# By their first: the matrices that the engines join, and then their name for the whole.
_JOINED = {"q_proj": ("q_proj", "k_proj", "v_proj", "qkv_proj"), "gate_proj": ("gate_proj", "up_proj", "gate_up_proj")}
_KINDS = {
    "fp8": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


def _join_words(fields: Tensor, bits: int) -> Tensor:
    count = fields.shape[-1]
    data = join_fields(pad(fields, (0, -count % 32)) if count % 32 else fields, bits)
    return data.flatten().contiguous().view(torch.int32).view(*fields.shape[:-1], -1)[..., : ceil_div(count * bits, 32)]


def _packed_codes(plain: Plain) -> dict[str, Tensor]:
    shape = torch.tensor(plain.codes.shape[1:], device="cpu").expand(len(plain.codes), 2)
    return {"weight_packed": _join_words(plain.codes, plain.format.bits), "weight_shape": shape}


def _encode_as_ours(plain: Plain) -> Encoded:
    sides = {"weight_scale": plain.scales, "weight_zero_point": plain.zeros, "weight_global_scale": plain.global_scale}
    tensors = _packed_codes(plain) | {suffix: side for suffix, side in sides.items() if side is not None}
    return tensors, {"format": OUR_FORMAT, "weights": {"type": plain.format.name, "group_size": plain.group_size}}


def _by_commonness(schemes: dict[str, Scheme]) -> list[tuple[Scheme, list[str]]]:
    """The experts' come first, since transformers and SGLang take the first scheme for theirs."""
    texts = {name: json.dumps(scheme) for name, scheme in schemes.items()}
    of_experts = Counter(text for name, text in texts.items() if ".experts." in name)
    ranked = sorted(Counter(texts.values()).most_common(), key=lambda each: -of_experts[each[0]])
    return [(json.loads(text), [name for name in texts if texts[name] == text]) for text, _ in ranked]


class CompressedTensors:
    def encode(self, plain: Plain) -> Encoded:
        format = plain.format
        if needs_our_format(format):
            return _encode_as_ours(plain)
        weights: Scheme = {"num_bits": format.bits, "type": "int" if format.is_integer else "float"}
        weights |= {"symmetric": plain.zeros is None, "dynamic": False, "strategy": "channel"}
        if plain.group_size != PER_CHANNEL:
            weights |= {"strategy": "group", "group_size": plain.group_size}
        if len(format.scale_types) == 1:
            weights["scale_dtype"] = str(plain.scales.dtype)
        scheme = {"format": _KINDS.get(format.name, "pack-quantized"), "weights": weights}
        tensors = {"weight_scale": plain.scales}
        if plain.g_idx is not None:
            if not format.is_integer:
                raise ValueError(f"no checkpoint format has activation order for {format.name}")
            tensors["weight_g_idx"], weights["actorder"] = plain.g_idx[:, 0], "group"

        if format.is_integer:
            tensors |= _packed_codes(plain)
            if plain.zeros is not None:
                tensors["weight_zero_point"] = _join_words(plain.zeros.mT, format.bits).mT
        elif format.bits == 4:
            tensors["weight_packed"] = join_nibbles(plain.codes)
        else:
            tensors["weight"] = plain.codes.view(torch.float8_e4m3fn)
            # The engines take FP8 weights only with FP8 activations declared.
            by_token = plain.group_size == PER_CHANNEL
            scheme["input_activations"] = weights | {"dynamic": True} | ({"strategy": "token"} if by_token else {})
            if plain.group_size == FP8_BLOCK and _shares_scales_in_blocks(plain.scales):
                tensors["weight_scale"] = plain.scales[:, ::FP8_BLOCK]
                weights |= {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK], "group_size": None}
        if plain.global_scale is not None:
            if (plain.global_scale != plain.global_scale[:, :1]).any():
                raise ValueError("compressed-tensors has one global scale a matrix, got one that varies by row")
            tensors["weight_global_scale"], weights["strategy"] = plain.global_scale[:, :1].reciprocal(), "tensor_group"
        return tensors, scheme

    def describe(self, schemes: dict[str, Scheme], unquantized: list[str]) -> dict[str, Any]:
        """The experts' commonest scheme targets `Linear`."""
        ranked = enumerate(_by_commonness(schemes))
        groups = [scheme | {"targets": _targets(names) if rank else ["Linear"]} for rank, (scheme, names) in ranked]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{rank}": group for rank, group in enumerate(groups)},
            "ignore": unquantized,
        }


def _targets(names: list[str]) -> list[str]:
    """vLLM and SGLang give a matrix that they have joined the scheme of `Linear`, unless a target has its own name.

    transformers warns of a target that matches nothing, so an expression stands for the whole and its parts. But it
    gives the routed experts the scheme of any expression that holds the word "experts".
    """
    left = dict.fromkeys(names)
    expressions = []
    for name in names:
        module, _, last = name.rpartition(".")
        words = _JOINED.get(last, ())
        parts = [f"{module}.{word}" for word in words[:-1]]
        if not parts or not all(part in left for part in parts):
            continue
        if "experts" in module:
            left[f"{module}.{words[-1]}"] = None
        else:
            expressions.append(rf"re:{re.escape(module)}\.({'|'.join(words)})$")
            for part in parts:
                del left[part]
    return [*left, *expressions]


def _shares_scales_in_blocks(scales: Tensor) -> bool:
    return torch.equal(scales[:, ::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 1)[:, : scales.shape[1]], scales)


def _expression(name: str) -> str:
    return name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$"


class Gptq:
    """For integers with activation order, which compressed-tensors no longer reads."""

    @staticmethod
    def holds(format: Format, shape: Sequence[int]) -> bool:
        """shape: ends in the rows and columns of one stored matrix."""
        has_whole_words = all(size * format.bits % 32 == 0 for size in shape[-2:])
        return format.is_integer and format.bits in GPTQ_BITS and has_whole_words

    def encode(self, plain: Plain) -> Encoded:
        (experts, _, columns), bits = plain.codes.shape, plain.format.bits
        middle = torch.full_like(plain.scales, plain.format.middle, dtype=torch.uint8)
        zeros = (middle if plain.zeros is None else plain.zeros).mT
        if bits == 3:  # version 1 stores them less one
            zeros = _join_words(zeros - 1 & 7, bits)
        else:
            zeros = (_join_words(zeros, bits).long() - ones_in_a_word(bits)).int()
        in_order = torch.arange(columns, device=zeros.device) // (columns if plain.group_size < 0 else plain.group_size)
        tensors = {
            "qweight": _join_words(plain.codes, bits).mT,
            "qzeros": zeros,
            "scales": plain.scales.mT,
            "g_idx": in_order.int().expand(experts, -1) if plain.g_idx is None else plain.g_idx[:, 0],
        }
        return tensors, {"bits": bits, "group_size": plain.group_size, "sym": plain.zeros is None}

    def describe(self, schemes: dict[str, Scheme], unquantized: list[str]) -> dict[str, Any]:
        (usual, _), *others = _by_commonness(schemes)
        dynamic: Scheme = {f"-:{_expression(name)}": {} for name in unquantized}
        dynamic |= {f"+:{re.escape(name)}$": scheme for scheme, names in others for name in names}
        settings = {"desc_act": True, "lm_head": "lm_head" in schemes, "checkpoint_format": "gptq", "dynamic": dynamic}
        return {"quant_method": "gptq"} | usual | settings


def stacked_mxfp4(plain: Plain, gated: bool) -> dict[str, Tensor]:
    """As gpt-oss is published: the gate's and the up's rows alternate."""
    tensors = {"blocks": join_nibbles(plain.codes).unflatten(2, (-1, 16)), "scales": plain.scales}
    return {key: torch.stack(each.chunk(2, 1), 2).flatten(1, 2) if gated else each for key, each in tensors.items()}
