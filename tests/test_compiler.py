"""Compiling needs no GPU, so every kernel family is built here for every architecture.

Formats take turns at the products' tiles: see turns.py.
"""

import ctypes
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, get_type_hints

import pytest
import torch
from generating import packed
from reference import MORE_SCHEMES, SCHEMES, Layer, Scheme, random_weight
from turns import share

import torch_marlin as tm
from torch_marlin._cuda.attention.heads import HeadSettings, PageSettings
from torch_marlin._cuda.attention.wide import WideShape, wide_kernels
from torch_marlin._cuda.cached_moe import CachedPlan
from torch_marlin._cuda.gate_up import GateUpPlan
from torch_marlin._cuda.gemm.grouped_gemm import GroupedGemm
from torch_marlin._cuda.gemm.rms_norm import RmsNorm
from torch_marlin._cuda.gemm.sum_routes import SumParams, SumRoutes
from torch_marlin._cuda.layers.plan import LayersShape, Sizes, layers_kernels
from torch_marlin._cuda.quantize.per_token_group_quant import PerTokenGroupQuant
from torch_marlin._cuda.sampling.markov_scores import MarkovScores
from torch_marlin._cuda.screening import ScreenPlan
from torch_marlin._cuda.shared_moe import SharedPlan
from torch_marlin._decoder.blocks import Build
from torch_marlin._generation.kernels import adapter_kernels
from torch_marlin._hf.families import describe
from torch_marlin._hf.families.parts import Parts
from torch_marlin._hf.trial import try_fusing
from torch_marlin._runtime import cache, compiler, driver, sources, target
from torch_marlin._runtime.params import U32, Reads
from torch_marlin._runtime.target import Target
from torch_marlin._warm_up import common_kernels, kernels_of
from torch_marlin._weights.layout import parse_layout
from torch_marlin.meta.checks import HALF_DTYPES
from torch_marlin.meta.layers import Layouts

pytestmark = pytest.mark.compiler

TARGETS = [
    Target("sm_80", 108, 166912),
    Target("sm_89", 128, 101376),
    Target("sm_90a", 132, 232448),
    Target("sm_100", 148, 232448),
    Target("sm_120", 170, 101376),
]
SMALL = SumRoutes(torch.float16)
FP8_SCHEMES = [Scheme("fp8", 128, scale_dtype=torch.float32), Scheme("int4", 128), Scheme("mxfp4")]
FP8_TOKEN_SCHEMES = [Scheme("int4", 32, zeros=True), Scheme("mxfp4"), Scheme("mxfp8")]


def assert_compiles_cleanly(needed, arch):
    for spec in dict.fromkeys(needed):
        binary, log = compiler.find_compiler().compile(spec, arch, ["--ptxas-options=-v"])
        assert binary.startswith(b"\x7fELF")
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log) == ["0", "0"], f"{spec}\n{log}"
        assert "Performance Loss" not in log and "warning" not in log, f"{spec}\n{log}"
        assert b"__cuda_syscall" not in binary, f"{spec} calls into the driver, which is slow and takes gigabytes"


def in_turn(needed, turn, turns):
    """This turn's share of the kernels with `wgmma`, which take seconds each, and of the others."""
    needed = list(dict.fromkeys(needed))
    slow = [spec for spec in needed if isinstance(spec, GroupedGemm) and spec.tile.wgmma_steps]
    return share([spec for spec in needed if spec not in slow], turns, turn) + share(slow, turns, turn)


def layer_kernels(scheme, dtype, chosen, **options):
    modules = Layer("cpu", 1, scheme=scheme, **options).module.eval(), tm.nn.Linear(random_weight((8, 256), scheme)[0])
    return [spec for module in modules for spec in kernels_of(module, dtype, chosen)]


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda chosen: chosen.arch)
def test_every_family_on_every_architecture(chosen):
    small = common_kernels([torch.float16])
    code_dtype = torch.float8_e4m3fn if chosen.capability >= 89 else torch.int8
    small += [MarkovScores.of(None), PerTokenGroupQuant.of(torch.bfloat16, 128, code_dtype, True, chosen)]
    assert_compiles_cleanly(small + layer_kernels(Scheme("int4", 128), torch.bfloat16, chosen), chosen.arch)


