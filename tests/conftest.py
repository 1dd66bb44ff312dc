import contextlib

import emulator
import pytest
import torch
from stand_in import CARDS, Card

from torch_marlin._cuda.layers import plan
from torch_marlin._cuda.tuning import rules
from torch_marlin._runtime import compiler, driver


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "compiler: needs NVRTC or nvcc")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("compiler") and compiler.find_compiler() is None:
        pytest.skip("needs NVRTC or nvcc")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels_on(request):
    """A device, as `device` is; and once more the CPU, with the CUDA kernels emulated."""
    if request.param != "emulated":
        yield request.param
        return
    if not emulator.IS_AVAILABLE:
        pytest.skip("needs GCC 12 or later on Linux")
    with emulator.emulated():
        yield "cpu"


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def one_launch(request, monkeypatch):
    """A device on which `decode_layers` has its kernel. The test fails unless that was launched."""
    launched = []
    launch = driver.Kernel.launch
    monkeypatch.setattr(driver.Kernel, "launch", lambda self, *rest: launched.append(self.name) or launch(self, *rest))
    context = contextlib.nullcontext()
    if request.param == "emulated":
        if not emulator.IS_AVAILABLE:
            pytest.skip("needs GCC 12 or later on Linux")
        monkeypatch.setitem(CARDS, "A100", Card("A100", 8, 0, 12, CARDS["H100"].shared_memory_per_block_optin))
        monkeypatch.setattr(rules, "takes_layers_at_once", lambda target, layer_bytes: True)
        context = emulator.emulated()
    elif not rules.takes_layers_at_once(driver.target_of(0), 0):
        pytest.skip("needs an H100 SXM or an H200")
    plan.layers_kernels.cache_clear()
    with context:
        yield "cuda" if request.param == "cuda" else "cpu"
    plan.layers_kernels.cache_clear()
    assert "decode_layers" in launched


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
