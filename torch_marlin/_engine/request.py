"""A request: one prompt's continuation, as the host knows it."""

import math
import random
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .._decoder.decoder import Addition
from .stop_strings import StopStrings


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class PromptInputs(NamedTuple):
    """What a prompt's ids do not tell, as with images. The tensors are on the model's device."""

    identity: bytes  # prompts share pages only if this is the same too
    angles: Tensor  # [cosines and sines, prompt tokens, angles]
    embeddings: Tensor | None = None  # [prompt tokens, hidden]
    additions: Mapping[int, Addition] = {}  # by layer, with the tokens on the CPU
    rotary_offset: int = 0  # a new token turns as that of its position plus this


@dataclass(eq=False)
class Request:
    index: int  # its row in the result
    tokens: "array[int]"  # the prompt's, without padding, and then the new ones
    given: Tensor  # the prompt as the caller padded it, on the CPU
    max_new_tokens: int
    sampling: Sampling = Sampling()  # noqa: RUF009
    seed: str = ""
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: StopStrings | None = None
    inputs: PromptInputs | None = None

    prompt_length: int = field(init=False)
    is_finished: bool = field(init=False)
    in_flight: int = 0  # the passes that will give it tokens, and whose results have not come
    logprobs: list[Sequence[float]] = field(default_factory=list)  # for each new token, as `Batch` reports them
    steps: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    reused_tokens: int = 0
    _draws: random.Random | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.is_finished = self.max_new_tokens == 0

    @property
    def new_count(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def max_length(self) -> int:
        return self.prompt_length + self.max_new_tokens

    @property
    def wants_step(self) -> bool:
        return not self.is_finished and len(self.tokens) + self.in_flight < self.max_length

    def start_over(self) -> None:
        """For one without inputs from its caller, before it has taken a token."""
        self.in_flight = 0
        self.reused_tokens = 0
        self.inputs = None
        self._draws = None

    def uniforms(self, count: int) -> list[float]:
        """The next of its own numbers, which are the same on any device and beside any other requests."""
        if self._draws is None:
            self._draws = random.Random(self.seed)
        return [self._draws.getrandbits(24) / (1 << 24) for _ in range(count)]

    def take(self, report: Sequence[Sequence[float]]) -> int:
        """Adds the tokens of one pass, up to one that ends the request. Returns how many drafts it accepted."""
        emitted = [row for row in report if row[0] >= 0]
        if self.new_count:
            self.steps += 1
            self.drafts += len(report) - 1
            self.accepted_drafts += len(emitted) - 1
        for token, score, *logprobs in emitted:
            if not math.isfinite(score):
                raise RuntimeError(
                    f"the scores for new token {self.new_count} of request {self.index} must be finite, got NaN or "
                    "infinity. The model's activations overflow its dtype, a weight is not finite, or a logits "
                    "processor allows no token"
                )
            self.tokens.append(int(token))
            if logprobs:
                self.logprobs.append(logprobs)
            is_stop = token in self.stop_tokens or (
                self.stop_strings is not None and self.stop_strings.end(self.tokens)
            )
            if is_stop or len(self.tokens) == self.max_length:
                self.is_finished = True
                break
        return len(emitted) - 1
