"""The host's side of a call. On a GPU it starts each pass before it looks at the last one's tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .batch import Batch
from .request import Request
from .transfer import Download, upload

Emitting = Sequence[tuple[int, Request]]  # each with its row
Processors = Callable[[Emitting, Tensor], Tensor]  # from scores [rows, vocabulary] to others


class Launch(NamedTuple):
    batch: Batch
    rows: int
    tokens: int  # the most that a request gets
    emitting: Emitting
    feedback: Callable[[Mapping[Request, int]], None] | None = None  # gets the drafts that each request accepted


class Runner(Protocol):
    """A way to run a model on some requests."""

    @property
    def has_requests(self) -> bool: ...

    def launch(self, is_idle: bool) -> Launch | None:
        """Starts a pass, unless the results of the last are needed first. is_idle: those have come."""

    def retire(self, request: Request) -> None: ...


class Observer(Protocol):
    def __call__(self) -> Sequence[Request]:
        """Looks at the requests' new tokens. Returns those that it has ended."""


def _process(launch: Launch, processors: Processors) -> Launch | None:
    batch = launch.batch
    emitting = [(row, request) for row, request in launch.emitting if not request.is_finished]
    if not emitting:
        return None
    scores = processors(emitting, batch.held_scores(launch.rows))
    active = None
    if len(emitting) < launch.rows:
        rows = {row for row, _ in emitting}
        active = upload((row in rows for row in range(launch.rows)), scores.device) > 0
    batch.emit_held(scores, active)
    return launch._replace(emitting=emitting)


class _InFlight:
    def __init__(self, launch: Launch) -> None:
        self._emitting = launch.emitting
        self._feedback = launch.feedback
        self._report = Download(launch.batch.report(launch.rows, launch.tokens))
        for _, request in launch.emitting:
            request.in_flight += 1

    def collect(self, runner: Runner, observer: Observer | None) -> None:
        report = self._report.wait().tolist()
        accepted = {}
        for row, request in self._emitting:
            request.in_flight -= 1
            if not request.is_finished:
                accepted[request] = request.take(report[row])
                if request.is_finished:
                    runner.retire(request)
        if self._feedback is not None:
            self._feedback(accepted)
        for request in observer() if observer else ():
            runner.retire(request)


def run(
    runner: Runner,
    runs_ahead: bool,
    processors: Processors | None = None,
    observer: Observer | None = None,
    before_pass: Callable[[], None] | None = None,
    after_launch: Callable[[], None] = lambda: None,
) -> None:
    """Until every request has ended. The processors see each step once, and only after all earlier tokens."""
    last: _InFlight | None = None
    while runner.has_requests:
        if before_pass is not None:
            before_pass()
        launch = runner.launch(is_idle=last is None)
        after_launch()
        if launch is None and last is None:
            raise RuntimeError("the scheduler has requests, but none that can run")
        if launch is not None and not launch.emitting:
            continue
        new = _InFlight(launch) if launch is not None and processors is None else None
        if last is not None:
            last.collect(runner, observer)
        if launch is not None and processors is not None and (launch := _process(launch, processors)) is not None:
            new = _InFlight(launch)
        last = new
        if last is not None and not runs_ahead:
            last.collect(runner, observer)
            last = None
