"""The options of a call, checked and spelled out for each request."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._engine.request import Sampling
from ..meta.attention import MAX_NEW_TOKENS
from ..meta.speculative import MAX_CANDIDATES


class Unset(float):
    """A default that the generation config may replace, unlike the same number when it is given."""


def plain(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's."""
    if isinstance(value, list | tuple | set | frozenset | range):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _is_integer(value: Any) -> bool:
    return isinstance(value, int)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def check(name: str, value: Any, rule: str, holds: Callable[[Any], bool]) -> Any:
    if not holds(value := plain(value)):
        raise ValueError(f"{name}: must be {rule}, got {value!r}")
    return value


# For each option: what None stands for, the rule, and its test.
_RULES: dict[str, tuple[Any, str, Callable[[Any], bool]]] = {
    "max_new_tokens": (None, "an integer from 0 up", lambda n: _is_integer(n) and n >= 0),
    "temperature": (0.0, "finite and not negative", lambda t: _is_finite(t) and t >= 0),
    "top_k": (0, "None or an integer from 0 up", lambda k: _is_integer(k) and k >= 0),
    "top_p": (1.0, "above 0 and at most 1", lambda p: _is_finite(p) and 0 < p <= 1),
    "min_p": (0.0, "in 0..1", lambda p: _is_finite(p) and 0 <= p <= 1),
    "repetition_penalty": (1.0, "finite and above 0", lambda r: _is_finite(r) and r > 0),
    "presence_penalty": (0.0, "finite", _is_finite),
    "frequency_penalty": (0.0, "finite", _is_finite),
}


def _for_each(name: str, value: Any, batch: int) -> list[Any]:
    default, rule, holds = _RULES[name]
    values = plain(value)
    if isinstance(values, list) and len(values) not in (1, batch):
        raise ValueError(f"{name}: must be one value, or one for each of the {batch} prompts, got {len(values)}")
    values = values if isinstance(values, list) else [values]
    values = [check(name, default if each is None else each, rule, holds) for each in values]
    return values if len(values) == batch else values * batch


def _lists_for_each(name: str, value: Any, batch: int, kind: type) -> list[list[Any]]:
    """One item, a list of them, or such a list for each request."""
    items = plain(value)
    items = [] if items is None else items if isinstance(items, list) else [items]
    lists = items if items and all(isinstance(each, list) for each in items) else [items] * batch
    if len(lists) != batch or not all(isinstance(item, kind) and item != "" for each in lists for item in each):
        raise ValueError(f"{name}: must be one {kind.__name__}, a list, or a list for each prompt, got {value!r:.80}")
    return lists


def _optional_count(name: str, value: Any) -> Any:
    return check(name, value, "None or an integer from 1 up", lambda n: n is None or (_is_integer(n) and n >= 1))


def _seeds(seed: Any, batch: int) -> list[str]:
    """Those of each prompt's random numbers. With one for each prompt, a prompt's place plays no part."""

    def is_seed(seed: Any) -> bool:
        seeds = seed if isinstance(seed, list) and len(seed) == batch else [seed]
        return seed is None or all(_is_integer(each) and -(2**63) <= each < 2**64 for each in seeds)

    seed = check("seed", seed, "None, a 64-bit integer, or one for each prompt", is_seed)
    if isinstance(seed, list):
        return [f"{each} 0" for each in seed]
    return [f"{seed} {index}" for index in range(batch)]


@dataclass(frozen=True)
class Options:
    """The lists have an entry for each prompt."""

    max_new_tokens: list[int]
    samplings: list[Sampling]
    stop_tokens: list[list[int]]
    stop_strings: list[list[str]]
    seeds: list[str]
    samples: int  # of each prompt
    logprobs: int | None
    valid_vocab: int
    max_concurrent: int | None
    cache_memory: int | None
    fp8_cache: bool
    draft_tokens: int | None

    @staticmethod
    def read(given: dict[str, Any], batch: int, vocab_size: int) -> "Options":
        vocab = check(
            "valid_vocab", given["valid_vocab"], f"in 1..{vocab_size}", lambda n: _is_integer(n) and 0 < n <= vocab_size
        )
        most = min(MAX_CANDIDATES, vocab)
        numbers = {name: _for_each(name, given[name], batch) for name in _RULES}
        numbers["temperature"] = [each if each >= 2.0**-126 else 0.0 for each in numbers["temperature"]]
        seed = given["seed"]
        if seed is None and any(numbers["temperature"]):
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        memory = check(
            "cache_memory",
            given["cache_memory"],
            "None or a number of bytes from 1 up",
            lambda size: size is None or (_is_finite(size) and size >= 1),
        )
        cache_dtype = check(
            "cache_dtype",
            given["cache_dtype"],
            "None or 'fp8'",
            lambda kind: kind in (None, "fp8", torch.float8_e4m3fn),
        )
        return Options(
            max_new_tokens=numbers["max_new_tokens"],
            samplings=list(map(Sampling, *(numbers[name] for name in Sampling._fields))),
            stop_tokens=_lists_for_each("stop_tokens", given["stop_tokens"], batch, int),
            stop_strings=_lists_for_each("stop_strings", given["stop_strings"], batch, str),
            seeds=_seeds(seed, batch),
            samples=_optional_count("num_return_sequences", given["num_return_sequences"]) or 1,
            logprobs=check(
                "logprobs",
                given["logprobs"],
                f"None or in 0..{most}",
                lambda n: n is None or (_is_integer(n) and not isinstance(n, bool) and 0 <= n <= most),
            ),
            valid_vocab=vocab,
            max_concurrent=_optional_count("max_concurrent", given["max_concurrent"]),
            cache_memory=None if memory is None else int(memory),
            fp8_cache=cache_dtype is not None,
            draft_tokens=check(
                "draft_tokens",
                given["draft_tokens"],
                f"None or in 0..{MAX_NEW_TOKENS - 1}",
                lambda n: n is None or (_is_integer(n) and not isinstance(n, bool) and 0 <= n < MAX_NEW_TOKENS),
            ),
        )
