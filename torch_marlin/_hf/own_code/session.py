"""A wave of requests on a model's own code: its cache, its rows, and the graphs of its step."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._decoder.cache import PAGE_TOKENS, PagedCache
from ..._decoder.passes import Chunks, Steps
from ..._engine.batch import Batch, BatchKind
from ..._engine.drafters import DrafterCache, Proposer
from ..._engine.replay import Graphs, Replays
from ..._engine.request import Request
from .growing import GrowingCache
from .passes import OwnCache, Padded
from .static import StaticCache

Forward = Callable[[Any, Tensor, Tensor], Tensor]  # as `OwnCache.step`


@dataclass(frozen=True)
class Setup:
    """All that a session depends on, besides the model and its sizes."""

    drafter: Any  # its fingerprint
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
        self._is_in_pass = False  # between passes, a streamer may run the model for its own ends
        self.forget_graphs()

    def forget_graphs(self, may_capture: bool = True) -> None:
        captures = may_capture and self.device.type == "cuda" and not (self.setup.grows or self.setup.hooked)
        self.replays = Graphs(self.device) if captures else Replays()
        self._compiled: set[BatchKind] = set()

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
        if self._is_in_pass:
            self.tapped.append(hidden.clone())

    def _hand_over_taps(self, drafter: Proposer | None, positions: Tensor, mask: Tensor | None) -> None:
        if drafter is None or self._drafter_cache is None:
            return
        hidden = torch.cat(self.tapped, -1)
        self.tapped.clear()
        if hidden.dim() != 3:
            raise ValueError(f"drafter: needs one residual stream, got the shape {list(hidden.shape)}")
        if mask is not None:
            positions = positions.masked_fill(mask == 0, -1)
        rows = torch.arange(positions.numel(), device=positions.device) // positions.shape[1]
        drafter.append(self._drafter_cache, hidden.flatten(0, 1), Chunks(rows, positions.flatten()))

    def prefill(
        self, model: Any, drafter: Proposer | None, batch: Batch, requests: Sequence[Request], kept: int
    ) -> None:
        self.held = None
        self.running.fill_(True)
        batch.start(range(self.rows), requests)
        total = max(request.max_length for request in requests)
        after_pass = partial(self._hand_over_taps, drafter)
        self._is_in_pass = True
        logits = self.cache.prefill(model, Padded.of(requests, model), kept, total, drafter is not None, after_pass)
        self._is_in_pass = False
        batch.take(batch.no_draft(self.rows), logits)

    def _step(self, model: Any, drafter: Proposer | None, batch: Batch, forward: Forward) -> None:
        ids = batch.anchors[:, None].clone()
        draft = batch.no_draft(self.rows)
        if drafter is not None and self._drafter_cache is not None:
            draft = drafter.propose(
                self._drafter_cache, batch.anchors, batch.positions, batch.sampler.for_drafter(self.rows)
            )
            ids = torch.cat((ids, draft.tokens), 1)
        positions = Steps(batch.positions, ids.shape[1]).token_positions().reshape(ids.shape).clone()
        self._is_in_pass = True
        logits = forward(model, ids, positions)
        self._is_in_pass = False
        self._hand_over_taps(drafter, positions, None)
        accepted = batch.take(draft, logits, running=self.running)
        if drafter is not None and accepted is not None:
            self.cache.take_back(self._draft_tokens - accepted[0])

    def step(self, model: Any, drafter: Proposer | None, batch: Batch, uncompilable: list[Setup]) -> None:
        """uncompilable: the model's setups whose step torch.compile has refused, which are not tried again."""
        key = batch.kind
        replays = self.replays
        work = partial(self._step, model, drafter, batch)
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
    windows = {state.window for state in drafter.states}
    table = torch.arange(rows * columns, dtype=torch.int32, device=device).view(rows, columns)
    pages = PagedCache(drafter.states, dict.fromkeys(windows, rows * columns), dtype, device)
    return DrafterCache(pages, dict.fromkeys(windows, table))
