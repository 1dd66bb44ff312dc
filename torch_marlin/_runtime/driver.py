"""Loads kernels and launches them on torch's current stream.

The driver is called through ctypes, because a launch is then one `struct.pack` and one call: host
time is most of what a one-token layer costs outside a CUDA graph.
"""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch

from . import compiler
from .params import packing_of
from .spec import Spec
from .target import PORTABLE_CLUSTER, target_of

_MAX_DYNAMIC_SHARED, _SHARED_CARVEOUT, _ALLOWS_LARGE_CLUSTERS = 8, 9, 14  # CUfunction_attribute
_CLUSTER_SIZE, _DEPENDENT_LAUNCH = 4, 6  # CUlaunchAttributeID: CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION
_ATTRIBUTE = struct.Struct("=i4x3i52x")  # CUlaunchAttribute
_CONFIG = "7IPPI"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their number
_CONFIG_BYTES = struct.calcsize(_CONFIG + "0P")
_PARAMS_START = _CONFIG_BYTES + 8  # after the list of parameters, which holds one
_STREAM_WORD = 4
_MAPPED = 2  # CU_MEMHOSTALLOC_DEVICEMAP


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _error(function: str, status: int) -> RuntimeError:
    name = ctypes.c_char_p()
    _library().cuGetErrorName(status, ctypes.byref(name))
    return RuntimeError(f"{function} failed: {(name.value or b'unknown error').decode()}")


def call(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        raise _error(function, status)


def driver_version() -> str:
    version = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


@functools.cache
def _primary_context(device_index: int) -> ctypes.c_void_p:
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(device), device_index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def current_context() -> int | None:
    context = ctypes.c_void_p()
    _library().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def _enter_device(device_index: int) -> bool:
    """Keeps the caller's context, such as a green one, if it is on this device. Returns whether it pushed another."""
    context = current_context()
    primary = _primary_context(device_index)
    if context == primary.value:
        return False
    if context is not None:
        device = ctypes.c_int()
        call("cuCtxGetDevice", ctypes.byref(device))
        if device.value == device_index:
            return False
    call("cuCtxPushCurrent_v2", primary)
    return True


@contextmanager
def on_device(device_index: int) -> Iterator[None]:
    pushed = _enter_device(device_index)
    try:
        yield
    finally:
        if pushed:
            _library().cuCtxPopCurrent_v2(None)


def allocate_pinned(nbytes: int, device_index: int) -> int:
    address = ctypes.c_void_p()
    with on_device(device_index):
        call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(nbytes), _MAPPED)
    return address.value or 0


def free_pinned(address: int, device_index: int) -> None:
    with on_device(device_index):
        call("cuCtxSynchronize")  # a kernel may still read it
        call("cuMemFreeHost", ctypes.c_void_p(address))


