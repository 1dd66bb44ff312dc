"""Decides what each pass runs, and which pages each request holds.

Running requests fill the first rows of the batch. A waiting one joins as soon as there is a row and pages for its
prompt. Pages for new tokens are taken as they are needed; if there are none, the request that joined last gives its
pages up and waits to be computed again. Nothing here depends on a clock, so the same call is always scheduled alike.

A recurrent state cannot be cut back to a prefix. So a prompt stops where another may part from it, and a copy of its
slot is kept there under that prefix's name.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from .._decoder.cache import PAGE_TOKENS, RECURRENT, Window
from .._decoder.sizes import row_bucket
from .._weights.formats import ceil_div
from .pages import PagePool
from .prefixes import PageNames
from .request import Request

_PREFIX_TOKENS = 512  # at the end of a kept text, each of which can be found by itself


class Limits(NamedTuple):
    rows: int
    reach: int  # the positions past its anchor that a step writes: 0 without a drafter
    pass_tokens: int  # the most in a pass of prompts alone
    mixed_tokens: int  # the most in a pass that has steps and prompts; 0 puts prompts first
    shares_pages: bool
    keeps_pages: bool  # for a later call
    has_fixed_drafts: bool = False

    def resumes_with_a_step(self, request: Request) -> bool:
        """Whether it is computed again only up to its anchor. A token without drafts would shift its random numbers."""
        return self.has_fixed_drafts and request.new_count > 0

    def prompt_end(self, request: Request) -> int:
        """The tokens that run in chunks when it joins."""
        return len(request.tokens) - self.resumes_with_a_step(request)

    def length_of(self, request: Request) -> int:
        """The most positions that it writes: all but its last token, and drafts past that."""
        return request.max_length - 1 + self.reach

    def pages_of(self, length: int, window: Window) -> int:
        """The most that a decoding request holds. The host is a step behind the device."""
        if window == RECURRENT:
            return 1
        whole = ceil_div(length, PAGE_TOKENS)
        if window is None:
            return whole
        return min(whole, ceil_div(window + 2 * (self.reach + 1), PAGE_TOKENS) + 1)


class Seat:
    """A request's place in the scheduler."""

    def __init__(self, request: Request, windows: Sequence[Window]) -> None:
        self.request = request
        self.names = PageNames(request)
        self._windows = [window for window in windows if window != RECURRENT]
        self.stops: Sequence[int] = ()  # the positions at which its recurrent state is worth a copy, in order
        self.has_run = False
        self.leave()

    def leave(self) -> None:
        self.row = -1
        self.slot = -1
        self.computed = 0  # of its known tokens, until it decodes
        self.is_decoding = False
        self.named = 0  # columns
        self.columns = 0  # the end of those that have pages
        self.pages: dict[Window, deque[int]] = {window: deque() for window in self._windows}  # up to that end


class PromptChunk(NamedTuple):
    seat: Seat
    start: int
    length: int


@dataclass
class Plan:
    """One pass, and what must happen on the device before it, in this order."""

    moves: list[tuple[int, int]] = field(default_factory=list)  # from a row to a row
    joined: list[Seat] = field(default_factory=list)
    copies: list[tuple[Window, int, int]] = field(default_factory=list)  # from a page to a page
    entries: list[tuple[Seat, Window, int, int]] = field(default_factory=list)  # a column of its table, and the page
    decoding: list[Seat] = field(default_factory=list)
    chunks: list[PromptChunk] = field(default_factory=list)
    started: list[Seat] = field(default_factory=list)  # whose prompts end in this pass
    resumed: list[Seat] = field(default_factory=list)  # those of them that get no token from it
    saves: list[tuple[int, int]] = field(default_factory=list)  # after the pass, from a slot to a slot


