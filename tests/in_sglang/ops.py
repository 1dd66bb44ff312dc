"""The ops that TORCH_MARLIN_SGLANG_OPS asks for, called by SGLang's names, against SGLang's own kernels."""

import os
from itertools import product
from unittest import mock

import torch

import torch_marlin as tm

WALKS = [(1, 7, 16), (5, 3, 64)]  # requests, draft tokens, candidates


def hooked():
    """SGLang's group quantization and walk as the entry point leaves them. Its own are their `__wrapped__`."""
    from sglang.kernels.ops.quantization import fp8_kernel
    from sglang.kernels.ops.speculative import dflash
    from sglang.srt.plugins import load_plugins

    os.environ["TORCH_MARLIN_SGLANG_OPS"] = "group_quant,selector_walk"
    load_plugins()
    return fp8_kernel.sglang_per_token_group_quant_fp8, dflash.selector_walk_triton


def walk_arguments(requests, steps, candidates):
    scores = torch.randn(requests, steps, candidates, candidates)
    scores[0, 0, 0, 2:4] = torch.nan  # a greedy walk takes the first NaN
    scores[0, 1, :, 5:7] = 9  # and the first of equals
    return {
        "candidate_ids": torch.randint(1000, (requests, steps, candidates)),
        "scores": scores,
        "uniforms": torch.rand(requests, steps),
        "temperatures": torch.rand(requests) + 0.5,
        "greedy_mask": torch.arange(requests) % 2 == 0,
    }


def assert_same_walks(walk):
    for shape in WALKS:
        arguments = walk_arguments(*shape)
        with mock.patch.object(tm.ops, "selector_walk", wraps=tm.ops.selector_walk) as ours:
            got = walk(**arguments)
        ours.assert_called_once()
        torch.testing.assert_close(got, walk.__wrapped__(**arguments))  # tokens exactly, and float32's usual bounds


def assert_same_codes(quantize):
    """Every finite 16-bit number is some group's largest."""
    for dtype, group_size, is_packed in product((torch.bfloat16, torch.float16), (32, 128), (False, True)):
        numbers = torch.arange(1 << 15, dtype=torch.int16).view(dtype)
        numbers = numbers[numbers.isfinite()]
        x = (numbers[:, None] * (2 * torch.rand(len(numbers), group_size) - 1)).to(dtype)
        x[:, 0] = numbers
        x = x.view(-1, 4 * group_size)[1:]  # an odd count of tokens, whose scales are padded
        layout = {"column_major_scales": is_packed, "scale_tma_aligned": is_packed, "scale_ue8m0": True}
        with mock.patch.object(tm.ops, "per_token_group_quant", wraps=tm.ops.per_token_group_quant) as ours:
            codes, scales = quantize(x, group_size, **layout)
        ours.assert_called_once()
        their_codes, their_scales = quantize.__wrapped__(x, group_size, **layout)
        assert torch.equal(codes.view(torch.uint8), their_codes.view(torch.uint8))
        torch.testing.assert_close(scales, their_scales, atol=0, rtol=0, check_stride=True)


def their_arithmetic(x, codes, scales, group_size, eps, **options):
    """SGLang's kernel is CUDA. It multiplies the largest magnitude by 1 / 448, and rounds up to a power of two."""
    groups = x.float().unflatten(-1, (-1, group_size))
    fractions, exponents = torch.frexp(groups.abs().amax(-1).clamp(min=eps) * (1 / 448))
    exponents -= (fractions == 0.5).int()
    powers = torch.exp2(exponents.double())
    codes.copy_((groups / powers[..., None]).float().flatten(-2))
    is_packed = scales.dtype == torch.int32
    scales.copy_((exponents + 127).to(torch.uint8).view(torch.int32) if is_packed else powers)


def check(case, folder):
    """On a CPU: the walk against SGLang's kernel in Triton's interpreter."""
    from sglang.kernels.ops.quantization import fp8_kernel
    from sglang.kernels.ops.speculative import dflash
    from triton.runtime.interpreter import InterpretedFunction

    quantize, walk = hooked()
    dflash._selector_walk_kernel = InterpretedFunction(dflash._selector_walk_kernel.fn)
    for name in ("max", "min", "sum", "cumsum"):
        setattr(dflash.tl, name, InterpretedFunction(getattr(dflash.tl, name).fn))
    assert_same_walks(walk)

    with mock.patch.object(fp8_kernel, "_run_per_token_group_quant_8bit_kernel", their_arithmetic):
        assert_same_codes(quantize)
    for options in ({}, {"scale_ue8m0": True, "fuse_silu_and_mul": True}):  # these would round differently
        with mock.patch.object(fp8_kernel, "_run_per_token_group_quant_8bit_kernel") as theirs:
            quantize(torch.randn(3, 256).bfloat16(), 128, **options)
        theirs.assert_called_once()
