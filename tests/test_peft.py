"""LoRA through PEFT, against PEFT on a float model that holds the same values."""

import copy
import dataclasses
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from families import IDS, logits, tiny_family, with_values_of
from generating import PROMPTS, assert_follows_the_model, keep_routing_columns, packed
from reference import error
from safetensors.torch import load_file, save_file

import torch_marlin as tm
from torch_marlin._peft.options import _AS_ON_FLOATS, check_config

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BOTH = EXPERTS | {"target_modules": ["q_proj", "o_proj"]}


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False, "target_modules": []} | options)


def pair(family="qwen3_moe", format="int4"):
    floats = tiny_family(family)
    model = tm.quantize_model(copy.deepcopy(floats), format, 32, linears=True, progress=False)
    return model, with_values_of(model, floats)


def gradients(model):
    ids = IDS.to(model.device)
    model(input_ids=ids, labels=ids).loss.backward()
    return {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", BOTH),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen2_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("mixtral", {"target_parameters": ["experts.down_proj"], "use_rslora": True}),
        ("gpt_oss", BOTH),  # its gate and up rows alternate, and it has biases
        ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_their_adapter_and_ours(family, options, tmp_path):
    model, floats = pair(family)
    theirs = peft.get_peft_model(floats, config(**options))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = tm.load_adapter(model, tmp_path / "theirs", is_trainable=True)
    assert error(logits(ours), logits(theirs)) < 1e-4
    got, want = gradients(ours), gradients(theirs)
    assert got.keys() == want.keys() and any("experts" in name for name in got)
    assert max(error(got[name], want[name]) for name in want) < 1e-3

    ours.save_pretrained(tmp_path / "ours")
    torch.testing.assert_close(*(load_file(tmp_path / who / "adapter_model.safetensors") for who in ("ours", "theirs")))
    fresh = peft.get_peft_model(pair(family)[0], config(**options))
    assert {name for name, weight in fresh.named_parameters() if weight.requires_grad} == want.keys()
    assert torch.equal(logits(peft.PeftModel.from_pretrained(pair(family)[0], tmp_path / "ours")), logits(ours))


def test_switching_disabling_and_compiling(tmp_path):
    ours, theirs = (peft.get_peft_model(model, config(**BOTH)) for model in pair())
    for model in (ours, theirs):
        model.add_adapter("other", config(r=2, **EXPERTS))
    ours.load_state_dict({key: value for key, value in theirs.state_dict().items() if "lora_" in key}, strict=False)
    for names in (["other"], ["default", "other"]):
        for model in (ours, theirs):
            model.base_model.set_adapter(names)
        assert error(logits(ours), logits(theirs)) < 1e-4
    assert error(logits(ours, torch.compile(ours, fullgraph=True, backend="aot_eager")), logits(theirs)) < 1e-4
    with ours.disable_adapter():
        assert error(logits(ours), logits(pair()[0])) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"q_proj": 2, "down_proj": 6}, "alpha_pattern": {"gate_up_proj": 7}, **EXPERTS},
        {"exclude_modules": ["model.layers.0.self_attn.q_proj"]},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"lora_dropout": 0.5},
        {"fan_in_fan_out": True},
        {"lora_bias": True},
        {"bias": "all"},  # the packed layers have none
        {"modules_to_save": ["norm", "lm_head"], **EXPERTS},
        {"trainable_token_indices": [3, 4]},
        {"alora_invocation_tokens": [7, 8], "task_type": "CAUSAL_LM"},
        {"init_lora_weights": "gaussian", **EXPERTS},
        {"target_modules": [], "target_parameters": ["mlp.gate.weight"]},  # in eval mode, where our router would run
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore")
def test_an_option_does_what_it_does_on_floats(options):
    results = []
    for model in pair():
        torch.manual_seed(1)
        model = peft.get_peft_model(model, config(**{"target_modules": ["q_proj"]} | options)).eval()
        results.append(gradients(model) | {"logits": logits(model)})
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


def test_every_field_is_understood_or_refused():
    model = pair()[0]
    refused = {field.name for field in dataclasses.fields(peft.LoraConfig)} - _AS_ON_FLOATS
    assert {"use_dora", "use_qalora", "kasa_config", "layer_replication"} <= refused
    for field in refused:
        changed = config(target_modules=["q_proj"])
        setattr(changed, field, True)
        with pytest.raises(ValueError, match=f"{field}: must be (None|False) with packed layers, got True"):
            check_config(model, changed)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_packed_biases_load_but_do_not_train(bias, tmp_path):
    model, floats = pair("qwen2_moe")
    theirs = peft.get_peft_model(floats, config(target_modules=["q_proj"], bias=bias))
    floats.model.layers[0].self_attn.q_proj.bias.data += 1
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"bias: must be 'none', .* packed model.layers.0.*, got '{bias}'"):
        tm.load_adapter(model, tmp_path, is_trainable=True)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file(tensors | {"stray": torch.ones(1)}, file)
    before = logits(model)
    with pytest.raises(ValueError, match="stray"):
        tm.load_adapter(model, tmp_path)
    assert torch.equal(logits(model), before)
    theirs.save_pretrained(tmp_path)
    assert error(logits(tm.load_adapter(model, tmp_path)), logits(theirs)) < 1e-4


