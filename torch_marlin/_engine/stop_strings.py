"""Stop strings."""

from collections.abc import Sequence
from typing import Any


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self._strings = strings
        self._tokenizer = tokenizer
        self._reach = max(len(each.encode()) for each in strings) + 2  # a token has at least one byte

    def _count(self, tokens: Sequence[int]) -> int:
        text = self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        return sum(text.startswith(each, at) for each in self._strings if each in text for at in range(len(text)))

    def end(self, tokens: Sequence[int]) -> bool:
        """Whether the last token completes one of the strings, which may begin in the prompt."""
        last = tokens[-self._reach :]
        found = self._count(last)
        return found > 0 and found > self._count(last[:-1])
