"""A stand-in for the CUDA driver. The ops' CUDA implementations run on CPU tensors, and their launches are recorded."""

import ctypes
import struct
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_marlin._runtime import compiler, driver, target
from torch_marlin._runtime.params import packing_of


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int


CARDS = {
    card.name: card
    for card in (
        Card("A100", 8, 0, 108, 166912),
        Card("4090", 8, 9, 128, 101376),
        Card("H100", 9, 0, 132, 232448),
        Card("B200", 10, 0, 148, 232448),
        Card("5090", 12, 0, 170, 101376),
    )
}
PRIMARY = 1
_CODES = {"reads": "Q", "writes": "Q", "int32": "i", "uint32": "I", "int64": "q", "float32": "f", "float_type": "i"}


class _Attribute(ctypes.Structure):  # CUlaunchAttribute, as cuda.h declares it
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_char * 4), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@dataclass
class Recorded:
    spec: object
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    context: int
    dependent: bool
    cluster: int
    params: dict  # by their paths


class StandIn:
    """It refuses a launch that the card would."""

    def __init__(self, card):
        self.card, self.launches, self.stream = card, [], 1
        self.specs, self._shared_limits = [], {}
        self.contexts = [(PRIMARY, -1)]  # each with its device; that of a CPU tensor is -1
        self.max_cluster = 8

    def __getattr__(self, function):
        return lambda *args: 0

    def run(self, launch, params):
        """The emulator replaces this."""

    def take(self):
        launches, self.launches = self.launches, []
        return launches

    def build(self, specs, arch, progress=False):
        assert all(spec.min_capability <= 10 * self.card.major + self.card.minor for spec in specs)
        self.specs += specs
        return {spec: self.specs.index(spec) + 1 for spec in specs}

    def cuLibraryLoadData(self, library, number, *options):
        library._obj.value = number

    def cuLibraryGetKernel(self, function, library, name):
        assert name.decode() == self.specs[library.value - 1].name
        function._obj.value = library.value

    def cuKernelSetAttribute(self, attribute, value, function, device):
        if attribute == 8:  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            assert value <= self.card.shared_memory_per_block_optin
            self._shared_limits[function.value] = value

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.contexts[-1][0]

    def cuCtxGetDevice(self, device):
        device._obj.value = self.contexts[-1][1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append((context.value, -1))

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def cuOccupancyMaxActiveClusters(self, count, function, config):
        count._obj.value = int(self.specs[function.value - 1].cluster <= self.max_cluster)

    def cuLaunchKernelEx(self, words, function, params_list, extra):
        config, spec = _Config.from_buffer(words), self.specs[function.value - 1]
        attributes = {each.id: each.value[0] for each in config.attributes[: config.attribute_count]}
        packing = packing_of(spec.params)
        data = ctypes.string_at(ctypes.cast(params_list, ctypes.POINTER(ctypes.c_void_p))[0], packing.size)
        launch = Recorded(
            spec,
            tuple(config.grid),
            tuple(config.block),
            config.shared_bytes,
            config.stream,
            self.contexts[-1][0],
            dependent=attributes.get(6) == 1,
            cluster=attributes.get(4, 1),
            params={
                field.path: struct.unpack_from(_CODES[field.kind], data, field.offset)[0] for field in packing.fields
            },
        )
        assert min(launch.grid) > 0 and launch.grid[0] < 2**31 and max(launch.grid[1:]) <= 65535, launch
        assert 0 < prod(launch.block) <= 1024 and launch.grid[0] % launch.cluster == 0, launch
        assert prod(launch.block) * getattr(getattr(spec, "tile", None), "registers", 0) <= 65536, launch
        assert launch.shared_bytes <= self._shared_limits.get(function.value, 48 << 10), launch
        assert launch.dependent == (self.card.major >= 9) and (launch.cluster == 1 or self.card.major >= 9), launch
        assert launch.cluster <= self.max_cluster, launch
        self.launches.append(launch)
        self.run(launch, data)


class _AsCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.marlin.decode_layers.default:
            with self:  # it may call other ops
                return op._op_dk(torch._C.DispatchKey.CUDA, *args)
        return op._op_dk(torch._C.DispatchKey.CUDA, *args) if op.namespace == "marlin" else op(*args, **kwargs or {})


@contextmanager
def standing_in(card):
    stand_in = StandIn(CARDS[card])
    with pytest.MonkeyPatch.context() as patch, _AsCuda():
        patch.delenv(target.SETTING, raising=False)
        patch.setattr(driver, "_library", lambda: stand_in)
        patch.setattr(driver, "_primary_context", lambda index: ctypes.c_void_p(PRIMARY))
        patch.setattr(compiler, "build", stand_in.build)
        patch.setattr(target, "find_compiler", lambda: SimpleNamespace(architectures=lambda: range(200)))
        patch.setattr(torch.cuda, "get_device_properties", lambda index: stand_in.card)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: stand_in.stream, raising=False)
        patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
        driver.forget()
        try:
            yield stand_in
        finally:
            driver.forget()
