"""Runs requests on a model's own code, in waves whose requests advance together."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._decoder.cache import PAGE_TOKENS, page_bytes
from ..._decoder.sizes import bucket
from ..._engine.batch import Batch, BatchKind
from ..._engine.drafters import Proposer
from ..._engine.drafters.policy import Choice
from ..._engine.drafting import Drafting
from ..._engine.loop import Emitting, Launch
from ..._engine.request import Request
from ..._engine.sizing import CacheTooSmall
from ..._taps import tapped
from ..wrappers import decoder_layers
from .attention import prepared_attention
from .growing import GrowingCache
from .passes import Padded
from .session import Session, Setup

_MAX_IDLE_BYTES = 1 << 30
_MAX_IDLE_SESSIONS = 8
_MAX_BATCH_KINDS = 16
_PROBED_TOKENS = 16


class CacheCost(NamedTuple):
    """The bytes of one request's cache."""

    fixed: int
    for_each_token: int

    @staticmethod
    def measure(model: Any, like: Request) -> "CacheCost":
        """From the cache that the model makes for two short prompts."""
        sizes = []
        for length in (_PROBED_TOKENS, 2 * _PROBED_TOKENS):
            request = Request(0, like.tokens[-1:] * length, like.given[-1:].repeat(length), max_new_tokens=1)
            cache = GrowingCache()
            cache.prefill(model, Padded.of([request], model), 0, length + 1, False, lambda *_: None)
            sizes.append(cache.nbytes)
        for_each_token = (sizes[1] - sizes[0]) // _PROBED_TOKENS
        return CacheCost(sizes[0] - _PROBED_TOKENS * for_each_token, for_each_token)

    def with_drafter(self, drafter: Proposer, model: Any) -> "CacheCost":
        nbytes = sum(page_bytes(state, model.dtype) for state in drafter.layout.states)
        return CacheCost(self.fixed, self.for_each_token + nbytes // PAGE_TOKENS)


def _positions(longest_prompt: int, most_new_tokens: int, reach: int) -> int:
    """A finished request goes on writing its drafts past its end, for as long as the host has not seen that."""
    return longest_prompt + most_new_tokens + 3 * (reach + 1)


def into_waves(
    requests: Sequence[Request], rows: int, reach: int, cost: CacheCost, budget: int, together: bool
) -> list[list[Request]]:
    def nbytes(count: int, prompt: int, new: int) -> int:
        return count * (cost.fixed + cost.for_each_token * bucket(_positions(prompt, new, reach), 256))

    def sizes_of(wave: Sequence[Request]) -> tuple[int, int, int]:
        return len(wave), max(each.prompt_length for each in wave), max(each.max_new_tokens for each in wave)

    if len(requests) <= rows and nbytes(*sizes_of(requests)) <= budget:
        return [list(requests)]
    if together:
        subject = f"the {len(requests)} requests, which a shared logits_processor needs at once,"
        raise CacheTooSmall(
            f"cache_memory: must hold {subject} in {nbytes(*sizes_of(requests)):,} bytes, got {budget:,}"
        )
    waves: list[list[Request]] = []
    prompt = 0
    for request in sorted(requests, key=lambda each: (-each.max_new_tokens, -each.prompt_length)):
        if (alone := nbytes(*sizes_of([request]))) > budget:
            subject = f"request {request.index}, of {request.prompt_length} + {request.max_new_tokens} tokens,"
            raise CacheTooSmall(f"cache_memory: must hold {subject} in {alone:,} bytes, got {max(0, budget):,}")
        prompt = max(prompt, request.prompt_length)
        if (
            waves
            and len(waves[-1]) < rows
            and nbytes(len(waves[-1]) + 1, prompt, waves[-1][0].max_new_tokens) <= budget
        ):
            waves[-1].append(request)
        else:
            waves.append([request])
            prompt = request.prompt_length
    return waves


class LockstepRunner:
    """sessions: the idle ones of earlier calls, the last used last. checksum: given to reuse a cache."""

    def __init__(
        self,
        model: Any,
        drafting: Drafting | None,
        setup: Setup,
        kind: BatchKind,
        waves: Sequence[list[Request]],
        sessions: list[Session],
        uncompilable: list[Setup],
        checksum: int | None,
    ) -> None:
        self._model = model
        self._drafting = drafting
        self._setup = setup
        self._kind = kind
        self._waves = deque(waves)
        self._idle = sessions
        self._uncompilable = uncompilable
        self._checksum = checksum
        self._reach = 0 if drafting is None else drafting.drafter.layout.reach(drafting.drafter.draft_tokens)
        self._wave: list[Request] = []
        self._rows: dict[Request, int] = {}  # of those that have not ended
        self._session: Session | None = None
        self._is_kept = True
        self._thread = threading.get_ident()
        self.path = "growing" if setup.grows else "static"
        self.is_graph = False
        self.obstacle: str | None = None

    @property
    def has_requests(self) -> bool:
        return bool(self._rows or self._waves)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """A session that an error interrupts is not kept."""
        with ExitStack() as stack:
            if not self._setup.grows:
                stack.enter_context(prepared_attention(self._model))
            if self._drafting is not None:
                stack.enter_context(tapped(decoder_layers(self._model), self._drafting.drafter.taps, self._note_tap))
            yield

    def _note_tap(self, layer_id: int, hidden: Tensor) -> None:
        """The hooks also see the passes of other threads."""
        is_ours = torch.compiler.is_dynamo_compiling() or threading.get_ident() == self._thread
        if is_ours and self._session is not None:
            self._session.note_tap(layer_id, hidden)

    def go_on_with(self, drafting: Drafting | None) -> None:
        """For a model that has changed during the call, and may now have hooks."""
        self._drafting = drafting
        self._is_kept = False
        self._idle = []
        if self._session is not None:
            self._session.forget_graphs(may_capture=False)

    def launch(self, is_idle: bool) -> Launch | None:
        if not self._rows:
            return self._start_wave() if is_idle else None
        assert self._session is not None
        emitting = [(row, request) for request, row in self._rows.items() if request.wants_step]
        if not emitting:
            return None
        batch = self._session.batch(self._kind)
        choice = Choice(0) if self._drafting is None else self._drafting.choose(batch, emitting)
        batch.sampler.draw(len(self._wave), emitting, choice.drafts)
        self._session.step(self._model, self._drafting, batch, choice.drafts, self._uncompilable)
        return self._launched(batch, emitting, choice)

    def _launched(self, batch: Batch, emitting: Emitting, choice: Choice | None) -> Launch:
        rows = len(self._wave)
        feedback = None if self._drafting is None else self._drafting.feedback(batch, rows, emitting, choice)
        return Launch(batch, rows, 1 if choice is None else choice.drafts + 1, emitting, feedback)

    def retire(self, request: Request) -> None:
        assert self._session is not None
        row = self._rows.pop(request)
        if not self._rows:
            self._end_wave(self._session)
        elif self._reach:
            self._session.running[row].fill_(False)

    def _start_wave(self) -> Launch:
        self._wave = self._waves.popleft()
        self._rows = {request: row for row, request in enumerate(self._wave)}
        self._session = None
        session = self._session = self._take_session()
        kept = self._wave[0].reused_tokens = session.shared_prefix(self._wave, self._checksum)
        batch = session.batch(self._kind)
        emitting = list(enumerate(self._wave))
        batch.sampler.draw(len(self._wave), emitting)
        session.prefill(self._model, self._drafting, batch, self._wave, kept)
        return self._launched(batch, emitting, None)

    def _end_wave(self, session: Session) -> None:
        self.is_graph = session.replays.is_graph(session.last_step)
        if session.device.type == "cuda":
            hooked = self._setup.hooked and f"a {self._setup.hooked} has a hook"
            self.obstacle = hooked or self._setup.grows or session.replays.obstacle(session.last_step)
        session.cache.finish()
        if self._checksum is not None:
            session.held = (self._wave[0].tokens[:-1], self._checksum)
        if self._is_kept:
            self._idle.append(session)

    def _take_session(self) -> Session:
        """A static cache's length changes the rounding, so without reuse only one of this call's own length serves."""
        prompt = max(request.prompt_length for request in self._wave)
        needed = _positions(prompt, max(request.max_new_tokens for request in self._wave), self._reach)
        capacity = bucket(needed if self._checksum is None else 2 * needed, 256)  # room for the turns to come
        alike = [each for each in self._idle if each.setup == self._setup and each.rows == len(self._wave)]
        usable = [each for each in alike if self._kind in each.batches or len(each.batches) < _MAX_BATCH_KINDS]
        sharing = [
            each for each in usable if each.capacity >= needed and each.shared_prefix(self._wave, self._checksum)
        ]
        if fitting := sharing or [each for each in usable if each.capacity == capacity]:
            session = max(fitting, key=lambda each: each.shared_prefix(self._wave, self._checksum))
            self._idle.remove(session)
            return session
        alike = usable = []
        while len(self._idle) > _MAX_IDLE_SESSIONS or sum(each.nbytes for each in self._idle) > _MAX_IDLE_BYTES:
            del self._idle[0]
        drafter = None if self._drafting is None else self._drafting.drafter
        session = Session(self._model, drafter, self._setup, len(self._wave), capacity)
        if not self._is_kept:
            session.forget_graphs(may_capture=False)
        return session
