"""Checkpoints as people really have them, and the arguments of `from_pretrained`."""

import gc
import json
import re
import weakref

import pytest
import torch
import transformers
from encoders import EXPERTS, FP8, GPTQ, fp8, gptq, layers, write
from families import IDS, logits, tiny_family
from reference import error
from safetensors.torch import load_file, save_file
from test_checkpoints import (
    DATA,
    NAMES,
    assert_expected,
    assert_same_bits,
    copy,  # noqa: F401
    load,
)

import torch_marlin as tm
from torch_marlin._hf.tokenizer import load_tokenizer
from torch_marlin.integrations.transformers import MarlinConfig, enable


def test_text_model_out_of_a_vision_checkpoint(tmp_path):
    reference = write(tmp_path, tiny_family("qwen3_5_moe"), FP8, {EXPERTS: fp8()})
    with enable():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(model).__name__.endswith("CausalLM") and error(logits(model), logits(reference)) < 1e-4


@pytest.mark.parametrize("family", ["glm4_moe", "minimax_m2", "lfm2_moe"])
def test_routing_bias_keeps_its_bits(family, tmp_path):
    floats = tiny_family(family)
    biases = {name: each for name, each in floats.state_dict().items() if re.search("(correction|expert)_bias", name)}
    for bias in biases.values():
        bias.copy_(7 + torch.rand(4) / 100)
    write(tmp_path, floats, GPTQ, {EXPERTS: gptq()})
    model = tm.from_pretrained(tmp_path, dtype=torch.bfloat16, progress=False)
    assert biases and all(torch.equal(model.state_dict()[name], bias) for name, bias in biases.items())
    assert logits(model).isfinite().all()


def test_tied_weights_with_only_the_head_stored(tmp_path):
    def rename(tensors):
        return {name.replace("model.embed_tokens", "lm_head"): each for name, each in tensors.items()}

    reference = write(tmp_path, tiny_family("qwen3_moe", tie_word_embeddings=True), GPTQ, {EXPERTS: gptq()}, rename)
    model = load(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight and error(logits(model), logits(reference)) < 1e-4


@pytest.mark.parametrize(("version", "word"), [("gptq", 0x88888888 - 2**32), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_under_the_other_version_s_name(copy, version, word):  # noqa: F811
    checkpoint = copy()
    checkpoint.settings["checkpoint_format"] = version
    for name in [name for name in checkpoint.tensors if name.endswith("qzeros")]:
        checkpoint.tensors[name] = torch.full_like(checkpoint.tensors[name], word)
    assert_expected(load(checkpoint.write()), "qwen3moe-gptq-int4")


def test_harmless_extra_tensors(copy):  # noqa: F811
    checkpoint = copy()
    for name in ("self_attn.q_scale", "self_attn.k_proj.k_bias", "self_attn.rotary_emb.inv_freq"):
        checkpoint.tensors[f"model.layers.0.{name}"] = torch.ones(1)
    checkpoint.tensors["model.layers.0.mlp.gate.bias"] = torch.zeros(4)
    assert_expected(load(checkpoint.write()), "qwen3moe-gptq-int4")
    checkpoint.tensors["model.layers.0.mlp.gate.bias"] = torch.ones(4)
    with pytest.raises(ValueError, match="mlp.gate.bias: .* does not use it"):
        load(checkpoint.write())


def test_the_cause_of_a_mismatch_is_named(copy):  # noqa: F811
    checkpoint = copy()
    checkpoint.tensors["model.final.weight"] = checkpoint.tensors.pop("model.norm.weight")
    with pytest.raises(ValueError, match="model.norm.weight: .* names that match nothing .* model.final.weight"):
        load(checkpoint.write())
    del checkpoint.config["quantization_config"]
    with pytest.raises(ValueError, match="is stored quantized, but .* settings"):
        load(checkpoint.write())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_experts_per_tok", 0),
        ("num_experts_per_tok", 99),
        ("num_attention_heads", 0),
        ("head_dim", 0),
        ("rope_theta", 0),
        ("rms_norm_eps", -1.0),
    ],
)
def test_impossible_config(copy, key, value):  # noqa: F811
    checkpoint = copy()
    (checkpoint.config["rope_parameters"] if key == "rope_theta" else checkpoint.config)[key] = value
    with pytest.raises(ValueError, match=f"{key} must .* got {value}"):
        load(checkpoint.write())


def test_file_names_and_stale_indexes(copy):  # noqa: F811
    checkpoint = copy()
    folder = checkpoint.write(shards=2)
    (folder / "expected.safetensors").unlink()
    checkpoint.index = {name: f"part{1 - int(file[4])}.safetensors" for name, file in checkpoint.index.items()}
    checkpoint.index["model.gone.weight"] = "part0.safetensors"
    for change in (
        checkpoint.write_index,
        lambda: [path.rename(folder / f"gptq-4bit-{path.name}") for path in list(folder.glob("part*"))],
        (folder / "model.safetensors.index.json").unlink,
    ):
        change()
        assert_expected(load(folder), "qwen3moe-gptq-int4")


def test_the_index_chooses_between_copies_and_a_whole_file_outranks_it(copy):  # noqa: F811
    checkpoint = copy()
    folder = checkpoint.write(shards=2)
    stale = {name: torch.zeros_like(checkpoint.tensors[name]) for name in load_file(folder / "part0.safetensors")}
    save_file(stale | load_file(folder / "part1.safetensors"), folder / "mixed")
    (folder / "mixed").replace(folder / "part1.safetensors")
    assert_expected(load(folder), "qwen3moe-gptq-int4")
    (folder / "part0.safetensors").write_bytes(b"")
    assert_expected(load(checkpoint.write()), "qwen3moe-gptq-int4")


def test_arguments_of_transformers(copy, tmp_path):  # noqa: F811
    folder = copy().write()
    options = {"subfolder": folder.name, "local_files_only": True, "token": False, "cache_dir": tmp_path / "cache"}
    model = tm.from_pretrained(
        tmp_path, dtype="auto", device_map="cpu", num_experts_per_tok=1, progress=False, **options
    )
    assert model.model.layers[0].mlp.gate.top_k == 1 and model.dtype == model.config.dtype
    assert model.float().dtype == torch.float32
    with pytest.raises(TypeError, match="nonsense"):
        tm.from_pretrained(folder, nonsense=1, progress=False)
    with pytest.raises(ValueError, match="device_map: must hold the whole model"):
        tm.from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"}, progress=False)


def test_a_config_alone_builds_on_the_meta_device(copy):  # noqa: F811
    folder = copy().write()
    assert layers(tm.from_pretrained(folder, "meta", progress=False))[0].down.packed.is_meta
    for path in folder.glob("*.safetensors"):
        path.unlink()
    assert layers(tm.from_pretrained(folder, "meta", format="int4", progress=False))
    with pytest.raises(FileNotFoundError, match="model.safetensors: is missing"):
        load(folder)


@pytest.mark.parametrize("how", ["loaded", "quantized"])
def test_deleting_frees_at_once(how):
    model = load(DATA / NAMES[0]) if how == "loaded" else tm.quantize_model(tiny_family("mixtral"), progress=False)
    gc.disable()
    try:
        packed = weakref.ref(layers(model)[0].down.packed)
        del model
        assert packed() is None
    finally:
        gc.enable()


def test_other_heads():
    whole = load(DATA / "qwen3moe-gptq-int4")
    with enable():
        bare, reward = (
            auto.from_pretrained(DATA / "qwen3moe-gptq-int4", dtype=torch.float32, num_labels=1)
            for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification)
        )
    assert_same_bits(bare, whole.model)
    assert_same_bits(reward.model, whole.model)
    assert 0.5 < reward.score.weight.std() / reward.config.initializer_range < 2


