"""`from_pretrained` with a format."""

import copy as copying
import re
import weakref

import pytest
import torch
import transformers
from encoders import (
    FP8,
    fp8,
    layers,
    write,
)
from families import tiny_family
from test_checkpoints import DATA, assert_same_bits, load

import torch_marlin as tm
from torch_marlin.integrations.transformers import MarlinConfig


def test_choosing_what_is_quantized(tmp_path):
    floats = tiny_family("qwen2_moe", tie_word_embeddings=True, shared_expert_intermediate_size=96)
    floats.save_pretrained(tmp_path / "floats")
    options = {
        "linears": "int4",
        "ignore": ["layers.0.mlp", r"re:.*\.o_proj"],
        "search_clipping": True,
        "progress": False,
    }
    options["overrides"] = {"lm_head": "int8", "[kv]_proj": {"format": "int8", "group_size": -1}}
    model = tm.quantize_model(copying.deepcopy(floats), **options)
    attention = model.model.layers[1].self_attn
    schemes = [
        (each.weight.format, each.weight.group_size) for each in (attention.q_proj, attention.k_proj, model.lm_head)
    ]
    assert schemes == [("int4", 128), ("int8", -1), ("int8", 128)] and len(layers(model)) == 1
    assert re.search(r"o_proj +2 x .* float32: ignored", summary := tm.summary(model))
    assert re.search(r"shared_expert.down_proj .* must divide the weight's 96 columns", summary)
    model.save_pretrained(tmp_path / "packed", progress=False)
    for again in (tm.from_pretrained(tmp_path / "floats", format="int4", **options), load(tmp_path / "packed")):
        assert_same_bits(model, again)
    for bad, message in (
        ({"ignore": ["nothing"]}, "must match"),
        ({"ignore": "mlp"}, "a list"),
        ({"overrides": {"mlp": "int7"}}, "format"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            tm.quantize_model(floats, **bad)


def test_quantizing_while_loading_holds_one_layer_of_floats(tmp_path, monkeypatch):
    tiny_family("qwen3_moe", num_hidden_layers=4).save_pretrained(tmp_path)
    floats, quantize = [], tm._hf.conversions.rounded

    def watching(weight, *args, **kwargs):
        floats.append(weakref.ref(weight.untyped_storage()))
        assert sum(each() is not None for each in floats) <= 2
        return quantize(weight, *args, **kwargs)

    monkeypatch.setattr(tm._hf.conversions, "rounded", watching)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=MarlinConfig("int4"))
    assert len(layers(model)) == 4 and len(floats) == 8


def test_a_format_applies_to_fp8_weights(tmp_path):
    reference = write(tmp_path, tiny_family("qwen3_moe"), FP8, {"_proj": fp8()})
    model = tm.from_pretrained(tmp_path, format="int4", progress=False)
    assert {layer.down.format for layer in layers(model)} == {"int4"}
    assert {layer.weight.format for layer in layers(model, tm.nn.Linear)} == {"fp8"}
    assert_same_bits(tm.from_pretrained(tmp_path, format="int4", linears=True, progress=False), model)
    options = {"format": "int4", "linears": "int4", "progress": False}
    assert_same_bits(tm.from_pretrained(tmp_path, **options), tm.quantize_model(reference, **options))


def test_a_format_that_would_do_nothing_is_refused():
    folder = DATA / "qwen3moe-gptq-int4"
    assert_same_bits(tm.from_pretrained(folder, "cpu", torch.float32, format="int4", progress=False), load(folder))
    with pytest.raises(ValueError, match="format: .* got 'nvfp4' .* experts are int4"):
        tm.from_pretrained(folder, format="nvfp4", progress=False)
