"""Taking a weight apart, and reading one from a checkpoint's tensors."""

import json
from pathlib import Path

import pytest
import torch
from reference import SCHEMES, Scheme, assert_right, random_weight
from safetensors.torch import load_file

import torch_marlin as tm

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


@each_scheme
@pytest.mark.parametrize("shape", [(32, 256), (2, 32, 256), (1, 2, 32, 256)])
def test_unpacking_is_the_inverse_of_packing(scheme, shape):
    weight = random_weight(shape, scheme)[0].with_gating(True)
    parts = weight.unpack()
    again = tm.pack(*parts, gated=True)
    assert again.layout == weight.layout and torch.equal(again.packed, weight.packed)
    parts.scales.view(torch.uint8).zero_()
    assert torch.equal(again.packed, weight.packed)


@each_scheme
@pytest.mark.parametrize("gated", [False, True])
def test_experts_and_rows(device, scheme, gated):
    weight = random_weight((3, 64, 256), scheme, device)[0].with_gating(gated)
    values, experts = weight.dequantize(), torch.tensor([2, 0])
    assert torch.equal(weight.slice(slice(1, None)).dequantize(), values[1:])
    assert weight.slice(slice(0), slice(8)).shape == (0, 16 if gated else 8, 256)
    for rows in (slice(8, 24), torch.randperm(32)[:8], torch.randint(32, (2, 16))):
        index = torch.arange(32)[rows].expand(2, -1)
        index = torch.cat((index, index + 32), 1) if gated else index
        part = weight.slice(experts, rows)
        assert part.gated == gated and torch.equal(part.dequantize(), values[experts[:, None], index])


@each_scheme
def test_columns_in_whole_groups(device, scheme):
    weight = random_weight((3, 16, 512), scheme, device)[0]
    groups = weight.column_groups()
    if scheme.orders == 2:
        weight, groups = weight.slice(rows=slice(8, 16)), groups[:, 1]
    order = torch.arange(512, device=device).expand(3, -1) if groups is None else groups.argsort(stable=True)
    for columns, reordered in ((order[:, 128:384], False), (order[:, 256:][:, torch.randperm(256)], True)):
        part = weight.slice(columns=columns)
        assert torch.equal(part.dequantize(), weight.dequantize().take_along_dim(columns[:, None], 2))
        assert (part.column_groups() is not None) == (reordered and scheme.group_size != -1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": slice(16, 80)}, "columns: must be whole groups of 32"),
        ({"rows": slice(3)}, "rows must be a positive multiple of 8, got 3"),
        ({"rows": torch.tensor([-1] * 8)}, "rows: must lie in 0..15, got -1"),
        ({"rows": torch.zeros(3, 8).long()}, r"rows: shape must be \[n\] or \[2, n\], got \[3, 8\]"),
        ({"experts": 1}, "experts: must be a slice or a tensor of integers, got int"),
    ],
)
def test_bad_slices(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        random_weight((2, 16, 128))[0].slice(**arguments)


@pytest.mark.parametrize("inner", [1376, 1344, 1408])
def test_gate_and_up_keep_their_own_fp8_blocks(inner):
    codes, blocks = torch.full((1, 2 * inner, 128), 0x38, dtype=torch.uint8), -(-inner // 128)  # 1.0
    scales = torch.arange(1.0, 2 * blocks + 1).view(1, -1, 1)
    want = torch.cat([half[torch.arange(inner) // 128] for half in scales[0].chunk(2)])
    assert torch.equal(tm.pack(codes, scales, "fp8", gated=True).dequantize()[0, :, :1], want)
    halves = tm.pack(codes, torch.tensor([[[2.0], [3.0]]]), "fp8", -1, gated=True).dequantize().chunk(2, 1)
    assert [half.unique().item() for half in halves] == [2, 3]


@pytest.mark.parametrize(
    "scheme", [Scheme("int4", 128, zeros=True), Scheme("int8", 64), Scheme("int4", 128, orders=1)], ids=str
)
def test_short_last_group(device, scheme):
    weight, values = random_weight((24, 352), scheme, device)
    assert torch.equal(weight.dequantize(), values)
    for tokens in (1, 20, 3000):
        x = torch.randn(tokens, 352, device=device).bfloat16()
        assert_right(tm.ops.marlin_gemm(x, weight), x.float() @ values.T)


@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir()))
def test_reading_from_a_mapping(name):
    tensors = load_file(CHECKPOINTS / name / "model.safetensors")
    config = json.loads((CHECKPOINTS / name / "config.json").read_text())["quantization_config"]
    layer = tm.from_pretrained(CHECKPOINTS / name, progress=False).model.layers[0].mlp.experts
    prefix = next(key for key in tensors if ".experts." in key).partition(".experts.")[0] + ".experts"
    gate, up, down = (
        ("w1", "w3", "w2") if any(".w1." in key for key in tensors) else ("gate_proj", "up_proj", "down_proj")
    )
    pairs = [(f"{prefix}.{expert}.{gate}", f"{prefix}.{expert}.{up}") for expert in range(layer.num_experts)]
    downs = [f"{prefix}.{expert}.{down}" for expert in range(layer.num_experts)]
    if "gptoss" in name:
        pairs, downs = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"
    shape, part = (layer.intermediate_size, layer.hidden_size), {"experts": slice(1, 3), "rows": slice(16, 48)}
    for got, want in (
        (tm.read_weight(tensors, pairs, shape, config), layer.gate_up),
        (tm.read_weight(tensors, pairs, shape, config, **part), layer.gate_up.slice(**part)),
        (tm.read_weight(tensors, downs, shape[::-1], config), layer.down),
    ):
        assert got.gated == want.gated and torch.equal(got.dequantize(), want.dequantize())
    with pytest.raises(ValueError, match="names: each must be stored quantized .* got 'absent'"):
        tm.read_weight(tensors, "absent", shape, config)


def test_searching_spares_the_large_weights_of_large_inputs():
    sizes = torch.ones(256)
    sizes[::128] = 5
    weight = torch.randn(512, 256) * sizes
    errors = [((tm.quantize(weight, search_clipping=on).dequantize() - weight) * sizes).norm() for on in (False, True)]
    assert errors[1] < 1.02 * errors[0]  # they decide the error, and without a search they are exact already


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4", "nvfp4"])
def test_searching_never_rounds_worse(format):
    weight = torch.randn(136, 256)
    plain, searched = (
        (tm.quantize(weight, format, search_clipping=on).dequantize() - weight).norm() for on in (False, True)
    )
    assert searched <= plain * (0.97 if format in ("int4", "nvfp4") else 1)
