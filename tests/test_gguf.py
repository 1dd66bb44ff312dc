"""GGUF files. Those in data/gguf are what llama.cpp's converter wrote; the tests round them with the gguf package."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from generating import ours, theirs
from safetensors.torch import load_file

import torch_marlin as tm
from torch_marlin._checkpoints.files import CPU
from torch_marlin._checkpoints.stored import StoredWeight
from torch_marlin._cpu import native

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
DATA = Path(__file__).parent / "data" / "gguf"
EXPECTED = load_file(DATA / "expected.safetensors")
IDS = EXPECTED.pop("ids")


def load(path, **options):
    return tm.from_pretrained(path, dtype=torch.float32, progress=False, **options)


def written(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewritten(family, path, kind_of=lambda name: None, settings=(), extra=(), as_floats=False, **writing):
    """With each matrix in the type that `kind_of` gives its name, or with `as_floats` in that type's values."""
    reader = gguf.GGUFReader(DATA / f"{family}.gguf")
    settings = dict(settings)
    architecture = settings.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(path, architecture, **writing)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")) and name not in settings:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in settings.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        values, kind = gguf.dequantize(tensor.data, tensor.tensor_type), kind_of(tensor.name)
        if kind is None or tensor.tensor_type == Type.F32 or values.shape[-1] % 32:
            writer.add_tensor(tensor.name, values)
        elif as_floats:
            writer.add_tensor(tensor.name, gguf.dequantize(gguf.quantize(values, kind), kind))
        else:
            writer.add_tensor(tensor.name, gguf.quantize(values, kind), raw_dtype=kind)
    for name in extra:
        writer.add_tensor(name, np.ones(32, np.float32))
    return written(writer, path)


@torch.no_grad()
@pytest.mark.parametrize("family", EXPECTED)
def test_families_as_llama_cpp_writes_them(family):
    torch.testing.assert_close(load(DATA / f"{family}.gguf")(IDS).logits, EXPECTED[family], atol=2e-4, rtol=1e-4)


def mixed(name):
    return Type.MXFP4 if "down" in name else Type.Q4_0 if "ffn" in name else Type.Q5_0 if "_k" in name else Type.Q8_0


@torch.no_grad()
@pytest.mark.parametrize("family", EXPECTED)
def test_packed_layers_have_the_files_values(family, tmp_path):
    model = load(rewritten(family, tmp_path / "packed.gguf", mixed))
    want = load(rewritten(family, tmp_path / "floats.gguf", mixed, as_floats=True))(IDS).logits
    torch.testing.assert_close(model(IDS).logits, want, atol=2e-4, rtol=1e-4)
    experts = [module for module in model.modules() if type(module).__name__.endswith("Experts")]
    assert all((each.gate_up.format, each.down.format) == ("int4", "mxfp4") for each in experts)
    assert any(isinstance(module, tm.nn.Linear) for module in model.modules())


SAME_SIZE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS", "TQ2_0"]
SAME_SIZE += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
WIDENED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"]


