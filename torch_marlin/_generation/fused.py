"""Runs a job on our own decoder and scheduler."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._decoder.cache import FP8, RECURRENT, KeyShape, LatentShape, Window
from .._decoder.decoder import Decoder
from .._decoder.sizes import bucket, power_of_two, row_bucket
from .._engine import loop
from .._engine.drafters import DrafterLayout, Proposer
from .._engine.drafters.policy import DraftPolicy
from .._engine.pages import PagePool
from .._engine.prefixes import any_start_alike
from .._engine.request import PromptInputs
from .._engine.runner import PagedRunner, positions_bucket
from .._engine.scheduler import Limits, Scheduler, Seat
from .._engine.screening import KeptSketch, Screening
from .._engine.sizing import CacheTooSmall, fitted_pages, free_memory, nbytes_of, set_stops, wanted_pages
from .._engine.workspace import Buffers, Layout, Sizes, Workspace
from .._hf.drafter import describe_drafter
from .._hf.drafter.pairing import DrafterStore, Pairing
from .._hf.families import describe
from .._hf.families.parts import Parts
from .._hf.fingerprint import Fingerprint, checksum_of
from .._hf.own_code.attention import has_foreign_attention
from .._hf.rotation import Rotation
from .._hf.trial import Fused, try_fusing
from .._hf.vocabulary import table_like
from .._runtime import driver
from .._runtime.target import target_of
from ..meta.attention import MAX_HEAD_WIDTH, MAX_NEW_TOKENS
from ..nn import Experts
from .job import Job, Outcome
from .kept import ModelCache
from .kernels import fused_kernels
from .watch import Watch

_PASS_ELEMENTS = 1 << 27  # in a pass's widest activation
_CPU_PASS_TOKENS = 2048
_MIXED_TOKENS = 1024  # up to here a step is bound by reading the experts, so prompts ride along for little
_LOGITS_ELEMENTS = 1 << 26  # of a step, by default
_MAX_DEFAULT_ROWS = 1024
_LEAST_PAGES = 128  # so that short calls all fit one workspace
_SMALL_BYTES = 1 << 30
_GIVEN_UP = "the drafter cost more than it gave, and was let go"


def fusing(model: Any, drafter: Any, kept: ModelCache, prints: list[Fingerprint]) -> Fused | str:
    """What the trial has found, or why this call cannot be fused."""
    if hooked := next((each.hooked for each in prints if each.hooked), None):
        return f"a {hooked} has a hook"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if has_foreign_attention(model):
        return "its attention function is not transformers' own"
    if getattr(drafter, "slots", 0) >= MAX_NEW_TOKENS:
        return f"the drafter has more than {MAX_NEW_TOKENS - 1} slots"
    if kept.fused is None:
        kept.fused = try_fusing(model, model.device.type == "cuda")
    return kept.fused


def _nothing() -> None:
    pass


class Described:
    """A model as the engine asks for it, for one call. confirm: as in `run_fused`."""

    def __init__(
        self,
        job: Job,
        fused: Fused,
        kept: ModelCache,
        prints: list[Fingerprint],
        confirm: Callable[[], None] = _nothing,
    ) -> None:
        self._confirm = confirm
        self._model = job.model
        self._fused = fused
        self._longest = max(request.max_length for request in job.requests)
        self.store: DrafterStore | None = None
        self.drafter: Proposer | None = None
        if job.drafter is not None:
            self.store = kept.store_for(job.drafter, prints)
            self.pairing = Pairing(job.model, fused, self.store, job.draft_tokens)
            self.drafter = describe_drafter(job.drafter, self.pairing)
        self.rotation = Rotation(job.model, fused.rotations)
        self.has_constant_angles = self.rotation.fixed_length is None
        self.buffers = Buffers()
        table = table_like(job.model)
        draft_tokens = self.drafter.draft_tokens if self.drafter else 0
        self.layout = Layout(
            states=fused.states_for(draft_tokens + 1),
            drafter=self.drafter.layout if self.drafter else DrafterLayout(),
            draft_tokens=draft_tokens,
            angles=fused.angles,
            dtype=table.dtype,
            cache_dtype=FP8 if job.fp8_cache else table.dtype,
            device=table.device,
        )

    @cached_property
    def _parts(self) -> Parts:
        fused = self._fused
        return Parts(self.layout.dtype, fused.called_layers, self.buffers.handing_out(), fused.rotations, self._confirm)

    @cached_property
    def decoder(self) -> Decoder:
        return describe(self._model, self._parts, lazily=True)

    def _all_parts(self) -> Parts:
        self._confirm()
        list(self.decoder.layers)
        return self._parts

    @property
    def calls_modules(self) -> bool:
        return self._all_parts().calls_modules or (self.drafter is not None and self.pairing.calls_modules)

    def touches_only_tensors_of(self, found: Fingerprint) -> bool:
        """Whether its passes are graphs that reach nothing of the model but its parameters and buffers."""
        if self.layout.device.type != "cuda" or self.calls_modules:
            return False
        return not any(type(module) is Experts and module._cache() for module in found.modules)

    def prepare(self) -> None:
        for preparation in self._all_parts().preparations:
            preparation()

    def fill_angles(self, table: Tensor) -> None:
        self._confirm()
        self.rotation.fill(table, min(self._longest, table.shape[1]))

    def load_kernels(self) -> None:
        self._confirm()
        layout = self.layout
        if layout.device.type == "cuda":
            target = target_of(layout.device.index)
            specs = fused_kernels(
                self.decoder, self.drafter, layout.angles, layout.dtype, target, layout.cache_dtype == FP8
            )
            driver.load(specs, layout.device.index)


def _give_long_prompts_their_angles(job: Job, rotation: Rotation) -> None:
    if rotation.fixed_length is None:
        return
    by_length: dict[int, PromptInputs] = {}
    for request in job.unfinished:
        length = request.prompt_length
        if length > rotation.fixed_length:
            if length not in by_length:
                by_length[length] = PromptInputs(str(length).encode(), rotation.of_prompt(length))
            request.inputs = by_length[length]


def _limits(job: Job, model: Described, widest: int) -> Limits:
    layout = model.layout
    if model.drafter is not None:
        widest = max(widest, len(model.drafter.taps) * table_like(job.model).shape[1])
    fixed_drafts = 0 if model.drafter is None else job.draft_tokens or 0
    rows = job.rows(min(_MAX_DEFAULT_ROWS, max(8, _LOGITS_ELEMENTS // (job.valid_vocab * (fixed_drafts + 1)))))
    puts_prompts_first = fixed_drafts > 0 or (job.processing is not None and job.processing.needs_all_requests)
    fixed = model.rotation.fixed_length
    stretches = fixed is not None and any(request.max_length - 1 > fixed for request in job.requests)
    return Limits(
        rows=rows,
        reach=layout.reach,
        pass_tokens=max(1, _PASS_ELEMENTS // widest) if layout.device.type == "cuda" else _CPU_PASS_TOKENS,
        mixed_tokens=0 if puts_prompts_first else _MIXED_TOKENS,
        shares_pages=job.reuses_cache or any_start_alike(job.requests),
        keeps_pages=job.reuses_cache and not stretches,
        has_fixed_drafts=fixed_drafts > 0,
    )


def _policy(job: Job, model: Described) -> DraftPolicy | None:
    if model.drafter is None or job.draft_tokens is not None:
        return None
    weights = model.pairing.model_weights()
    most_tokens = _LOGITS_ELEMENTS // job.valid_vocab
    return DraftPolicy(model.drafter, weights, model.pairing.machine, model.layout.token_bytes, most_tokens)


def _workspace(
    job: Job, model: Described, kept: ModelCache, seats: list[Seat], limits: Limits
) -> tuple[Workspace, dict[Window, int]]:
    """Takes the kept one if it serves, and returns the pages that this call may use. They depend on no earlier call."""
    layout = model.layout
    page_bytes = layout.page_bytes()
    if RECURRENT in page_bytes:
        set_stops(seats, limits)
    wanted = wanted_pages(seats, list(page_bytes), limits)
    old = kept.workspace[0] if kept.workspace and kept.workspace[1] is model.store else None
    if old is not None and old.layout != layout:
        old = None
    budget = job.cache_memory
    if budget is None and old is not None and old.sizes.covers(Sizes(0, 0, wanted)):
        budget = old.cache_bytes
    counts_sketch = budget is None  # its memory is then part of the budget
    if budget is None:
        budget = free_memory(layout.device, kept.nbytes + kept.head_sketch.nbytes)
    together = job.processing is not None and job.processing.needs_all_requests
    pages = fitted_pages(wanted, seats, page_bytes, limits, budget, together)
    positions = positions_bucket(max(seat.request.max_length for seat in seats) + layout.reach)
    needed = Sizes(power_of_two(row_bucket(limits.rows)), positions, pages)
    most_bytes = min(budget, max(_SMALL_BYTES, 4 * nbytes_of(pages, page_bytes)))
    kept.free()  # one that an error interrupts is not kept
    if (
        old is not None
        and old.sizes.covers(needed)
        and (old.cache_bytes <= most_bytes or old.kept_pools)
        and old.cache_bytes <= budget
    ):
        model.buffers = old.buffers
        return old, pages
    if old is not None and old.nbytes <= _SMALL_BYTES:  # so that calls of two kinds do not make it anew in turns
        needed = Sizes(max(needed.rows, old.sizes.rows), max(positions, old.sizes.positions), pages)
    del old
    growth = 2 if job.reuses_cache else 1  # for the turns to come
    roomy = {window: bucket(growth * count, 1) for window, count in pages.items()}
    least = {window: _LEAST_PAGES for window in pages if window != RECURRENT}
    if job.cache_memory is not None or 4 * nbytes_of(least, page_bytes) <= budget:  # on a full card, passes need it
        roomy |= {window: max(count, roomy[window]) for window, count in least.items()}
    if RECURRENT in pages:
        roomy[RECURRENT] = bucket(pages[RECURRENT] + growth - 1, 1)
    if nbytes_of(roomy, page_bytes) <= budget:
        needed = needed._replace(pages=roomy)
    if job.reuses_cache:
        needed = needed._replace(positions=max(needed.positions, positions_bucket(2 * positions)))
    if counts_sketch and nbytes_of(needed.pages, page_bytes) + kept.head_sketch.nbytes > budget:
        kept.head_sketch = KeptSketch()  # the requests come first
    space = Workspace(layout, needed)
    model.buffers = space.buffers
    model.load_kernels()
    return space, pages


def _check_fp8_cache(layout: Layout) -> None:
    if any(isinstance(state, LatentShape) for state in layout.states):
        raise ValueError("cache_dtype: must be None for a model with latent attention, got 'fp8'")
    if any(isinstance(state, KeyShape) and state.is_biased for state in layout.states):
        raise ValueError("cache_dtype: must be None for a model whose scores have a bias by distance, got 'fp8'")
    width = max(state.width for state in layout.states if isinstance(state, KeyShape))
    if width > MAX_HEAD_WIDTH:
        raise ValueError(f"cache_dtype: 'fp8' takes heads of up to {MAX_HEAD_WIDTH} columns, got a model with {width}")
    if layout.device.type == "cuda":
        target_of(layout.device.index).require_fp8("cache_dtype")


def run_fused(
    job: Job, fused: Fused, kept: ModelCache, prints: list[Fingerprint], confirm: Callable[[], None] = _nothing
) -> Outcome:
    """confirm: raises if `fused` is out of date. It is called before foreign code runs or a token is read."""
    model = Described(job, fused, kept, prints, confirm)
    if job.fp8_cache:
        _check_fp8_cache(model.layout)
    _give_long_prompts_their_angles(job, model.rotation)
    windows = list(model.layout.page_bytes())
    seats = [Seat(request, windows) for request in job.unfinished]
    try:
        limits = _limits(job, model, fused.widest)
        space, pages = _workspace(job, model, kept, seats, limits)
    except CacheTooSmall:
        if job.processing is None or not job.processing.go_by_request():
            raise
        limits = _limits(job, model, fused.widest)
        space, pages = _workspace(job, model, kept, seats, limits)

    weights = checksum_of(prints) if limits.keeps_pages else 0
    if limits.keeps_pages and space.kept_pools is not None and space.kept_pools[1] == weights:
        pools = space.kept_pools[0]
    else:
        counts = space.sizes.pages if limits.keeps_pages else pages
        pools = {window: PagePool(count) for window, count in counts.items()}
    space.kept_pools = (pools, weights) if limits.keeps_pages else None
    together = job.processing is not None and job.processing.needs_all_requests
    kind = job.kind()
    screening = None if job.has_foreign_code else Screening(kept.head_sketch, kind, space.layout, job.requests)
    runner = PagedRunner(model, space, Scheduler(seats, pools, limits), kind, together, _policy(job, model), screening)

    def go_on(changed: list[Fingerprint]) -> None:
        kept.follow(job.model, changed[0])
        verdict = fusing(job.model, job.drafter, kept, changed)
        new = None if isinstance(verdict, str) else Described(job, verdict, kept, changed)
        if new is None or new.layout != space.layout:
            reason = verdict if isinstance(verdict, str) else "its dtype, device or heads are others"
            raise RuntimeError(
                f"model: must stay one that the fused path can run until the call ends, but now {reason}"
            )
        runner.go_on_with(new)

    watch = Watch(job, prints, go_on)
    loop.run(
        runner,
        space.layout.device.type == "cuda",
        job.processing,
        job.observer,
        watch if job.has_foreign_code else None,
        confirm,
    )
    space.replays.end_call()
    if runner.has_given_up_drafting:  # so its own pages lack the last tokens
        space.kept_pools = None
    if not watch.has_seen_a_change:
        kept.workspace = (space, model.store)
        if kept.storages is None:
            kept.note_memory(prints[0].tensors if model.touches_only_tensors_of(prints[0]) else [])
    return Outcome("fused", runner.is_graph, [runner.obstacle, _GIVEN_UP if runner.has_given_up_drafting else None])
