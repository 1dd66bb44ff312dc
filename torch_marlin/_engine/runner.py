"""Runs the scheduler's plans on a decoder."""

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from .._decoder.cache import PAGE_TOKENS, RECURRENT
from .._decoder.decoder import Addition, Decoder, Screen
from .._decoder.passes import Chunk, Chunks, Pass, Steps, runs_of
from .._decoder.sizes import bucket, coarse_bucket, row_bucket
from .._decoder.streams import SecondStream
from .batch import BatchKind
from .drafters import Proposer, Seen
from .drafters.policy import Choice, DraftPolicy
from .drafting import Drafting, unverified_tokens
from .loop import Emitting, Launch
from .request import Request
from .scheduler import Plan, PromptChunk, Scheduler
from .screening import Screening
from .transfer import upload, upload_into
from .workspace import Workspace

GRAPH_TOKENS = 2048  # a pass of fewer takes longer to launch than to run
LEAST_POSITIONS = 512
_FEW_ROWS = 32  # beyond these, keys are split alike at any length
_TWO_STREAM_TOKENS = 256  # more fill an H100 by themselves
_RARE_USES = 4  # on the CPU, recording a step takes as long as replaying it saves in so many


class Model(Protocol):
    """It makes its blocks when they are first asked for, which a call that only replays graphs never does."""

    @property
    def decoder(self) -> Decoder: ...

    @property
    def drafter(self) -> Proposer | None: ...

    @property
    def calls_modules(self) -> bool:
        """So that a step may do anything, such as wait for the device."""

    def prepare(self) -> None:
        """Brings adapters and some weights into the form that the blocks read, before each call."""

    @property
    def has_constant_angles(self) -> bool: ...

    def fill_angles(self, table: Tensor) -> None:
        """table: [cosines and sines, positions, angles]."""


def positions_bucket(length: int) -> int:
    positions = LEAST_POSITIONS
    while positions < length:
        positions *= 4
    return positions


