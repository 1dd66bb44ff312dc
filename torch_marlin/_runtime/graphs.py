"""CUDA graphs, captured through the driver.

torch's own capture takes over the device's random generator, so that another thread's `torch.randn` raises meanwhile.
Ours leaves it alone, and so cannot hold a draw from it. Memory still comes from a private pool of torch's allocator.
"""

import ctypes
import weakref
from collections.abc import Callable

import torch

from . import driver

_RELAXED = 2  # CUstreamCaptureMode: other threads may do anything


class GraphPool:
    """The scratch memory of some graphs that never run at the same time."""

    def __init__(self, device_index: int) -> None:
        self.device_index = device_index
        self.handle = torch.cuda.graph_pool_handle()


class Graph:
    """What `work` launches on the current stream, which must not be the default one. None of it runs."""

    def __init__(self, work: Callable[[], None], pool: GraphPool) -> None:
        self._device_index = index = pool.device_index
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index))
        graph = ctypes.c_void_p()
        self._executable = ctypes.c_void_p()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool.handle)
        weakref.finalize(self, _release, self._executable, pool).atexit = False
        try:
            with driver.on_device(index):
                driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
                try:
                    work()
                finally:
                    driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
                driver.call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_uint64(0))
        finally:
            torch._C._cuda_endAllocateToPool(index, pool.handle)
            if graph:
                driver.call("cuGraphDestroy", graph)

    def replay(self) -> None:
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(self._device_index))
        with driver.on_device(self._device_index):
            driver.call("cuGraphLaunch", self._executable, stream)


def _release(executable: ctypes.c_void_p, pool: GraphPool) -> None:
    if executable:
        driver.call("cuGraphExecDestroy", executable)
    torch._C._cuda_releasePool(pool.device_index, pool.handle)
