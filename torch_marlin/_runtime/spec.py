"""What a kernel says about itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import PurePosixPath
from typing import Any, ClassVar, NamedTuple

import torch

from .params import Pointer, packing_of


class Order(NamedTuple):
    """A kernel's part in dependent launch, where it starts while the previous kernel still runs.

    By default it touches no memory until that kernel has ended, and only then lets the next one start.
    """

    early: tuple[Pointer, ...] = ()  # what it reads before it waits
    releases_first: bool = False  # it lets the next kernel start before it waits


@dataclass(frozen=True)
class Spec:
    """One build of a kernel. Each kernel has a subclass, whose fields are its compile-time settings."""

    source: ClassVar[str]  # its file in csrc, which is named as its entry point
    params: ClassVar[type]  # its parameter struct
    dynamic_shared: ClassVar[bool] = False  # it may take all the shared memory that the device has

    @property
    def name(self) -> str:
        return PurePosixPath(self.source).stem

    @property
    def min_capability(self) -> int:
        return 80

    @property
    def cluster(self) -> int:
        """The blocks, along x, that run together."""
        return 1

    def order(self, params: Any) -> Order:
        return Order()

    def generated_files(self) -> dict[str, bytes]:
        """The file to compile, and the header that the kernel's source takes its settings from."""
        settings = _declarations({field.name: getattr(self, field.name) for field in fields(self)})
        return {
            "main.cu": f'#include "{self.source}"\n{packing_of(self.params).assertions(self.name)}'.encode(),
            "settings.cuh": "\n".join(("namespace settings {", *settings, "}", "")).encode(),
        }


def _declarations(settings: Mapping[str, Any], storage: str = "") -> Iterator[str]:
    """`max_tokens=4` is `kMaxTokens = 4`, `role="up"` is `kRole = Role::up`, and a NamedTuple is a struct."""
    for name, value in settings.items():
        title = name.title().replace("_", "")
        if hasattr(value, "_asdict"):
            yield from (f"struct {title} {{", *_declarations(value._asdict(), "  static "), "};")
            continue
        if isinstance(value, torch.dtype):
            text = f"FloatType::{str(value).removeprefix('torch.')}"
        else:
            text = f"{title}::{value}" if isinstance(value, str) else str(value).lower()
        yield f"{storage}constexpr auto k{title} = {text};"
