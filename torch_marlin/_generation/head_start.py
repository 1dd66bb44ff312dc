"""Starts a call on the kept graphs, and looks whether the model has changed while its first pass runs.

Going through a large model's modules takes the host about as long as a short prompt takes the GPU. Until that look only
our own ops run, and nothing reads their results. After a change the call starts over.
"""

from collections.abc import Callable

from .._hf.fingerprint import Fingerprint, has_global_hooks
from .._hf.trial import Fused
from .fused import fusing, run_fused
from .job import Job, Outcome
from .kept import Use


class _Changed(Exception):
    pass


def run_with_head_start(job: Job, use: Use, objects: Callable[[Fingerprint], bool] = lambda _: False) -> Outcome | None:
    """None if the call must take the usual way. objects: whether the caller has a reason of its own against fusing."""
    kept = use.kept
    fused = kept.fused
    needs_prints = job.drafter is not None or job.reuses_cache or job.has_foreign_code or job.processing is not None
    if needs_prints or not isinstance(fused, Fused) or has_global_hooks() or not kept.can_replay:
        return None
    is_confirmed = False

    def confirm() -> None:
        nonlocal is_confirmed
        if not is_confirmed:
            prints = use.prints
            if kept.fused is not fused or fusing(job.model, None, kept, prints) is not fused or objects(prints[0]):
                raise _Changed
            is_confirmed = True

    try:
        try:
            return run_fused(job, fused, kept, [], confirm)
        except _Changed:
            raise
        except Exception:
            confirm()  # a change may be the cause
            raise
    except _Changed:
        for request in job.requests:
            request.start_over()
        return None
