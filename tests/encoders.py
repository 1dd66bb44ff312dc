"""Writes checkpoints by the formats' published rules, with no code of the package's."""

import copy as copying
import json
import re

import torch
from safetensors.torch import load_file, save_file

import torch_marlin as tm

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
EXPERTS = r"\.experts\.\d"


# An encoder takes a matrix to its stored tensors, and the values that they stand for.


def integers(weight, bits, group):
    top = 2 ** (bits - 1) - 1
    scales = torch.stack([part.abs().amax(1) / top for part in weight.split(group, 1)], 1).half()
    steps = scales.float().repeat_interleave(group, 1)[:, : weight.shape[1]]
    codes = (weight / steps).round().long()
    return codes, scales, codes * steps


def words(fields, bits):
    return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()


def gptq(bits=4, group=128):
    def encode(weight):
        codes, scales, values = integers(weight, bits, group)
        zeros = words(torch.full(scales.T.shape, 2 ** (bits - 1) - 1), bits)
        return {"qweight": words(codes + 2 ** (bits - 1), bits).T, "qzeros": zeros, "scales": scales.T}, values

    return encode


def unpacked(bits, group):
    def encode(weight):
        codes, scales, values = integers(weight, bits, group)
        return {"weight": codes.to(torch.int8), "weight_scale": scales}, values

    return encode


def fp8(scale_name="weight_scale_inv"):
    def encode(weight):
        codes = (weight * 2**9).to(torch.float8_e4m3fn)
        scales = torch.full([-(-size // 128) for size in weight.shape], 2.0**-9)
        scales = {"scale": scales.to(torch.float8_e8m0fnu), "weight_scale": scales[0, 0]}.get(scale_name, scales)
        return {"weight": codes, scale_name: scales}, codes.float() / 2**9

    return encode


def fp4(format):
    def encode(weight):
        parts = (packed := tm.quantize(weight, format)).unpack()
        pairs = parts.codes[:, ::2] | parts.codes[:, 1::2] << 4
        if format == "mxfp4":
            return {
                "weight": pairs.view(torch.int8),
                "scale": parts.scales.view(torch.float8_e8m0fnu),
            }, packed.dequantize()
        return {
            "weight": pairs,
            "weight_scale": parts.scales,
            "weight_scale_2": parts.global_scale[0],
        }, packed.dequantize()

    return encode


def integer_group(bits, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": group}}


def write(folder, model, settings, encoders, change=lambda tensors: tensors):
    """Stores the model as transformers names it, encoded. Returns the float model that holds the same values."""
    model.save_pretrained(folder)
    floats, stored = load_file(folder / "model.safetensors"), {}
    for name, tensor in floats.items():
        encode = next((encode for pattern, encode in encoders.items() if re.search(pattern, name)), None)
        if encode is None or not name.endswith(".weight") or tensor.dim() != 2:
            stored[name] = tensor.clone()
        else:
            parts, floats[name] = encode(tensor)
            stored |= {f"{name.removesuffix('.weight')}.{key}": part for key, part in parts.items()}
    save_file(floats, folder / "floats", {"format": "pt"})
    (folder / "floats").replace(folder / "model.safetensors")
    reference = copying.deepcopy(type(model).from_pretrained(folder))
    save_file({name: each.contiguous().clone() for name, each in change(stored).items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return reference


def layers(model, kind=tm.nn.Experts):
    return [module for module in model.modules() if isinstance(module, kind)]


def packed(bits):
    def encode(weight):
        codes, scales, values = integers(weight, bits, 32)
        return {"weight_packed": words(codes + 2 ** (bits - 1), bits), "weight_scale": scales}, values

    return encode


def packed_groups(bits_by_target):
    weights = {"type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    groups = {key: {"targets": [key], "weights": weights | {"num_bits": bits}} for key, bits in bits_by_target.items()}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
