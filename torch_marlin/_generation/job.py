"""A call, once its arguments have been read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._engine.batch import BatchKind
from .._engine.loop import Observer
from .._engine.request import Request
from .._engine.sampler import SamplerKind
from .processors import Processing


@dataclass
class Job:
    model: Any
    drafter: Any  # None, a name or a module
    requests: list[Request]
    valid_vocab: int
    logprobs: int | None = None
    processing: Processing | None = None
    observer: Observer | None = None
    has_foreign_code: bool = False  # which runs between steps, and so could change the model
    max_concurrent: int | None = None
    cache_memory: int | None = None
    fp8_cache: bool = False
    reuses_cache: bool = False
    compiles: bool = True
    draft_tokens: int | None = None  # None lets a policy choose

    @property
    def unfinished(self) -> list[Request]:
        return [request for request in self.requests if not request.is_finished]

    @property
    def drafter_module(self) -> Any:
        return None if isinstance(self.drafter, str) else self.drafter

    def kind(self) -> BatchKind:
        return BatchKind(SamplerKind.of(self.unfinished, self.valid_vocab), self.logprobs, self.processing is not None)

    def rows(self, default: int) -> int:
        """The most requests that run at once."""
        count = len(self.unfinished)
        if self.processing is None or not self.processing.needs_all_requests:
            return min(count, self.max_concurrent or default)
        if self.max_concurrent is not None and self.max_concurrent < count:
            raise ValueError(
                f"max_concurrent: must be at least the {count} requests that a shared logits_processor sees at each "
                f"step, got {self.max_concurrent}. Give a list of processors for each request instead"
            )
        return count


class Outcome(NamedTuple):
    path: str
    cuda_graph: bool
    reasons: list[str | None]
