"""A wave of requests on a model's own code: its cache, its rows, and the graphs of its step."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._decoder.cache import PAGE_TOKENS
from ..._decoder.passes import Chunks, Steps
from ..._engine.batch import Batch, BatchKind
from ..._engine.drafters import DrafterCache, Proposer, Seen
from ..._engine.drafting import Drafting
from ..._engine.replay import Graphs, Replays
from ..._engine.request import Request
from ..vocabulary import table_like
from .growing import GrowingCache
from .passes import OwnCache, Padded
from .static import StaticCache

Forward = Callable[[Any, Tensor, Tensor], Tensor]  # as `OwnCache.step`


@dataclass(frozen=True)
class Setup:
    """All that a session depends on, besides the model and its sizes."""

    drafter: Any  # its store, and how its drafts are counted
    grows: str | None  # why the model runs on the cache that it makes itself
    hooked: str | None
    compiles: bool
    autocast: torch.dtype | None


class Session:
    """It holds no reference to its model."""

    def __init__(self, model: Any, drafter: Proposer | None, setup: Setup, rows: int, capacity: int) -> None:
        self.setup = setup
        self.rows = rows
        self.capacity = capacity
        self.device = model.device
        self._width = table_like(model).shape[1]
        self.cache: OwnCache = (
            GrowingCache() if setup.grows else StaticCache(model, rows, capacity, drafter is not None)
        )
        self._draft_tokens = 0 if drafter is None else drafter.draft_tokens
        self._drafter_cache = (
            None if drafter is None else new_drafter_cache(drafter, rows, capacity, model.dtype, self.device)
        )
        self.running = torch.ones(rows, dtype=torch.bool, device=self.device)
        self.batches: dict[BatchKind, Batch] = {}
        self.held: tuple[array[int], int] | None = None  # the tokens in the cache, and the weights' checksum
        self.tapped: list[Tensor] = []
        self.last_step: Hashable = None
        self._is_in_pass = False  # between passes, a streamer may run the model for its own ends
        self.forget_graphs()

    def forget_graphs(self, may_capture: bool = True) -> None:
        captures = may_capture and self.device.type == "cuda" and not (self.setup.grows or self.setup.hooked)
        self.replays = Graphs(self.device) if captures else Replays()
        self._compiled: set[Hashable] = set()

    @property
    def nbytes(self) -> int:
        drafter_bytes = 0 if self._drafter_cache is None else self._drafter_cache.pages.nbytes
        return self.cache.nbytes + drafter_bytes + sum(batch.nbytes for batch in self.batches.values())

    def batch(self, kind: BatchKind) -> Batch:
        if kind not in self.batches:
            self.batches[kind] = Batch(kind, self.rows, self._draft_tokens, self.device)
        return self.batches[kind]

    def shared_prefix(self, requests: Sequence[Request], checksum: int | None) -> int:
        """The prompt's last token is always run, for its logits."""
        if self.held is None or self.held[1] != checksum or not self.cache.can_reuse(len(requests)):
            return 0
        pairs = zip(requests[0].tokens[:-1], self.held[0], strict=False)
        most = min(len(requests[0].tokens) - 1, len(self.held[0]))
        return next((index for index, (new, old) in enumerate(pairs) if new != old), most)

    def note_tap(self, layer_id: int, hidden: Tensor) -> None:
        if not self._is_in_pass:
            return
        if hidden.shape[2:] != (self._width,):
            raise ValueError(f"drafter: needs one residual stream of {self._width}, got the shape {list(hidden.shape)}")
        self.tapped.append(hidden.clone())

    def _taps(self) -> Tensor | None:
        if not self.tapped:
            return None
        hidden = torch.cat(self.tapped, -1)
        self.tapped.clear()
        return hidden.flatten(0, 1)

    def _observe(self, drafting: Drafting, batch: Batch, seen: Seen) -> None:
        assert self._drafter_cache is not None
        drafting.observe(self._drafter_cache, batch, self.rows, seen)

    def _hand_over_taps(self, drafting: Drafting | None, batch: Batch, positions: Tensor, mask: Tensor | None) -> None:
        if drafting is None or (tapped := self._taps()) is None:
            return
        if mask is not None:
            positions = positions.masked_fill(mask == 0, -1)
        rows = torch.arange(positions.numel(), device=positions.device) // positions.shape[1]
        self._observe(drafting, batch, Seen(None, Chunks(rows, positions.flatten()), tapped))

    def prefill(
        self, model: Any, drafting: Drafting | None, batch: Batch, requests: Sequence[Request], kept: int
    ) -> None:
        self.held = None
        self.running.fill_(True)
        batch.start(range(self.rows), requests)
        if drafting is not None and self._drafter_cache is not None:
            drafting.drafter.start(self._drafter_cache, range(self.rows), requests)
        total = max(request.max_length for request in requests)
        after_pass = partial(self._hand_over_taps, drafting, batch)
        self._is_in_pass = True
        logits = self.cache.prefill(model, Padded.of(requests, model), kept, total, drafting is not None, after_pass)
        self._is_in_pass = False
        batch.take(batch.no_draft(self.rows), logits)
        if drafting is not None and not drafting.drafter.taps:
            self._observe(drafting, batch, Seen(None, None, None))

    def _step(self, model: Any, drafting: Drafting | None, batch: Batch, count: int, forward: Forward) -> None:
        ids = batch.anchors[:, None].clone()
        draft = batch.no_draft(self.rows)
        if drafting is not None and self._drafter_cache is not None:
            draft = drafting.propose(self._drafter_cache, batch, self.rows, count)
            ids = torch.cat((ids, draft.tokens), 1)
        positions = Steps(batch.positions, count + 1).token_positions().reshape(ids.shape).clone()
        self._is_in_pass = True
        logits = forward(model, ids, positions)
        self._is_in_pass = False
        accepted = batch.take(draft, logits, running=self.running)
        if drafting is not None and accepted is not None:
            self.cache.take_back(count - accepted[0])
            steps = Steps(positions[:, 0].contiguous(), count + 1)
            self._observe(drafting, batch, Seen(steps, None, self._taps(), ids.flatten(), draft))

    def step(self, model: Any, drafting: Drafting | None, batch: Batch, count: int, uncompilable: list[Setup]) -> None:
        """uncompilable: the model's setups whose step torch.compile has refused, which are not tried again."""
        key = self.last_step = (batch.kind, count)
        replays = self.replays
        work = partial(self._step, model, drafting, batch, count)
        compiles = self.setup.compiles and self.setup not in uncompilable and key not in self._compiled
        if compiles and isinstance(replays, Graphs) and isinstance(self.cache, StaticCache) and replays.is_graph(key):
            self._compiled.add(key)
            try:
                return replays.replace(key, partial(work, self.cache.compiled_step))
            except torch._dynamo.exc.TorchDynamoException:  # the model has not run, and the eager step's graph stays
                self._is_in_pass = False
                uncompilable.append(self.setup)
        replays.run(key, partial(work, self.cache.step), python_state=partial(self.cache.python_state, model))


def new_drafter_cache(
    drafter: Proposer, rows: int, capacity: int, dtype: torch.dtype, device: torch.device
) -> DrafterCache:
    """Each row has its own pages, for good."""
    columns = capacity // PAGE_TOKENS
    windows = {state.window for state in drafter.layout.states}
    table = torch.arange(rows * columns, dtype=torch.int32, device=device).view(rows, columns)
    counts = dict.fromkeys(windows, rows * columns)
    cache = DrafterCache.new(drafter.layout, rows, capacity, counts, dict.fromkeys(windows, table), dtype, device)
    drafter.fill_angles(cache.angles)
    return cache
