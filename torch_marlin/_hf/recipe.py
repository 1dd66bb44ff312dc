"""Which float modules to quantize, and how."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .._weights.formats import FORMATS, Format, find_format


class Scheme(NamedTuple):
    format: str
    group_size: int | None = None
    symmetric: bool = True


def _fitted(format: str, columns: int) -> Scheme:
    """With the largest group size that divides the columns."""
    sizes = sorted(find_format(format).group_sizes, reverse=True)
    return Scheme(
        format, next((size for size in sizes if columns % size == 0), None) if FORMATS[format].is_integer else None
    )


def _scheme(argument: str, value: Any) -> Scheme:
    if isinstance(value, str):
        return Scheme(value)
    if not isinstance(value, Mapping) or not {"format"} <= set(value) <= set(Scheme._fields):
        raise ValueError(f"{argument}: must give a format, or a dict of it and {Scheme._fields[1:]}, got {value!r}")
    return Scheme(**value)


def matches(pattern: str, name: str) -> bool:
    """A glob for a run of whole parts of the name, or "re:" and an expression for its start."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


@dataclass(frozen=True)
class Recipe:
    """See `quantize_model`."""

    format: str | None = None
    group_size: int | None = None
    symmetric: bool = True
    linears: bool | str = False
    ignore: Sequence[str] = ()
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None
    search_clipping: bool = False
    activation_format: str | None = None
    batch_invariant: bool = False
    embeddings: str | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.ignore, str) or not all(isinstance(pattern, str) for pattern in self.ignore):
            raise TypeError(f"ignore: must be a list of patterns, got {self.ignore!r}")
        if not isinstance(self.overrides or {}, Mapping):
            raise TypeError(f"overrides: must map patterns to formats, got {self.overrides!r}")
        for argument, pattern in self.patterns():
            try:
                matches(pattern, "")
            except re.error as error:
                raise ValueError(f"{argument}: must hold valid expressions, got {pattern!r} ({error})") from None
        for scheme in (*map(self._overridden, self.overrides or {}), *filter(None, [self._usual()])):
            find_format(scheme.format).group_size_for(scheme.group_size, columns=0)
        if isinstance(self.linears, str) and self.linears not in FORMATS:
            raise ValueError(f"linears: must be True, False or one of {list(FORMATS)}, got {self.linears!r}")
        if self.embeddings is not None:
            scheme = _scheme("embeddings", self.embeddings)
            if scheme.format not in (integers := [name for name, each in FORMATS.items() if not each.code.is_float]):
                raise ValueError(f"embeddings: its format must be one of {integers}, got {scheme.format!r}")
            FORMATS[scheme.format].group_size_for(scheme.group_size, columns=0)
        for name in ("group_size", "linears", "ignore", "search_clipping"):
            if getattr(self, name) and not self.quantizes:
                raise ValueError(f"{name}: needs a format to quantize to, got {getattr(self, name)!r} without one")

    @property
    def quantizes(self) -> bool:
        return self.format is not None or bool(self.overrides or self.embeddings)

    def patterns(self) -> list[tuple[str, str]]:
        return [*(("ignore", each) for each in self.ignore), *(("overrides", each) for each in self.overrides or {})]

    def layer_options(self) -> dict[str, Any]:
        return {"activation_format": self.activation_format, "batch_invariant": self.batch_invariant}

    def _usual(self) -> Scheme | None:
        return None if self.format is None else Scheme(self.format, self.group_size, self.symmetric)

    def _overridden(self, pattern: str) -> Scheme:
        return _scheme("overrides", (self.overrides or {})[pattern])

    def ignores(self, name: str) -> bool:
        return any(matches(pattern, name) for pattern in self.ignore)

    def override_for(self, name: str) -> Scheme | None:
        return next((self._overridden(pattern) for pattern in self.overrides or {} if matches(pattern, name)), None)

    def scheme_for(self, name: str) -> Scheme | None:
        return self.override_for(name) or self._usual()

    def linears_scheme(self, columns: int, is_sensitive: bool) -> Scheme | None:
        """That of a linear layer which no override matches."""
        usual = self._usual()
        if isinstance(self.linears, str):
            return usual if self.linears == self.format else _fitted(self.linears, columns)
        if usual is None or not is_sensitive or FORMATS[usual.format].bits == 8:
            return usual
        if usual.group_size is not None and FORMATS[usual.format].is_integer:
            return Scheme("int8", usual.group_size)
        return _fitted("int8", columns)

    def embeddings_scheme(self, columns: int) -> Scheme:
        if isinstance(self.embeddings, str):
            return _fitted(self.embeddings, columns)
        return _scheme("embeddings", self.embeddings)

    def replaces(self, name: str, stored: Format, scheme: Scheme | None) -> bool:
        """Whether a weight that is stored quantized is rounded again: to fewer bits, or from FP8 to another format."""
        if scheme is None or self.ignores(name):
            return False
        wanted = find_format(scheme.format)
        return wanted.name != stored.name and (wanted.bits < stored.bits or (stored.bits == 8 and stored.code.is_float))