@pytest.mark.parametrize(("index", "scheme"), list(enumerate(SCHEMES + MORE_SCHEMES)), ids=str)
def test_every_format(index, scheme):
    """On Hopper, where the tiles press hardest on the registers; dtypes and activations take turns."""
    activation = ("silu", "gelu", "relu2", "swiglu_oai", "gelu_tanh")[index % 5]
    dtype = (torch.bfloat16, torch.float16)[index % 2]
    needed = layer_kernels(scheme, dtype, TARGETS[2], activation=activation)
    assert_compiles_cleanly(in_turn(needed, index // 2, turns=8), "sm_90a")  # so each tile meets both dtypes


@pytest.mark.parametrize("chosen", TARGETS[1:], ids=lambda chosen: chosen.arch)
@pytest.mark.parametrize("scheme", FP8_SCHEMES, ids=str)
def test_fp8_activations(chosen, scheme):
    module = Layer("cpu", 1, scheme=scheme, activation_format="fp8").module
    needed = kernels_of(module, torch.bfloat16, chosen)
    assert_compiles_cleanly(in_turn(needed, FP8_SCHEMES.index(scheme), turns=3), chosen.arch)


@pytest.mark.parametrize("scale_dtype", [*HALF_DTYPES, torch.float32], ids=str)
def test_fp8_down_product_with_short_groups_and_zero_points_on_ada(scale_dtype):
    """Its wide tile has no register to spare."""
    scheme = Scheme("int4", 32, zeros=True, scale_dtype=scale_dtype)
    module = Layer("cpu", 1, scheme=scheme, activation_format="fp8").module
    needed = [spec for dtype in HALF_DTYPES for spec in kernels_of(module, dtype, TARGETS[1])]
    down = [spec for spec in needed if isinstance(spec, GroupedGemm) and spec.epilogue.destination == "rows"]
    assert {spec.tile.max_tokens for spec in down} == {16, 32}
    assert_compiles_cleanly(down, "sm_89")


@pytest.mark.parametrize("chosen", TARGETS[1:], ids=lambda chosen: chosen.arch)
@pytest.mark.parametrize("scheme", FP8_TOKEN_SCHEMES, ids=str)
def test_fp8_with_one_scale_a_token(chosen, scheme):
    layer = tm.nn.Linear(random_weight((8, 256), scheme)[0], activation_format="fp8_token")
    needed = [spec for spec in kernels_of(layer, torch.bfloat16, chosen) if spec.min_capability == 89]
    assert_compiles_cleanly(in_turn(needed, FP8_TOKEN_SCHEMES.index(scheme), turns=3), chosen.arch)


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda chosen: chosen.arch)
def test_the_fused_step_on_every_architecture(chosen):
    """Each takes another family, dtype and head width. The experts' and the grouped kernels are built above."""
    index = TARGETS.index(chosen)
    family, dtype = ("gpt_oss", "olmoe", "qwen3_moe", "glm4_moe", "mixtral")[index], HALF_DTYPES[index % 2]
    sizes = {"hidden_size": 512, "num_hidden_layers": 2} | ({} if family == "olmoe" else {"head_dim": 64 << index % 2})
    model = packed(family, "cpu", dtype, linears=family != "gpt_oss", **sizes)
    build = Build(dtype, chosen, try_fusing(model, on_cuda=True).angles, (12,), fp8_cache=index in (1, 3))
    needed = describe(model, Parts(dtype)).kernels(build) + adapter_kernels(model, dtype, chosen)
    needed += kernels_of(tm.nn.CachedAttention(1, 64, 4, 2, 64 << index % 2, rotated=64), dtype, chosen)[-3:]
    tiles = {spec: getattr(spec, "tile", None) for spec in needed}
    needed = [spec for spec, tile in tiles.items() if tile is None or getattr(tile, "joined", False)]
    needed += [spec for spec, tile in tiles.items() if getattr(tile, "adapted", False)]
    assert_compiles_cleanly(needed, chosen.arch)


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda chosen: chosen.arch)
def test_recurrent_layers_and_wide_heads_on_every_architecture(chosen):
    index = TARGETS.index(chosen)
    heads, ones = torch.ones(4), torch.ones(512)
    layers = [
        tm.nn.GatedRecurrence(1, 128, 128, heads, torch.ones(4, 128) if index == 1 else heads, delta=index != 3),
        tm.nn.CausalConv(1, torch.ones(8, 4), silu=True),
        tm.nn.GatedNorm(ones[: 128 << index % 3], gate_first=index == 2),
        tm.nn.PagedAttention(1, 32, 8, 1, 256 << index % 2, rotated=64),
        tm.nn.LatentAttention(1, 32, 1, 8, 64, torch.ones(16, 512), ones),
    ]
    needed = [spec for layer in layers for spec in kernels_of(layer, HALF_DTYPES[index % 2], chosen)]
    needed += wide_kernels(chosen, WideShape(HALF_DTYPES[index % 2], 128, 128, 32, latent=False, biased=True))
    assert_compiles_cleanly(needed, chosen.arch)


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda chosen: chosen.arch)
def test_mlps_and_shared_experts_on_every_architecture(chosen):
    index = TARGETS.index(chosen)
    dtype, activation = HALF_DTYPES[index % 2], ("gelu", "relu2", "silu", "gelu_tanh", "silu")[index]
    layer = Layer("cpu", 1, scheme=SCHEMES[2 * index], activation=activation).module
    layouts = (layer.gate_up.layout, layer.down.layout)
    needed = SharedPlan(chosen, dtype, *layouts, activation, False).specs
    needed += CachedPlan(chosen, dtype, *layouts, activation, None, False).specs
    tiles = {spec: getattr(spec, "tile", None) for spec in needed}
    needed = [spec for spec, tile in tiles.items() if getattr(tile, "shared", False) or getattr(tile, "cached", False)]
    plan = GateUpPlan(chosen, dtype, (None,), activation, normed=index > 1, weighed=False, settled=False)
    assert_compiles_cleanly([*needed, *plan.few, plan.activate, RmsNorm(dtype, adds=True)], chosen.arch)


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda chosen: chosen.arch)
def test_the_screened_head_on_every_architecture(chosen):
    layout = tm.sketch(torch.ones(8, 128)).weight.layout
    plans = [ScreenPlan(chosen, dtype, layout, normed, False) for dtype in HALF_DTYPES for normed in (False, True)]
    assert_compiles_cleanly([spec for plan in plans for spec in (plan.bound, plan.refine)], chosen.arch)


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda chosen: chosen.arch)
def test_training_on_every_architecture(chosen):
    """Each takes another format; of the products, the widest tile."""
    index = TARGETS.index(chosen)
    scheme, activation = SCHEMES[3 * index + 2], ("relu2", "gelu", "swiglu_oai", "gelu_tanh", "swiglu_step")[index]
    limit = 7.0 if activation == "swiglu_step" else None
    module = Layer("cpu", 1, scheme=scheme, activation=activation, limit=limit).module
    needed = module._training_kernels(HALF_DTYPES[index % 2], chosen)
    widest = needed[0].tile
    assert_compiles_cleanly([spec for spec in needed if getattr(spec, "tile", widest) == widest], chosen.arch)


