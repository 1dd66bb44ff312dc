import io
import pickle

import pytest
import torch
from reference import E2M1, MORE_SCHEMES, SCHEMES, Scheme, error, random_weight

import torch_marlin as tm


@pytest.mark.parametrize("scheme", SCHEMES + MORE_SCHEMES, ids=str)
def test_packing_loses_nothing(device, scheme):
    weight, values = random_weight((2, 3, 208, 384), scheme, device)
    gated = weight.with_gating(True)
    assert gated.gated and not weight.gated
    for packed in (weight, gated, pickle.loads(pickle.dumps(gated))):
        assert torch.equal(packed.dequantize(), values)


@pytest.mark.parametrize(
    ("format", "group_size", "symmetric", "limit"),
    [  # a uniform step of s gives s / sqrt(12); the floats' steps follow from their mantissa bits
        ("int4", None, True, 0.115),
        ("int4", 32, False, 0.085),
        ("int4", -1, True, 0.13),
        ("int8", 64, False, 0.006),
        ("fp8", None, True, 0.028),
        ("fp8", -1, True, 0.028),
        ("mxfp4", None, True, 0.12),
        ("nvfp4", None, True, 0.1),
        ("mxfp8", None, True, 0.028),
    ],
)
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_quantization_error(device, format, group_size, symmetric, limit, size):
    floats = torch.randn(3, 384, 208, device=device).mT * size
    floats[1] = 0
    before = floats.clone()
    weight = tm.quantize(floats, format, group_size, symmetric, gated=True)
    assert error(weight.dequantize(), floats) < limit
    assert not weight.dequantize()[1].any() and torch.equal(floats, before)


def test_e2m1_rounds_to_nearest_even():
    floats = torch.zeros(8, 32)
    floats[:, :10] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -2.6, -5.1])
    assert tm.quantize(floats, "mxfp4").dequantize()[0, :10].tolist() == [
        E2M1[c] for c in (7, 0, 2, 2, 4, 4, 6, 6, 13, 15)
    ]


def test_fp8_block_and_tensor_scales():
    codes = torch.ones(136, 144).to(torch.float8_e4m3fn)
    values = tm.pack(codes, torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "fp8").dequantize()
    assert values[127:129, 127:129].tolist() == [[1, 2], [3, 4]]
    assert (tm.pack(codes, torch.tensor([[0.3]]), "fp8", -1).dequantize() == 0.3).all()


