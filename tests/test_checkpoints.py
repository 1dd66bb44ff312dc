"""Loading checkpoints that other libraries wrote, and saving them again."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from models import tiny_model
from reference import error
from safetensors.torch import load_file, save_file

import torch_marlin as tm

DATA = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(path.name for path in DATA.iterdir() if path.is_dir())
FAMILIES = list({name.split("-")[0]: name for name in NAMES}.values())
EXPERT = "model.layers.0.mlp.experts.1"
# The expected logits are float32's. Unquantized bfloat16 is 0.009 from them (see the data's README).
PRECISION = {"cpu": (torch.float32, 0.005), "cuda": (torch.bfloat16, 0.03)}


def load(folder, device="cpu"):
    return tm.from_pretrained(folder, device, PRECISION[device][0], progress=False)


@torch.no_grad()
def logits(model, name="qwen3moe-gptq-int4"):
    return model(load_file(DATA / name / "expected.safetensors")["input_ids"].to(model.device)).logits.cpu()


def assert_expected(model, name, device="cpu"):
    assert error(logits(model, name), load_file(DATA / name / "expected.safetensors")["logits"]) < PRECISION[device][1]


def assert_same_bits(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert tensor.dtype == second[key].dtype and torch.equal(tensor, second[key]), key


class Copy:
    """A checkpoint to tamper with."""

    def __init__(self, name, parent):
        self.folder = Path(shutil.copytree(DATA / name, parent / name))
        self.tensors = load_file(DATA / name / "model.safetensors")
        self.config = json.loads((self.folder / "config.json").read_text())
        self.settings = self.config["quantization_config"]
        for extra in [*self.folder.glob("*_config.json"), *self.folder.glob("*.index.json")]:
            extra.unlink()

    def write(self, shards=1, encoding="utf-8"):
        (self.folder / "config.json").write_text(json.dumps(self.config), encoding=encoding)
        (self.folder / "model.safetensors").unlink(missing_ok=True)
        files = ["model.safetensors"] if shards == 1 else [f"part{number}.safetensors" for number in range(shards)]
        self.index = {name: files[number % shards] for number, name in enumerate(self.tensors)}
        for file in files:
            save_file({k: v.contiguous() for k, v in self.tensors.items() if self.index[k] == file}, self.folder / file)
        if shards > 1:
            self.write_index()
        return self.folder

    def write_index(self):
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": self.index}))


@pytest.fixture
def copy(tmp_path):
    return lambda name="qwen3moe-gptq-int4": Copy(name, tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_round_trip(device, name, tmp_path):
    model = load(DATA / name, device)
    experts = model.model.layers[0].mlp.experts
    assert isinstance(experts, tm.nn.Experts)
    assert_expected(model, name, device)
    expected = load_file(DATA / name / "expected.safetensors")
    if "layer0.expert0.gate" in expected:
        gate_up, down = experts.dequantize()
        for got, part in zip((*gate_up[0].chunk(2), down[0]), ("gate", "up", "down"), strict=True):
            assert error(got.cpu(), expected[f"layer0.expert0.{part}"]) < 0.003  # their writers round to 16 bits

    tm.save_pretrained(model, tmp_path / "saved", progress=False)
    again = load(tmp_path / "saved", device)
    assert_same_bits(model, again)
    assert torch.equal(logits(again, name), logits(model, name))


@pytest.mark.parametrize("name", FAMILIES)
def test_compiles_as_one_graph(device, name):
    model = load(DATA / name, device)
    model.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_expected(model, name, device)


@pytest.mark.parametrize(
    ("family", "format", "group_size", "symmetric"),
    [
        ("qwen3_moe", "int4", 32, False),
        ("qwen2_moe", "int8", -1, True),
        ("deepseek_v3", "fp8", None, True),  # 160 and 192 cut the last blocks short
        ("glm4_moe", "fp8", -1, True),
        ("mixtral", "nvfp4", None, True),
        ("gpt_oss", "mxfp4", None, True),
        ("granitemoe", "mxfp8", None, True),
    ],
)
def test_saved_models_in_shards(family, format, group_size, symmetric, tmp_path):
    """Three layers, twelve experts, and a dense first layer where the family has one."""
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor

    model = tm.quantize_model(tiny_model(family), format, group_size, symmetric, linears=format, progress=False)
    model.save_pretrained(tmp_path, max_shard_bytes=200_000, progress=False)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    again = load(tmp_path)
    assert_same_bits(model, again)
    assert torch.equal(logits(again), logits(model))

    # The compressed-tensors library must read the same weights out of the files.
    config = QuantizationConfig.model_validate(
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    )
    (scheme,) = config.config_groups.values()
    stored = {key: tensor for file in tmp_path.glob("*.safetensors") for key, tensor in load_file(file).items()}
    experts = next(module for module in model.model.layers[2].modules() if isinstance(module, tm.nn.Experts))
    gate_up, down = experts.dequantize()
    words = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for word, want in zip(words, (*gate_up[11].chunk(2), down[11]), strict=True):
        part = {k.rpartition(".")[2]: v for k, v in stored.items() if "layers.2." in k and f"experts.11.{word}." in k}
        got = BaseCompressor.get_value_from_registry(scheme.format).decompress(part, scheme)["weight"]
        assert error(got, want) < 0.003  # it rounds to bfloat16


def test_transformers_reads_what_was_saved(tmp_path):
    from transformers import AutoModelForCausalLM

    model = tm.quantize_model(tiny_model("qwen3_moe").bfloat16(), "int4", 32, linears=True, progress=False)
    tm.save_pretrained(model, tmp_path, progress=False)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (
        error(theirs.model.layers[2].mlp.experts.down_proj, model.model.layers[2].mlp.experts.down.dequantize()) < 0.003
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe"])
def test_unquantized_layers(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "theirs")
    tm.save_pretrained(model, tmp_path / "ours", progress=False)
    for folder in ("theirs", "ours"):
        again = load(tmp_path / folder)
        assert_same_bits(model, again)
        assert again.lm_head.weight is again.model.embed_tokens.weight
        assert torch.equal(logits(again), logits(model))


def test_projection_spread_over_shards(copy):
    assert_expected(load(copy().write(shards=5)), "qwen3moe-gptq-int4")


def test_gptq_v1_zero_point_of_zero_borrows(copy):
    checkpoint = copy()
    word = (0x76543210 - 0x11111111) % 2**32
    checkpoint.tensors[f"{EXPERT}.down_proj.qzeros"] = torch.full((1, 32), word, dtype=torch.int32)
    zeros = load(checkpoint.write()).state_dict()["model.layers.0.mlp.experts.down.zeros"]
    assert zeros[1, :16, 0].tolist() == [*range(8)] * 2


def test_config_as_people_save_it(copy):
    checkpoint = copy()
    checkpoint.settings |= {"quant_method": "GPTQ", "checkpoint_format": None, "format": "GPTQ ", "dynamic": None}
    del checkpoint.settings["pack_dtype"]
    checkpoint.config |= {"dtype": "Float16", "attention_bias": None}
    for encoding in ("utf-8-sig", "utf-16"):
        assert_expected(load(checkpoint.write(encoding=encoding)), "qwen3moe-gptq-int4")


@pytest.mark.parametrize("name", ["qwen2moe-gptqv2-int8-asym", "qwen3moe-modelopt-nvfp4", "qwen3moe-autoround-int4"])
def test_settings_in_a_side_file(copy, name):
    checkpoint = copy(name)
    checkpoint.config["quantization_config"] = None
    for side in (DATA / name).glob("*quant*_config.json"):
        shutil.copy(side, checkpoint.folder)
    assert_expected(load(checkpoint.write()), name)


def test_known_spare_tensors(copy):
    checkpoint = copy()
    checkpoint.config["num_nextn_predict_layers"] = 1
    for name in ("model.layers.1.eh_proj.weight", "model.layers.0.self_attn.k_scale"):
        checkpoint.tensors[name] = torch.ones(1)
    assert_expected(load(checkpoint.write()), "qwen3moe-gptq-int4")


@pytest.mark.parametrize("name", NAMES)
def test_any_missing_tensor_is_named(copy, name):
    checkpoint = copy(name)
    optional = ("input_scale", "weight_shape", ".g_idx")
    for key in [key for key in checkpoint.tensors if not key.endswith(optional)][
        :: 7 if len(checkpoint.tensors) > 30 else 1
    ]:
        tensor = checkpoint.tensors.pop(key)
        with pytest.raises(ValueError, match=key.rpartition(".")[0].rpartition(".")[2]):
            load(checkpoint.write())
        checkpoint.tensors[key] = tensor


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("model.layers.1.mlp.gate.weight", torch.ones(1), "layers.1.mlp.gate.weight: .* does not use it"),
        (
            f"{EXPERT}.up_proj.scales",
            torch.ones(2, 127),
            r"1.up_proj.scales: must be .* \[2, 128\], got F32 \[2, 127\]",
        ),
        (f"{EXPERT}.up_proj.qweight", torch.ones(32, 128), "1.up_proj.qweight: must be I32"),
        (f"{EXPERT}.up_proj.g_idx", torch.full((256,), 9).int(), "1.up_proj: g_idx: must name each"),
        (f"{EXPERT}.up_proj.scales", torch.full((2, 128), torch.nan).half(), "1.up_proj: scales: must be finite"),
        ("model.norm.weight", torch.ones(3), "model.norm.weight: must be"),
    ],
)
def test_bad_tensor(copy, key, tensor, message):
    checkpoint = copy()
    checkpoint.tensors[key] = tensor
    with pytest.raises(ValueError, match=message):
        load(checkpoint.write())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3moe-gptq-int4", "bits", 7),
        ("qwen3moe-gptq-int4", "checkpoint_format", "marlin"),
        ("qwen3moe-gptq-int4", "pack_dtype", "int16"),
        ("qwen3moe-gptq-int4", "quant_method", "bitsandbytes"),
        ("mixtral-awq-int4", "version", "gemv"),
        ("mixtral-ct-w8a16", "transform_config", {"config_groups": {"u": {}}}),
        ("mixtral-ct-w8a16", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("qwen3moe-fp8-block", "weight_block_size", [64, 64]),
        ("qwen3moe-modelopt-nvfp4", "quant_algo", "W4A8_AWQ"),
        ("qwen3moe-gptq-int4", "rotation", "hadamard"),
        ("qwen3moe-gptq-int4", "adapter", {"name": "lora", "rank": 32}),
        ("qwen3moe-gptq-int4", "dynamic", {"+:.*down_proj": {"rotation": "hadamard"}}),
        ("mixtral-awq-int4", "backend", "llm-awq"),
        ("qwen3moe-autoround-int4", "spinquant_config", {"online_r1_rotation": True}),
        ("mixtral-ct-w8a16", "moe_sparsity_config", {"layers": [0]}),
        ("mixtral-ct-w8a16", "config_groups", {"g": {"targets": ["Linear"], "weights": {"sub_block_structure": [1]}}}),
        ("qwen3moe-fp8-block", "format", "float8_e5m2"),
        ("qwen3moe-fp8-block", "weight_scale_semantics", "squared"),
        ("qwen3moe-modelopt-nvfp4", "pre_quant_scale", True),
        ("gptoss-mxfp4", "swizzled", True),
    ],
)
def test_unsupported_scheme(copy, name, key, value):
    checkpoint = copy(name)
    checkpoint.settings[key] = value
    with pytest.raises(ValueError, match=f"quantization_config.{key}"):
        load(checkpoint.write())


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_experts", "hidden_size", "vocab_size", "head_dim"])
def test_absurd_config(copy, key):
    checkpoint = copy()
    checkpoint.config[key] = 10**12
    with pytest.raises(ValueError, match=f"config.json: {key} must be at most"):
        load(checkpoint.write())


def test_bad_shards(copy):
    checkpoint = copy()
    shard = checkpoint.write(shards=2) / "part1.safetensors"
    whole = shard.read_bytes()
    for damaged in (whole[:-100], b"", (1 << 60).to_bytes(8, "little") + whole[8:]):
        shard.write_bytes(damaged)
        with pytest.raises(ValueError, match="part1.safetensors: is cut short or damaged"):
            load(checkpoint.folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="part1.safetensors: is missing"):
        load(checkpoint.folder)
    for outside in ("../other.safetensors", str(checkpoint.folder.parent / "other.safetensors")):
        checkpoint.index["model.norm.weight"] = outside
        checkpoint.write_index()
        with pytest.raises(ValueError, match="model.norm.weight must lie in a file inside the folder"):
            load(checkpoint.folder)


def test_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="name_or_folder"):
        load(tmp_path / "absent")


def test_hub_name_fetches_only_what_is_used(copy, monkeypatch):
    """The cache is offline, and lacks the repository's files that transformers does not ask for."""
    folder, asked = copy().write(shards=2), []
    uncached = ["tokenizer_config.json", "original/config.json", "quantize_config.json", "original/model.safetensors"]

    def snapshot_download(name, allow_patterns, **_):
        asked.append(allow_patterns)
        if any(fnmatch(file, pattern) for file in uncached for pattern in allow_patterns):
            raise LocalEntryNotFoundError("the snapshot is incomplete")
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert_expected(load("someone/model"), "qwen3moe-gptq-int4")
    assert asked[-1] == ["config.json", "part0.safetensors", "part1.safetensors"]
    assert any(fnmatch("mtp.safetensors", pattern) for patterns in asked for pattern in patterns)