def one_launch_kernels(scheme, fp8=False, quantized_attention=True, is_gpt_oss=False):
    """For Qwen3-30B's layers, or gpt-oss-20b's."""
    sizes = Sizes(2880, 2880, 32, 4, 8, 8) if is_gpt_oss else Sizes(2048, 768, 128, 8, 4, 8)
    heads = (
        HeadSettings(torch.bfloat16, 64, 64, "none") if is_gpt_oss else HeadSettings(torch.bfloat16, 128, 128, "head")
    )
    hidden, inner = sizes[:2]
    layout = parse_layout(random_weight((32, 256), scheme)[0].layout)
    shapes = ((4096, hidden), (512, hidden), (512, hidden), (hidden, 4096), (2 * inner, hidden), (hidden, inner))
    layouts = [str(replace(layout, rows=rows, columns=columns, gated=rows == 2 * inner)) for rows, columns in shapes]
    layouts = Layouts(*(layouts[:4] if quantized_attention else [None] * 4), *layouts[4:])
    others = ("swiglu_oai" if is_gpt_oss else "silu", is_gpt_oss, is_gpt_oss)
    return layers_kernels(TARGETS[2], LayersShape(layouts, sizes, heads, PageSettings(32, fp8), *others))


def test_layers_in_one_launch():
    """Its warps have few registers. The formats take turns."""
    always = [
        *one_launch_kernels(Scheme("int4", 128)),
        *one_launch_kernels(Scheme("int4", 32, zeros=True), fp8=True, quantized_attention=False),
        *one_launch_kernels(Scheme("mxfp4"), quantized_attention=False, is_gpt_oss=True),
    ]
    others = [spec for scheme in SCHEMES + MORE_SCHEMES for spec in one_launch_kernels(scheme)]
    assert len(always) == 6 and len(others) == 50
    assert_compiles_cleanly(always + share(others, 7, 0), "sm_90a")
    assert "cp.async.bulk" in with_cuda_12(always[1], "sm_90a")