def test_sorted_g_idx_needs_no_reordering():
    weight = tm.pack(torch.zeros(8, 64, dtype=torch.uint8), torch.ones(8, 2), "int4", 32, g_idx=torch.arange(64) // 32)
    assert "activation order" not in repr(weight)


CODES, SCALES = torch.zeros(8, 384, dtype=torch.uint8), torch.ones(8, 12)
BYTES = SCALES.to(torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda g=g: tm.quantize(torch.ones(8, 384), group_size=g), f"group_size: .* got {g}") for g in (0, 8, 24)],
        (lambda: tm.quantize(torch.ones(8, 320)), "group_size: must divide the weight's 320 columns, got 128"),
        (lambda: tm.quantize(torch.ones(8, 40), group_size=-1), "columns must be a positive multiple of 16, got 40"),
        (lambda: tm.quantize(torch.ones(7, 128)), "rows must be a positive multiple of 8, got 7"),
        (lambda: tm.quantize(torch.ones(8, 128), "int7"), "format: .* got 'int7'"),
        (lambda: tm.quantize(torch.ones(8, 128), "fp8", symmetric=False), "symmetric: "),
        (lambda: tm.quantize(CODES), "weight: must be unquantized floats"),
        (
            lambda: tm.quantize(tm.quantize(torch.ones(8, 128))),
            "weight: must be a tensor of floats, got QuantizedWeight",
        ),
        (lambda: tm.pack(CODES, torch.ones(8, 24), "int4", 32), r"scales: must have shape \[8, 12\]"),
        (
            lambda: tm.pack(CODES, SCALES[:, :6], "int4", 32, g_idx=torch.arange(384) % 12),
            r"scales: must have shape \[8, 12\]",
        ),
        (lambda: tm.pack(CODES + 16, SCALES, "int4", 32), "codes: values must lie in 0..15, got 16"),
        (lambda: tm.pack(CODES.int(), SCALES, "int4", 32), "codes: must be uint8"),
        (lambda: tm.pack(CODES + 127, BYTES, "mxfp8"), "codes: must be finite"),
        (lambda: tm.pack(CODES, SCALES, "int4", 32, zeros=BYTES + 15), "zeros: values must lie in 0..15, got 16"),
        (lambda: tm.pack(CODES, SCALES, "int4", 32, g_idx=torch.arange(384)), "g_idx: must name each"),
        (lambda: tm.pack(CODES, SCALES * torch.inf, "int4", 32), "scales: must be finite"),
        (lambda: tm.pack(CODES, SCALES, "mxfp4"), "scales: mxfp4 takes e8m0"),
        (lambda: tm.pack(CODES, BYTES * 254, "mxfp4"), "scales: values must lie in 0..253, got 254"),
        (lambda: tm.pack(CODES, BYTES * 255, "mxfp4"), "scales: values must lie in 0..253, got 255"),
        (lambda: tm.pack(CODES, SCALES, "int4", 32, global_scale=SCALES[0, 0]), "global_scale: only nvfp4"),
    ],
)
def test_refusal(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weight_is_refused(format, value):
    floats = torch.randn(8, 128)
    floats[3, 5] = value
    with pytest.raises(ValueError, match="finite"):
        tm.quantize(floats, format)


def test_saved_form_of_version_1():
    """What this release saves. Every later one must go on reading it."""
    header = torch.tensor(list(b'{"version": 1, "format": "int4", "group_size": 32}'), dtype=torch.uint8)
    state = {
        "header": header,
        "codes": torch.full((1, 8, 32), 0x95, dtype=torch.uint8),
        "scales": torch.tensor([0.5, 2.0], dtype=torch.bfloat16).expand(1, 8, 2),
        "zeros": torch.tensor([1, 2], dtype=torch.uint8).expand(1, 8, 2),
        "g_idx": torch.tensor([1, 0] * 32, dtype=torch.int32).view(1, 1, 64),
    }
    weight, _ = random_weight((8, 64), Scheme(zeros=True, orders=1))
    weight.load_state_dict(state)
    assert weight.dequantize().tolist() == [[6, 4] * 32] * 8
    assert all(torch.equal(tensor, state[key]) for key, tensor in weight.state_dict().items())
    assert b"torch_marlin._weights.weight" in pickle.dumps(weight) and b"restore_weight" in pickle.dumps(weight)

    state["header"] = torch.tensor(list(bytes(header.tolist()).replace(b"1", b"9")), dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="version 1, got 9"):
        weight.load_state_dict(state)


def test_pickle_follows_map_location(device):
    weight, values = random_weight((8, 64), device=device)
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, "cpu", weights_only=False).dequantize(), values.cpu())


@pytest.mark.gpu
def test_packing_memory_is_bounded():
    kept, start = [], torch.cuda.memory_allocated()
    for _ in range(8):
        floats = torch.randn(256, 512, 4096, device="cuda", dtype=torch.bfloat16)
        torch.cuda.reset_peak_memory_stats()
        kept.append(tm.quantize(floats, gated=True))
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 << 20
        del floats
    assert torch.cuda.memory_allocated() - start < sum(weight.nbytes for weight in kept) + (16 << 20)


def test_packing_does_no_work_for_each_expert():
    def op_count(experts):
        codes, scales = torch.zeros(experts, 32, 128, dtype=torch.uint8), torch.ones(experts, 32, 4)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            tm.pack(codes, scales, "int4", 32, gated=True)
        return len(profile.events())

    assert op_count(2 + 100) - op_count(2) < 100


def test_widest_activation_order():
    def packed(columns):
        codes, g_idx = torch.randint(16, (8, columns), dtype=torch.uint8), torch.randperm(columns) // 128
        scales = torch.rand(8, columns // 128).half() + 1
        return tm.pack(codes, scales, "int4", g_idx=g_idx), (codes - 8.0) * scales[:, g_idx]

    weight, want = packed(49152)
    assert torch.equal(weight.dequantize(), want)
    with pytest.raises(ValueError, match="g_idx: activation order takes at most 49152 columns, got 49280"):
        packed(49280)