def test_saving_is_atomic_and_keeps_other_files(tmp_path, monkeypatch):
    folder, model = tmp_path / "saved", load(DATA / "mixtral-awq-int4")
    tm.save_pretrained(model, folder, max_shard_bytes=50_000, progress=False)
    (folder / "tokenizer.json").write_text("{}")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    other = load(DATA / "gptoss-mxfp4")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("torch_marlin._hf.export.Export.settings", lambda *_: 1 / 0)
        tm.save_pretrained(other, folder, progress=False)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    tm.save_pretrained(other, folder, progress=False)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert {path.name for path in folder.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert_same_bits(other, load(folder))


@pytest.mark.gpu
def test_loading_holds_little_more_than_the_packed_model(tmp_path):
    """The layers are Qwen3-30B's, with a quarter of its experts."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32, "num_hidden_layers": 4}
    with torch.device("cuda"):
        model = tm.quantize_model(tiny_model("qwen3_moe", **sizes).bfloat16(), progress=False)
    tm.save_pretrained(model, tmp_path, progress=False)
    del model
    torch.cuda.reset_peak_memory_stats()
    model = load(tmp_path, "cuda")
    experts = model.model.layers[0].mlp.experts
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= experts.gate_up.nbytes + experts.down.nbytes + 500e6


def test_spellings_of_the_models_own_settings(copy):
    tampered = copy()
    tampered.config |= {"hidden_act": " SiLU ", "vocab_size": 128.0, "num_experts_per_tok": 2.0}
    assert_expected(load(tampered.write()), "qwen3moe-gptq-int4")
    tampered.config["hidden_act"] = "wavy"
    with pytest.raises(ValueError, match="config.json: hidden_act must be one that transformers knows, got 'wavy'"):
        load(tampered.write())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3moe-gptq-int4", {"damp_percent": 0.01, "model_file_base_name": "model", "use_exllama": True}),
        ("qwen3moe-gptq-int4", {"provider": "auto-round", "iters": 200, "rotation": None, "unheard_of": False}),
        ("mixtral-awq-int4", {"zero_point": False, "backend": "autoawq", "exllama_config": {"version": 1}}),
        ("qwen3moe-fp8-block", {"scale_fmt": "ue8m0", "weight_block_size": [128.0, 128.0]}),
    ],
)
def test_harmless_settings(copy, name, settings):
    checkpoint = copy(name)
    checkpoint.settings |= settings
    assert_expected(load(checkpoint.write()), name)


def test_activation_order_needs_its_g_idx(copy):
    checkpoint = copy()
    del checkpoint.tensors[f"{EXPERT}.up_proj.g_idx"]
    assert_expected(load(checkpoint.write()), "qwen3moe-gptq-int4")
    for settings in ({"desc_act": True}, {"desc_act": False, "dynamic": {r"+:\D+0.*up_proj": {"desc_act": True}}}):
        checkpoint.settings |= settings
        with pytest.raises(ValueError, match="1.up_proj.g_idx: must be stored, since desc_act is set"):
            load(checkpoint.write())
    with pytest.raises(ValueError, match="g_idx: must be stored"):
        tm.read_weight(checkpoint.tensors, f"{EXPERT}.up_proj", (128, 256), checkpoint.settings)
