"""Names for the pages of a text. A name stands for all the tokens up to a point, since keys depend on them all."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from .._decoder.cache import PAGE_TOKENS
from .request import Request


def _digest(before: bytes, tokens: "array[int]") -> bytes:
    return blake2b(before + tokens.tobytes(), digest_size=16).digest()


def any_start_alike(requests: Sequence[Request]) -> bool:
    """If not, no page of theirs is worth a name."""
    return len({request.tokens[:PAGE_TOKENS].tobytes() for request in requests}) < len(requests)


class PageNames:
    def __init__(self, request: Request) -> None:
        self._tokens = request.tokens
        identity = request.inputs.identity if request.inputs else b""
        self._chain = [_digest(identity, array("q"))]  # of the text before each page

    def of_page(self, column: int) -> bytes:
        """The request must know all the page's tokens."""
        for known in range(len(self._chain) - 1, column + 1):
            self._chain.append(_digest(self._chain[-1], self._tokens[known * PAGE_TOKENS : (known + 1) * PAGE_TOKENS]))
        return self._chain[column + 1]

    def of_prefix(self, length: int) -> bytes:
        """The name of the page in which the first `length` tokens end, whatever else that page holds."""
        column = (length - 1) // PAGE_TOKENS
        before = self.of_page(column - 1)
        return _digest(before, self._tokens[column * PAGE_TOKENS : length])
