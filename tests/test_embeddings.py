"""A packed embedding table and LM head."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from families import IDS, logits, tiny_family, with_values_of
from generating import PROMPTS, assert_follows_the_model, ours, ours_with_stats, theirs
from models import drafter_config
from reference import Scheme, error, random_weight
from safetensors.torch import load_file

import torch_marlin as tm

pytestmark = pytest.mark.filterwarnings("ignore:transformers alone")
each_vocabulary = pytest.mark.parametrize(("is_tied", "vocab"), [(True, 131), (True, 128), (False, 131)])


def pair(is_tied=True, vocab=131, embeddings="int8", family="granitemoe", **options):
    floats = tiny_family(family, tie_word_embeddings=is_tied, vocab_size=vocab)
    return tm.quantize_model(copy.deepcopy(floats), embeddings=embeddings, progress=False, **options), floats


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize(("group_size", "zeros"), [(32, True), (64, False), (128, False), (-1, False), (-1, True)])
def test_rows_are_those_of_the_weight(device, format, group_size, zeros):
    weight, values = random_weight((264, 208), Scheme(format, group_size, zeros=zeros), device)
    ids = torch.randperm(264, device=device).view(4, 66)
    table = tm.nn.Embedding(weight)
    assert torch.equal(table(ids), values[ids]) and torch.equal(table.half()(ids.int()), values[ids].half())
    assert table(ids[:0]).shape == (0, 66, 208)


def test_refusals():
    model, floats = pair()
    for token in (131, -1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model.model.embed_tokens(torch.tensor([token]))
    with pytest.raises(ValueError, match="weight: must be integers without activation order"):
        tm.nn.Embedding(tm.quantize(torch.randn(8, 32), "mxfp4"))
    with pytest.raises(ValueError, match="embeddings: its format must be one of .* got 'fp8'"):
        tm.quantize_model(floats, embeddings="fp8")
    with pytest.raises(ValueError, match="new_num_tokens: must be the 131 rows of a packed .* got 140"):
        model.resize_token_embeddings(140)
    assert model.resize_token_embeddings(131) is model.model.embed_tokens
    with pytest.raises(ValueError, match="target_modules: must not match a packed embedding table"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"]))


@each_vocabulary
def test_the_model_computes_with_their_values(is_tied, vocab):
    model, floats = pair(is_tied, vocab)
    table = model.model.embed_tokens
    assert (table.weight is model.lm_head.weight) == is_tied == (": shared" in tm.summary(model))
    assert error(table.weight.dequantize(), floats.model.embed_tokens.weight) < 0.01
    floats = with_values_of(model, floats)
    assert error(logits(model), logits(floats)) < 1e-5
    assert error(logits(copy.deepcopy(model).dequantize()), logits(floats)) < 1e-5
    tokens, stats = ours_with_stats(model, PROMPTS, 6)
    assert tokens == theirs(floats, PROMPTS, 6) and stats.path == "fused"
    assert model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6).tolist() == tokens[:1]


@each_vocabulary
@pytest.mark.parametrize("embeddings", ["int8", {"format": "int4", "group_size": 32, "symmetric": False}])
def test_loading_and_saving(is_tied, vocab, embeddings, tmp_path):
    model, floats = pair(is_tied, vocab, embeddings)
    floats.save_pretrained(tmp_path)
    loaded = tm.from_pretrained(tmp_path, format="int4", embeddings=embeddings, progress=False)
    loaded.save_pretrained(tmp_path, progress=False)
    assert ("lm_head.weight_packed" in load_file(tmp_path / "model.safetensors")) != is_tied
    for each in (loaded, tm.from_pretrained(tmp_path, progress=False), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(each), logits(model)) and tm.summary(each) == tm.summary(model)
    loaded.load_state_dict(model.state_dict())
    assert error(logits(tm.from_pretrained(tmp_path, torch_marlin=None, progress=False)), logits(model)) < 1e-5
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "torch_marlin:compressed-tensors"
    with pytest.raises(ValueError, match="transformers alone cannot read"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_compiled_and_exported():
    model, _ = pair()
    assert error(logits(model, torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model)) < 1e-5
    table = model.model.embed_tokens
    assert torch.equal(torch.export.export(table, (IDS,)).module()(IDS + 1), table(IDS + 1))


def test_a_tied_head_with_a_bias(tmp_path):
    floats = tiny_family("phimoe", tie_word_embeddings=True, lm_head_bias=True, vocab_size=131)
    model = tm.quantize_model(copy.deepcopy(floats), embeddings="int8", progress=False)
    assert error(logits(model), logits(with_values_of(model, floats))) < 1e-5
    model.save_pretrained(tmp_path, progress=False)
    assert torch.equal(logits(tm.from_pretrained(tmp_path, progress=False)), logits(model))


def test_an_override_parts_a_tied_head_from_its_table():
    model, _ = pair(overrides={"lm_head": "int4"})
    assert (model.model.embed_tokens.weight.format, model.lm_head.weight.format) == ("int8", "int4")
    model, _ = pair(ignore=["lm_head"])
    assert model.model.embed_tokens.weight is model.lm_head.weight and "the LM head's too" in tm.summary(model)


def test_a_table_with_code_of_its_own_stays():
    model = tm.quantize_model(tiny_family("gemma4_text"), embeddings="int8", progress=False)
    assert "is no plain embedding table" in tm.summary(model) and isinstance(model.lm_head, tm.nn.Linear)


def test_a_head_whose_tie_is_one_of_many_stays(tmp_path):
    model = tm.quantize_model(tiny_family("diffusion_gemma"), embeddings="int8", progress=False)
    model.save_pretrained(tmp_path, progress=False)
    assert type(model.lm_head) is torch.nn.Linear
    assert torch.equal(logits(tm.from_pretrained(tmp_path, progress=False)), logits(model))


def test_a_drafter_and_an_adapter():
    model, _ = pair()
    drafter = tm.Drafter(drafter_config("dflash", target_layer_ids=[0], hidden_size=128, vocab_size=131))
    assert ours(model, PROMPTS, 6, drafter) == ours(model, PROMPTS, 6)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.gradient_checkpointing_enable()
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


@pytest.mark.gpu
def test_in_a_cuda_graph():
    model = pair()[0].to("cuda", torch.float16)
    assert assert_follows_the_model(model, PROMPTS, 6).cuda_graph


def test_a_tied_head_with_a_bias_is_packed_while_loading(tmp_path):
    floats = tiny_family("phimoe", lm_head_bias=True, tie_word_embeddings=True)
    floats.save_pretrained(tmp_path)
    options = {"format": "int4", "group_size": 32, "embeddings": "int8", "progress": False}
    loaded = tm.from_pretrained(tmp_path, torch_marlin=None, torch_marlin_merged=None, **options)
    assert torch.equal(logits(loaded), logits(tm.quantize_model(floats, **options)))
