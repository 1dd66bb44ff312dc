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

SETTING = "TORCH_MARLIN_CACHE"
_DIGEST_BYTES = 32


def directory() -> Path:
    if override := os.environ.get(SETTING):
        return Path(override)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torch_marlin"


def read(key: str, compiler: str | None) -> bytes | None:
    """The entry that `compiler` built; on a machine without one, any compiler's."""
    with contextlib.suppress(OSError):
        for path in [directory() / f"{key}.{compiler}.bin"] if compiler else sorted(directory().glob(f"{key}.*.bin")):
            entry = path.read_bytes()
            if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
                return entry[_DIGEST_BYTES:]
    return None


def write(key: str, compiler: str, binary: bytes) -> None:
    folder = directory()
    draft = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(folder / f"{key}.{compiler}.bin")
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        _warn_once(folder, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    warnings.warn(
        f"torch_marlin cannot write to its kernel cache {folder} ({reason}), so kernels last only as long as this "
        f"process. Set {SETTING} to a writable folder.",
        stacklevel=2,
    )
