"""`checksum`, and the writes to weights that `generate` must notice through it."""

import pytest
import torch
from generating import PROMPTS, packed

import torch_marlin as tm
from torch_marlin._cpu import calls

WRITES = {
    "columns change places": lambda weight: weight.copy_(weight.roll(32, 1)),
    "rows change places": lambda weight: weight[4:6].copy_(weight[4:6].flip(0)),
    "every fourth sign": lambda weight: weight[:, 3::4].neg_(),
    "two signs": lambda weight: weight[:2, 3].neg_(),
    "all signs": torch.Tensor.neg_,
    "one bit": lambda weight: weight.view(torch.uint8)[-1, -1].bitwise_xor_(1),
}


def reference(data):
    total = 0
    for index, start in enumerate(range(0, len(data), 8), 1):
        word = (int.from_bytes(data[start : start + 8], "little") + index * 0x9E3779B97F4A7C15) % 2**64
        for _ in range(2):
            word = (word ^ word >> 32) * 0xD6E8FEB86659FD93 % 2**64
        total += word ^ word >> 32
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("nbytes", [0, 1, 8, 15, 16, 25, 16400, 1_100_003])
@pytest.mark.parametrize("offset", [0, 3])
def test_any_length_and_address(kernels_on, nbytes, offset):
    data = torch.randint(256, (offset + nbytes,), dtype=torch.uint8)
    assert tm.ops.checksum(data.to(kernels_on)[offset:]) == reference(bytes(data[offset:].tolist()))


def test_without_the_native_code():
    data = torch.randint(256, (2_100_003,), dtype=torch.uint8)[1:]
    with calls.in_plain_pytorch():
        got = tm.ops.checksum(data)
    assert got == reference(bytes(data.tolist()))


@pytest.mark.gpu
def test_several_rounds_of_the_grid():
    data = torch.randn(30_000_001)
    assert tm.ops.checksum(data.cuda()).cpu() == tm.ops.checksum(data)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float64], ids=str)
def test_any_dtype_and_strides(device, dtype):
    x = torch.randn(6, 10, device=device).relu().to(dtype)
    views = (x, x.T, x[:, ::3], x[2, 3], x[:1, 4], x[0].expand(2, 10))
    plain = (each.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for each in views)
    assert tm.nn.Checksum()(*views).tolist() == [reference(bytes(each.tolist())) for each in plain]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_that_cancel_in_a_sum(device, dtype, write):
    weight = torch.nn.Parameter(torch.randn(4096, 128, dtype=dtype, device=device))
    before = tm.ops.checksum(weight)
    write(weight.data)
    assert tm.ops.checksum(weight) != before


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_such_a_write_ends_the_reuse_of_keys(write):
    model = packed("qwen3_moe", "cpu")
    model.register_buffer("large", torch.randn(4096, 128))

    def reused():
        return tm.generate(model, PROMPTS[:1], 2, reuse_cache=True, return_stats=True)[1].reused_tokens

    assert not reused() and reused()
    write(model.large.data)
    assert not reused()
