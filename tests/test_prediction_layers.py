"""A checkpoint's multi-token-prediction layers survive quantizing and saving."""

import copy
import json
import pickle
import re
import shutil

import pytest
import torch
import transformers
from encoders import FP8, GPTQ, fp8, gptq
from families import IDS, tiny_family
from reference import error
from safetensors.torch import load_file, save_file
from test_checkpoints import load

import torch_marlin as tm

# The family, the layer's prefix, the prefix of its other tensors, and what the config says.
LAYOUTS = {
    "index": ("glm4_moe", "model.layers.2.", "model.layers.2.", {"num_nextn_predict_layers": 1}),
    "qwen": ("qwen3_next", "mtp.layers.0.", "mtp.", {"mtp_num_hidden_layers": 1}),
    "nemotron": ("nemotron_h", "mtp.layers.1.", "mtp.layers.0.", {}),
    "inkling": ("inkling_text", "model.mtp.layers.0.", "model.mtp.", {"num_mtp_layers": 1}),
}


def write(folder, layout="index", settings=None, encode=None):
    """Adds a copy of the model's second layer. Returns its values; `encode` stores its projections and the model's."""
    family, block, top, fields = LAYOUTS[layout]
    tiny_family(family).save_pretrained(folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    extra = {block + name.split("layers.1.")[1]: each * 1.5 for name, each in tensors.items() if "layers.1." in name}
    extra |= {f"{top}{name}.weight": 1 + torch.rand(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra[f"{top}eh_proj.weight"] = torch.randn(128, 256) / 16
    tensors |= extra
    for name in [name for name in tensors if encode and re.search("(?<!eh)_proj.weight", name)]:
        parts, values = encode(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
        if name in extra:
            extra[name] = values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return extra


def saved(folder):
    config = json.loads((folder / "config.json").read_text())
    return load_file(folder / "model.safetensors"), config


def is_ignored(name, config):
    entries = config["quantization_config"]["ignore"]
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in entries)


@pytest.mark.filterwarnings("ignore:transformers alone")
@pytest.mark.parametrize("how", ["loaded", "quantized"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_floats_are_kept_after_the_source_is_gone(layout, how, tmp_path):
    extra = write(source := tmp_path / "source", layout)
    if how == "loaded":
        model = tm.from_pretrained(source, format="int4", progress=False)
    else:
        model = tm.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source), progress=False)
    model.save_pretrained(source, progress=False)
    model = load(source)
    shutil.rmtree(source)
    copy.deepcopy(model).save_pretrained(tmp_path, progress=False)
    tensors, config = saved(tmp_path)
    assert all(torch.equal(tensors[name], each) for name, each in extra.items())
    assert all(getattr(load(tmp_path).config, key) == value for key, value in LAYOUTS[layout][3].items())
    assert is_ignored(f"{LAYOUTS[layout][1]}mlp.experts.0.gate_proj", config)
    assert not any(is_ignored(name[:-14], config) for name in tensors if name.endswith(".weight_packed"))


@pytest.mark.parametrize(
    ("settings", "encode", "format"), [(FP8, fp8(), None), (FP8, fp8(), "int4"), (GPTQ, gptq(), None)]
)
def test_quantized_layers_keep_their_values(settings, encode, format, tmp_path):
    extra = write(tmp_path, "index", settings, encode)
    model = pickle.loads(pickle.dumps(tm.from_pretrained(tmp_path, format=format, progress=False)))
    model.save_pretrained(tmp_path, progress=False)
    tensors, config = saved(tmp_path)
    name = "model.layers.2.mlp.experts.3.down_proj"
    weight = tm.read_weight(tensors, name, (128, 128), config["quantization_config"])
    assert torch.equal(weight.dequantize(), extra[f"{name}.weight"])
    assert is_ignored("model.layers.2.eh_proj", config) and not is_ignored(name, config)

    load(tmp_path).dequantize().save_pretrained(tmp_path)
    tensors, config = saved(tmp_path)
    assert "quantization_config" not in config and all(torch.equal(tensors[key], each) for key, each in extra.items())


def test_they_stay_in_host_memory(device, tmp_path):
    extra = write(tmp_path)
    model = tm.from_pretrained(tmp_path, device, format="int4", progress=False).to(device)
    assert all(data.is_cpu for data, _, _ in model._prediction_layers.stored.values())
    assert model._prediction_layers.stored.keys() == extra.keys() and not extra.keys() & model.state_dict().keys()


def test_saving_without_them(tmp_path):
    extra = write(tmp_path)
    model = tm.from_pretrained(tmp_path, format="int4", progress=False)
    model.save_pretrained(tmp_path, prediction_layers=False, progress=False)
    again = load(tmp_path)
    assert not extra.keys() & saved(tmp_path)[0].keys() and again.config.num_mtp_layers == 0
    with pytest.raises(ValueError, match="use_mtp: needs multi-token-prediction layers"):
        again.generate(IDS[:1], max_new_tokens=2, use_mtp=True)


def test_a_source_that_is_gone_before_quantizing(tmp_path):
    write(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    with pytest.warns(UserWarning, match="lacks the multi-token-prediction layers"):
        tm.quantize_model(model, progress=False)
    with pytest.raises(ValueError, match="prediction_layers: must be False .* got True"):
        model.save_pretrained(tmp_path, progress=False)
    model.save_pretrained(tmp_path, prediction_layers=False, progress=False)
    assert load(tmp_path).config.num_mtp_layers == 0


@pytest.mark.parametrize("how", ["loaded", "quantized"])
def test_a_file_of_their_own_that_no_index_lists(how, tmp_path):
    extra = write(source := tmp_path / "source")
    own = {name: each.clone() for name, each in saved(source)[0].items() if name not in extra}
    save_file(own, source / "model.safetensors", {"format": "pt"})
    save_file(extra, source / "mtp.safetensors")
    if how == "loaded":
        model = tm.from_pretrained(source, format="int4", progress=False)
    else:
        model = tm.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source), progress=False)
    model.save_pretrained(tmp_path, progress=False)
    tensors, _ = saved(tmp_path)
    assert all(torch.equal(tensors[name], each) for name, each in extra.items())


def test_transformers_own_loop_drafts_with_the_stored_values(tmp_path, monkeypatch):
    from transformers.modeling_layers import MtpModel

    extra = write(tmp_path / "source", "index", FP8, fp8())
    model, drafters, from_pretrained = load(tmp_path / "source"), [], MtpModel.from_pretrained
    shutil.rmtree(tmp_path / "source")
    monkeypatch.setattr(
        MtpModel,
        "from_pretrained",
        lambda *args, **options: drafters.append(from_pretrained(*args, **options)) or drafters[0],
    )
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "no_repeat_ngram_size": 3}
    assert torch.equal(model.generate(IDS[:1], use_mtp=True, **options), model.generate(IDS[:1], **options))
    layer = drafters[0].layers[0]
    assert error(layer.mtp_block.mlp.experts.down_proj[3], extra["model.layers.2.mlp.experts.3.down_proj.weight"]) == 0
    assert torch.equal(layer.eh_proj.weight, extra["model.layers.2.eh_proj.weight"])
    assert model.config.name_or_path == str(tmp_path / "source")


def test_use_mtp_for_a_family_that_transformers_cannot_draft_for(tmp_path):
    write(tmp_path, "qwen")
    model = tm.from_pretrained(tmp_path, format="int4", progress=False)
    with pytest.raises(ValueError, match="use_mtp: .* qwen3_next config without it|stateful"):
        model.generate(IDS[:1], max_new_tokens=2, use_mtp=True)


@pytest.mark.parametrize("change", [-8, 8])
def test_their_embeddings_and_head_follow_a_resize(change, tmp_path):
    write(tmp_path)
    tensors, config = saved(tmp_path)
    rows = config["vocab_size"]
    copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
    old = {f"model.layers.2.{name}.weight": torch.randn(rows, 128) for name in copies}
    save_file({name: each.clone() for name, each in tensors.items()} | old, tmp_path / "model.safetensors")
    model = tm.from_pretrained(tmp_path, format="int4", progress=False)
    model.resize_token_embeddings(rows + change)
    model.save_pretrained(tmp_path, progress=False)
    tensors, _ = saved(tmp_path)
    for (name, before), own in zip(old.items(), copies.values(), strict=True):
        assert torch.equal(tensors[name], torch.cat((before, tensors[f"{own}.weight"][rows:]))[: rows + change])
