"""`dequantize` gives the float model: its classes, its tensors and its files."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from families import logits, tiny_family, with_values_of
from reference import error

import torch_marlin as tm
from torch_marlin._hf.dequantize import dequantize
from torch_marlin.integrations.transformers import MarlinConfig

CHECKPOINT = Path(__file__).parent / "data/checkpoints/qwen3moe-gptq-int4"


def packed(floats):
    return tm.quantize_model(copy.deepcopy(floats), "int4", 32, linears=True, progress=False)


def classes(model):
    return {name: type(module) for name, module in model.named_modules(remove_duplicate=False) if name}


# They have alternating rows and biases, no gate, a block of our own, identity experts, and tied experts.
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4_text", "longcat_flash", "diffusion_gemma"]
)
def test_it_is_the_float_model(family, device, tmp_path):
    floats = tiny_family(family)
    model = packed(floats)
    want = with_values_of(model, floats)
    assert dequantize(model.to(device)) is model
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert classes(model.cpu()) == classes(want)
    torch.testing.assert_close(model.state_dict(), want.state_dict(), atol=0, rtol=0)
    model.save_pretrained(tmp_path)
    assert error(logits(type(floats).from_pretrained(tmp_path)), logits(want)) < 1e-5


@pytest.mark.parametrize("loader", ["ours", "transformers"])
def test_a_loaded_model_saves_as_floats_and_packs_again(loader, tmp_path):
    floats = tiny_family("qwen3_moe")
    floats.save_pretrained(tmp_path / "floats")
    if loader == "ours":
        model = tm.from_pretrained(CHECKPOINT, dtype=torch.float32, progress=False)
    else:
        model = type(floats).from_pretrained(tmp_path / "floats", quantization_config=MarlinConfig("int4", 32))
    want = logits(model)
    dequantize(model).save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again/config.json").read_text()
    assert error(logits(type(floats).from_pretrained(tmp_path / "again")), want) < 1e-4
    assert "int8" in tm.summary(tm.quantize_model(model, "int8", 32, progress=False))


def test_a_later_fine_tune_is_not_rounded_away(tmp_path):
    """Nothing tells whether the floats have been trained, in this process or in another."""
    model = tm.from_pretrained(CHECKPOINT, progress=False).dequantize()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="whose int4 weights were dequantized"):
        tm.quantize_model(model, "int4", 32, progress=False)
    with pytest.raises(ValueError, match="whose int4 weights were dequantized"):
        tm.from_pretrained(tmp_path, format="int4", group_size=32, progress=False)
    again = tm.from_pretrained(tmp_path, format="int4", group_size=32, torch_marlin_merged=None, progress=False)
    assert "int4" in tm.summary(again)


@pytest.mark.filterwarnings("ignore:Rounding to")
@pytest.mark.parametrize(
    ("former", "options"),
    [
        ("int4", {}),
        ("int8", {"search_clipping": True}),
        ("int8", {"symmetric": False, "calibration": [list(range(64))]}),
    ],
)
def test_int8_keeps_an_update_far_below_its_step(former, options):
    """The same seed rounds the untrained weights, so the two results differ only where the update moved a code."""
    packing = {"group_size": 32, "linears": True, "embeddings": former, "progress": False}
    before = tm.quantize_model(tiny_family("qwen3_moe"), former, **packing).dequantize().requires_grad_(False)
    after = copy.deepcopy(before)
    names = ("model.layers.0.mlp.experts.down_proj", "model.layers.0.self_attn.q_proj.weight", "lm_head.weight")
    updates = {
        name: torch.randn_like(weight := after.get_parameter(name)).sign() * weight.std() / 1000 for name in names
    }
    for name, update in updates.items():
        after.get_parameter(name).add_(update)
    for model in (before, after):
        tm.quantize_model(model, "int8", **packing | {"embeddings": "int8"} | options).dequantize()
    for name, update in updates.items():
        moved = after.get_parameter(name) - before.get_parameter(name)
        assert 0.85 < (moved * update).sum() / update.square().sum() < 1.15


def test_a_vision_models_text_part_keeps_the_record(tmp_path):
    model = tm.quantize_model(tiny_family("qwen3_5_moe"), "int4", 32, progress=False).dequantize()
    model.save_pretrained(tmp_path)
    for part in (model.model.language_model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        with pytest.raises(ValueError, match="whose int4 weights were dequantized"):
            tm.quantize_model(part, "int4", 32, progress=False)
    again = tm.from_pretrained(tmp_path, format="int4", group_size=32, torch_marlin_merged=None, progress=False)
    assert "int4" in tm.summary(again)


def test_the_dtype_is_that_of_the_whole_model():
    model = dequantize(packed(tiny_family("qwen3_moe")), torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {logits(model).dtype} == {torch.bfloat16}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_refusal_changes_nothing():
    model = packed(tiny_family("qwen3_moe"))
    before = classes(model)
    with pytest.raises(ValueError, match="dtype: must be a floating-point dtype of 16 bits or more, got torch.int8"):
        dequantize(model, torch.int8)
    last = model.model.layers[-1].mlp.experts
    last.down_bias = torch.ones(last.down.shape[:2])
    with pytest.raises(ValueError, match="experts: must be a layer that the float model has, got biases"):
        dequantize(model)
    assert classes(model) == before
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="model: must have no adapter, got one in model.layers.0.self_attn.q_proj"):
        dequantize(model)