def test_an_adapter_s_folder_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/base"}')
    with pytest.raises(ValueError, match="got the adapter .* Load someone/base first.*load_adapter"):
        load(tmp_path)


def test_minimax_s_rotary_dim(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    reference = write(tmp_path, tiny_family("minimax_m2", rope_parameters=rope), FP8, {EXPERTS: fp8()})
    config = json.loads((tmp_path / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("rope_parameters", "partial_rotary_factor")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4, "rotary_dim": 16}))
    with enable():
        for model in (load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
            assert error(logits(model), logits(reference)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "mixtral"])
def test_whole_numbers_with_a_point(family, tmp_path):
    model = tm.quantize_model(tiny_family(family), progress=False)
    model.save_pretrained(tmp_path, progress=False)
    for path in tmp_path.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    again = load(tmp_path)
    assert torch.equal(logits(again), logits(model))
    assert torch.equal(*(each.generate(IDS, max_new_tokens=2) for each in (again, model)))


def test_a_folder_without_a_tokenizer(tmp_path):
    from tokenizers import Tokenizer, models

    load(DATA / "qwen3moe-gptq-int4").save_pretrained(tmp_path, progress=False)
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="must hold a tokenizer"):
            load_tokenizer(tmp_path)
        (tmp_path / "tokenizer_config.json").write_text("{}")
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).convert_tokens_to_ids("c") == 2


def test_a_float_model_that_we_loaded_saves_as_floats(tmp_path):
    floats = tiny_family("granitemoe")
    floats.save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    config = json.loads((tmp_path / "second/config.json").read_text())
    assert "quantization_config" not in config
    assert torch.equal(logits(type(floats).from_pretrained(tmp_path / "second")), logits(floats))
    config["quantization_config"] = MarlinConfig().to_dict()  # as release 0.1.0 wrote it
    (tmp_path / "second/config.json").write_text(json.dumps(config))
    assert torch.equal(logits(load(tmp_path / "second")), logits(floats))
