"""Finds a GGUF file's parts, on disk or on the Hub. It needs no package of GGUF's."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(name_or_file: str | os.PathLike[str]) -> bool:
    """By its suffix, or else by its first bytes, since Ollama names its files by their hashes."""
    path = Path(name_or_file).expanduser()
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _part_names(name: str) -> list[str]:
    """Any part stands for all."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}{match[3]}" for part in range(1, max(1, int(match[2])) + 1)]


def find_parts(name_or_file: str | os.PathLike[str], **hub_options: Any) -> list[Path]:
    """name_or_file: a path, or OWNER/REPOSITORY/FILE on the Hub."""
    return list(_parts(name_or_file, hub_options))


def find_first_part(name_or_file: str | os.PathLike[str], **hub_options: Any) -> Path:
    """It has the settings. The others are not downloaded."""
    return next(_parts(name_or_file, hub_options))


def _parts(name_or_file: str | os.PathLike[str], hub_options: dict[str, Any]) -> Iterator[Path]:
    name = os.fspath(name_or_file)
    path = Path(name).expanduser()
    is_local = not isinstance(name_or_file, str) or name.startswith((".", "/", "~")) or name.count("/") < 2
    if is_local or path.parent.is_dir():
        yield from map(path.with_name, _part_names(path.name))
        return
    from huggingface_hub import hf_hub_download

    owner, repository, file = name.split("/", 2)
    for part in _part_names(file):
        yield Path(hf_hub_download(f"{owner}/{repository}", part, **hub_options))
