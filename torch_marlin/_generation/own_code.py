"""Runs a job on the model's own code."""

import sys

import torch

from .._engine import loop
from .._engine.drafters.policy import DraftPolicy
from .._engine.drafting import Drafting
from .._engine.sizing import CacheTooSmall, free_memory
from .._hf.drafter import describe_drafter
from .._hf.drafter.pairing import Pairing
from .._hf.fingerprint import Fingerprint, checksum_of, fingerprint
from .._hf.own_code.runner import CacheCost, LockstepRunner, into_waves
from .._hf.own_code.session import Setup
from .._hf.own_code.static import static_obstacle
from .._hf.rotation import fixed_rope_length
from .._runtime import driver
from .._runtime.target import target_of
from ..meta.checks import HALF_DTYPES
from .job import Job, Outcome
from .kept import ModelCache
from .kernels import own_code_kernels
from .watch import Watch

_FEW_REQUESTS = 32  # are taken to fit, which saves measuring the model's cache


def run_own_code(job: Job, reason: str, kept: ModelCache, prints: list[Fingerprint]) -> Outcome:
    """reason: why the call is not fused."""
    if job.fp8_cache:
        raise ValueError(f"cache_dtype: needs the fused path, but this model runs its own code, since {reason}")
    model = job.model
    device = model.device
    requests = job.unfinished
    fixed = fixed_rope_length(model.config.get_text_config())
    stretches = fixed is not None and any(request.max_length - 1 > fixed for request in requests)
    drafter = policy = store = None
    if job.drafter is not None:
        store = kept.store_for(job.drafter, prints)
        pairing = Pairing(model, reason, store, job.draft_tokens)
        drafter = describe_drafter(job.drafter, pairing)
        if stretches:  # the model's own code would give all drafts the RoPE frequencies of the last one's position
            drafter = None
        elif job.draft_tokens is None:
            policy = DraftPolicy(drafter, pairing.model_weights(), pairing.machine, 0, sys.maxsize, lockstep=True)
    setup = Setup(
        drafter=None if drafter is None else (store, drafter.draft_tokens, policy is None),
        grows="RoPE changes with the length" if stretches else static_obstacle(model),
        hooked=next((each.hooked for each in prints if each.hooked), None),
        compiles=job.compiles,
        autocast=torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
    )
    kept.workspace = None
    if device.type == "cuda" and model.dtype in HALF_DTYPES and not kept.sessions:
        driver.load(own_code_kernels(model, drafter, model.dtype, target_of(device.index)), device.index)

    cost = CacheCost(0, 0)
    budget = sys.maxsize
    if job.cache_memory is not None or len(requests) > _FEW_REQUESTS:
        kept.cache_cost = kept.cache_cost or CacheCost.measure(model, requests[0])
        cost = kept.cache_cost if drafter is None else kept.cache_cost.with_drafter(drafter, model)
        budget = job.cache_memory or free_memory(device, kept.nbytes)
    reach = 0 if drafter is None else drafter.layout.reach(drafter.draft_tokens)
    together = job.processing is not None and job.processing.needs_all_requests
    try:
        waves = into_waves(requests, job.rows(len(requests)), reach, cost, budget, together)
    except CacheTooSmall:
        if job.processing is None or not job.processing.go_by_request():
            raise
        waves = into_waves(requests, job.rows(len(requests)), reach, cost, budget, together=False)

    reuses = job.reuses_cache and not (setup.hooked or setup.grows) and len(requests) == 1
    drafting = None if drafter is None else Drafting(drafter, policy)
    weights = checksum_of(prints) if reuses else None
    runner = LockstepRunner(model, drafting, setup, job.kind(), waves, kept.sessions, kept.uncompilable, weights)

    def go_on(changed: list[Fingerprint]) -> None:
        pairing = Pairing(model, reason, None, job.draft_tokens)
        runner.go_on_with(None if drafter is None else Drafting(describe_drafter(job.drafter, pairing), policy))

    with runner.attached():
        watch = None
        if job.has_foreign_code and device.type == "cuda":  # only a graph would miss a change
            watch = Watch(job, [fingerprint(each.modules[0]) for each in prints], go_on)
        loop.run(runner, device.type == "cuda" and not setup.hooked, job.processing, job.observer, watch)
    return Outcome(runner.path, runner.is_graph, [reason, runner.obstacle])
