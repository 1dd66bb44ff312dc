"""The CPU's kernel against the formats' formulas, in each instruction set, and life without a compiler."""

import ctypes
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import LIMITS, MORE_SCHEMES, SCHEMES, Scheme, error, random_weight
from turns import share

import torch_marlin as tm
from torch_marlin._cpu import calls, native
from torch_marlin._cpu.products import project_plainly
from torch_marlin._runtime import cache, host

needs_compiler = pytest.mark.skipif(host.find_compiler() is None, reason="needs a C++ compiler")
SETS = ["AVX512-VNNI", "AVX512", "AVX2", "portable"]
# The widest set takes every format, and the others one of each kind of code and scale.
CASES = [(SETS[0], scheme) for scheme in SCHEMES + MORE_SCHEMES]
KINDS = [*(SCHEMES[i] for i in (4, 10, 11, 13, 14)), *(MORE_SCHEMES[i] for i in (1, 9, 12, 14))]
CASES += [(name, scheme) for turn, name in enumerate(SETS[1:]) for scheme in share(KINDS, 3, turn)]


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
        got = product(torch.eye(columns), weight.packed, None, 1, torch.float32, row_by_row).T
        # A float32 scale times a code is not exact, and the sum with a minimum may or may not round it first.
        assert torch.equal(got, values[0]) or (scheme.format == "affine8" and error(got, values[0]) < 2**-23)


def for_bfloat16(product, x, packed, experts):
    """The float32 sums from which the whole ops round their bfloat16 results."""
    routes = native._Routes(x.data_ptr(), True, experts.data_ptr(), 0, len(x), 1)
    out = torch.empty(len(x), product._matrix.rows)
    product.library.multiply_for_bfloat16(product.matrix_of(packed), routes, out.data_ptr(), 2)
    return out


@needs_compiler
@pytest.mark.parametrize(("instructions", "scheme"), CASES, ids=str)
def test_products_in_integers(instructions, scheme):
    instructions = SETS[max(SETS.index(instructions), SETS.index(host.instruction_set()))]
    columns = 384 if scheme.group_size > 32 else 288
    weight, values = random_weight((14, 304, columns), scheme)
    weight = weight.with_gating(scheme.group_size > 32)
    library = host.library("products.cpp", native._settings(weight._layout), instructions)
    product = native.Product(library, weight._layout, instructions)
    experts = torch.arange(-1, 15).repeat_interleave(torch.tensor([2, *range(1, 14), 50, 2]))[torch.randperm(145)]
    x = (torch.randn(145, columns) * torch.logspace(-20, 20, 145)[:, None]).bfloat16()
    got = for_bfloat16(product, x, weight.packed, experts)
    for row, expert in enumerate(experts.tolist()):
        if 0 <= expert < 14:  # a value is rounded by at most 2^-15 of its unit's largest
            assert error(got[row], values[expert].double() @ x[row].double()) < 2**-15
        assert torch.equal(got[row], for_bfloat16(product, x[row, None], weight.packed, experts[row, None])[0])
    assert not got[(experts < 0) | (experts > 13)].any()


