"""Loads kernels and launches them on torch's current stream.

The driver is called through ctypes, because a launch is then one `struct.pack` and one call: host
time is most of what a one-token layer costs outside a CUDA graph.
"""

import ctypes
import functools
import re
import struct
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import compiler
from .compiler import Spec
from .target import target_of

_MAX_DYNAMIC_SHARED, _SHARED_CARVEOUT = 8, 9  # CUfunction_attribute
_DEPENDENT_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("=i4xi", _DEPENDENT_LAUNCH, 1), 72)  # CUlaunchAttribute
_CONFIG = "7IPPI"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their number
_CONFIG_BYTES = struct.calcsize(_CONFIG + "0P")
_STREAM_WORD = 4


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _error(function: str, status: int) -> RuntimeError:
    name = ctypes.c_char_p()
    _library().cuGetErrorName(status, ctypes.byref(name))
    return RuntimeError(f"{function} failed: {(name.value or b'unknown error').decode()}")


def _call(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        raise _error(function, status)


def driver_version() -> str:
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


@functools.cache
def _context(device_index: int) -> ctypes.c_void_p:
    """The primary context, which is the one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), device_index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


class Kernel:
    """A kernel on one device. Launching it leaves the thread's current device as it was."""

    def __init__(self, spec: Spec, binary: bytes, device_index: int) -> None:
        target = target_of(device_index)
        self.name = spec.name
        self.device_index = device_index
        self.context = _context(device_index)
        self._attributes = (ctypes.addressof(_ATTRIBUTE), int(target.has_dependent_launch))
        self._layout = struct.Struct(f"{_CONFIG}P{spec.params}0P")
        self._words_type = ctypes.c_uint64 * (self._layout.size // 8)
        fields = re.sub(r"(\d+)P", lambda match: "P" * int(match[1]) or "0q", spec.params)
        ends = (struct.calcsize(f"{_CONFIG}P{fields[: match.end()]}") for match in re.finditer("P", fields))
        self.pointer_words = [end // 8 - 1 for end in ends]
        self.function = ctypes.c_void_p()
        module = ctypes.c_void_p()
        _call("cuCtxPushCurrent_v2", self.context)
        try:
            _call("cuModuleLoadData", ctypes.byref(module), binary)
            _call("cuModuleGetFunction", ctypes.byref(self.function), module, spec.name.encode())
            if spec.dynamic_shared:
                _call("cuFuncSetAttribute", self.function, _MAX_DYNAMIC_SHARED, target.shared_bytes)
                # Kernels can share an SM only if they divide its memory alike.
                _call("cuFuncSetAttribute", self.function, _SHARED_CARVEOUT, 100)
        except RuntimeError as error:
            tool = compiler.find_compiler()
            raise RuntimeError(
                f"the driver (CUDA {driver_version()}) could not load {spec.name}, built for {target.arch} by "
                f"{tool.version if tool else 'an absent compiler'}. If that is newer than the driver, update the "
                f"driver or install an older compiler. {error}"
            ) from None
        finally:
            _library().cuCtxPopCurrent_v2(None)

    def launch(
        self, grid: tuple[int, int, int], block: tuple[int, int, int], shared_bytes: int, *params: float
    ) -> "Launch":
        words = self._words_type()
        first_param = ctypes.addressof(words) + _CONFIG_BYTES + 8
        self._layout.pack_into(words, 0, *grid, *block, shared_bytes, 0, *self._attributes, first_param, *params)
        launch_again([(self, words)])
        return self, words


Launch = tuple[Kernel, Any]  # and its 64-bit words: the config, a list of one parameter, and that parameter


def launch_again(launches: Sequence[Launch]) -> None:
    """They must be for one device."""
    driver, first = _library(), launches[0][0]
    stream = torch._C._cuda_getCurrentRawStream(first.device_index)
    driver.cuCtxPushCurrent_v2(first.context)
    try:
        for kernel, words in launches:
            words[_STREAM_WORD] = stream
            if status := driver.cuLaunchKernelEx(words, kernel.function, ctypes.byref(words, _CONFIG_BYTES), None):
                raise _error(f"launching {kernel.name}", status)
    finally:
        driver.cuCtxPopCurrent_v2(None)


_loaded: dict[tuple[Spec, int], Kernel] = {}
_loading = threading.Lock()


def load(specs: Iterable[Spec], device_index: int, progress: bool = False) -> dict[Spec, Kernel]:
    specs = list(specs)
    with _loading:
        if missing := [spec for spec in specs if (spec, device_index) not in _loaded]:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"{missing[0].name} cannot be loaded while a CUDA graph is being captured. "
                    "Call torch_marlin.warm_up(module), or run the op once, before the capture."
                )
            for spec, binary in compiler.build(missing, target_of(device_index).arch, progress).items():
                _loaded[spec, device_index] = Kernel(spec, binary, device_index)
    return {spec: _loaded[spec, device_index] for spec in specs}


@functools.cache
def kernel(spec: Spec, device_index: int) -> Kernel:
    return load([spec], device_index)[spec]
