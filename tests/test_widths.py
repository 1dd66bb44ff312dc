"""Checkpoints of integers in 2, 3, 5 and 6 bits. The writers here go a bit at a time, by each method's description."""

import json

import pytest
import torch
from models import tiny_model
from reference import error
from safetensors.torch import load_file

import torch_marlin as tm

PLANES = {2: (2,), 3: (2, 1), 5: (4, 1), 6: (4, 2)}


def words(fields, bits, in_planes=False):
    """Along the last dimension."""
    stream = fields.unflatten(-1, (-1, 32))[..., None] >> torch.arange(bits) & 1
    planes = stream.split(PLANES[bits] if in_planes else bits, -1)
    stream = torch.cat([plane.flatten(-2) for plane in planes], -1).flatten(-2).unflatten(-1, (-1, 32))
    return (stream << torch.arange(32)).sum(-1).int()


def gptq_tensors(bits, less=0, in_planes=False, symmetric=False):
    codes, scales = torch.randint(2**bits, (64, 160)), torch.rand(64, 10).half()
    zeros = torch.full((64, 10), 2 ** (bits - 1)) if symmetric else torch.randint(less, 2**bits, (64, 10))
    tensors = {
        "w.qweight": words(codes, bits, in_planes).T.contiguous(),
        "w.qzeros": words(zeros.T - less, bits, in_planes),
        "w.scales": scales.T.contiguous(),
    }
    return tensors, (codes - zeros.repeat_interleave(16, 1)) * scales.float().repeat_interleave(16, 1)


@pytest.mark.parametrize(
    ("settings", "all_bits", "less"),
    [
        ({"quant_method": "gptq"}, (2, 3), 1),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, (2, 3), 0),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_p"}, PLANES, 0),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, PLANES, 1),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, PLANES, 0),
    ],
)
def test_gptq_and_autoround(settings, all_bits, less):
    for bits in all_bits:
        tensors, want = gptq_tensors(bits, less, in_planes="gptq_p" in settings.values())
        own = settings | {"bits": bits, "group_size": 16, "sym": False}
        weight = tm.read_weight(tensors, "w", (64, 160), own)
        assert weight.format == f"int{bits}" and torch.equal(weight.dequantize(), want)
        for columns in (slice(32, 96), slice(48, 160)):
            part = tm.read_weight(tensors, "w", (64, 160), own, rows=slice(16, 32), columns=columns)
            assert torch.equal(part.dequantize(), want[16:32, columns])


def test_what_gptq_leaves_open_is_refused():
    with pytest.raises(ValueError, match=r"bits: must be one of \[2, 3, 4, 8\], got 5"):
        tm.read_weight(gptq_tensors(5)[0], "w", (64, 160), {"quant_method": "gptq", "bits": 5})
    old = {"quant_method": "gptq", "bits": 3, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    tensors, want = gptq_tensors(3, symmetric=True)
    tensors["w.qzeros"].random_()
    assert torch.equal(tm.read_weight(tensors, "w", (64, 160), old | {"sym": True}).dequantize(), want)
    with pytest.raises(ValueError, match="must be written by gptqmodel 7.7 or later, got gptqmodel:2.2"):
        tm.read_weight(tensors, "w", (64, 160), old | {"sym": False})


def weights_of(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, tm.QuantizedWeight)}


def saved_and_loaded(model, folder):
    model.save_pretrained(folder, progress=False)
    theirs = weights_of(tm.from_pretrained(folder, progress=False))
    for name, weight in weights_of(model).items():
        assert theirs[name].format == weight.format and torch.equal(theirs[name].dequantize(), weight.dequantize())
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("bits", PLANES)
def test_compressed_tensors_reads_our_saves(bits, tmp_path):
    from transformers import AutoModelForCausalLM

    format = f"int{bits}"
    model = tiny_model("qwen3_moe").bfloat16()
    tm.quantize_model(model, format, 16 << bits % 2, linears=format, progress=False)
    assert saved_and_loaded(model, tmp_path)["quant_method"] == "compressed-tensors"
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).model.layers[2].mlp.experts
    assert error(theirs.down_proj, model.model.layers[2].mlp.experts.down.dequantize()) < 0.003  # it rounds to bfloat16


@pytest.mark.parametrize("bits", PLANES)
def test_zero_points_as_compressed_tensors_packs_them(bits, tmp_path):
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor

    model = tm.quantize_model(tiny_model("qwen3_moe"), f"int{bits}", 32, symmetric=False, progress=False)
    (scheme,) = QuantizationConfig.model_validate(saved_and_loaded(model, tmp_path)).config_groups.values()
    stored = load_file(tmp_path / "model.safetensors")
    part = {k.rpartition(".")[2]: v for k, v in stored.items() if "layers.2.mlp.experts.11.down_proj." in k}
    got = BaseCompressor.get_value_from_registry(scheme.format).decompress(part, scheme)["weight"]
    assert error(got, model.model.layers[2].mlp.experts.down.dequantize()[11]) < 0.003


@pytest.mark.parametrize(("bits", "method"), [(2, "gptq"), (3, "gptq"), (5, "compressed-tensors")])
def test_saves_with_activation_order(bits, method, tmp_path):
    model = tm.quantize_model(tiny_model("qwen3_moe"), f"int{bits}", 32, symmetric=False, progress=False)
    experts = model.model.layers[2].mlp.experts
    experts.down = experts.down.slice(columns=torch.randperm(experts.down.shape[2]))
    assert saved_and_loaded(model, tmp_path)["quant_method"] == method


@pytest.mark.parametrize("format", ["affine3", "q2_k", "q6_k", "iq4_nl", "iq4_xs"])
def test_formats_that_only_we_read(format, tmp_path):
    model = tm.quantize_model(tiny_model("qwen3_moe"), format, linears=True, progress=False)
    with pytest.warns(UserWarning, match=f"it does not read weights in {format}"):
        assert saved_and_loaded(model, tmp_path)["quant_method"] == "torch_marlin:compressed-tensors"
