"""The disk cache of compiled kernels.

An entry is named by what went into it and starts with the digest of its contents. It is written
under another name and then renamed, so there are no locks: racing processes write the same bytes, a
killed one leaves no entry, and a damaged entry is a miss.
"""

import contextlib
import functools
import hashlib
import os
import uuid
import warnings
from pathlib import Path

from . import sources

SETTING = "TORCH_MARLIN_CACHE"
_IN_WHEEL = Path(__file__).parent.parent / "prebuilt"
_DIGEST_BYTES = 32


def directory() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_marlin")
    return Path(os.path.expanduser(os.environ.get(SETTING) or default))


def prebuilt_tag() -> str:
    """In place of a compiler's name: such an entry serves whatever compiler is installed."""
    return f"prebuilt-{sources.release()}"


def prebuilt_architectures() -> set[str]:
    names = [path.name for folder in (directory(), _IN_WHEEL) for path in _matching(folder, f"*.{prebuilt_tag()}.bin")]
    return {name.split("-")[1] for name in names if "-" in name}


def _matching(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def read(key: str, compiler: str | None) -> bytes | None:
    """A prebuilt entry, or the one that `compiler` built; on a machine without one, any compiler's."""
    prebuilt = [folder / f"{key}.{prebuilt_tag()}.bin" for folder in (directory(), _IN_WHEEL)]
    compiled = [directory() / f"{key}.{compiler}.bin"] if compiler else _matching(directory(), f"{key}.*.bin")
    for path in (*prebuilt, *compiled):
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
                return entry[_DIGEST_BYTES:]
    return None


def publish(folder: Path, key: str, compiler: str, binary: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(folder / f"{key}.{compiler}.bin")
    finally:
        draft.unlink(missing_ok=True)


def write(key: str, compiler: str, binary: bytes) -> None:
    try:
        publish(directory(), key, compiler, binary)
    except OSError as error:
        _warn_once(directory(), error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    warnings.warn(
        f"torch_marlin cannot write to its kernel cache {folder} ({reason}), so kernels last only as long as this "
        f"process. Set {SETTING} to a writable folder.",
        stacklevel=2,
    )