class Kernel:
    """A kernel on one device, for any of its contexts. Launching it leaves the thread's current device as it was."""

    def __init__(self, spec: Spec, binary: bytes, device_index: int) -> None:
        target = target_of(device_index)
        self.name = spec.name
        self.device_index = device_index
        self.packing = packing_of(spec.params)
        self.pointer_words = [(_PARAMS_START + self.packing.fields[i].offset) // 8 for i in self.packing.pointers]
        attributes = [_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0)] if target.has_dependent_launch else []
        if spec.cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_SIZE, spec.cluster, 1, 1))
        self._cluster = spec.cluster
        self._attribute_bytes = ctypes.create_string_buffer(b"".join(attributes))
        self._attributes = (ctypes.addressof(self._attribute_bytes), len(attributes))
        self._layout = struct.Struct(f"{_CONFIG}P{self.packing.format}0P")
        self._words_type = ctypes.c_uint64 * (self._layout.size // 8)
        self.function = ctypes.c_void_p()
        self._clusters_fit: dict[tuple[Any, ...], bool] = {}
        library = ctypes.c_void_p()
        try:
            with on_device(device_index):
                call("cuLibraryLoadData", ctypes.byref(library), binary, None, None, 0, None, None, 0)
                call("cuLibraryGetKernel", ctypes.byref(self.function), library, spec.name.encode())
                call("cuKernelGetFunction", ctypes.byref(ctypes.c_void_p()), self.function)  # loads it now
                if spec.cluster > PORTABLE_CLUSTER:
                    call("cuKernelSetAttribute", _ALLOWS_LARGE_CLUSTERS, 1, self.function, device_index)
                if spec.dynamic_shared:
                    call("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED, target.shared_bytes, self.function, device_index)
                    # Kernels can share an SM only if they divide its memory alike.
                    call("cuKernelSetAttribute", _SHARED_CARVEOUT, 100, self.function, device_index)
        except RuntimeError as error:
            tool = compiler.find_compiler()
            raise RuntimeError(
                f"the driver (CUDA {driver_version()}) could not load {spec.name}, built for {target.arch} by "
                f"{tool.version if tool else 'an absent compiler'}. If that is newer than the driver, update the "
                f"driver or install an older compiler. {error}"
            ) from None

    def cluster_fits(self, threads: int, shared_bytes: int) -> bool:
        """Whether the current context and stream have room for a cluster. A partition of a GPU may not."""
        if self._cluster == 1:
            return True
        stream = torch._C._cuda_getCurrentRawStream(self.device_index)
        key = (current_context(), stream, threads, shared_bytes)
        if key not in self._clusters_fit:
            sizes = (self._cluster, 1, 1, threads, 1, 1, shared_bytes)
            config = ctypes.create_string_buffer(struct.pack(_CONFIG + "0P", *sizes, stream, *self._attributes))
            clusters = ctypes.c_int()
            with on_device(self.device_index):
                status = _library().cuOccupancyMaxActiveClusters(ctypes.byref(clusters), self.function, config)
            self._clusters_fit[key] = not status and clusters.value > 0
        return self._clusters_fit[key]

    def launch(self, grid: Sequence[int], block: Sequence[int], shared_bytes: int, values: list[Any]) -> "Launch":
        """`values` are from `packing.flatten`."""
        words = self._words_type()
        params = ctypes.addressof(words) + _PARAMS_START
        self._layout.pack_into(words, 0, *grid, *block, shared_bytes, 0, *self._attributes, params, *values)
        launch_again([launch := Launch(self, words, ctypes.byref(words, _CONFIG_BYTES))])
        return launch


class Launch(NamedTuple):
    kernel: Kernel
    words: Any  # of 64 bits: the config, a list of one parameter, and that parameter
    parameter_list: Any


def launch_again(launches: Sequence[Launch]) -> None:
    """They must be for one device."""
    driver, first = _library(), launches[0].kernel
    stream = torch._C._cuda_getCurrentRawStream(first.device_index)
    pushed = _enter_device(first.device_index)
    try:
        for kernel, words, parameter_list in launches:
            words[_STREAM_WORD] = stream
            if status := driver.cuLaunchKernelEx(words, kernel.function, parameter_list, None):
                sizes = struct.unpack_from("6I", words)
                raise _error(f"launching {kernel.name} on a grid of {sizes[:3]} blocks of {sizes[3:]}", status)
    finally:
        if pushed:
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


def kernel(spec: Spec, device_index: int) -> Kernel:
    return _loaded.get((spec, device_index)) or load([spec], device_index)[spec]


_plans: dict[tuple[Any, ...], Any] = {}
Plan = TypeVar("Plan")


def loaded_plan(kind: Callable[..., Plan], device_index: int, *settings: Any) -> Plan:
    """`kind(target, *settings)`, made once, with its `specs` loaded."""
    if (plan := _plans.get(key := (kind, device_index, *settings))) is None:
        plan = kind(target_of(device_index), *settings)
        load(cast(Any, plan).specs, device_index)
        _plans[key] = plan
    return plan


_forgetting: list[Callable[[], None]] = [_loaded.clear, _plans.clear, target_of.cache_clear]
on_forget = _forgetting.append  # for whatever else keeps loaded kernels, or the choice of them


def forget() -> None:
    """Makes the next call choose and load its kernels, as in a new process."""
    for clear in _forgetting:
        clear()