class Scheduler:
    def __init__(self, seats: Sequence[Seat], pools: Mapping[Window, PagePool], limits: Limits) -> None:
        self._pools = {window: pool for window, pool in pools.items() if window != RECURRENT}
        self._slots = pools.get(RECURRENT)
        self._limits = limits
        # The longest answers start first, so that none is left to run alone at the end.
        self.waiting = deque(sorted(seats, key=lambda seat: -seat.request.max_new_tokens))
        self._running: dict[Request, Seat] = {}  # in the order in which they joined
        self._rows: list[Seat | None] = []
        self._plan = Plan()

    @property
    def has_requests(self) -> bool:
        return bool(self._running or self.waiting)

    @property
    def seats(self) -> list[Seat]:
        return list(self._running.values())

    @property
    def rows(self) -> int:
        return len(self._rows)

    def next_plan(self, is_idle: bool) -> Plan | None:
        """None if results that are in flight must come first. is_idle: there are none."""
        for seat in self._running.values():
            self._release_behind_window(seat)
        may_join = True
        while not all(self._extend_for_step(seat) for seat in self._wanting_steps()):
            if not is_idle:
                return None
            self._preempt(next(reversed(self._running.values())))
            may_join = False
        plan = self._plan
        plan.decoding = self._wanting_steps()
        limits = self._limits
        beside = limits.mixed_tokens - row_bucket(len(self._rows)) if plan.decoding else 0
        if beside <= 0 or self._backlog_exceeds(4 * limits.mixed_tokens):
            self._add_chunks(limits.pass_tokens, may_join)
        else:
            self._add_chunks(beside, may_join)
        if sum(chunk.length for chunk in plan.chunks) > max(0, beside):
            plan.decoding = []
        if not (plan.decoding or plan.chunks):
            return None
        self._close_gaps()
        plan.entries = [entry for entry in plan.entries if entry[0].row >= 0]
        self._plan = Plan()
        return plan

    def retire(self, request: Request) -> None:
        if request in self._running:
            self._vacate(self._running[request])
        else:
            self.waiting = deque(seat for seat in self.waiting if seat.request is not request)

    def stop_sharing(self) -> None:
        """For keys that are no longer what the model would compute."""
        self._limits = self._limits._replace(shares_pages=False, keeps_pages=False)
        for pool in filter(None, (*self._pools.values(), self._slots)):
            pool.forget_names()

    def _wanting_steps(self) -> list[Seat]:
        return [seat for seat in self._running.values() if seat.is_decoding and seat.request.wants_step]

    # Rows.

    def _free_seats(self) -> int:
        rows = self._limits.rows - len(self._running)
        return rows if self._slots is None else min(rows, self._slots.available)

    def _close_gaps(self) -> None:
        for row in range(len(self._running)):
            while self._rows[row] is None:
                if (last := self._rows.pop()) is not None:
                    self._plan.moves.append((last.row, row))
                    self._rows[row] = last
                    last.row = row
        del self._rows[len(self._running) :]

    def _vacate(self, seat: Seat) -> None:
        known = len(seat.request.tokens) - 1 if seat.is_decoding else seat.computed
        self._name_pages(seat, known)
        if self._limits.keeps_pages:
            self._name_prefixes(seat, known)
        for window, pages in seat.pages.items():
            for page in reversed(pages):  # so that a text's start is forgotten last
                self._pools[window].release(page)
        if self._slots is not None:
            # The device may be a step further, and with drafts that step can have folded tokens past the end.
            if self._limits.keeps_pages and known and not (seat.is_decoding and self._limits.reach):
                self._slots.name(seat.slot, seat.names.of_prefix(known))
            self._slots.release(seat.slot)
        self._rows[seat.row] = None
        del self._running[seat.request]
        seat.leave()

    def _preempt(self, seat: Seat) -> None:
        self._vacate(seat)
        self.waiting.appendleft(seat)

    # Pages.

    def _extend(self, seat: Seat, length: int) -> int:
        """Takes pages for the first `length` positions, as far as there are any. Returns how many have one."""
        wanted = ceil_div(length, PAGE_TOKENS) - seat.columns
        if wanted > 0:
            count = min(wanted, *(pool.available for pool in self._pools.values()))
            for window, pool in self._pools.items():
                for column in range(seat.columns, seat.columns + count):
                    self._assign(seat, window, column, pool.allocate())
            seat.columns += count
        return min(length, seat.columns * PAGE_TOKENS)

    def _assign(self, seat: Seat, window: Window, column: int, page: int) -> None:
        seat.pages[window].append(page)
        self._plan.entries.append((seat, window, column, page))

    def _extend_for_step(self, seat: Seat) -> bool:
        request = seat.request
        furthest = len(request.tokens) - 1 + (request.in_flight + 1) * (self._limits.reach + 1)
        length = min(furthest, self._limits.length_of(request))
        return self._extend(seat, length) == length

    def _release_behind_window(self, seat: Seat) -> None:
        position = len(seat.request.tokens) - 1 if seat.is_decoding else seat.computed
        for window, pages in seat.pages.items():
            while window is not None and seat.columns - len(pages) < _first_column(position, window):
                self._name_pages(seat, position)
                self._pools[window].release(pages.popleft())

    def _name_pages(self, seat: Seat, length: int) -> None:
        """Lets other requests find the whole pages among the first `length` positions."""
        if not self._limits.shares_pages:
            return
        for column in range(seat.named, length // PAGE_TOKENS):
            self._name(seat, column, seat.names.of_page(column))
            seat.named = column + 1

    def _name_prefixes(self, seat: Seat, length: int) -> None:
        """A conversation's next turn may part from the last anywhere, and most likely near its end."""
        for end in range(max(1, length - _PREFIX_TOKENS), length + 1):
            self._name(seat, (end - 1) // PAGE_TOKENS, seat.names.of_prefix(end))

    def _name(self, seat: Seat, column: int, name: bytes) -> None:
        for window, pages in seat.pages.items():
            if (index := column - seat.columns + len(pages)) >= 0:
                self._pools[window].name(pages[index], name)

    # Prompts.

    def _backlog_exceeds(self, tokens: int) -> bool:
        """Whether more prompt tokens than these could run now."""
        tokens -= sum(len(each.request.tokens) - each.computed for each in self.seats[-1:] if not each.is_decoding)
        pages = min(pool.available for pool in self._pools.values())
        for seat in islice(self.waiting, self._free_seats()):
            pages -= ceil_div(len(seat.request.tokens), PAGE_TOKENS)
            if pages < 0 or tokens < 0:
                break
            tokens -= len(seat.request.tokens)
        return tokens < 0

    def _add_chunks(self, tokens: int, may_join: bool) -> None:
        """Prompts go in the order of their joining, so only the last to join can be unfinished."""
        seat = next((each for each in self.seats[-1:] if not each.is_decoding), None)
        spare = None
        is_large = tokens == self._limits.pass_tokens
        while tokens > 0:
            if seat is None:
                if not (may_join and self.waiting and self._free_seats()):
                    return
                if spare is None:
                    spare = {
                        window: sum(self._will_grow(each, window) for each in self.seats) for window in self._pools
                    }
                if (seat := self._join(spare, tokens if is_large and self._plan.chunks else None)) is None:
                    return
            whole = self._limits.prompt_end(seat.request)
            stop = self._next_stop(seat)
            end = self._extend(seat, min(stop or whole, seat.computed + tokens))
            if end > seat.computed:
                self._plan.chunks.append(PromptChunk(seat, seat.computed, end - seat.computed))
                tokens -= end - seat.computed
                seat.computed = end
                self._name_pages(seat, end)  # a pass stores all its keys before it attends, so they can be shared now
                if end == stop:
                    self._save_slot(seat)
            if end < whole:
                return
            seat.is_decoding = True
            self._plan.started.append(seat)
            if self._limits.resumes_with_a_step(seat.request):
                self._plan.resumed.append(seat)
            seat = None

    def _next_stop(self, seat: Seat) -> int | None:
        if self._slots is None or not self._limits.shares_pages or not self._slots.available:
            return None
        ahead = (stop for stop in seat.stops if stop > seat.computed)
        return next((stop for stop in ahead if self._slots.find(seat.names.of_prefix(stop)) is None), None)

    def _save_slot(self, seat: Seat) -> None:
        assert self._slots is not None
        copy = self._slots.allocate()
        self._plan.saves.append((seat.slot, copy))
        self._slots.name(copy, seat.names.of_prefix(seat.computed))
        self._slots.release(copy)

    def _take_slot(self, seat: Seat, length: int) -> None:
        """It copies the slot that holds its first `length` tokens, or takes that over if there is no other."""
        assert self._slots is not None
        source = self._slots.find(seat.names.of_prefix(length)) if length else None
        if source is not None:
            self._slots.share(source)
            self._slots.release(source)  # which makes it the last to be forgotten
        seat.slot = self._slots.allocate()
        self._plan.entries.append((seat, RECURRENT, 0, seat.slot))
        if source is not None:
            self._plan.copies.append((RECURRENT, source, seat.slot))

    def _will_grow(self, seat: Seat, window: Window) -> bool:
        return len(seat.pages[window]) < self._limits.pages_of(self._limits.length_of(seat.request), window)

    def _join(self, spare: Mapping[Window, int], room: int | None) -> Seat | None:
        """Seats the first waiting request, if its prompt leaves the `spare` pages to those that run.

        room: the tokens left in a large pass. A prompt that needs more is faster in one piece, in the next.
        """
        seat = self.waiting[0]
        length = len(seat.request.tokens)
        known, found = self._known_prefix(seat)
        if room is not None and room < length - known:
            return None
        if self._limits.resumes_with_a_step(seat.request):  # without pages for that step it would gain nothing
            length += self._limits.reach
        for window, pool in self._pools.items():
            shared = found[window][: len(found[window]) - bool(known % PAGE_TOKENS)]
            needed = self._limits.pages_of(length, window) - sum(not pool.is_idle(page) for page in shared)
            if self._running and pool.available < max(needed, 1 + sum(map(pool.is_idle, shared))) + spare[window]:
                return None
        self.waiting.popleft()
        self._running[seat.request] = seat
        if len(self._running) > len(self._rows):
            self._rows.append(None)
            seat.row = len(self._rows) - 1
        else:
            seat.row = self._rows.index(None)
        self._rows[seat.row] = seat
        self._plan.joined.append(seat)
        self._take_prefix(seat, known, found)
        return seat

    def _known_prefix(self, seat: Seat) -> tuple[int, dict[Window, list[int]]]:
        """The longest start of its text that the pools hold, and those pages. The last token runs for its logits."""
        most = self._limits.prompt_end(seat.request) - 1 if self._limits.shares_pages else 0
        whole = 0
        full = self._pools.get(None)
        while whole < most // PAGE_TOKENS and (full is None or full.find(seat.names.of_page(whole)) is not None):
            whole += 1
        start = whole * PAGE_TOKENS
        within = range(min(most, start + PAGE_TOKENS - 1), start, -1) if self._limits.keeps_pages else ()
        for length in (*within, *range(start, 0, -PAGE_TOKENS)):
            if (found := self._find(seat, length)) is not None:
                return length, found
        return 0, {window: [] for window in self._pools}

    def _find(self, seat: Seat, length: int) -> dict[Window, list[int]] | None:
        if self._slots is not None and self._slots.find(seat.names.of_prefix(length)) is None:
            return None
        last = (length - 1) // PAGE_TOKENS
        found: dict[Window, list[int]] = {}
        for window, pool in self._pools.items():
            found[window] = []
            for column in range(last, _first_column(length, window) - 1, -1):
                page = pool.find(seat.names.of_prefix(length) if column == last else seat.names.of_page(column))
                if page is None:
                    return None
                found[window].append(page)
            found[window].reverse()
        return found

    def _take_prefix(self, seat: Seat, length: int, found: Mapping[Window, list[int]]) -> None:
        """Shares the whole pages, and copies one that the request will go on writing."""
        seat.computed = length
        seat.columns = ceil_div(length, PAGE_TOKENS)
        seat.named = length // PAGE_TOKENS
        for window, pages in found.items():
            pool = self._pools[window]
            for column, page in enumerate(pages, seat.columns - len(pages)):
                if column < seat.named:
                    pool.share(page)
                    self._assign(seat, window, column, page)
                else:
                    self._assign(seat, window, column, copy := pool.allocate())
                    self._plan.copies.append((window, page, copy))
        if self._slots is not None:
            self._take_slot(seat, length)
        if not seat.has_run:
            seat.request.reused_tokens = length
            seat.has_run = True


def _first_column(position: int, window: Window) -> int:
    """Of the keys that a token at this position sees."""
    return 0 if window is None else max(0, position - window + 1) // PAGE_TOKENS
