"""Merging an adapter keeps its effect, however small that is."""

import copy
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from families import logits, tiny_family
from generating import PROMPTS, assert_follows_the_model, packed, with_lora
from reference import error

import torch_marlin as tm
import torch_marlin.integrations.peft
from torch_marlin._weights.unbiased import unbiased_floats, unbiased_integers
from torch_marlin._weights.weight import layout_for

pytestmark = pytest.mark.filterwarnings("ignore:Rounding to")
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BOTH = EXPERTS | {"target_modules": ["q_proj", "o_proj"]}
CHECKPOINT = Path(__file__).parent / "data/checkpoints/qwen3moe-gptq-int4"


def quantized(family="qwen3_moe", format="int4"):
    return tm.quantize_model(
        tiny_family(family), format, 32 if "int" in format else None, linears=format, progress=False
    )


def adapted(model, size=1e-2, **options):
    """At this size the update is about a hundredth of a weight."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "target_modules": []} | options))
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            factor.data.normal_(std=size)
    return model.eval()


FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8", "q5_k")


@pytest.mark.parametrize(
    ("family", "format"),
    [*(("qwen3_moe", format) for format in FORMATS), ("gpt_oss", "mxfp4"), ("llama4_text", "int4")],
)
def test_a_small_update_survives_merging_and_saving(family, format, tmp_path):
    model = quantized(family, format)
    plain = logits(model)
    model = adapted(model, 1e-3, **BOTH)
    want = logits(model)
    with pytest.warns(UserWarning, match=f"Rounding to {format} .* in float32: .* take 0.0.* GB in place of 0.0.* GB"):
        merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path, progress=False)
    for each in (merged, tm.from_pretrained(tmp_path, progress=False)):
        assert error(logits(each), want) < 0.1 * error(plain, want)


@pytest.mark.parametrize(("family", "options"), [("qwen3_moe", BOTH), ("llama4_text", EXPERTS)])
def test_unmerging_is_exact(family, options):
    model = quantized(family)
    plain = logits(model)
    model = adapted(model, **options)
    want, keys = logits(model), list(model.state_dict())
    model.merge_adapter()
    assert error(logits(model), want) < 1e-5
    model.unmerge_adapter()
    assert torch.equal(logits(model), want) and list(model.state_dict()) == keys
    model.merge_adapter()
    with model.disable_adapter():
        assert error(logits(model), plain) < 1e-5


def test_two_adapters_one_after_the_other():
    model = adapted(quantized(), **BOTH)
    model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **BOTH))
    model.base_model.set_adapter(["default", "other"])
    want = logits(model)
    model.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="additionally merging"):
        merged = model.merge_and_unload(adapter_names=["other"])
    assert error(logits(merged), want) < 1e-5


def test_a_zero_update_changes_nothing():
    model = quantized()
    before = copy.deepcopy(model.state_dict())
    model = adapted(model, 0.0, **BOTH)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(model.merge_and_unload().state_dict(), before, atol=0, rtol=0)


def test_a_model_with_nothing_packed_left_saves_as_floats(tmp_path):
    model = adapted(tm.from_pretrained(CHECKPOINT, dtype=torch.float32, progress=False), target_modules="all-linear")
    want = logits(model)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert error(logits(type(merged).from_pretrained(tmp_path)), want) < 1e-4


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_dequantizing_a_model_with_nothing_packed_left(is_loaded, dtype):
    if is_loaded:
        model = adapted(
            tm.from_pretrained(CHECKPOINT, dtype=torch.float32, progress=False), target_modules="all-linear"
        )
    else:
        model = adapted(tm.quantize_model(tiny_family("qwen3_moe"), "int4", 32, progress=False), **EXPERTS)
    want = logits(model)
    floats = model.merge_and_unload().dequantize(dtype)
    floats.set_experts_implementation("eager")  # the others take no float64
    assert type(floats) is transformers.Qwen3MoeForCausalLM and floats.dtype == (dtype or torch.float32)
    assert error(logits(floats), want) < 1e-4


def test_the_merged_model_generates(device):
    model = with_lora(packed("qwen3_moe", device))
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        assert_follows_the_model(model, PROMPTS, 6)
    merged = model.merge_and_unload()
    assert merged.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    assert_follows_the_model(merged, PROMPTS, 6)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"alora_invocation_tokens": [7], "task_type": "CAUSAL_LM"}, NotImplementedError, "alora_invocation_tokens: "),
        ({"lora_bias": True}, ValueError, "lora_bias: must be False to merge"),
        ({}, ValueError, "adapter_names: each must be finite to be merged, got NaN or inf in 'default'"),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias")
def test_a_refusal_merges_no_layer(options, kind, message):
    model = adapted(quantized(), target_modules=["q_proj"], **options)
    model.get_base_model().model.layers[-1].self_attn.q_proj.lora_A["default"].weight.data[0, 0] = torch.nan
    before = repr(model)
    with pytest.raises(kind, match=message):
        model.merge_and_unload()
    assert repr(model) == before


def kept_share(got, update):
    return float((got * update).sum() / update.square().sum())


def test_an_update_below_a_step_of_16_bits_is_kept_on_average(device, dtype):
    values = torch.randn(1 << 20, device=device).to(dtype).float()
    update = values.abs() * torch.finfo(dtype).eps / 20 * torch.randn_like(values).sign()
    assert kept_share((values + update).to(dtype) - values, update) < 0.01
    rounded = unbiased_floats(values + update, dtype, torch.Generator(device).manual_seed(1))
    assert kept_share(rounded - values, update) == pytest.approx(1, abs=0.03)  # five standard deviations


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("format", ["int2", "int4", "mxfp4"])
def test_int8_keeps_an_update_to_weights_of_few_values(format, symmetric, device):
    """Many such weights lie at the ends of their group. Both sides get one dither, so most of its noise cancels."""
    old = tm.quantize(torch.randn(2048, 1024, device=device).bfloat16(), format, 32).dequantize(torch.float32)
    update = 0.003 * torch.randn_like(old)
    layout = layout_for(old, "int8", 32, symmetric, gated=False)
    up, down = (unbiased_integers(old + each, layout).dequantize(torch.float32) for each in (update, -update))
    assert kept_share((up - down) / 2, update) == pytest.approx(1, abs=0.015)


def test_int8_with_zero_points_is_right_on_average_at_the_ends_of_a_group(device, dtype):
    groups = torch.randn(256, 32, device=device)
    groups[::4] = groups[::4].abs() - 0.01
    groups[1] = 0
    groups = groups.to(dtype)
    weight = groups.repeat(1, 1024)
    rounded = unbiased_integers(weight, layout_for(weight, "int8", 32, symmetric=False, gated=False))
    means = rounded.dequantize(torch.float32).view(256, 1024, 32).mean(1)
    steps = groups.float().abs().amax(1, keepdim=True) / 126
    # A draw's standard deviation is at most half a step, so this is six of the mean's.
    assert ((means - groups).abs() <= 6 * steps / 2 / 1024**0.5).all()


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4"])
def test_a_model_of_our_modules_merges_into_int8(format, device):
    experts = tm.nn.Experts.from_float(torch.randn(8, 256, 256), torch.randn(8, 256, 128), format)
    linear = tm.nn.Linear.from_float(torch.randn(1024, 256), format=format)
    add_hook_to_module(linear, ModelHook())
    model = torch.nn.ModuleDict({"experts": experts, "o_proj": linear}).to(device)
    before = [*experts.dequantize(), linear.weight.dequantize()]
    wrapped = adapted(model, 0.1, **EXPERTS, target_modules=["o_proj"])
    wrappers = (model.experts.base_layer, model.experts, model.o_proj)
    updates = [wrapper.get_delta_weight("default").detach() for wrapper in wrappers]
    with pytest.warns(UserWarning, match="merging keeps it in int8"):
        merged = wrapped.merge_and_unload()
    after = [*merged.experts.dequantize(), merged.o_proj.weight.dequantize()]
    for old, new, update in zip(before, after, updates, strict=True):
        assert kept_share(new - old, update) == pytest.approx(1, abs=0.03)
    assert experts.down.format == format
    x = torch.randn(2, 256, device=device, dtype=torch.bfloat16)
    assert torch.equal(merged.o_proj(x), tm.ops.marlin_gemm(x, merged.o_proj.weight))


def merged_experts():
    model = tm.quantize_model(tiny_family("qwen3_moe"), "int4", 32, progress=False)
    return adapted(model, **EXPERTS).merge_and_unload()


@pytest.mark.parametrize("unloads_later", [False, True])
def test_merged_weights_are_not_rounded_back_to_their_codes(unloads_later, tmp_path):
    model = adapted(quantized(), **BOTH)
    if unloads_later:
        model.merge_adapter()
        merged = model.unload()
    else:
        merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path, progress=False)
    message = "format: must be 'int8' for model.layers.0.mlp.experts, whose int4 .* got 'int4'"
    with pytest.raises(ValueError, match=message):
        tm.quantize_model(merged, "int4", 32, progress=False)
    options = {"group_size": 32, "progress": False}
    with pytest.raises(ValueError, match=message):
        tm.from_pretrained(tmp_path, format="int4", **options)
    for format in ("int3", "mxfp8"):
        with pytest.raises(ValueError, match=f"got '{format}', which can erase or distort a fine-tune"):
            tm.from_pretrained(tmp_path, format=format, **options)
    assert error(logits(tm.from_pretrained(tmp_path, format="int8", **options)), logits(merged)) < 0.05
    forced = tm.from_pretrained(tmp_path, format="int4", torch_marlin_merged=None, **options)
    assert forced.model.layers[0].mlp.experts.down.format == "int4"


def test_an_adapter_on_floats_is_merged_before_quantizing():
    model = adapted(tiny_family("qwen3_moe"), **BOTH)
    want = logits(model)
    with pytest.raises(ValueError, match="model: must have no adapter, got one in .*q_proj. Call merge_and_unload"):
        tm.quantize_model(model, "int4", 32, linears=True, progress=False)
    assert torch.equal(logits(model), want)
    assert "int4" in tm.summary(tm.quantize_model(model.merge_and_unload(), "int4", 32, progress=False))


def test_a_merged_model_of_floats_replaces_the_packed_one_whole(tmp_path, monkeypatch):
    old = quantized()
    old.save_pretrained(tmp_path, progress=False)
    merged = merged_experts()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("torch_marlin._hf.export.Export.settings", lambda *_: 1 / 0)
        merged.save_pretrained(tmp_path)
    assert torch.equal(logits(tm.from_pretrained(tmp_path, progress=False)), logits(old))
    merged.save_pretrained(tmp_path, max_shard_size="100KB")
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(merged)) < 1e-5


def test_loading_would_add_the_adapter_in_the_folder_again(tmp_path):
    adapted(quantized(), **EXPERTS).save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="folder: must hold no adapter, .* got .*adapter_config.json"):
        merged_experts().save_pretrained(tmp_path)
    assert not (tmp_path / "config.json").exists()
