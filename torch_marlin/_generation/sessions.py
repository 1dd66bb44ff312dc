"""Chooses how a model is run, and keeps its caches and graphs for as long as it stays as it is."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.target import target_of
from ..meta.attention import MAX_NEW_TOKENS
from ..meta.checks import HALF_DTYPES
from .drafter import Drafter
from .fused.layers import Decoder
from .fused.recognize import recognize
from .fused.target import FusedTarget
from .general.attention import prepared_attention
from .general.growing import GrowingTarget
from .general.static import StaticTarget, static_obstacle
from .graphs import Graphs
from .kernels import generation_kernels
from .loop import Loop, LoopKind
from .survey import Survey
from .targets import Sizes, Target, bucket, fixed_rope_length

_MAX_IDLE_BYTES, _MAX_IDLE_SESSIONS = 1 << 30, 8
_IDLE_BYTES_BESIDE_A_LARGE_CACHE = 1 << 28  # its prompts need the most scratch
_MAX_LOOPS = 16


@dataclass(frozen=True)
class Setup:
    """All that a session depends on, besides the model and the capacity."""

    batch: int
    slots: int
    drafter: Any  # its fingerprint
    stretches_rope: bool
    compiles: bool
    hooked: str | None
    autocast: torch.dtype | None


class Session:
    def __init__(self, model: Any, drafter: Drafter | None, setup: Setup, capacity: int, fused: Decoder | str) -> None:
        self.setup, self.sizes, self.device = setup, Sizes(setup.batch, capacity, setup.slots), model.device
        self.reason = fused if isinstance(fused, str) else None  # for which the step is not fused
        grows = self.reason and ("RoPE changes with the length" if setup.stretches_rope else static_obstacle(model))
        self.graphs = Graphs(self.device, f"a {setup.hooked} has a hook" if setup.hooked else grows)
        self.target: Target
        if isinstance(fused, Decoder):
            self.target = FusedTarget(model, fused, self.sizes, self.graphs, setup.stretches_rope)
        else:
            self.target = GrowingTarget() if grows else StaticTarget(model, self.sizes)
        self.drafter_cache = None if drafter is None else drafter._new_cache(setup.batch, capacity)
        self._loops: dict[LoopKind, Loop] = {}
        self._tried_compiling: set[LoopKind] = set()
        self._held: tuple[list[Tensor], list[int]] | None = None  # the cached tokens, and the weights' versions

    @property
    def nbytes(self) -> int:
        parts = (self.target, self.drafter_cache, *self._loops.values())
        return sum(part.nbytes for part in parts if part is not None)

    def serves(self, kind: LoopKind) -> bool:
        return kind in self._loops or len(self._loops) < _MAX_LOOPS

    def loop(self, kind: LoopKind) -> Loop:
        if kind not in self._loops:
            self._loops[kind] = Loop(kind, self.sizes, self.target, self.drafter_cache, self.device)
        return self._loops[kind]

    def shared_prefixes(self, rows: list[Tensor], versions: list[int] | None) -> list[int]:
        """Each prompt's last token is always run, for its logits."""
        if self._held is None or self._held[1] != versions:
            return [0] * len(rows)
        pairs = [(row[:-1][: len(held)], held[: len(row) - 1]) for row, held in zip(rows, self._held[0], strict=True)]
        return [int((new == old).cumprod(0).sum()) for new, old in pairs]

    def take_prefixes(self, rows: list[Tensor], versions: list[int] | None) -> list[int]:
        """How many tokens of each prompt need not be run again."""
        wanted = self.shared_prefixes(rows, versions)
        held = [0] * len(rows) if self._held is None else [len(each) for each in self._held[0]]
        self._held = None
        if self.drafter_cache is not None and self.drafter_cache.has_window:
            wanted = [count if count == whole else 0 for count, whole in zip(wanted, held, strict=True)]
        return self.target.keep(wanted, held)

    def hold(self, rows: list[Tensor], versions: list[int]) -> None:
        self._held = rows, versions

    def step(self, loop: Loop, model: Any, drafter: Drafter | None) -> None:
        key = loop.kind
        if self.reason and self.setup.compiles and self.graphs.has(key) and key not in self._tried_compiling:
            self._tried_compiling.add(key)
            compiled = torch.compile(Loop.step, fullgraph=True, dynamic=False)
            # Every loop compiles the one function, which is no sign of the runaway recompiling that the limit is for.
            with torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16):
                try:
                    return self.graphs.replace(key, partial(compiled, loop, model, drafter))
                except torch._dynamo.exc.TorchDynamoException:  # nothing has run, and the eager step's graph stays
                    pass
        self.graphs.run(key, partial(loop.step, model, drafter), partial(self.target.python_state, model))


