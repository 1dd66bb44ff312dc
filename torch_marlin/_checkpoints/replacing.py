"""Replacing the model in a folder, and nothing else in it.

The new files are written into a hidden draft folder, and one rename marks them as complete. They are then moved
into place. config.json leaves first and arrives last, so no loader takes a mixture for a model.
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

from .folder import CONFIG_FILE, OUTDATED_LIST, PENDING, Folder, index_file, single_file
from .settings import SIDE_FILES

_DRAFT = ".torch_marlin-draft-"


def _finish(path: Path) -> None:
    """It can be repeated after being killed at any point."""
    pending = path / PENDING
    if (pending / CONFIG_FILE).exists():
        for name in (CONFIG_FILE, *json.loads((pending / OUTDATED_LIST).read_bytes())["files"]):
            (path / Path(name).name).unlink(missing_ok=True)
        for file in sorted(pending.iterdir(), key=lambda file: file.name == CONFIG_FILE):
            if file.name != OUTDATED_LIST:
                file.replace(path / file.name)
    shutil.rmtree(pending, ignore_errors=True)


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
    _finish(path)
    old = _old_model(Folder(path, variant), model_type)
    for name in old:
        if not (path / name).is_symlink():
            _check_writable(path / name)
    for abandoned in path.glob(f"{_DRAFT}*"):
        shutil.rmtree(abandoned)

    draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=path))
    try:
        yield draft
        outdated = old - {file.name for file in draft.iterdir()}
        (draft / OUTDATED_LIST).write_text(json.dumps({"files": sorted(outdated)}))
        for file in draft.iterdir():
            _sync(file)
        draft.chmod(path.stat().st_mode)
        draft.rename(path / PENDING)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _finish(path)
