"""What is kept of a model between calls, for as long as the model stays as it is."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from .._engine.screening import KeptSketch
from .._engine.workspace import Workspace
from .._hf.drafter.pairing import DrafterStore
from .._hf.fingerprint import Fingerprint, fingerprint
from .._hf.own_code.runner import CacheCost
from .._hf.own_code.session import Session, Setup
from .._hf.trial import Fused
from .._hf.vocabulary import table_like
from .._hf.wrappers import unwrap
from ..nn import Experts


class SeveralDevices(ValueError):
    pass


@dataclass
class ModelCache:
    """It holds nothing of its model, so it goes when the model does."""

    lock: Any = field(default_factory=threading.RLock)
    fingerprint: Any = None
    fused: Fused | str | None = None  # the trial's verdict
    cache_cost: CacheCost | None = None  # of the model's own code
    workspace: tuple[Workspace, Any] | None = None  # with its drafter's store
    drafter_store: DrafterStore | None = None  # of the last drafter
    head_sketch: KeptSketch = field(default_factory=KeptSketch)
    default_drafter: Any = None  # for transformers' `generate`
    sessions: list[Session] = field(default_factory=list)
    uncompilable: list[Setup] = field(default_factory=list)
    # The model's memory, each storage with its address. It is empty if the workspace's graphs may touch any other.
    storages: list[tuple["weakref.ref[torch.UntypedStorage]", int]] | None = None
    _finalizer: Any = None

    @property
    def nbytes(self) -> int:
        return sum(session.nbytes for session in self.sessions) + (self.workspace[0].nbytes if self.workspace else 0)

    def free(self) -> None:
        self.workspace = None
        self.sessions = []

    def free_all(self) -> None:
        self.free()
        self.drafter_store = None
        self.head_sketch = KeptSketch()

    def store_for(self, drafter: Any, prints: list[Fingerprint]) -> DrafterStore:
        key = drafter if isinstance(drafter, str) else prints[1].value
        if self.drafter_store is None or self.drafter_store.key != key:
            self.drafter_store = DrafterStore(key)
        return self.drafter_store

    def note_memory(self, tensors: list[torch.Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self.storages = [(weakref.ref(storage), storage.data_ptr()) for storage in storages]

    @property
    def can_replay(self) -> bool:
        """Whether the kept graphs are safe to run, though they may no longer be the model's."""
        if self.workspace is None or not self.storages:
            return False
        return all((storage := held()) is not None and storage.data_ptr() == start for held, start in self.storages)

    def follow(self, model: Any, found: Fingerprint) -> None:
        """Forgets what a change of the model has outdated."""
        if found.value == self.fingerprint:
            return
        if len(devices := {tensor.device for tensor in found.tensors}) > 1:
            raise SeveralDevices(f"model: must be on one device, got {sorted(map(str, devices))}")
        self.free_all()
        self.fingerprint = found.value
        self.fused = None
        self.storages = None
        self.cache_cost = None
        self.uncompilable = []
        if self._finalizer is not None:
            self._finalizer.detach()
        # A model that moves to another device or dtype gives this memory up, and then the caches go at once.
        self._finalizer = weakref.finalize(table_like(model).untyped_storage(), _free, weakref.ref(self))


def _free(reference: "weakref.ref[ModelCache]") -> None:
    if (kept := reference()) is not None:
        kept.free_all()


_kept: weakref.WeakKeyDictionary[torch.nn.Module, ModelCache] = weakref.WeakKeyDictionary()
_finding = threading.Lock()


def kept_for(model: Any) -> ModelCache:
    with _finding:
        return _kept.setdefault(model, ModelCache())


def free_caches(model: Any) -> None:
    """Frees the caches, graphs and copies of weights that `generate` has kept, once the model's running call has ended.

    The memory returns to torch's allocator; `torch.cuda.empty_cache()` hands it on to other processes.
    """
    kept = kept_for(unwrap(model))
    with kept.lock:
        kept.free_all()


@dataclass
class Use:
    """One call's hold on a model."""

    kept: ModelCache
    _roots: list[Any]
    _stack: ExitStack

    @cached_property
    def prints(self) -> list[Fingerprint]:
        """The model's, then the drafter's. Taking them brings `kept` up to date, and starts evaluation mode."""
        prints = list(map(fingerprint, self._roots))
        self.kept.follow(self._roots[0], prints[0])
        for layer in (module for each in prints for module in each.modules if type(module) is Experts):
            layer._cache()  # a captured step would not notice a write to weights in host memory
        for module in (module for each in prints for module in each.training):
            vars(module)["training"] = False
            self._stack.callback(vars(module).__setitem__, "training", True)
        return prints


@contextmanager
def using(model: Any, drafter: Any) -> Iterator[Use]:
    """Waits for the model's other calls."""
    kept = kept_for(model)
    with kept.lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        device = model.device
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if torch.is_autocast_enabled(device.type):  # a graph must not hold a cached cast, which is freed later
            stack.enter_context(torch.autocast(device.type, cache_enabled=False))
        yield Use(kept, [root for root in (model, drafter) if root is not None], stack)
