"""Logits processors, called as transformers calls them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.loop import Emitting
from .._engine.request import Request, Sampling
from .._engine.transfer import as_tensor, staged, upload
from .._hf.wrappers import is_from_transformers

Processor = Callable[[Tensor, Tensor], Tensor]

# transformers' processors that keep no state and treat each row by itself. None of them runs anyone else's code.
_BY_ROW = frozenset(
    {
        "EpsilonLogitsWarper",
        "EtaLogitsWarper",
        "ExponentialDecayLengthPenalty",
        "ForcedBOSTokenLogitsProcessor",
        "ForcedEOSTokenLogitsProcessor",
        "InfNanRemoveLogitsProcessor",
        "LogitNormalization",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
        "MinPLogitsWarper",
        "NoBadWordsLogitsProcessor",
        "NoRepeatNGramLogitsProcessor",
        "SequenceBiasLogitsProcessor",
        "SuppressTokensAtBeginLogitsProcessor",
        "SuppressTokensLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopHLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "TypicalLogitsWarper",
    }
)
# These may hold something for each row of the batch.
_BY_BATCH = frozenset(
    {
        "EncoderNoRepeatNGramLogitsProcessor",
        "EncoderRepetitionPenaltyLogitsProcessor",
        "RepetitionPenaltyLogitsProcessor",
    }
)


def _is_by_row(processor: Any) -> bool:
    return is_from_transformers(processor) and type(processor).__name__ in _BY_ROW


def is_known(processor: Any) -> bool:
    """Whether it is known to leave the model alone."""
    return is_from_transformers(processor) and type(processor).__name__ in _BY_ROW | _BY_BATCH


# Those that the sampler has too, in its order, each with its setting there and here.
_SAMPLERS = {
    "RepetitionPenaltyLogitsProcessor": ("penalty", "repetition_penalty"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}


def sampling_of(processors: Sequence[Any], is_sampled: bool, is_unpadded: bool) -> Sampling | None:
    """The settings with which the sampler does what these would, if there are any."""
    names = [type(each).__name__ for each in processors]
    if names != [name for name in _SAMPLERS if name in names] or not all(map(is_from_transformers, processors)):
        return None
    settings = {"temperature": 1.0}
    for processor, name in zip(processors, names, strict=True):
        is_usual = getattr(processor, "min_tokens_to_keep", 1) == 1 and not getattr(
            processor, "prompt_ignore_length", 0
        )
        if not is_usual or getattr(processor, "filter_value", -torch.inf) != -torch.inf:
            return None
        theirs, ours = _SAMPLERS[name]
        settings[ours] = getattr(processor, theirs)
    if "repetition_penalty" in settings and not is_unpadded:  # transformers counts the padding
        return None
    return Sampling(**settings if is_sampled else settings | {"temperature": 0.0})  # type: ignore[arg-type]


def _applied(processors: Sequence[Processor], ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        result = processor(ids, scores)
        if not isinstance(result, Tensor) or result.shape != scores.shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"logits_processor: must return scores of shape {list(scores.shape)}, got {got}")
        scores = result
    return scores


class Processing:
    """shared: each sees all requests at once, padded as the caller gave them. own: a list for each request.

    first: such lists too, which come before the shared ones.
    A request that has ended stays in the shared ones' batch, and is continued with the padding token.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        pad: int,
        shared: Sequence[Processor],
        own: Sequence[Sequence[Processor]] = (),
        first: Sequence[Sequence[Processor]] = (),
    ) -> None:
        self._requests = requests
        self._pad = pad
        self._shared = shared
        self._own = own
        self._first = first
        self._ids: Tensor | None = None
        self.needs_all_requests = bool(shared)

    def go_by_request(self) -> bool:
        """Calls the shared ones for a request at a time from now on, if that gives the same. Returns whether."""
        if not self.needs_all_requests or not all(map(_is_by_row, self._shared)):
            return False
        self.needs_all_requests = False
        return True

    def __call__(self, emitting: Emitting, scores: Tensor) -> Tensor:
        if self._first:
            for row, request in emitting:
                text = upload(request.tokens, scores.device)[None]
                scores[row : row + 1] = _applied(self._first[request.index], text, scores[row : row + 1])
        if self.needs_all_requests:
            scores = self._all_at_once(emitting, scores)
        for row, request in emitting if self._own or not self.needs_all_requests else ():
            own = scores[row : row + 1]
            if self._shared and not self.needs_all_requests:
                ids = torch.cat((request.given, as_tensor(request.tokens[request.prompt_length :])))
                own = _applied(self._shared, staged(ids, scores.device).to(scores.device, non_blocking=True)[None], own)
            if self._own and self._own[request.index]:
                own = _applied(self._own[request.index], upload(request.tokens, scores.device)[None], own)
            scores[row : row + 1] = own
        return scores

    def _all_at_once(self, emitting: Emitting, scores: Tensor) -> Tensor:
        device = scores.device
        if self._ids is None:
            self._ids = torch.stack([request.given for request in self._requests]).to(device)
        else:
            count = emitting[0][1].new_count
            column = (each.tokens[-1] if each.new_count == count else self._pad for each in self._requests)
            self._ids = torch.cat((self._ids, upload(column, device)[:, None]), 1)
        if len(emitting) == len(scores) == len(self._requests) and all(row == each.index for row, each in emitting):
            return _applied(self._shared, self._ids, scores).to(scores)
        rows, indices = upload((n for row, request in emitting for n in (row, request.index)), device).view(-1, 2).T
        whole = scores.new_zeros(len(self._requests), scores.shape[1]).index_copy_(0, indices, scores[rows])
        return scores.index_copy_(0, rows, _applied(self._shared, self._ids, whole)[indices].to(scores))
