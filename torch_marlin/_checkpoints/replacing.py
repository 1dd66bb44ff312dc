"""Replacing the model in a folder, and nothing else in it.

The new files are written into a hidden draft folder, and one rename marks them as complete. They are then moved
into place. config.json leaves first and arrives last, so no loader takes a mixture for a model. Savers take
turns by a lock, and readers find out afterwards that the files have changed (see `Folder.read_whole`).
"""

import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .files import read_json
from .folder import (
    ADAPTER_FILE,
    CONFIG_FILE,
    OUTDATED_LIST,
    PENDING,
    SIDE_FILES,
    Folder,
    index_file,
    is_half_replaced,
    single_file,
)

_DRAFT = ".torch_marlin-draft-"
_LOCK = ".torch_marlin-lock"
_ANY_WEIGHTS = re.compile(r"model(\.(?!safetensors).+|-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\..*json")
_OF_THE_WRITER = ("transformers_version", "_name_or_path", "dtype", "torch_dtype")  # fields of a config


def is_empty(path: Path) -> bool:
    """Of all but what a killed save has left, which the next one removes."""
    return all(file.name.startswith((_DRAFT, _LOCK)) for file in path.iterdir())


def _move_in(path: Path) -> None:
    """It can be repeated after being killed at any point."""
    pending = path / PENDING
    for name in (CONFIG_FILE, *read_json(pending / OUTDATED_LIST)["files"]):
        (path / Path(name).name).unlink(missing_ok=True)
    for file in sorted(pending.iterdir(), key=lambda file: file.name == CONFIG_FILE):
        if file.name != OUTDATED_LIST:
            file.replace(path / file.name)
    _sync(path)
    shutil.rmtree(pending)


def _tidy_up(path: Path) -> None:
    """After saves that were killed."""
    if is_half_replaced(path):
        _move_in(path)
    for abandoned in (*path.glob(f"{_DRAFT}*"), *path.glob(PENDING)):
        shutil.rmtree(abandoned)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees the lock of a killed process. filelock starts over if the file that it locked was removed."""
    with FileLock(path / _LOCK):
        try:
            yield
        finally:
            (path / _LOCK).unlink(missing_ok=True)


def _other_variants(folder: Folder, old: set[str]) -> list[str]:
    names = {name for name in folder.files if _ANY_WEIGHTS.fullmatch(name)}
    if folder.variant:
        names |= {name for name in folder.files if re.fullmatch(r"(pytorch_model|gptq_model).*", name)}
    return sorted(names - old)


def _check_config_is_shared(folder: Folder, draft: Path, other: str) -> None:
    """All the variants in a folder have one config.json."""
    old = folder.json(CONFIG_FILE)
    new = read_json(draft / CONFIG_FILE)
    differing = sorted(key for key in {*old, *new} - {*_OF_THE_WRITER} if old.get(key) != new.get(key))
    if differing := differing or sorted(SIDE_FILES.keys() & folder.files.keys()):
        raise FileExistsError(
            f"folder: its {other} shares {CONFIG_FILE} with this save, which needs another {differing[0]}. "
            f"Save to another folder than {folder.path}"
        )


def _old_model(folder: Folder, model_type: str) -> set[str]:
    """The names of its weights and settings. Raises if a file that the new model needs is someone else's."""
    stem = re.escape(single_file(folder.variant).removesuffix(".safetensors"))
    weights = {name for name in folder.files if re.fullmatch(rf"{stem}(-\d+-of-\d+)?\.safetensors", name)}
    old_type = None
    with suppress(OSError, ValueError):
        old_type = folder.json(CONFIG_FILE).get("model_type")
        weights |= set(folder.weight_map().values()) & set(folder.files)
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in folder.files)
    is_a_model = old_type is not None and (has_weights or old_type == model_type)
    owned = weights | ({CONFIG_FILE, index_file(folder.variant), *SIDE_FILES} & set(folder.files))
    if owned and not is_a_model:
        raise FileExistsError(
            f"folder: must hold a model or none of a model's files, got {folder.path / min(owned)} alone"
        )
    return owned


def _check_writable(path: Path) -> None:
    if not (path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) and os.access(path, os.W_OK)):
        raise PermissionError(f"folder: must be writable, got the read-only {path}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, model_type: str, variant: str | None) -> Iterator[Path]:
    """Yields an empty folder. What is written there replaces the model in `path`, unless that raises."""
    path = path.expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"folder: must be a folder, got the file {path}")
    path.mkdir(parents=True, exist_ok=True)
    _check_writable(path)
    with _locked(path):
        _tidy_up(path)
        folder = Folder(path, variant)
        if ADAPTER_FILE in folder.files:
            raise FileExistsError(
                f"folder: must hold no adapter, since loading would add it to this model, got {path / ADAPTER_FILE}"
            )
        old = _old_model(folder, model_type)
        for name in old:
            if not (path / name).is_symlink():
                _check_writable(path / name)

        draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=path))
        try:
            yield draft
            if (others := _other_variants(folder, old)) and CONFIG_FILE in folder.files:
                _check_config_is_shared(folder, draft, others[0])
            outdated = old - {file.name for file in draft.iterdir()}
            (draft / OUTDATED_LIST).write_text(json.dumps({"files": sorted(outdated)}))
            for file in (*draft.iterdir(), draft):
                _sync(file)
            draft.chmod(path.stat().st_mode)
            draft.rename(path / PENDING)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _move_in(path)
