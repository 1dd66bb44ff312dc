"""How many pages a call gets."""

import heapq
import os
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from .._decoder.cache import PAGE_TOKENS, RECURRENT, Window
from .._weights.formats import ceil_div
from .scheduler import Limits, Seat

_TURN_MARGIN = 16  # a chat template may write so many of a prompt's last tokens otherwise in the next turn
_MAX_SAVED_SLOTS = 4  # of one call's prefixes. Requests that share one mostly follow each other
_SCRATCH_BYTES = 4 << 30  # for the activations of a long prompt


class CacheTooSmall(ValueError):
    """Raised before any work."""


def free_memory(device: torch.device, held: int) -> int:
    """What a cache can take by default. held: the bytes of those that it would replace."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free, total = torch.cuda.mem_get_info(device)
    reserved = torch.cuda.memory_reserved(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    unused = min(free + reserved, allowed) - torch.cuda.memory_allocated(device) + held
    return unused - min(_SCRATCH_BYTES, unused // 3)


def nbytes_of(counts: Mapping[Window, int], page_bytes: Mapping[Window, int]) -> int:
    return sum(count * page_bytes[window] for window, count in counts.items())


def set_stops(seats: Sequence[Seat], limits: Limits) -> None:
    """For recurrent layers: after the last page that a request shares with others, and before a turn's end."""
    if not limits.shares_pages:
        return
    names = [[*map(seat.names.of_page, range((seat.request.prompt_length - 1) // PAGE_TOKENS))] for seat in seats]
    sharers = Counter(name for own in names for name in own)
    for seat, own in zip(seats, names, strict=True):
        counts = [*map(sharers.__getitem__, own), 1]
        columns = {column + 1 for column in range(len(own)) if counts[column] > counts[column + 1]}
        if limits.keeps_pages:
            columns.add((seat.request.prompt_length - _TURN_MARGIN) // PAGE_TOKENS)
        seat.stops = sorted(column * PAGE_TOKENS for column in columns if column > 0)


def _wanted_slots(seats: Sequence[Seat], limits: Limits) -> int:
    saved = len({seat.names.of_prefix(stop) for seat in seats for stop in seat.stops})
    running = min(limits.rows, len(seats))
    return running + (saved + running if limits.keeps_pages else min(saved, _MAX_SAVED_SLOTS))


def wanted_pages(seats: Sequence[Seat], windows: Sequence[Window], limits: Limits) -> dict[Window, int]:
    """So many that no request waits for a page."""
    lengths = [limits.length_of(seat.request) for seat in seats]
    longest = heapq.nlargest(limits.rows, lengths)
    whole = sum(limits.pages_of(length, None) for length in longest)
    counts = {}
    for window in windows:
        decoding = sum(limits.pages_of(length, window) for length in longest)
        counts[window] = min(whole, decoding + limits.pass_tokens // PAGE_TOKENS)
    if RECURRENT in counts:
        counts[RECURRENT] = _wanted_slots(seats, limits)
    if list(counts) == [None] and limits.shares_pages:  # other layers may have forgotten what a request could share
        shared = [(seat.request.prompt_length - 1) // PAGE_TOKENS for seat in seats]
        distinct = {
            seat.names.of_page(column) for seat, count in zip(seats, shared, strict=True) for column in range(count)
        }
        own = (ceil_div(length, PAGE_TOKENS) - count for length, count in zip(lengths, shared, strict=True))
        counts[None] = min(whole, len(distinct) + sum(heapq.nlargest(limits.rows, own)))
    return counts


def fitted_pages(
    wanted: Mapping[Window, int],
    seats: Sequence[Seat],
    page_bytes: Mapping[Window, int],
    limits: Limits,
    budget: int,
    together: bool,
) -> dict[Window, int]:
    """Each window's pages within the budget. together: no request may wait, or be computed again."""
    longest = max((seat.request for seat in seats), key=limits.length_of)
    least = {window: limits.pages_of(limits.length_of(longest), window) for window in wanted}
    subject = f"request {longest.index}, of {longest.prompt_length} + {longest.max_new_tokens} tokens,"
    if together:
        subject = f"the {len(seats)} requests, which a shared logits_processor needs at once,"
        for window in wanted:
            decoding = sum(limits.pages_of(limits.length_of(seat.request), window) for seat in seats)
            least[window] = min(wanted[window], decoding)
    least_bytes = nbytes_of(least, page_bytes)
    if least_bytes > budget:
        raise CacheTooSmall(f"cache_memory: must hold {subject} in {least_bytes:,} bytes, got {max(0, budget):,}")
    extra_bytes = nbytes_of(wanted, page_bytes) - least_bytes
    if extra_bytes <= budget - least_bytes:
        return dict(wanted)
    return {w: least[w] + (wanted[w] - least[w]) * (budget - least_bytes) // extra_bytes for w in wanted}