def with_cuda_12(spec, arch):
    """The PTX from CUDA 12's NVRTC, which must also assemble it. The bindings that we use load only their own."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12")
    for start in ("libnvrtc-builtins.so", "libnvrtc.so"):
        nvrtc = ctypes.CDLL(str(next(file for file in files if file.name.startswith(start)).locate()))

    def strings(items):
        return len(items), (ctypes.c_char_p * len(items))(*items)

    texts, program, size = sources.files_of(spec), ctypes.c_void_p(), ctypes.c_size_t()
    main = texts.pop(sources.MAIN)
    names = strings([name.encode() for name in texts])[1]
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), main, b"main", *strings([*texts.values()]), names)
    assert not nvrtc.nvrtcCompileProgram(program, *strings([f"--gpu-architecture={arch}".encode(), b"-std=c++17"]))
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value))
    return ptx.value.decode()


@pytest.mark.parametrize("chosen", TARGETS[2:], ids=lambda chosen: chosen.arch)
def test_cuda_12_builds_no_small_copy_with_a_cache_hint(chosen):
    """For that form its ptxas can emit an LDGSTS with an unset descriptor, which is an illegal instruction."""
    hinted = re.compile(r"cp\.async\.c[ag]\S*cache_hint")
    needed = layer_kernels(Scheme("int4", 128), torch.bfloat16, chosen)
    few = [spec for spec in needed if spec.name == "few_tokens"]
    for spec in (*few[::2], next(spec for spec in reversed(needed) if spec.name == "grouped_gemm")):
        ptx = with_cuda_12(spec, chosen.arch)
        assert "cp.async.cg" in ptx and not hinted.search(ptx)
    assert not any(hinted.search(text.decode()) for text in sources._all_files().values())


def test_nvcc_builds_the_same_sources():
    try:
        nvcc = compiler.Nvcc()
    except FileNotFoundError:
        pytest.skip("needs nvcc")
    spec = layer_kernels(Scheme(), torch.float16, TARGETS[2])[2]
    assert 90 in nvcc.architectures()
    assert nvcc.compile(spec, "sm_90a")[0].startswith(b"\x7fELF")


def test_routing_weights_on_the_input():
    for options in ({}, {"activation_format": "fp8"}):
        module = Layer("cpu", 1, scheme=Scheme("int4", 128), apply_router_weight_on_input=True, **options).module.eval()
        needed = [spec for spec in kernels_of(module, torch.bfloat16, TARGETS[2]) if "gain='input'" in repr(spec)]
        assert_compiles_cleanly(needed, "sm_90a")


def test_nvcc_compiles_what_was_hashed(monkeypatch):
    try:
        nvcc = compiler.Nvcc()
    except FileNotFoundError:
        pytest.skip("needs nvcc")
    monkeypatch.setitem(sources._all_files(), "common/ptx.cuh", b"#error as it was read")
    with pytest.raises(RuntimeError, match="as it was read"):
        nvcc.compile(SMALL, "sm_86")


FIELDS = list(get_type_hints(SumParams, include_extras=True).items())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([*FIELDS[:-2], FIELDS[-1], FIELDS[-2]], "Python packs top_k at 64"),
        ([FIELDS[1], FIELDS[0], *FIELDS[2:]], "Python packs positions at 0"),
        ([*FIELDS[:-1], ("top_k", U32)], "Python packs top_k as uint32"),
        ([("routes", Reads), *FIELDS[1:]], "Python packs routes as reads"),
        ([*FIELDS, ("extra", Reads)], 'no member "extra"'),
        (FIELDS[:-1], "has_no_other_field|binding"),
    ],
)
def test_parameters_that_differ_do_not_compile(fields, message, monkeypatch):
    monkeypatch.setattr(SumRoutes, "params", NamedTuple("Changed", fields))
    with pytest.raises(RuntimeError, match=message):
        compiler.find_compiler().compile(SMALL, "sm_86")


@pytest.mark.parametrize("spec", common_kernels([]), ids=lambda spec: spec.name)
def test_declared_order_is_the_code_s(spec):
    ptx = compiler.find_compiler().compile(spec, "compute_90")[0].decode()
    before_the_wait = ptx[: ptx.index("griddepcontrol.wait")]
    assert spec.order(SimpleNamespace(early=False)) == ((), "griddepcontrol.launch_dependents" in before_the_wait)
    assert not re.search(r"\b(ld|st|atom|cp\.async)\S*\.global", before_the_wait)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.SETTING, str(tmp_path / "cache"))
    return tmp_path / "cache"


def build(spec=SMALL, arch="sm_86"):
    return compiler.build([spec], arch)[spec]


def test_racing_processes(folder):
    code = (
        "import torch; from torch_marlin._runtime import compiler\n"
        "from torch_marlin._cuda.gemm.sum_routes import SumRoutes\n"
        "print(flush=True); input()\n"
        "spec = SumRoutes(torch.float16); print(compiler.build([spec], 'sm_86')[spec].hex())"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[1]}
    processes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert {process.communicate()[0].strip() for process in processes} == {build().hex()}
    assert len(list(folder.iterdir())) == 1


def test_killed_build_and_damaged_entry(folder):
    code = (
        "import os, pathlib, signal, torch; from torch_marlin._runtime import compiler\n"
        "from torch_marlin._cuda.gemm.sum_routes import SumRoutes\n"
        "write = pathlib.Path.write_bytes\n"
        "def die(path, data): write(path, data[: len(data) // 2]); os.kill(os.getpid(), signal.SIGKILL)\n"
        "pathlib.Path.write_bytes = die\n"
        "compiler.build([SumRoutes(torch.float16)], 'sm_86')"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).returncode == -signal.SIGKILL
    assert [path.suffix for path in folder.iterdir()] == [".tmp"]
    binary = build()
    (entry,) = folder.glob("*.bin")
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", whole[:-1] + b"x"):
        entry.write_bytes(damaged)
        assert build() == binary and entry.read_bytes() == whole


def test_everything_that_shapes_a_binary_is_in_its_key(folder, monkeypatch):
    build()
    build(arch="sm_89")
    build(SumRoutes(torch.bfloat16))
    monkeypatch.setattr(compiler.find_compiler(), "version", "another")
    build()
    monkeypatch.setitem(sources._all_files(), "common/ptx.cuh", sources._all_files()["common/ptx.cuh"] + b"\n")
    build()
    assert len(list(folder.iterdir())) == 5


def test_warm_cache_needs_no_compiler(folder, monkeypatch):
    binary = build()
    monkeypatch.setattr(compiler, "find_compiler", lambda: None)
    assert build() == binary
    with pytest.raises(RuntimeError, match="neither NVRTC nor nvcc.*pip install"):
        build(arch="sm_89")


def test_nvrtc_needs_no_other_program(folder, monkeypatch):
    if not isinstance(compiler.find_compiler(), compiler.Nvrtc):
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(folder))
    assert build().startswith(b"\x7fELF")


def test_host_compiler_that_nvcc_rejects(tmp_path, monkeypatch):
    try:
        nvcc = compiler.Nvcc()
    except FileNotFoundError:
        pytest.skip("needs nvcc")
    (too_new := tmp_path / "gcc").write_text('#!/bin/sh\nexec gcc -U__GNUC__ -D__GNUC__=99 "$@"\n')
    too_new.chmod(0o755)
    with pytest.raises(RuntimeError, match=r"(?s)pip install 'cuda-bindings.*unsupported GNU version"):
        nvcc.compile(SMALL, "sm_86", [f"-ccbin={too_new}"])


def test_nowhere_to_write(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file stops even root")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in (cache.SETTING, "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(UserWarning, match=cache.SETTING):
        assert build().startswith(b"\x7fELF")


def test_import_writes_and_loads_nothing(tmp_path):
    code = (
        "import sys, torch, torch_marlin; assert not torch.cuda.is_initialized() and 'transformers' not in sys.modules"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), cache.SETTING: str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[1], check=True)
    assert not list(tmp_path.iterdir())


def test_ptx_newer_than_the_driver(monkeypatch):
    class OldDriver:
        def __getattr__(self, function):
            return lambda *args: 222 if function == "cuLibraryLoadData" else 0  # CUDA_ERROR_UNSUPPORTED_PTX_VERSION

    monkeypatch.setattr(driver, "_library", OldDriver)
    monkeypatch.setattr(driver, "_primary_context", lambda index: ctypes.c_void_p())
    monkeypatch.setattr(driver, "driver_version", lambda: "12.8")
    monkeypatch.setattr(driver, "target_of", lambda index: Target("compute_80", 1, 101376))
    with pytest.raises(RuntimeError, match=rf"CUDA 12.8.* compute_80 by {compiler.find_compiler().version}"):
        driver.Kernel(SMALL, b"", 0)


def test_choice_of_architecture(folder, monkeypatch):
    monkeypatch.delenv(target.SETTING, raising=False)
    assert [target.choose_arch("GPU", *cc) for cc in ((8, 6), (9, 0), (99, 0))] == ["sm_86", "sm_90a", "compute_80"]
    with pytest.raises(RuntimeError, match=r"needs compute capability 8.0 or later, got 7.5 \(T4\)"):
        target.choose_arch("T4", 7, 5)
    monkeypatch.setenv(target.SETTING, "sm_100")
    with pytest.raises(ValueError, match=target.SETTING):
        target.choose_arch("H100", 9, 0)


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU, got a ROCm 7.1 build"):
        target.target_of.__wrapped__(0)


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "nvidia-cuda-nvrtc-cu12"), ("13.0", "nvidia-cuda-nvrtc==13")])
def test_why_there_is_no_compiler(folder, monkeypatch, cuda, package):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(folder))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(compiler, "_search", compiler._search.__wrapped__)
    with pytest.raises(
        RuntimeError, match=rf"(?s)cuda-bindings=={cuda[:2]}.*{package}.*NVRTC: .*cuda.bindings.*nvcc: "
    ):
        build()


def test_home_in_the_cache_setting(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(cache.SETTING, "~/kernels")
    assert cache.directory() == tmp_path / "kernels"
