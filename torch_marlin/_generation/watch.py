"""Notices when a logits processor or a streamer changes the model between two steps."""

from collections.abc import Callable

from .._hf.fingerprint import Fingerprint, Snapshot, fingerprint
from .job import Job


class Watch:
    """on_change: gets the new fingerprints."""

    def __init__(self, job: Job, prints: list[Fingerprint], on_change: Callable[[list[Fingerprint]], None]) -> None:
        self._roots = [root for root in (job.model, job.drafter_module) if root is not None]
        self._prints = prints
        self._on_change = on_change
        self._snapshot: Snapshot | None = None
        self.has_seen_a_change = False

    def __call__(self) -> None:
        """Before each pass. No foreign code has run before the first."""
        if self._snapshot is not None:
            if self._snapshot.holds():
                return
            prints = [fingerprint(root) for root in self._roots]
            if [(each.value, each.hooked) for each in prints] != [(each.value, each.hooked) for each in self._prints]:
                self.has_seen_a_change = True
                self._on_change(prints)
            self._prints = prints
        self._snapshot = Snapshot(self._prints)