@needs_compiler
@pytest.mark.parametrize("outlier", [1e3, 3e3, 1e5, torch.inf, torch.nan])
def test_an_outlier_leaves_its_neighbours_their_bits(outlier):
    floats = torch.randn(128, 1024).index_fill_(1, torch.tensor(5), 0)  # so that the outlier itself adds nothing
    weight, x = tm.quantize(floats), torch.randn(3, 1024).bfloat16()
    x[1, 5] = outlier
    got, want = tm.ops.marlin_gemm(x, weight), x.double() @ weight.dequantize().double().T
    assert error(got[::2], want[::2]) < LIMITS[torch.bfloat16]
    assert error(got[1], want[1]) < LIMITS[torch.bfloat16] if outlier < 1e38 else got[1].isnan().all()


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
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 7), (6, 37, 83), (2, 300, 256), (16, 33, 100)])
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


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_running_out_of_memory_raises():
    code = (
        "import resource, torch, pytest, torch_marlin as tm\n"
        "torch.set_num_threads(2)\n"
        "weight, x = tm.quantize(torch.randn(256, 4096), 'int4', 32), torch.ones(10000, 4096, dtype=torch.bfloat16)\n"
        "want = tm.ops.marlin_gemm(x[:2], weight)\n"
        "product = tm._cpu.native.product_for(weight.layout)\n"
        "cap = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize() + (40 << 20)\n"
        "resource.setrlimit(resource.RLIMIT_AS, (cap, cap))\n"
        "with pytest.raises(MemoryError, match=\"CPU kernel 'multiply' could not allocate\"):\n"
        "    product(x, weight.packed, None, 1, torch.bfloat16, row_by_row=True)\n"
        "assert torch.equal(tm.ops.marlin_gemm(x[:2], weight), want)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


LOOPS = b"""
#include "parallel.h"

extern "C" Status fail_in_a_thread() {
  return status_of([] { parallel_for(8, 2, [](i64 item, i64) { if (item == 5) throw std::bad_alloc(); }); });
}

extern "C" Status answers_after(i64 stalls, i64 later_ms, bool* out) {
  Savings own;
  for (i64 stall = 0; stall < stalls; ++stall) own.add(-4'000'000, 0);
  *out = own.are_threads_worth_it(later_ms * 1'000'000);
  return kDone;
}
"""


@pytest.fixture
def loops(monkeypatch, tmp_path):
    """Builds LOOPS as a new process would, in an empty cache."""
    files = host._files() | {"loops.cpp": LOOPS}
    monkeypatch.setattr(host, "_files", lambda: files)
    monkeypatch.setenv(cache.SETTING, str(tmp_path))

    def build():
        host._has_openmp.cache_clear()
        return host._binary("loops.cpp", "", "portable")

    yield build
    host._has_openmp.cache_clear()


@needs_compiler
def test_threads_pass_on_errors_and_rest_once_they_stall(loops):
    library = host._load(loops())
    with pytest.raises(MemoryError, match="'fail_in_a_thread' could not allocate"):
        library.fail_in_a_thread()
    for stalls, later_ms, want in ((1, 0, True), (6, 0, False), (6, 100, False), (6, 500, True)):
        answer = ctypes.c_bool()
        library.answers_after(ctypes.c_int64(stalls), ctypes.c_int64(later_ms), ctypes.byref(answer))
        assert answer.value == want


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="looks for the functions of Linux's OpenMP runtimes")
def test_a_build_without_openmp_does_not_stay(loops, monkeypatch, tmp_path):
    def has_threads(binary):
        return b"GOMP_parallel" in binary or b"__kmpc_fork_call" in binary

    if not host._has_openmp(real := tuple(host.find_compiler())):
        pytest.skip("needs a compiler with OpenMP")
    (wrapper := tmp_path / "cxx").write_text(
        f'#!/bin/sh\ncase "$*" in *-fopenmp*) [ -e {tmp_path}/installed ] || exit 1;; esac\n{shlex.join(real)} "$@"\n'
    )
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", str(wrapper))
    assert not has_threads(loops())
    (tmp_path / "installed").touch()
    assert has_threads(loops())
    monkeypatch.setenv("CXX", "absent")
    assert has_threads(loops())
    monkeypatch.setenv("CXX", shlex.join(real))
    loops()
    assert len(list(tmp_path.glob("loops-*.bin"))) == 3


def test_macos_links_no_openmp_runtime_of_its_own(monkeypatch):
    monkeypatch.setattr(host.platform, "system", lambda: "Darwin")
    flags = host._openmp_flags()
    assert flags[flags.index("-fopenmp") - 1] == "-Xpreprocessor" and not any(flag[:2] == "-l" for flag in flags)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_greedy_verdict_is_that_of_plain_pytorch(dtype):
    logits = torch.randint(-40, 1, (8, 4, 2100)).to(dtype)  # with many ties
    logits[0, 0, 1500:1502] = torch.nan
    logits[1, 0] = -torch.inf
    logits[2, 0, 0] = -0.0
    logits[3, 0, 2048] = torch.inf
    logits[..., 2090] = 9  # past the vocabulary
    drafts = logits[:, :3, :2050].argmax(-1)
    drafts[4:7].diagonal().add_(1)
    for lengths in (None, torch.arange(-1, 7, dtype=torch.int32)):
        got = tm.ops.verify_greedy(drafts, logits, lengths, 2050)
        with calls.in_plain_pytorch():
            want = tm.ops.verify_greedy(drafts, logits, lengths, 2050)
        assert all(map(torch.equal, got, want))
