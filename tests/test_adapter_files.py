"""Adapters of other writers give the result of adding their products to the float weights."""

import copy
import json
import re

import peft
import pytest
import torch
from families import logits, tiny_family, with_values_of
from reference import error
from safetensors.torch import save_file

import torch_marlin as tm

QWEN = ("mlp", "gate_proj", "up_proj", "down_proj")
NAMES = {"qwen3_moe": QWEN, "qwen2_moe": QWEN, "mixtral": ("block_sparse_moe", "w1", "w3", "w2")}
PROJECTIONS = list(QWEN[1:])
FIRST, DOWN = "gate_up_proj", "down_proj"


def pair(family, width=96):
    sizes = {"hidden_size": 64, "intermediate_size": width, "moe_intermediate_size": width}
    floats = tiny_family(family, **{key: value for key, value in sizes.items() if "qwen" in family or "moe" not in key})
    model = tm.quantize_model(copy.deepcopy(floats), "int4", 32, linears=True, progress=False)
    return model, with_values_of(model, floats).requires_grad_(False)


def write(folder, tensors, **fields):
    named = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | fields))


def linear_layers(floats):
    """Their matrices as transformers 4 named them, when each expert had three."""
    block, *words = NAMES[floats.config.model_type]
    for name, weight in floats.named_parameters():
        owner, key = name.replace(".mlp.", f".{block}.").rsplit(".", 1)
        if weight.dim() == 2:
            yield owner, weight
        for expert, matrix in enumerate(weight if weight.dim() == 3 else ()):
            own = words[:2] if key == FIRST else words[2:]
            yield from zip((f"{owner}.{expert}.{word}" for word in own), matrix.chunk(len(own)), strict=True)


def for_each_expert(floats, chosen, fields):
    """Adds the update to `floats`, and returns the factors."""
    tensors = {}
    for name, weight in linear_layers(floats):
        if re.search(chosen, name):
            rank = next((r for key, r in fields.get("rank_pattern", {}).items() if name.endswith(key)), 4)
            alpha = next((a for key, a in fields.get("alpha_pattern", {}).items() if name.endswith(key)), 8)
            a, b = torch.randn(rank, weight.shape[1]) / 10, torch.randn(len(weight), rank) / 10
            weight += alpha / (rank**0.5 if fields.get("use_rslora") else rank) * b @ a
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    return tensors


PATTERNS = {"rank_pattern": {"2.up_proj": 7, "down_proj": 2, "q_proj": 3}, "alpha_pattern": {"gate_proj": 3}}
EVERY = {"target_modules": [*PROJECTIONS, "q_proj"]}


@pytest.mark.parametrize(
    ("family", "chosen", "fields"),
    [
        ("qwen3_moe", "(gate|up|down|q)_proj", EVERY | {"lora_dropout": 0.1, "peft_type": "lora", "r": 4.0}),
        ("qwen3_moe", "(gate|up|down|q)_proj", EVERY | {"use_rslora": True}),
        ("qwen3_moe", "(gate|up|down|q)_proj", EVERY | PATTERNS),
        ("qwen2_moe", "(gate|up|down|q)_proj", EVERY | PATTERNS | {"use_rslora": True}),  # and its shared expert
        ("qwen3_moe", "up_proj", {"target_modules": ["up_proj"]}),
        ("qwen3_moe", "down_proj", {"target_modules": ["down_proj"]}),
        ("qwen3_moe", r"1\.mlp.*_proj", {"target_modules": PROJECTIONS, "layers_to_transform": [1]}),
        ("qwen2_moe", r"experts\.[13]\.(gate|down)", {"target_modules": r".*experts\.[13]\.(gate|down)_proj"}),
        ("qwen3_moe", r"0.mlp.experts.2.up", {"target_modules": ["model.layers.0.mlp.experts.2.up_proj"]}),
        ("mixtral", r"\.(w\d|gate)$", {"target_modules": ["w1", "w2", "w3", "gate"], "alpha_pattern": {"w3": 2}}),
        ("mixtral", r"\.w3$", {"target_modules": ["w3"], "rank_pattern": {"block_sparse_moe.experts.0.w3": 1}}),
    ],
)
def test_factors_for_each_expert(family, chosen, fields, tmp_path):
    model, floats = pair(family)
    again = copy.deepcopy(model)
    write(tmp_path, for_each_expert(floats, chosen, fields), **fields)
    ours = tm.load_adapter(model, tmp_path)
    assert error(logits(ours), logits(floats)) < 1e-4
    ours.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(tm.load_adapter(copy.deepcopy(again), tmp_path / "saved")), logits(ours))
    assert error(logits(peft.PeftModel.from_pretrained(again, tmp_path / "saved")), logits(floats)) < 1e-4


def stacked(floats, projections, transposed=False, by_expert=False):
    tensors = {}
    for name, experts in floats.named_modules():
        for depth, key in enumerate(reversed(projections) if name.endswith(".experts") else ()):
            weight = getattr(experts, key).mT if experts.is_transposed != transposed else getattr(experts, key)
            count, rows, columns = weight.shape
            a, b = torch.randn(count, 4, columns) / 10, torch.randn(count, rows, 4) / 10
            weight += 2 * b @ a
            owner = name + ".base_layer" * depth
            tensors[f"{owner}.lora_A.weight"] = a.flatten(0, 1)
            tensors[f"{owner}.lora_B.weight"] = torch.cat(list(b), 1) if by_expert else b.permute(1, 2, 0).flatten(1)
    return tensors


GROUPED = {"lora_B_layout": "grouped_by_expert"}


