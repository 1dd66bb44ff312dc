"""Runs the scheduler's plans on a decoder."""

from array import array
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from .._decoder.cache import PAGE_TOKENS, RECURRENT
from .._decoder.decoder import Addition, Decoder
from .._decoder.passes import Chunk, Chunks, Pass, Steps, runs_of
from .._decoder.sizes import bucket, coarse_bucket, row_bucket
from .batch import BatchKind
from .drafters import DrafterCache, Proposer
from .loop import Launch
from .request import Request
from .scheduler import Plan, PromptChunk, Scheduler
from .transfer import upload, upload_into
from .workspace import Workspace

GRAPH_TOKENS = 2048  # a pass of fewer takes longer to launch than to run
LEAST_POSITIONS = 512
_FEW_ROWS = 32  # beyond these, keys are split alike at any length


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
    """together: no request emits a token until all prompts have run."""

    def __init__(
        self, model: Model, workspace: Workspace, scheduler: Scheduler, kind: BatchKind, together: bool
    ) -> None:
        self._model = model
        self._space = workspace
        self._scheduler = scheduler
        self._together = together
        self._batch = workspace.batch(kind)
        self._draft_tokens = workspace.layout.draft_tokens
        self._most_positions = positions_bucket(
            max(seat.request.max_length for seat in scheduler.waiting) + self._draft_tokens
        )
        self._used_rows = 0
        self._last_step: Hashable = None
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

    def launch(self, is_idle: bool) -> Launch | None:
        plan = self._scheduler.next_plan(is_idle)
        if plan is None:
            return None
        self._update_rows(plan)
        self._update_pages(plan)
        rows = row_bucket(self._scheduler.rows)
        seats = plan.decoding + plan.started
        if self._together and plan.chunks:
            seats = self._scheduler.seats
            if self._scheduler.waiting or not seats[-1].is_decoding:
                seats = []
        emitting = [(seat.row, seat.request) for seat in seats]
        self._batch.sampler.draw(rows, emitting)
        if plan.chunks:
            self._launch_prompts(plan, rows)
            for source, target in plan.saves:
                self._space.cache.copy_slot(source, target)
            return Launch(self._batch, rows, 1, emitting)
        positions = self._positions_for(plan, rows)
        tokens = self._draft_tokens + 1
        self._last_step = (self._batch.kind, rows, positions)
        self._replay(self._last_step, partial(self._step, rows, positions), rows * tokens)
        return Launch(self._batch, rows, tokens, emitting)

    def _replay(self, key: Hashable, work: partial[None], tokens: int | None = None) -> None:
        family = self._batch.kind
        self._space.replays.run(key, work, lambda: not self._model.calls_modules, tokens, family=family)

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
        if self._used_rows > self._scheduler.rows:
            self._batch.clear(self._scheduler.rows, self._used_rows)
        self._used_rows = self._scheduler.rows
        if plan.joined:
            space.tables.index_fill_(1, upload((seat.row for seat in plan.joined), device), -1)
            if not (last := plan.joined[-1]).is_decoding:
                self._batch.clear(last.row, last.row + 1)
        if plan.started:
            self._batch.start([seat.row for seat in plan.started], [seat.request for seat in plan.started])

    def _update_pages(self, plan: Plan) -> None:
        space = self._space
        device = space.layout.device
        for window, source, target in plan.copies:
            if window == RECURRENT:
                space.cache.copy_slot(source, target)
        for window in dict.fromkeys(window for window, _, _ in plan.copies if window != RECURRENT):
            pairs = (page for own, *pages in plan.copies if own == window for page in pages)
            sources, targets = upload(pairs, device).view(-1, 2).T
            space.cache.copy_pages(window, sources, targets)
            space.drafter_cache.copy_pages(window, sources, targets)
        if plan.entries:
            _, rows, columns = space.tables.shape
            first_rows = {window: index * rows for index, window in enumerate(space.windows)}
            places = [(first_rows[window] + seat.row) * columns + column for seat, window, column, _ in plan.entries]
            both = upload(places + [page for *_, page in plan.entries], device).view(2, -1)
            space.tables.view(-1).index_copy_(0, both[0], both[1].int())

    def _angles_at(self, rotary_positions: Tensor) -> Tensor:
        return self._space.angles.index_select(1, rotary_positions.clamp(0, self._space.sizes.positions - 1))

    # A step of the decoding requests. Without a drafter it is a speculative step that has no drafts.

    def _step(self, rows: int, positions: int) -> None:
        batch = self._batch
        decoder = self._model.decoder
        drafter = self._model.drafter
        drafter_cache = DrafterCache(self._space.drafter_cache, self._space.by_window, positions // PAGE_TOKENS)
        ids = batch.anchors[:rows]
        steps = Steps(batch.positions[:rows], self._draft_tokens + 1, positions // PAGE_TOKENS)
        runs = runs_of(self._space.by_window, steps, None)
        draft = batch.no_draft(rows)
        if drafter is not None:
            draft = drafter.propose(drafter_cache, ids, steps.positions, batch.sampler.for_drafter(rows))
            ids = torch.cat((ids[:, None], draft.tokens), 1).flatten()
        angles = self._angles_at(Steps(batch.rotary_positions[:rows], steps.tokens).token_positions())
        tokens = Pass(self._space.cache, self._space.by_window, angles, steps, runs=runs)
        logits, tapped = decoder.run(decoder.embed(ids), tokens, taps=drafter.taps if drafter else ())
        if drafter is not None and tapped is not None:
            drafter.append(drafter_cache, tapped, steps.as_chunks())
        batch.take(draft, logits.unflatten(0, (rows, steps.tokens)))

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
        key = (self._batch.kind, rows, positions, step_rows, tokens)
        self._replay(key, partial(self._run_prompts, inputs, rows, step_rows, positions, ()))

    def _run_prompts(
        self, inputs: Tensor, rows: int, step_rows: int, positions: int, listed: Sequence[PromptChunk]
    ) -> None:
        batch = self._batch
        decoder = self._model.decoder
        drafter = self._model.drafter
        last_tokens = inputs[:rows]
        bounds = inputs[rows : 4 * rows].view(3, -1)[:, : len(listed) or rows]
        ids, chunk_rows, chunk_positions = inputs[4 * rows :].view(3, -1)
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
        x = decoder.embed(ids)
        angles = self._angles_at(rotary_positions)
        additions = self._use_own_inputs(listed, x[step_rows:], angles[:, step_rows:], step_rows)
        tokens = Pass(self._space.cache, self._space.by_window, angles, steps, chunks, runs)
        logits, tapped = decoder.run(x, tokens, last_tokens.clamp(min=0), drafter.taps if drafter else (), additions)
        if drafter is not None and tapped is not None:
            drafter.append(DrafterCache(self._space.drafter_cache, self._space.by_window), tapped, chunks)
        batch.take(batch.no_draft(rows), logits[:, None], active=last_tokens >= 0)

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

    Then the ids, rows and positions of the chunks' tokens, up to `tokens`.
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
    return last_tokens + bounds + ids + zeros + chunk_rows + zeros + positions + array("q", [-1]) * padding


_numbers = array("q")


def _counting(end: int) -> "array[int]":
    """At least the numbers below `end`. Slicing these takes a hundredth of the time of making them."""
    global _numbers
    if len(numbers := _numbers) < end:
        numbers = _numbers = array("q", range(2 * end))
    return numbers
