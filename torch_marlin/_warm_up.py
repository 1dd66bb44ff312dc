"""`warm_up`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import chain

import torch

from ._cuda.sampling.markov_scores import MarkovScores
from ._runtime import driver
from ._runtime.spec import Spec
from ._runtime.target import Target, target_of
from .meta.checks import HALF_DTYPES


def kernels_of(layer: torch.nn.Module, dtype: torch.dtype, target: Target, training: bool = False) -> list[Spec]:
    """The kernels that one module can need, not counting its children. Ours say so in these methods."""
    methods = ("_cuda_kernels", "_training_kernels") if training else ("_cuda_kernels",)
    return [spec for name in methods if hasattr(layer, name) for spec in getattr(layer, name)(dtype, target)]


def _kinds(base: type[Spec]) -> Iterator[type[Spec]]:
    for kind in base.__subclasses__():
        yield from (kind, *_kinds(kind))


def common_kernels(dtypes: Iterable[torch.dtype]) -> list[Spec]:
    """Those for routing and generation, which are few and small and depend on no layer."""
    plain = [kind() for kind in _kinds(Spec) if hasattr(kind, "source") and not fields(kind)]
    return [*plain, *map(MarkovScores.of, dtypes)]


def warm_up(module: torch.nn.Module, dtype: torch.dtype | None = None, progress: bool = True) -> None:
    """Compiles, in parallel, and loads every kernel that the module's layers on CUDA devices can need.

    Afterwards nothing is compiled at any token count, and the module can be captured in a CUDA graph.
    dtype: that of the activations. By default it is the 16-bit dtype of the module's parameters,
        or both if they do not tell.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module: must be a torch.nn.Module, got {type(module).__name__}")
    if dtype is not None and dtype not in HALF_DTYPES:
        raise ValueError(f"dtype: the kernels take torch.bfloat16 or torch.float16, got {dtype}")
    dtypes = {dtype} if dtype else {p.dtype for p in module.parameters()} & {*HALF_DTYPES} or {*HALF_DTYPES}
    by_device: dict[int, list[Spec]] = defaultdict(list)
    for layer in module.modules():
        if hasattr(layer, "_cuda_kernels"):
            # A layer without tensors runs where the rest of the module is, or else on the current device.
            held = next(chain(layer.buffers(), layer.parameters(), module.buffers(), module.parameters()), None)
            if torch.cuda.is_available() if held is None else held.is_cuda:
                index = torch.cuda.current_device() if held is None else held.get_device()
                by_device[index] += [spec for each in dtypes for spec in kernels_of(layer, each, target_of(index))]
    for index, needed in by_device.items():
        driver.load(needed, index, progress)