@pytest.mark.parametrize(
    ("family", "width", "projections", "transposed", "fields"),
    [
        ("qwen3_moe", 96, [FIRST, DOWN], True, {"peft_version": "0.18.1"}),
        ("qwen3_moe", 64, [FIRST, DOWN], True, {}),  # the first projection tells for the square one
        ("qwen3_moe", 64, [DOWN], True, {"peft_version": "0.18.0"}),
        ("qwen3_moe", 32, [FIRST], True, {"peft_version": "0.19.0"}),
        ("qwen3_moe", 64, [DOWN], False, {"peft_version": "0.19.1"}),
        ("gpt_oss", 64, [DOWN], False, {"peft_version": "0.18.1"}),
        ("gpt_oss", 64, [DOWN], False, {}),
        ("gpt_oss", 64, [FIRST, DOWN], True, {"peft_version": "0.19.0"}),
        ("qwen3_moe", 96, [FIRST, DOWN], False, GROUPED | {"target_modules": PROJECTIONS}),
        ("qwen3_moe", 96, [DOWN], True, {"unsloth_fused_expert_lora": {"parameters": {DOWN: GROUPED}}}),
    ],
)
def test_stacked_factors(family, width, projections, transposed, fields, tmp_path):
    model, floats = pair(family, width)
    again = copy.deepcopy(model)
    tensors = stacked(floats, projections, transposed, by_expert="grouped" in str(fields))
    write(tmp_path, tensors, target_parameters=[f"experts.{key}" for key in projections], **fields)
    ours = tm.load_adapter(model, tmp_path)
    assert error(logits(ours), logits(floats)) < 1e-4
    ours.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(again, tmp_path / "saved")), logits(ours))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_version": None}, "peft_version: must tell whether the factors of square .* got None"),
        ({"peft_version": "0.18.2.dev0@abc"}, "peft_version: must tell .* got '0.18.2.dev0@abc'"),
        ({"lora_B_layout": "tiled"}, "lora_B_layout: must be 'rank_major' or 'grouped_by_expert', got 'tiled'"),
        ({"use_new_trick": True}, "use_new_trick: an adapter's config must set only fields that we know, got True"),
        ({"peft_type": "lorax"}, "peft_type: must be one that PEFT knows, such as 'LORA', got 'lorax'"),
        ({"r": 2.5}, "r: a rank must be a positive whole number, got 2.5"),
        ({"target_modules": ["q_proj"]}, "targets have none, such as model.layers.0.self_attn.q_proj"),
    ],
)
def test_what_cannot_be_known_is_refused(fields, message, tmp_path):
    model, floats = pair("qwen3_moe", 64)
    write(tmp_path, stacked(floats, [DOWN]), **{"target_parameters": [DOWN], "peft_version": "0.22.0"} | fields)
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        tm.load_adapter(model, tmp_path)
    assert repr(model) == before


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (r"(?<!1\.mlp\.experts\.2)\.up_proj", "1 targets have none, such as model.layers.1.mlp.experts.2.up_proj"),
        (r"0\.mlp.*up_proj", "targets have none, such as model.layers.1.mlp.experts.0.up_proj"),
        ("(up|down)_proj", "model.layers.0.mlp.experts.0.down_proj is unused"),
    ],
)
def test_factors_for_each_expert_load_whole_or_not_at_all(chosen, message, tmp_path):
    model, floats = pair("qwen3_moe")
    write(tmp_path, for_each_expert(floats, chosen, {}), target_modules=["up_proj"])
    with pytest.raises(ValueError, match=message):
        tm.load_adapter(model, tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_version": "0.18.1", "target_parameters": [DOWN]},
        GROUPED | {"peft_version": "0.22.0", "target_parameters": [DOWN]},
        {"use_rslora": True, "target_modules": PROJECTIONS},
    ],
    ids=lambda fields: next(iter(fields)),
)
@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_pefts_own_loading_refuses_what_it_would_misread(fields, tmp_path):
    model, floats = pair("qwen3_moe", 64)
    write(tmp_path, stacked(floats, [DOWN]), **fields)
    with pytest.raises(ValueError, match=f"{next(iter(fields))}: PEFT .* Load it with torch_marlin.load_adapter"):
        peft.PeftModel.from_pretrained(model, tmp_path)


def test_names_that_the_renamings_for_old_checkpoints_also_match(tmp_path):
    model = tm.quantize_model(tiny_family("deepseek_ocr2"), "int4", 32, progress=False)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj"], target_parameters=[FIRST, DOWN])
    trained = peft.get_peft_model(copy.deepcopy(model), config).eval()
    trained.save_pretrained(tmp_path)
    assert error(logits(model), logits(trained)) > 0.01
    assert torch.equal(logits(tm.load_adapter(model, tmp_path)), logits(trained))


def test_a_second_adapter_does_not_overwrite_the_first(tmp_path):
    model, floats = pair("qwen3_moe")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(floats, copy.deepcopy(config)).save_pretrained(tmp_path)
    trained = peft.get_peft_model(model, config)
    want = logits(trained)
    with pytest.raises(ValueError, match="model: must be a PeftModel or have no adapter, got .* with one in .*q_proj"):
        tm.load_adapter(model, tmp_path)
    assert torch.equal(logits(trained), want)


def test_square_factors_of_llama4_fit_either_way_round(tmp_path):
    floats = tiny_family("llama4_text", hidden_size=64, intermediate_size=64)
    model = tm.quantize_model(copy.deepcopy(floats), "int4", 32, progress=False)
    config = peft.LoraConfig(target_modules=[], target_parameters=[f"experts.{DOWN}"])
    peft.get_peft_model(floats, copy.deepcopy(config)).save_pretrained(tmp_path)
    message = "target_parameters: on Llama 4's experts, must include a projection that is not square"
    with pytest.raises(ValueError, match=message):
        peft.PeftModel.from_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, config)
