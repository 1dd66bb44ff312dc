"""The CPU's kernel against the formats' formulas, in each instruction set, and life without a compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import LIMITS, SCHEMES, Scheme, error, random_weight

from torch_marlin._cpu import calls, native
from torch_marlin._cpu.products import project_plainly
from torch_marlin._runtime import cache, host

needs_compiler = pytest.mark.skipif(host.find_compiler() is None, reason="needs a C++ compiler")
SETS = ["AVX512", "AVX2", "portable"]
# The widest set takes every format, and the others one of each kind of code and scale.
CASES = [(SETS[0], scheme) for scheme in SCHEMES] + [
    (name, SCHEMES[i]) for name in SETS[1:] for i in (4, 10, 11, 13, 14)
]


@needs_compiler
@pytest.mark.parametrize(("instructions", "scheme"), CASES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_products(instructions, scheme, gated):
    instructions = SETS[max(SETS.index(instructions), SETS.index(host.instruction_set()))]
    columns = 384 if scheme.group_size > 32 else 352  # off the tile grid where the groups allow
    weight, values = random_weight((3, 304, columns), scheme)
    weight = weight.with_gating(gated)
    library = host.library("products.cpp", native._settings(weight._layout), instructions)
    product = native.Product(library, weight._layout, instructions)

    for tokens in (1, 3, 30):
        experts = torch.randint(-1, 4, (2 * tokens,))
        experts[0] = 1
        known = torch.cat((values, torch.zeros(1, 304, columns)))[experts].double()
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            x = torch.randn(tokens, columns).to(dtype)
            want = (known @ x.double().repeat_interleave(2, 0)[..., None])[..., 0]
            limit = LIMITS[dtype] if (tokens, dtype) == (30, torch.bfloat16) else 1e-6
            assert error(product(x, weight.packed, experts, 2, dtype, False), want) < limit
        assert error(project_plainly(x, weight.packed, weight.layout, experts, 2, False), want) < 1e-6
    for row_by_row in (False, True):
        assert torch.equal(product(torch.eye(columns), weight.packed, None, 1, torch.float32, row_by_row).T, values[0])


@needs_compiler
@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_with_many_routes(has_amx, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    weight, values = random_weight((4, 200, 128), Scheme())
    experts = torch.tensor([0, 1, 2, 3, 9]).repeat_interleave(torch.tensor([1, 49, 384, 391, 50]))[torch.randperm(875)]
    x, known = torch.randn(875, 128).to(dtype), torch.cat((values, torch.zeros(6, 200, 128))).double()
    want = torch.einsum("enk,rk->ern", known, x.double())[experts, torch.arange(875)]
    got = native.product_for(weight.layout)(x, weight.packed, experts, 1, dtype, False)
    assert max(error(got[experts == e], want[experts == e]) for e in range(4)) < max(LIMITS.get(dtype, 0), 1e-6)
    assert not got[experts == 9].any()


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 7), (6, 37, 83), (2, 300, 256)])
def test_a_matrix_of_floats(dtype, tokens, rows, columns):
    sizes = (tokens, columns), (rows, columns), (rows,), (tokens, rows)
    x, matrix, bias, residual = (torch.randn(size).to(dtype) for size in sizes)
    out = torch.empty_like(residual)
    assert calls.floats(out, x, matrix, bias, residual, 0.5)
    want = residual.double() + 0.5 * (x.double() @ matrix.double().T + bias.double())
    torch.testing.assert_close(out, want.to(dtype))


@needs_compiler
@pytest.mark.parametrize("count", [4, 100])
def test_the_same_bits_on_any_number_of_threads(count):
    weight, x, routes = random_weight((2, 640, 256), Scheme())[0], torch.randn(count, 256), torch.arange(count)
    product, before, results = native.product_for(weight.layout), torch.get_num_threads(), []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(product(x, weight.packed, routes % 2, 1, torch.float32, False))
    assert torch.equal(results[0], results[1])


@pytest.mark.parametrize(("compiler", "reason"), [("absent", "found no C++ compiler"), ("false", "failed")])
def test_without_a_compiler_it_says_so_once(compiler, reason, tmp_path):
    code = (
        "import torch, torch_marlin as tm\n"
        "for format in ('int4', 'mxfp4'):\n"
        "    layer, x = tm.nn.Linear.from_float(torch.randn(8, 128), format=format), torch.randn(3, 128)\n"
        "    torch.testing.assert_close(layer(x), x @ layer.weight.dequantize().T)"
    )
    environment = os.environ | {"CXX": compiler, cache.SETTING: str(tmp_path)}
    options = {"env": environment, "cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
    errors = subprocess.run([sys.executable, "-c", code], check=True, **options).stderr
    assert errors.count("plain PyTorch") == 1 and reason in errors