@dataclass
class Kept:
    """It holds no reference to its model, so it goes when the model does."""

    lock: Any = field(default_factory=threading.RLock)
    fingerprint: Any = None
    decoder: Decoder | str | None = None  # or why it is none that we can fuse
    sessions: list[Session] = field(default_factory=list)  # the last used comes last
    transformers_step: Any = None  # see in_transformers.py

    def fused(self, model: Any, setup: Setup) -> Decoder | str:
        if setup.hooked:
            return f"a {setup.hooked} has a hook"
        if setup.autocast:
            return "autocast is on"
        if setup.slots >= MAX_NEW_TOKENS:
            return f"the drafter has more than {MAX_NEW_TOKENS - 1} slots"
        if self.decoder is None:
            self.decoder = recognize(model, model.device.type == "cuda")
        return self.decoder

    def can_draft(self, model: Any, setup: Setup) -> bool:
        """The model's own code would give a whole block the RoPE frequencies of its last position."""
        return not setup.stretches_rope or isinstance(self.fused(model, setup), Decoder)

    def _fitting(self, setup: Setup, kind: LoopKind, needed: int) -> list[Session]:
        sessions = (each for each in reversed(self.sessions) if each.setup == setup and each.serves(kind))
        return [each for each in sessions if needed <= each.sizes.capacity]

    def take(
        self,
        model: Any,
        drafter: Drafter | None,
        setup: Setup,
        kind: LoopKind,
        rows: list[Tensor],
        total: int,
        versions: list[int] | None,
    ) -> Session:
        """Removes a session that fits from those kept, or makes one. `versions` are given to reuse a cache."""
        needed = total + 2 * (setup.slots + 1)  # a finished request goes on writing its drafts past its end
        fitting = self._fitting(setup, kind, needed)
        shared = [sum(each.shared_prefixes(rows, versions)) for each in fitting]
        roomy = needed if versions is None else 2 * needed  # for the turns to come
        if any(shared):
            fitting = [fitting[shared.index(max(shared))]]
        else:
            fitting = [each for each in fitting if roomy <= each.sizes.capacity <= max(1024, 4 * needed)]
        if not fitting:
            return self._new(model, drafter, setup, roomy)
        return self.sessions.pop(self.sessions.index(fitting[0]))

    def _shrink_to(self, nbytes: int) -> None:
        while len(self.sessions) > _MAX_IDLE_SESSIONS or sum(each.nbytes for each in self.sessions) > nbytes:
            del self.sessions[0]

    def _new(self, model: Any, drafter: Drafter | None, setup: Setup, needed: int) -> Session:
        self._shrink_to(_MAX_IDLE_BYTES)
        fused = self.fused(model, setup)
        if model.device.type == "cuda" and model.dtype in HALF_DTYPES:
            decoder, index = fused if isinstance(fused, Decoder) else None, model.device.index
            driver.load(generation_kernels(model, decoder, drafter, model.dtype, target_of(index)), index)
        session = Session(model, drafter, setup, bucket(needed, 256), fused)
        if session.nbytes > _MAX_IDLE_BYTES:
            self._shrink_to(_IDLE_BYTES_BESIDE_A_LARGE_CACHE)
        return session


_kept: weakref.WeakKeyDictionary[torch.nn.Module, Kept] = weakref.WeakKeyDictionary()
_finding = threading.Lock()


@contextmanager
def using(model: Any, drafter: Drafter | None) -> Iterator[tuple[Kept, list[Survey]]]:
    """Waits for the model's other calls, forgets what it has outdated, and puts it in evaluation mode."""
    with _finding:
        kept = _kept.setdefault(model, Kept())
    with kept.lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        surveys = [Survey.of(root) for root in (model, drafter) if root is not None]
        if surveys[0].fingerprint != kept.fingerprint:
            if len(devices := {str(tensor.device) for tensor in surveys[0].tensors}) > 1:
                raise ValueError(f"model: must be on one device, got {sorted(devices)}")
            kept.fingerprint, kept.decoder, kept.sessions = surveys[0].fingerprint, None, []
        for module in (module for survey in surveys for module in survey.training):
            module.training = False
            stack.callback(setattr, module, "training", True)
        if model.device.type == "cuda":
            stack.enter_context(torch.cuda.device(model.device))
        if torch.is_autocast_enabled(model.device.type):  # a graph must not hold a cached cast, which is freed later
            stack.enter_context(torch.autocast(model.device.type, cache_enabled=False))
        yield kept, surveys


def setup_of(
    model: Any, drafter: Drafter | None, surveys: list[Survey], batch: int, total: int, compiles: bool
) -> Setup:
    fixed, device_type = fixed_rope_length(model.config.get_text_config()), model.device.type
    return Setup(
        batch=batch,
        slots=0 if drafter is None else drafter.slots,
        drafter=None if drafter is None else surveys[1].fingerprint,
        stretches_rope=fixed is not None and total - 1 > fixed,
        compiles=compiles,
        hooked=next((survey.hooked for survey in surveys if survey.hooked), None),
        autocast=torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
    )


@contextmanager
def running(kept: Kept, session: Session, model: Any, drafter: Drafter | None) -> Iterator[None]:
    """A session that an error interrupts is not kept."""
    with ExitStack() as stack:
        if isinstance(session.target, StaticTarget):
            stack.enter_context(prepared_attention(model))
        if drafter is not None and isinstance(session.target, StaticTarget | GrowingTarget):
            stack.enter_context(session.target.tapping.attached(model, drafter.target_layer_ids))
        yield
    session.target.finish()
    kept.sessions.append(session)