def test_another_method_than_lora(tmp_path):
    model, floats = pair()
    theirs = peft.get_peft_model(floats, peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    theirs.save_pretrained(tmp_path)
    assert error(logits(tm.load_adapter(model, tmp_path)), logits(theirs)) < 1e-4


def test_generation(device):
    model = peft.get_peft_model(packed("qwen3_moe", device), config(**BOTH))
    keep_routing_columns(model)
    stats = assert_follows_the_model(model, PROMPTS, 6)
    assert (stats.path, stats.cuda_graph) == ("fused", device == "cuda")


def test_prepared_for_kbit_training_under_autocast(device):
    model = peft.prepare_model_for_kbit_training(packed("qwen3_moe", device))
    model = peft.get_peft_model(model, config(**BOTH)).train()
    with torch.autocast(device, torch.bfloat16):
        want = gradients(model)
        model.zero_grad()
        model.gradient_checkpointing_enable()
        torch.testing.assert_close(gradients(model), want, atol=1e-3, rtol=0.02)
    assert all(gradient.any() for gradient in want.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj", "query"]}, "target_modules: each must match a part of the model, got 'query'"),
        (BOTH | {"target_parameters": ["experts.w13"]}, "target_parameters: each must .* got 'experts.w13'"),
        ({"target_modules": ["q_proj"], "use_dora": True}, "use_dora: must be False with packed layers, got True"),
        (EXPERTS | {"init_lora_weights": "pissa"}, "init_lora_weights: must be one of .* got 'pissa'"),
        (EXPERTS | {"modules_to_save": ["self_attn"]}, "modules_to_save: each must be in floats, got 'self_attn'"),
    ],
)
def test_refusal(options, message):
    model = pair()[0]
    before = repr(model), [name for name, weight in model.named_parameters() if weight.requires_grad]
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, config(**options))
    assert (repr(model), [name for name, weight in model.named_parameters() if weight.requires_grad]) == before


@pytest.mark.parametrize("change", ["extra", "missing"])
def test_an_adapter_loads_whole_or_not_at_all(change, tmp_path):
    model, floats = pair()
    peft.get_peft_model(floats, config(**BOTH)).save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    name = next(name for name in tensors if "q_proj" in name)
    tensors[name.replace("q_proj", "k_proj")] = tensors[name].clone() if change == "extra" else tensors.pop(name)
    save_file(tensors, file)
    before = repr(model), logits(model)
    with pytest.raises(ValueError, match="folder: the tensors in .*k_proj"):
        tm.load_adapter(model, tmp_path)
    assert repr(model) == before[0] and torch.equal(logits(model), before[1])


def test_a_second_adapter_and_saving_its_model(tmp_path):
    model, floats = pair()
    for name in ("first", "b"):
        theirs = peft.get_peft_model(copy.deepcopy(floats), config(**BOTH))
        theirs.save_pretrained(tmp_path / name)
        model = tm.load_adapter(model, tmp_path / name, adapter_name=name)
        assert error(logits(model), logits(theirs)) < 1e-4
    with pytest.raises(ValueError, match="model: must have no adapter, got one in model.layers.0"):
        model.get_base_model().save_pretrained(tmp_path / "whole")


def test_peft_imported_after_the_model():
    code = (
        "import sys, torch_marlin as tm\n"
        "model = tm.from_pretrained('tests/data/checkpoints/mixtral-awq-int4', progress=False)\n"
        "assert 'peft' not in sys.modules; import peft\n"
        "config = peft.LoraConfig(target_modules=[], target_parameters=['experts.down_proj'])\n"
        "assert 'ParamWrapper' in repr(peft.get_peft_model(model, config))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def test_an_adapter_on_the_router_stays_fused():
    model = tm.quantize_model(tiny_family("qwen3_moe"), "int4", 32, progress=False)
    before = logits(model)
    model = peft.get_peft_model(model, config(target_parameters=["mlp.gate.weight"], lora_alpha=16)).eval()
    assert error(logits(model), before) > 1e-3
    assert assert_follows_the_model(model, PROMPTS, 4, tolerance=1e-4).path == "fused"


def test_generate_names_an_activated_adapter():
    options = {"target_modules": ["q_proj"], "alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}
    with pytest.raises(ValueError, match=r"got an aLoRA with alora_invocation_tokens=\[5, 6\]"):
        tm.generate(peft.get_peft_model(pair()[0], config(**options)), PROMPTS, 2)


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
@pytest.mark.parametrize("method", [peft.IA3Config, peft.LoKrConfig, peft.OFTConfig])
def test_other_methods_are_not_merged(method, merge):
    model = tm.quantize_model(tiny_family("qwen3_moe"), linears=True, ignore=["layers.0"], progress=False)
    options = {"feedforward_modules": []} if method is peft.IA3Config else {}
    model = peft.get_peft_model(model, method(target_modules=["q_proj"], **options))
    with pytest.raises(NotImplementedError, match=f"must be a LoraConfig .*layers.1.*, got {method.__name__}"):
        getattr(model, merge)()
    assert not model.get_base_model().model.layers[0].self_attn.q_proj.merged


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_float_adapter_on_a_packed_head(tmp_path):
    floats = tiny_family("qwen3_moe")
    model = tm.quantize_model(copy.deepcopy(floats), overrides={"lm_head": "int4"}, progress=False)
    rounded = with_values_of(model, floats)
    theirs = peft.get_peft_model(floats, config(target_modules=["lm_head"]))
    theirs.save_pretrained(tmp_path / "same")
    theirs.save_pretrained(tmp_path / "without", save_embedding_layers=False)
    floats.lm_head.base_layer.weight.data[3].normal_()
    theirs.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="must leave the packed lm_head as it is"):
        tm.load_adapter(model, tmp_path / "other")
    want = logits(peft.PeftModel.from_pretrained(rounded, tmp_path / "without"))
    assert error(logits(tm.load_adapter(model, tmp_path / "same")), want) < 1e-4


def test_a_packed_weight_among_the_target_parameters():
    with pytest.raises(ValueError, match="layers.0.self_attn.q_proj is packed. Put 'q_proj' in target_modules"):
        peft.get_peft_model(pair()[0], config(target_parameters=["q_proj.weight"]))
