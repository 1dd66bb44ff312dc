"""The kernels' sources. They are read once, so what is compiled is what was hashed."""

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from .._version import __version__
from .spec import Spec

FOLDER = Path(__file__).parent.parent / "csrc"
MAIN = "main.cu"


@functools.cache
def _all_files() -> dict[str, bytes]:
    return {path.relative_to(FOLDER).as_posix(): path.read_bytes() for path in FOLDER.rglob("*.cu*")}


def files_of(spec: Spec) -> dict[str, bytes]:
    """MAIN and all that it includes."""
    known, files, wanted = _all_files() | spec.generated_files(), {}, [MAIN]
    while wanted:
        if (name := wanted.pop()) not in files:
            files[name] = known[name]
            wanted += [path.decode() for path in re.findall(rb'#include "(.+)"', known[name])]
    return files


def digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:32]


@functools.cache
def release() -> str:
    """Tells this release's prebuilt kernels from another's."""
    return digest(_all_files() | {"version": __version__.encode()})[:12]
