"""Ahead-of-time builds."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from models import tiny_model
from reference import Layer, Scheme

import torch_marlin as tm
from torch_marlin.__main__ import main
from torch_marlin._cuda.sampling.verify_greedy import VerifyGreedy
from torch_marlin._runtime import cache, compiler, driver, prebuilt, sources, target
from torch_marlin._warm_up import kernels_of

pytestmark = pytest.mark.compiler
needs_nvcc = pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("ninja")), reason="needs nvcc and ninja")
ROOT = Path(__file__).parents[1]
CHECKPOINT = ROOT / "tests/data/checkpoints/gptoss-mxfp4"


def assert_nothing_compiles(model, arch_list, monkeypatch):
    monkeypatch.setattr(compiler.find_compiler(), "compile", None)
    for chosen in prebuilt.parse_targets(arch_list):
        needed = [spec for layer in model.modules() for spec in kernels_of(layer, torch.bfloat16, chosen)]
        assert needed and all(compiler.build([*needed, VerifyGreedy()], chosen.arch).values())


def test_folder_for_a_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv(target.SETTING, raising=False)
    main(["build", str(CHECKPOINT), "--arch", "8.9+PTX", "--activation-format", "fp8", "--output", str(tmp_path)])
    monkeypatch.setenv(cache.SETTING, str(tmp_path))
    assert_nothing_compiles(
        tm.from_pretrained(CHECKPOINT, activation_format="fp8", progress=False), "8.9+PTX", monkeypatch
    )
    assert [target.choose_arch("GPU", *capability) for capability in ((8, 9), (12, 0))] == ["sm_89", "compute_80"]
    main(["info"])
    assert "prebuilt for: compute_80, compute_89, sm_89" in capsys.readouterr().out
    monkeypatch.setattr(sources, "release", lambda: "another")
    assert target.choose_arch("H100", 9, 0) == "sm_90a" and not cache.prebuilt_architectures()


@needs_nvcc
def test_wheel_for_a_float_model(tmp_path, monkeypatch):
    (model := tiny_model("mixtral")).save_pretrained(tmp_path / "model")
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "data"))
    settings = {
        "TORCH_MARLIN_BUILD": f"{tmp_path / 'model'} --format int4 --group-size 32",
        "TORCH_CUDA_ARCH_LIST": "8.6",
    }
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
    subprocess.run(command, env=os.environ | settings, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    monkeypatch.setenv(cache.SETTING, str(tmp_path / "empty"))
    monkeypatch.setattr(cache, "_IN_WHEEL", tmp_path / "site/torch_marlin/prebuilt")
    assert_nothing_compiles(tm.quantize_model(model, "int4", 32, progress=False), "8.6", monkeypatch)


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("zeros", [False, True])
def test_same_bits_as_just_in_time(tmp_path, monkeypatch, dtype, zeros):
    schemes = [Scheme("int4", 128, zeros, orders) for orders in (0, 1)]
    layers = [Layer("cuda", 8, width, width, scheme) for scheme in schemes for width in (128, 1024)]
    calls = [(layer, layer.inputs(tokens, dtype=dtype)) for layer in layers for tokens in (1, 123)]
    want = [layer.check(*inputs) for layer, inputs in calls]
    chosen = target.target_of(0)
    needed = [(spec, chosen) for layer in layers for spec in kernels_of(layer.module, dtype, chosen)]
    prebuilt.write(needed, tmp_path, with_nvcc=True)
    driver.forget()
    monkeypatch.setenv(cache.SETTING, str(tmp_path))
    monkeypatch.setattr(compiler.find_compiler(), "compile", None)
    assert all(torch.equal(layer.module(*inputs), y) for (layer, inputs), y in zip(calls, want, strict=True))


def test_architecture_lists(tmp_path, capsys):
    assert [each.arch for each in prebuilt.parse_targets("8.0+PTX; 9.0a 12.0;")] == [
        "sm_80",
        "compute_80",
        "sm_90a",
        "sm_120",
    ]
    with pytest.raises(SystemExit):
        main(["build", str(CHECKPOINT), "--arch", "7.5", "--output", str(tmp_path)])
    assert "from 8.0 up, got '7.5'" in capsys.readouterr().err
