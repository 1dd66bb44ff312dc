"""Checkpoints as people really have them, quantizing while loading, and transformers' own entry points."""

import copy as copying
import gc
import json
import pickle
import re
import weakref

import pytest
import torch
import transformers
from families import IDS, logits, tiny_family, with_values_of
from reference import error
from safetensors.torch import load_file, save_file
from test_checkpoints import DATA, NAMES, assert_expected, assert_same_bits, copy, load  # noqa: F401

import torch_marlin as tm
from torch_marlin._hf.tokenizer import load_tokenizer
from torch_marlin.integrations.transformers import MarlinConfig, enable

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
EXPERTS = r"\.experts\.\d"


# Encoders, by the formats' published rules: a matrix to its stored tensors, and the values that they stand for.


def integers(weight, bits, group):
    top = 2 ** (bits - 1) - 1
    scales = torch.stack([part.abs().amax(1) / top for part in weight.split(group, 1)], 1).half()
    steps = scales.float().repeat_interleave(group, 1)[:, : weight.shape[1]]
    codes = (weight / steps).round().long()
    return codes, scales, codes * steps


def words(fields, bits):
    return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()


def gptq(bits=4, group=128):
    def encode(weight):
        codes, scales, values = integers(weight, bits, group)
        zeros = words(torch.full(scales.T.shape, 2 ** (bits - 1) - 1), bits)
        return {"qweight": words(codes + 2 ** (bits - 1), bits).T, "qzeros": zeros, "scales": scales.T}, values

    return encode


def unpacked(bits, group):
    def encode(weight):
        codes, scales, values = integers(weight, bits, group)
        return {"weight": codes.to(torch.int8), "weight_scale": scales}, values

    return encode


def fp8(scale_name="weight_scale_inv"):
    def encode(weight):
        codes = (weight * 2**9).to(torch.float8_e4m3fn)
        scales = torch.full([-(-size // 128) for size in weight.shape], 2.0**-9)
        scales = {"scale": scales.to(torch.float8_e8m0fnu), "weight_scale": scales[0, 0]}.get(scale_name, scales)
        return {"weight": codes, scale_name: scales}, codes.float() / 2**9

    return encode


def fp4(format):
    def encode(weight):
        parts = (packed := tm.quantize(weight, format)).unpack()
        pairs = parts.codes[:, ::2] | parts.codes[:, 1::2] << 4
        if format == "mxfp4":
            return {
                "weight": pairs.view(torch.int8),
                "scale": parts.scales.view(torch.float8_e8m0fnu),
            }, packed.dequantize()
        return {
            "weight": pairs,
            "weight_scale": parts.scales,
            "weight_scale_2": parts.global_scale[0],
        }, packed.dequantize()

    return encode


def integer_group(bits, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": group}}


def write(folder, model, settings, encoders, change=lambda tensors: tensors):
    """Stores the model as transformers names it, encoded. Returns the float model that holds the same values."""
    model.save_pretrained(folder)
    floats, stored = load_file(folder / "model.safetensors"), {}
    for name, tensor in floats.items():
        encode = next((encode for pattern, encode in encoders.items() if re.search(pattern, name)), None)
        if encode is None or not name.endswith(".weight") or tensor.dim() != 2:
            stored[name] = tensor.clone()
        else:
            parts, floats[name] = encode(tensor)
            stored |= {f"{name.removesuffix('.weight')}.{key}": part for key, part in parts.items()}
    save_file(floats, folder / "floats", {"format": "pt"})
    (folder / "floats").replace(folder / "model.safetensors")
    reference = copying.deepcopy(type(model).from_pretrained(folder))
    save_file({name: each.contiguous().clone() for name, each in change(stored).items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return reference


def layers(model, kind=tm.nn.Experts):
    return [module for module in model.modules() if isinstance(module, kind)]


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


@pytest.mark.parametrize("name", NAMES)
def test_through_transformers(device, name):
    before = dict(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING)
    with enable():
        options = {"device_map": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
        model = transformers.AutoModelForCausalLM.from_pretrained(DATA / name, **options)
    assert before == transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    assert layers(model)
    assert_expected(model, name, device)


def test_options_for_a_quantized_checkpoint_and_copies_of_it():
    with enable(), pytest.warns(UserWarning, match="quantization_config"):
        config = MarlinConfig(batch_invariant=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(DATA / NAMES[0], quantization_config=config)
    for each in (model, copying.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert layers(each)[0].batch_invariant and "torch_marlin" in repr(each.config)


def test_transformers_own_parallelism_is_refused():
    config = transformers.AutoConfig.from_pretrained(DATA / NAMES[0])
    config.distributed_config = {"tp_size": 2}
    with enable(), pytest.raises(ValueError, match="give torch_marlin.from_pretrained a mesh"):
        transformers.AutoModelForCausalLM.from_pretrained(DATA / NAMES[0], config=config)


def test_pipeline_and_continuous_batching():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(128)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model = load(DATA / "qwen3moe-gptq-int4")
    want = model.generate(IDS[:1, :3], max_new_tokens=4, do_sample=False, eos_token_id=None)[0, 3:].tolist()
    pipe = transformers.pipeline(
        "text-generation", model, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words), device="cpu"
    )
    assert pipe("3 4 5", max_new_tokens=4, do_sample=False, return_tensors=True)[0]["generated_token_ids"][3:] == want
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    results = model.generate_batch([[3, 4, 5]], config, continuous_batching_config=batching, progress_bar=False)
    assert [each.generated_tokens for each in results.values()] == [want]


def test_trainer_trains_the_floats_and_saves(tmp_path):
    with enable():
        model = transformers.AutoModelForCausalLM.from_pretrained(DATA / "qwen3moe-gptq-int4", dtype=torch.float32)
    before = model.lm_head.weight.clone()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert not torch.equal(model.lm_head.weight, before)
    assert_same_bits(model, load(tmp_path / "checkpoint-2"))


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


def packed(bits):
    def encode(weight):
        codes, scales, values = integers(weight, bits, 32)
        return {"weight_packed": words(codes + 2 ** (bits - 1), bits), "weight_scale": scales}, values

    return encode


def packed_groups(bits_by_target):
    weights = {"type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    groups = {key: {"targets": [key], "weights": weights | {"num_bits": bits}} for key, bits in bits_by_target.items()}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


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
