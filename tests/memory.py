"""Counts the bytes of the tensors that torch's ops return."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _storages(values):
    return [each.untyped_storage() for each in _tensors(values)]


class Allocations(TorchDispatchMode):
    """peak: the most bytes that were alive at once. shapes: of all the results."""

    def __init__(self):
        super().__init__()
        self.alive = 0
        self.peak = 0
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for storage in _storages(result):
            if not any(storage is each for each in given):
                given.append(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.shapes |= {each.shape for each in _tensors(result)}
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, nbytes):
        self.alive -= nbytes