class PagedRunner:
    """together: no request emits a token until all prompts have run. policy: as in `Drafting`."""

    def __init__(
        self,
        model: Model,
        workspace: Workspace,
        scheduler: Scheduler,
        kind: BatchKind,
        together: bool,
        policy: DraftPolicy | None = None,
        screening: Screening | None = None,
    ) -> None:
        self._model = model
        self._screening = screening
        self._space = workspace
        self._scheduler = scheduler
        self._together = together
        self._batch = workspace.batch(kind)
        self._policy = policy
        self._most_positions = positions_bucket(
            max(seat.request.max_length for seat in scheduler.waiting) + workspace.layout.reach
        )
        self._used_rows = 0
        self._last_step: Hashable = None
        self._uses: Counter[Hashable] = Counter()
        self._batch.clear()
        self._prepare()

    @property
    def has_requests(self) -> bool:
        return self._scheduler.has_requests

    @property
    def is_graph(self) -> bool:
        return self._space.replays.is_graph(self._last_step)

    @property
    def obstacle(self) -> str | None:
        return self._space.replays.obstacle(self._last_step)

    @property
    def has_given_up_drafting(self) -> bool:
        return self._policy is not None and self._policy.has_given_up

    def retire(self, request: Request) -> None:
        self._scheduler.retire(request)

    def go_on_with(self, model: Model) -> None:
        """For a model that has changed during the call. Its earlier keys stay, as they would in transformers."""
        self._model = model
        self._space.forget_graphs()
        self._scheduler.stop_sharing()
        self._prepare()

    def _prepare(self) -> None:
        angles = self._space.angles[:, : self._most_positions]

        def prepare() -> None:
            if self._model.has_constant_angles:
                self._model.fill_angles(angles)
            self._model.prepare()

        self._space.replays.run(("prepare", self._most_positions), prepare)
        if not self._model.has_constant_angles:
            self._model.fill_angles(angles)
        self._drafting = None
        if (drafter := self._model.drafter) is not None and not self.has_given_up_drafting:
            self._drafting = Drafting(drafter, self._policy)
            drafter.fill_angles(self._space.drafter_cache.angles[:, : self._most_positions])

    def launch(self, is_idle: bool) -> Launch | None:
        plan = self._scheduler.next_plan(is_idle)
        if plan is None:
            return None
        self._update_rows(plan)
        self._update_pages(plan)
        rows = row_bucket(self._scheduler.rows)
        seats = plan.decoding + [seat for seat in plan.started if seat not in plan.resumed]
        if self._together and plan.chunks:
            seats = self._scheduler.seats
            if self._scheduler.waiting or not seats[-1].is_decoding:
                seats = []
        emitting = [(seat.row, seat.request) for seat in seats]
        if plan.chunks:
            self._batch.sampler.draw(rows, emitting)
            self._launch_prompts(plan, rows)
            for source, target in plan.saves:
                self._copy_slot(source, target)
            return self._launched(rows, emitting, None)
        choice = Choice(0) if self._drafting is None else self._drafting.choose(self._batch, emitting)
        if self.has_given_up_drafting:
            self._drafting = None
        self._batch.sampler.draw(rows, emitting, choice.drafts)
        positions = self._positions_for(plan, rows)
        step_tokens = rows * (choice.drafts + 1)
        screen = None if self._screening is None else self._screening.for_step(lambda: self._model.decoder, step_tokens)
        self._last_step = (*self._family, rows, positions, choice.drafts, screen is not None)
        self._uses[self._last_step] += 1
        is_rare = choice.drafts > 0 and self._policy is not None and self._uses[self._last_step] <= _RARE_USES
        step = partial(self._step, rows, positions, choice.drafts, screen)
        self._replay(self._last_step, step, None if is_rare else step_tokens)
        return self._launched(rows, emitting, choice)

    def _launched(self, rows: int, emitting: Emitting, choice: Choice | None) -> Launch:
        feedback = None if self._drafting is None else self._drafting.feedback(self._batch, rows, emitting, choice)
        return Launch(self._batch, rows, 1 if choice is None else choice.drafts + 1, emitting, feedback)

    @property
    def _family(self) -> tuple[Hashable, ...]:
        return self._batch.kind, None if self._drafting is None else self._drafting.key

    def _replay(self, key: Hashable, work: partial[None], tokens: int | None = None) -> None:
        self._space.replays.run(key, work, lambda: not self._model.calls_modules, tokens, family=self._family)

    def _positions_for(self, plan: Plan, rows: int) -> int:
        """The positions for which the decoding rows' tables have room, which sets how attention splits their keys."""
        if self._space.layout.device.type != "cuda":
            return self._space.sizes.positions
        if rows > _FEW_ROWS:
            return self._most_positions
        return positions_bucket(PAGE_TOKENS * max(seat.columns for seat in plan.decoding))

    # What happens before a pass.

    def _update_rows(self, plan: Plan) -> None:
        space = self._space
        device = space.layout.device
        if plan.moves:
            sources, targets = upload((row for move in plan.moves for row in move), device).view(-1, 2).T
            self._batch.move(sources, targets)
            space.tables[:, targets] = space.tables[:, sources]
            if self._drafting is not None:
                space.drafter_cache.carried[targets] = space.drafter_cache.carried[sources]
        if self._used_rows > self._scheduler.rows:
            self._batch.clear(self._scheduler.rows, self._used_rows)
        self._used_rows = self._scheduler.rows
        if plan.joined:
            space.tables.index_fill_(1, upload((seat.row for seat in plan.joined), device), -1)
            if not (last := plan.joined[-1]).is_decoding:
                self._batch.clear(last.row, last.row + 1)
        if plan.started:
            started = ([seat.row for seat in plan.started], [seat.request for seat in plan.started])
            self._batch.start(*started)
            if self._drafting is not None:
                self._drafting.drafter.start(space.drafter_cache, *started)

    def _update_pages(self, plan: Plan) -> None:
        space = self._space
        device = space.layout.device
        for window, source, target in plan.copies:
            if window == RECURRENT:
                self._copy_slot(source, target)
        for window in dict.fromkeys(window for window, _, _ in plan.copies if window != RECURRENT):
            pairs = (page for own, *pages in plan.copies if own == window for page in pages)
            sources, targets = upload(pairs, device).view(-1, 2).T
            space.cache.copy_pages(window, sources, targets)
            space.drafter_cache.pages.copy_pages(window, sources, targets)
        if plan.entries:
            _, rows, columns = space.tables.shape
            first_rows = {window: index * rows for index, window in enumerate(space.windows)}
            places = [(first_rows[window] + seat.row) * columns + column for seat, window, column, _ in plan.entries]
            both = upload(places + [page for *_, page in plan.entries], device).view(2, -1)
            space.tables.view(-1).index_copy_(0, both[0], both[1].int())

    def _copy_slot(self, source: int, target: int) -> None:
        self._space.cache.copy_slot(source, target)
        self._space.drafter_cache.pages.copy_slot(source, target)

    def _angles_at(self, rotary_positions: Tensor) -> Tensor:
        return self._space.angles.index_select(1, rotary_positions.clamp(0, self._space.sizes.positions - 1))

    def _second_stream(self, tokens: int) -> SecondStream | None:
        return self._space.replays.second_stream if tokens <= _TWO_STREAM_TOKENS else None

    # A step of the decoding requests. Without a drafter it is a speculative step that has no drafts.

    def _step(self, rows: int, positions: int, count: int, screen: Screen | None) -> None:
        batch = self._batch
        space = self._space
        decoder = self._model.decoder
        drafting = self._drafting
        ids = batch.anchors[:rows]
        steps = Steps(batch.positions[:rows], count + 1, positions // PAGE_TOKENS)
        draft = batch.no_draft(rows)
        if drafting is not None:
            steps = steps._replace(positions=steps.positions.clone())  # the verdict moves the batch's on
        runs = runs_of(space.by_window, steps, None)
        if drafting is not None:
            draft = drafting.propose(space.drafter_cache, batch, rows, count, steps.columns)
            ids = torch.cat((ids[:, None], draft.tokens), 1).flatten()
        angles = self._angles_at(Steps(batch.rotary_positions[:rows], steps.tokens).token_positions())
        tokens = Pass(space.cache, space.by_window, angles, steps, runs=runs, unverified=unverified_tokens(draft))
        tokens.second_stream = self._second_stream(len(ids))
        taps = drafting.drafter.taps if drafting else ()
        logits, tapped = decoder.run(decoder.embed(ids), tokens, taps=taps, screen=screen)
        accepted = batch.take(draft, logits.unflatten(0, (rows, steps.tokens)))
        if drafting is not None and accepted is not None:
            seen = Seen(steps, None, tapped, ids, draft, accepted)
            drafting.observe(space.drafter_cache, batch, rows, seen, steps.columns)

    # A pass over chunks of prompts, after the decoding requests' tokens if those go along.

    def _launch_prompts(self, plan: Plan, rows: int) -> None:
        device = self._space.layout.device
        step_rows = rows if plan.decoding else 0
        tokens = step_rows + sum(chunk.length for chunk in plan.chunks)
        positions = self._positions_for(plan, rows) if step_rows else 0
        has_own_inputs = any(chunk.seat.request.inputs for chunk in plan.chunks)
        if device.type != "cuda" or tokens > GRAPH_TOKENS or has_own_inputs:
            inputs = upload(_packed(plan, rows, step_rows, tokens), device)
            self._run_prompts(inputs, rows, step_rows, positions, plan.chunks)
            return
        tokens = coarse_bucket(tokens, 128) if step_rows else bucket(tokens, 16)
        packed = _packed(plan, rows, step_rows, tokens)
        if len(packed) not in self._space.inputs:
            self._space.inputs[len(packed)] = torch.empty(len(packed), dtype=torch.int64, device=device)
        inputs = self._space.inputs[len(packed)]
        upload_into(inputs, packed)
        key = (*self._family, rows, positions, step_rows, tokens)
        self._replay(key, partial(self._run_prompts, inputs, rows, step_rows, positions, ()))

    def _run_prompts(
        self, inputs: Tensor, rows: int, step_rows: int, positions: int, listed: Sequence[PromptChunk]
    ) -> None:
        batch = self._batch
        decoder = self._model.decoder
        drafting = self._drafting
        last_tokens = inputs[:rows]
        bounds = inputs[rows : 4 * rows].view(3, -1)[:, : len(listed) or rows]
        chunk_tokens = (len(inputs) - 4 * rows) // 3
        chunk_rows, chunk_positions, ids = inputs[4 * rows :].tensor_split((chunk_tokens, 2 * chunk_tokens))
        on_host = [Chunk(seat.row, start, length) for seat, start, length in listed]
        chunks = Chunks(chunk_rows, chunk_positions, on_host, bounds)
        rotary_positions = chunk_positions
        steps = None
        if step_rows:
            is_decoding = (last_tokens >= 0) & (last_tokens < rows)
            steps = Steps(batch.positions[:rows].where(is_decoding, -1), 1, positions // PAGE_TOKENS)
            ids = torch.cat((batch.anchors[:rows], ids))
            rotary_positions = torch.cat((batch.rotary_positions[:rows], chunk_positions))
        runs = runs_of(self._space.by_window, steps, chunks)
        x = decoder.embed(ids[:-1])
        angles = self._angles_at(rotary_positions)
        additions = self._use_own_inputs(listed, x[step_rows:], angles[:, step_rows:], step_rows)
        # Attention takes a table's rows for the number of requests, and the workspace may have many more.
        tables = {window: table[:rows] for window, table in self._space.by_window.items()}
        tokens = Pass(self._space.cache, tables, angles, steps, chunks, runs, second_stream=self._second_stream(len(x)))
        taps = drafting.drafter.taps if drafting else ()
        logits, tapped = decoder.run(x, tokens, last_tokens.clamp(min=0), taps, additions)
        active = last_tokens >= 0
        if drafting is not None and not step_rows:  # a resumed request's chunks end before its anchor, which stays
            active &= chunk_positions[last_tokens.clamp(min=0)] == batch.positions[:rows]
        batch.take(batch.no_draft(rows), logits[:, None], active=active)
        if drafting is not None:
            seen = Seen(steps, chunks, tapped, ids[:-1], last_tokens=last_tokens, following=ids[1:])
            drafting.observe(self._space.drafter_cache, batch, rows, seen)

    def _use_own_inputs(
        self, listed: Sequence[PromptChunk], x: Tensor, angles: Tensor, step_rows: int
    ) -> dict[int, Addition]:
        """Overwrites the chunks' embeddings and angles where their requests bring their own."""
        by_layer: dict[int, list[Addition]] = {}
        first = 0
        for seat, start, length in listed:
            if (inputs := seat.request.inputs) is not None:
                in_prompt = max(0, min(length, seat.request.prompt_length - start))  # the rest is computed again
                prompt = slice(start, start + in_prompt)
                angles[:, first : first + in_prompt] = inputs.angles[:, prompt]
                later = torch.arange(prompt.stop, start + length, device=x.device) + inputs.rotary_offset
                angles[:, first + in_prompt : first + length] = self._angles_at(later)
                if inputs.embeddings is not None:
                    x[first : first + in_prompt] = self._model.decoder.scale_embeddings(inputs.embeddings[prompt])
                for layer, (tokens, values) in inputs.additions.items():
                    own = slice(int((tokens < prompt.start).sum()), int((tokens < prompt.stop).sum()))
                    places = upload((tokens[own] + step_rows + first - start).tolist(), x.device)
                    by_layer.setdefault(layer, []).append(Addition(places, values[own]))
            first += length
        return {layer: Addition(*map(torch.cat, zip(*parts, strict=True))) for layer, parts in by_layer.items()}


def _packed(plan: Plan, rows: int, step_rows: int, tokens: int) -> "array[int]":
    """For each row the token whose logits it takes, or -1. Then the chunks' bounds, with room for one for each row.

    Then the rows, positions and ids of the chunks' tokens, up to `tokens`. One id follows the last chunk's.
    """
    last_tokens = array("q", [-1]) * rows
    for seat in plan.decoding:
        last_tokens[seat.row] = seat.row
    ids = array("q")
    chunk_rows = array("q")
    positions = array("q")
    bounds = array("q", [0]) * (2 * rows) + array("q", [sum(chunk.length for chunk in plan.chunks)]) * rows
    for index, (seat, start, length) in enumerate(plan.chunks):
        ids += seat.request.tokens[start : start + length]
        bounds[index::rows] = array("q", (seat.row, start, len(ids)))
        chunk_rows += array("q", [seat.row]) * length
        positions += _counting(start + length)[start : start + length]
        if seat.is_decoding:
            last_tokens[seat.row] = step_rows + len(ids) - 1
    padding = tokens - step_rows - len(ids)
    zeros = array("q", [0]) * padding
    ids += array("q", [0]) if seat.is_decoding else seat.request.tokens[start + length : start + length + 1]
    return last_tokens + bounds + chunk_rows + zeros + positions + array("q", [-1]) * padding + ids + zeros


_numbers = array("q")


def _counting(end: int) -> "array[int]":
    """At least the numbers below `end`. Slicing these takes a hundredth of the time of making them."""
    global _numbers
    if len(numbers := _numbers) < end:
        numbers = _numbers = array("q", range(2 * end))
    return numbers
