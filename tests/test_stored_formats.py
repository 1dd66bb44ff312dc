"""Each way of storing quantized weights loads to the values that it stands for."""

import json
import re

import pytest
import torch
import transformers
from encoders import EXPERTS, FP8, GPTQ, fp4, fp8, gptq, integer_group, layers, packed, packed_groups, unpacked, write
from families import logits, tiny_family, with_values_of
from reference import error
from test_checkpoints import load

import torch_marlin as tm

MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "FP8"}}}
CASES = {
    "short last groups": ("qwen3_moe", {"moe_intermediate_size": 320}, GPTQ, {"_proj": gptq()}),
    "experts of several widths": (
        "qwen3_moe",
        {},
        GPTQ,
        {r"experts\.1\.": gptq(8), r"2\.up_proj": gptq(4, 32), EXPERTS: gptq()},
    ),
    "w8a8": ("deepseek_v2", {}, integer_group(8, strategy="channel"), {"_proj": unpacked(8, 4096)}),
    "w4a8": ("mixtral", {}, integer_group(4, strategy="group", group_size=32), {EXPERTS: unpacked(4, 32)}),
    "modelopt mixed": ("nemotron_h", {}, MIXED, {EXPERTS + "|lm_head": fp4("nvfp4"), "_proj": fp8("weight_scale")}),
    "deepseek v4": ("deepseek_v4", {}, FP8, {EXPERTS: fp4("mxfp4"), r"attn\.w[qo]_|shared": fp8("scale")}),
    "quantized routers": ("qwen2_moe", {}, FP8, {"proj|gate": fp8()}),
    "joined gate and up": ("minimax_m3_vl", {}, FP8, {r"language.*(proj|\.w\d)": fp8()}),
    "a tower that is stored rearranged": ("kimi_k25", {}, FP8, {EXPERTS + "|wqkv": fp8()}),
    "two layers from one run of experts": ("ernie4_5_vl_moe", {}, FP8, {EXPERTS: fp8()}),
}


@pytest.mark.parametrize("case", CASES)
def test_stored_formats(case, tmp_path):
    family, sizes, settings, encoders = CASES[case]
    reference = write(tmp_path, tiny_family(family, **sizes), settings, encoders)
    model = load(tmp_path)
    assert layers(model) and error(logits(model), logits(reference)) < 1e-4
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, reference.get_parameter(name))


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "step3p7", "mistral4", "llama4_text"])
def test_stacked_fp8(family, tmp_path):
    def encode(tensors):
        for name in [name for name, each in tensors.items() if each.dim() == 3 and re.search("experts|moe", name)]:
            values = tensors[name].mT if family == "qwen3_vl_moe" and "gate_up" in name else tensors[name]
            scales = 2.0 ** -torch.randint(7, 10, (4, values.shape[1] // 128, values.shape[2] // 128))
            tensors[name] = (values / scales.repeat_interleave(128, 1).repeat_interleave(128, 2)).to(
                torch.float8_e4m3fn
            )
            tensors[f"{name}_scale_inv"] = scales
        return tensors

    floats = write(tmp_path, tiny_family(family), FP8, {}, encode)
    model = load(tmp_path)
    rounded = with_values_of(model, floats)
    assert layers(model) and error(logits(model), logits(rounded)) < 1e-4
    assert all(error(got, want) < 0.04 for got, want in zip(rounded.parameters(), floats.parameters(), strict=True))


def test_an_expert_left_in_floats_leaves_its_layer_in_floats(tmp_path):
    reference = write(tmp_path, tiny_family("qwen3_moe"), GPTQ, {r"0\.mlp\.experts\.3\.": None, EXPERTS: gptq()})
    model = load(tmp_path)
    assert len(layers(model)) == 1 and error(logits(model), logits(reference)) < 1e-4
    assert "formats that no one format holds" in tm.summary(model)


def test_expert_index_last(tmp_path):
    def move(tensors):
        return {re.sub(r"experts\.(\d+)\.(\w+)", r"experts.\2.\1", name): each for name, each in tensors.items()}

    reference = write(tmp_path, tiny_family("qwen3_moe"), GPTQ, {EXPERTS: gptq()}, move)
    assert error(logits(load(tmp_path)), logits(reference)) < 1e-4


@pytest.mark.parametrize("method", ["row", "tensor", "block"])
def test_fp8_scales_that_divide(method, tmp_path):
    def encode(weight):
        codes = (weight * 600).to(torch.float8_e4m3fn)
        shape = {"row": weight.shape[:1], "tensor": (), "block": (1, 1)}[method]
        return {"weight": codes, "weight_scale_inv": torch.full(shape, 600.0)}, codes.float() / 600

    settings = {"quant_method": "fp8", "weight_scale_method": method, "weight_scale_semantics": "inverse"}
    reference = write(
        tmp_path, tiny_family("qwen3_moe"), (FP8 if method == "block" else {}) | settings, {EXPERTS: encode}
    )
    assert error(logits(load(tmp_path)), logits(reference)) < 1e-4


def test_targets_that_name_the_model_s_modules(tmp_path):
    """The files say block_sparse_moe and w1."""
    settings = packed_groups({r"re:.*mlp\.experts\.\d+\.(gate|up|down)_proj": 4, "Linear": 8})
    reference = write(tmp_path, tiny_family("mixtral"), settings, {EXPERTS: packed(4), "self_attn": packed(8)})
    assert error(logits(load(tmp_path)), logits(reference)) < 1e-4


@pytest.mark.parametrize("family", ["gemma4_text", "granitemoe"])
def test_stacked_packed_experts(family, tmp_path):
    def encode(tensors):
        for name in [name for name, each in tensors.items() if each.dim() == 3]:
            parts = [packed(4)(matrix)[0] for matrix in tensors.pop(name)]
            tensors |= {name + key[6:]: torch.stack([part[key] for part in parts]) for key in parts[0]}
        return tensors

    reference = write(tmp_path, tiny_family(family), packed_groups({"Linear": 4}), {}, encode)
    for parameter in reference.parameters():
        if parameter.dim() == 3:
            parameter.data = torch.stack([packed(4)(matrix)[1] for matrix in parameter.data])
    model = load(tmp_path)
    assert layers(model) and error(logits(model), logits(reference)) < 1e-4


def test_a_save_targets_the_matrices_that_engines_join(tmp_path):
    """They would take `qkv_proj` for a `Linear`, which has the experts' four bits."""
    model = tm.quantize_model(tiny_family("qwen3_moe"), "int4", 32, linears=True, progress=False)
    tm.save_pretrained(model, tmp_path, progress=False)
    config = json.loads((tmp_path / "config.json").read_text())
    _, attention = config["quantization_config"]["config_groups"].values()
    expressions = [target[3:] for target in attention["targets"] if target.startswith("re:")]
    assert any(re.match(each, "model.layers.0.self_attn.qkv_proj") for each in expressions)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_transformers_reads_shared_experts_in_another_format(tmp_path):
    model = tiny_family("glm4_moe", hidden_size=256, moe_intermediate_size=256)
    tm.quantize_model(model, "int4", linears=True, progress=False).save_pretrained(tmp_path, progress=False)
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.01


def test_transformers_refuses_experts_in_several_formats(tmp_path):
    model = tm.quantize_model(tiny_family("qwen3_moe"), "int4", 32, overrides={"layers.1": "int8"}, progress=False)
    with pytest.warns(UserWarning, match="all experts in one format"):
        model.save_pretrained(tmp_path, progress=False)
    with pytest.raises(ValueError, match="transformers alone cannot read"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