def random_blocks(kind, *shape, largest=1e30):
    """Random bytes, of those whose values are finite and below `largest`. The package cannot round to most types."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // block
    data = torch.randint(256, (40 * count, block_bytes), dtype=torch.uint8).numpy()
    if kind in (Type.MXFP4, Type.NVFP4):
        scales = data[:, : block // 16 if kind == Type.NVFP4 else 1]
        scales[:] = 100 + scales % 20
    with np.errstate(all="ignore"):
        return data[np.abs(gguf.dequantize(data, kind)).max(1) < largest][:count].reshape(*shape[:-1], -1)


@pytest.mark.parametrize("kind", SAME_SIZE + WIDENED)
def test_each_type_decodes_as_the_gguf_package_does(kind):
    from torch_marlin._checkpoints.gguf.weights import Weight

    data = random_blocks(Type[kind], 128, 1024, largest=1e4)
    rows, columns = torch.randperm(128), (128 * torch.randperm(8)[:, None] + torch.arange(128)).flatten()
    stored = StoredWeight([Weight("w", Type[kind], data, rows, columns).matrix()], CPU)
    want = torch.from_numpy(gguf.dequantize(data, Type[kind]))[rows][:, columns]
    assert torch.equal(stored.read().dequantize(), want)
    assert torch.equal(stored.slice(None, slice(16, 48), slice(384, 640)).dequantize(), want[16:48, 384:640])
    assert kind in WIDENED or stored.read().nbytes < 1.1 * data.nbytes


@pytest.mark.parametrize(
    ("kinds", "format"),
    [
        ("Q4_K Q5_K", "affine5"),
        ("Q3_K Q6_K", "int6"),
        ("IQ4_XS Q4_0", "int8"),
        ("Q2_K IQ4_NL", "affine8"),
        ("Q4_1 IQ3_S", "affine5"),
    ],
)
def test_a_gate_and_up_of_two_types(kinds, format):
    from torch_marlin._checkpoints.gguf.weights import Weight
    from torch_marlin._checkpoints.matrix import in_one_format

    halves = [Weight("w", Type[kind], random_blocks(Type[kind], 16, 512, largest=1e4)) for kind in kinds.split()]
    weight = StoredWeight(in_one_format([half.matrix() for half in halves]), CPU, gated=True).read()
    assert weight.format == format
    assert torch.equal(weight.dequantize(), torch.cat([half.floats() for half in halves]))


def with_k_quants(path, as_floats):
    """A Qwen3-MoE whose rows are whole blocks, with the mixture of a small file."""
    kinds = {"token_embd": "Q2_K", "attn_q": "Q3_K", "attn_k": "IQ4_XS", "attn_v": "Q6_K", "attn_output": "Q5_K"}
    kinds |= {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K", "ffn_down_exps": "IQ3_S"}
    shapes = {name: (4, 256, 256) if "exps" in name else (256, 256) for name in kinds}
    shapes |= dict.fromkeys(("output_norm", "attn_norm", "ffn_norm"), (256,)) | {"ffn_gate_inp": (4, 256)}
    shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (64,))
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 256}
    sizes |= {f"attention.{key}": 4 for key in ("head_count", "head_count_kv")} | {"attention.key_length": 64}
    writer = gguf.GGUFWriter(path, "qwen3moe")
    for key, value in sizes.items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    torch.manual_seed(0)
    for name, shape in shapes.items():
        full = f"{'' if name in ('token_embd', 'output_norm') else 'blk.0.'}{name}.weight"
        if name not in kinds:
            writer.add_tensor(full, torch.rand(shape).numpy())
            continue
        data = random_blocks(kind := Type[kinds[name]], *shape, largest=0.5)
        writer.add_tensor(
            full, gguf.dequantize(data, kind) if as_floats else data, raw_dtype=None if as_floats else kind
        )
    return written(writer, path)


def test_k_quants_stay_packed_and_save(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "product_for", lambda layout: None)  # each format would take seconds to build
    model = load(with_k_quants(tmp_path / "packed.gguf", as_floats=False))
    want = load(with_k_quants(tmp_path / "floats.gguf", as_floats=True))(IDS).logits
    torch.testing.assert_close(model(IDS).logits, want, atol=2e-4, rtol=1e-4)
    assert "q4_k, group 32 and int5, group 32: widened without loss from IQ3_S" in tm.summary(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight and model.lm_head.weight.format == "q2_k"
    assert ours(model, IDS.tolist(), 5) == theirs(model, IDS.tolist(), 5)
    with pytest.warns(UserWarning, match="transformers alone cannot load"):
        model.save_pretrained(tmp_path / "saved", progress=False)
    assert torch.equal(load(tmp_path / "saved")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss", "granitemoe"])
def test_it_generates_and_saves(family, tmp_path):
    model = load(rewritten(family, tmp_path / "model.gguf", mixed))
    assert ours(model, IDS.tolist(), 5) == theirs(model, IDS.tolist(), 5)
    model.save_pretrained(tmp_path / "saved", progress=False)
    assert torch.equal(load(tmp_path / "saved")(IDS).logits, model(IDS).logits)


def test_a_format_changes_only_what_is_stored_in_more_bits(tmp_path):
    path = rewritten(
        "granitemoe", tmp_path / "model.gguf", lambda name: Type.Q4_0 if "gate" in name or "up" in name else Type.Q8_0
    )
    stored, model = load(path), load(path, format="int4", group_size=32)
    before, after = (each.model.layers[0].block_sparse_moe.experts for each in (stored, model))
    assert torch.equal(after.gate_up.packed, before.gate_up.packed) and after.down.format == "int4"
    with pytest.raises(ValueError, match="must name a GGUF file itself"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ({"embeddings": "int4"}, ["int4", "int4"]),
        ({"embeddings": "int8"}, ["int8", "int8"]),
        ({"overrides": {"lm_head": {"format": "int4", "group_size": 32}}}, ["int8", "int4"]),
    ],
)
def test_a_stored_table_and_head_in_fewer_bits(family, options, formats, tmp_path):
    model = load(rewritten(family, tmp_path / "model.gguf", lambda name: Type.Q8_0), **options)
    assert [each.weight.format for each in (model.get_input_embeddings(), model.lm_head)] == formats
    with pytest.warns(UserWarning, match="packed embeddings"):
        model.save_pretrained(tmp_path / "saved", progress=False)
    assert torch.equal(load(tmp_path / "saved")(IDS).logits, model(IDS).logits)


def test_the_table_and_head_as_floats(tmp_path):
    path = rewritten("mixtral", tmp_path / "model.gguf", lambda name: Type.Q8_0)
    packed, model = load(path), load(path, torch_marlin=None)
    assert torch.equal(model.lm_head.weight, packed.lm_head.weight.dequantize())
    assert torch.equal(model.model.embed_tokens.weight, packed.model.embed_tokens.weight.dequantize())
    with pytest.raises(TypeError, match="torch_marlin=None"):
        packed.lm_head.weight[:8]


def test_scales_of_zero_stand_for_none(tmp_path):
    zeros = {f"granitemoe.{key}": 0.0 for key in ("attention.scale", "embedding_scale", "residual_scale")}
    config = load(rewritten("granitemoe", tmp_path / "model.gguf", settings=zeros)).config
    assert (config.embedding_multiplier, config.residual_multiplier) == (1, 1)
    assert config.attention_multiplier == config.head_dim**-0.5


def test_split_files_and_a_vocabulary(tmp_path):
    tokens = {"tokenizer.ggml.tokens": [str(each) for each in range(5000)], "tokenizer.ggml.token_type": [1] * 5000}
    stops = {"tokenizer.ggml.eos_token_id": 7, "tokenizer.ggml.eot_token_id": 9}
    rewritten("mixtral", tmp_path / "model.gguf", settings=tokens | stops, split_max_tensors=10)
    first, second, third = sorted(tmp_path.iterdir())
    model = load(second)
    torch.testing.assert_close(model(IDS).logits, EXPECTED["mixtral"], atol=2e-4, rtol=1e-4)
    assert model.generation_config.eos_token_id == [7, 9]
    third.unlink()
    with pytest.raises(FileNotFoundError, match="model-00003-of-00003.gguf: is missing"):
        load(first)
    with pytest.raises(ValueError, match="must be named like NAME-00001-of-00003.gguf"):
        load(first.rename(tmp_path / "alone.gguf"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"general.architecture": "mamba"}}, "general.architecture must be one of .* got 'mamba'"),
        ({"settings": {"llama.attention.temperature_scale": 0.5}}, "llama.attention.temperature_scale must be absent"),
        ({"settings": {"fork.rotation": True}}, "fork.rotation must be absent"),
        ({"settings": {"llama.rope.scaling.type": "longrope"}}, "must be none, linear or yarn, got longrope"),
        ({"settings": {"llama.block_count": 2**31 - 1}}, "block_count must be in 1..4096"),
        ({"settings": {"llama.block_count": 1}}, "blk.1.* does not use it"),
        ({"settings": {"llama.embedding_length": 64}}, "must be .* got"),
        ({"settings": {"llama.rope.freq_base": "1e4"}}, "llama.rope.freq_base must be a number"),
        ({"settings": {"llama.expert_used_count": 99}}, "llama.expert_used_count must be in 1..expert_count"),
        ({"extra": ["rope_freqs.weight"]}, "rope_freqs.weight: .* does not use it"),
    ],
)
def test_what_is_not_understood_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(rewritten("mixtral", tmp_path / "model.gguf", **options))


def test_damaged_files(tmp_path):
    whole = (DATA / "mixtral.gguf").read_bytes()
    kind_at = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    header = b"GGUF" + struct.pack("=IQQ", 3, 0, 1)
    for content, message in (
        (whole[:-100], "its header needs [0-9,]+ bytes, and it has"),
        (whole[:200], "its header needs"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "magic invalid"),
        (whole[:8] + struct.pack("Q", 2**60) + whole[16:], "its header counts [0-9,]+ tensors"),
        (header + struct.pack("=QcIIQ", 1, b"k", 9, 0, 2**50), "its header counts [0-9,]+ items"),
        (header + struct.pack("Q", 2**62), "its header needs"),
        (whole[: kind_at + 4] + struct.pack("Q", 64) + whole[kind_at + 12 :], "token_embd.weight.* overlap"),
        (whole[:kind_at] + struct.pack("I", 142) + whole[kind_at + 4 :], "token_embd.weight has the type 142"),
    ):
        (path := tmp_path / "model.gguf").write_bytes(content)
        with pytest.raises(ValueError, match=f"must be a whole GGUF file .*{message}"):
            load(path)


def test_a_split_file_in_the_hubs_cache(tmp_path):
    repository = tmp_path / "models--owner--name"
    (folder := repository / "snapshots" / ("0" * 40) / "Q8_0").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    rewritten("mixtral", folder / "model.gguf", split_max_tensors=15)
    model = load("owner/name/Q8_0/model-00001-of-00002.gguf", cache_dir=tmp_path, local_files_only=True)
    torch.testing.assert_close(model(IDS).logits, EXPECTED["mixtral"], atol=2e-4, rtol=1e-4)


def test_other_ways_to_name_a_file(tmp_path):
    (tmp_path / "sha256-ab").write_bytes((DATA / "qwen3_moe.gguf").read_bytes())
    want = load(DATA / "qwen3_moe.gguf").state_dict()
    for model in (load(tmp_path / "sha256-ab"), load(DATA, gguf_file="qwen3_moe.gguf")):
        torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)
    with pytest.raises(FileNotFoundError, match="absent.gguf"):
        load(DATA, gguf_file="absent.gguf")
