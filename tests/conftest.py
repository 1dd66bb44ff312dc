import emulator
import pytest
import torch

from torch_marlin._runtime import compiler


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


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
