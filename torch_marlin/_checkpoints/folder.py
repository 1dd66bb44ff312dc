"""Finding a checkpoint's folder, and its files within it."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from .files import read_json

Result = TypeVar("Result")
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
SIDE_FILES = {  # of quantization settings, and the method that each implies
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
    "quantization_config.json": None,
    "hf_quant_config.json": "modelopt",
}
# A finished save waits here until its files have been moved into place. See replacing.py.
PENDING = ".torch_marlin-saved"
OUTDATED_LIST = "outdated.json"
_READ_ATTEMPTS = 3
_PREDICTION_FILES = "*mtp*.safetensors"
_NOT_THE_MODEL = re.compile(r"adapter_.*|consolidated.*")  # PEFT's, and Mistral's second copy


def single_file(variant: str | None = None) -> str:
    return f"model.{variant}.safetensors" if variant else "model.safetensors"


def index_file(variant: str | None = None) -> str:
    return f"model.safetensors.index.{variant}.json" if variant else "model.safetensors.index.json"


def is_half_replaced(path: Path) -> bool:
    """A folder with a config.json holds a whole model: the one before a killed save, or a later one."""
    return (path / PENDING / CONFIG_FILE).exists() and not (path / CONFIG_FILE).exists()


def _identities(path: Path) -> dict[Path, tuple[int, int, int]]:
    """What tells each of a model's files from one that took its place."""
    found = {}
    for file in (*path.iterdir(), *(path / PENDING / name for name in (CONFIG_FILE, OUTDATED_LIST))):
        is_weights = ".safetensors" in file.name and not _NOT_THE_MODEL.fullmatch(file.name)
        if is_weights or file.name in (CONFIG_FILE, GENERATION_FILE, OUTDATED_LIST, *SIDE_FILES):
            with suppress(FileNotFoundError):
                status = file.stat()
                found[file] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return found


class Folder:
    """Its files by name. While a save moves them, or after it was killed there, they are the new model's."""

    def __init__(self, path: Path, variant: str | None = None) -> None:
        self.path, self.variant = path, variant
        self._identities = _identities(path)
        self.files = {file.name: file for file in path.iterdir() if file.is_file()}
        if is_half_replaced(path):
            with suppress(FileNotFoundError):  # the save has finished meanwhile, as `has_changed` will tell
                outdated = read_json(path / PENDING / OUTDATED_LIST)["files"]
                self.files = {name: file for name, file in self.files.items() if name not in outdated}
                self.files |= {file.name: file for file in (path / PENDING).iterdir()}

    def has_changed(self) -> bool:
        return _identities(self.path) != self._identities

    def read_whole(self, read: Callable[["Folder"], Result]) -> Result:
        """Calls `read`, and again if a save changed the files meanwhile. So a reader needs no lock."""
        folder = self
        for _ in range(_READ_ATTEMPTS):
            try:
                result = read(folder)
            except Exception:
                if not folder.has_changed():
                    raise
            else:
                if not folder.has_changed():
                    return result
                del result
            folder = Folder(self.path, self.variant)
        raise RuntimeError(f"{self.path}: must stay as it is while it is read, got new files {_READ_ATTEMPTS} times")

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.files.get(name, self.path / name))

    def weight_map(self) -> dict[str, str]:
        """The index's file for each tensor. Empty if there is no index, or a whole file that outranks it."""
        index = index_file(self.variant)
        if index not in self.files or single_file(self.variant) in self.files:
            return {}
        weight_map = self.json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{self.path / index}: must have a weight_map object, got {weight_map!r}")
        for name, shard in weight_map.items():
            # Judged by its spelling, under either separator: the Hub's cache links to files outside the folder.
            if not isinstance(shard, str) or PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
                raise ValueError(f"{self.path / index}: {name} must lie in a file inside the folder, got {shard!r}")
        return weight_map

    def weight_files(self) -> list[Path]:
        """The whole file; or the index's; or, where there is neither, all that can be the model's."""
        if (whole := single_file(self.variant)) in self.files or (self.variant and not self.weight_map()):
            return [self.files.get(whole, self.path / whole)]
        listed = [self.files.get(name, self.path / name) for name in sorted(set(self.weight_map().values()))]
        if any(file.is_file() for file in listed):
            return listed
        names = (name for name in sorted(self.files) if name.endswith(".safetensors"))
        return [self.files[name] for name in names if not _NOT_THE_MODEL.fullmatch(name)] or listed

    def prediction_files(self) -> list[Path]:
        """Some writers put the multi-token-prediction layers beside the model's files, and in no index."""
        return [file for name, file in sorted(self.files.items()) if fnmatchcase(name, _PREDICTION_FILES)]


def find_folder(
    name_or_folder: str | os.PathLike[str], subfolder: str = "", variant: str | None = None, **hub_options: Any
) -> Folder:
    """A local folder as it is; a Hub name downloaded, but only its JSON files and the shards in use."""
    if (path := Path(name_or_folder).expanduser()).is_dir():
        return Folder(path / subfolder, variant)
    return _download(hub_name(name_or_folder), subfolder, variant, hub_options)


def hub_name(name_or_folder: str | os.PathLike[str]) -> str:
    """For what is no folder."""
    path, name = Path(name_or_folder).expanduser(), os.fspath(name_or_folder)
    if not isinstance(name_or_folder, str) or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"name_or_folder: must be a checkpoint's folder or a Hub name, got {name!r}")
    return name


def _download(name: str, subfolder: str, variant: str | None, hub_options: dict[str, Any]) -> Folder:
    """Files are asked for by their exact names, since an offline cache holds only those that someone needed."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def fetch(*patterns: str, **options: Any) -> Path:
        allowed = [f"{glob.escape(subfolder)}/{pattern}".lstrip("/") for pattern in patterns]
        return Path(snapshot_download(name, allow_patterns=allowed, **hub_options | options))

    snapshot = fetch(CONFIG_FILE)

    def add(*patterns: str) -> Folder:
        # The same commit, whatever is pushed meanwhile. The config is there already, and keeps the Hub from warning
        # that nothing matches.
        fetch(CONFIG_FILE, *patterns, revision=snapshot.name)
        return Folder(snapshot / subfolder, variant)

    with suppress(LocalEntryNotFoundError):  # transformers does without these
        add(GENERATION_FILE, *SIDE_FILES)
    if not (snapshot / subfolder / CONFIG_FILE).exists():
        return add(ADAPTER_FILE)
    with suppress(LocalEntryNotFoundError):
        add(_PREDICTION_FILES)
    folder = add(glob.escape(single_file(variant)))
    if single_file(variant) not in folder.files:
        folder = add(glob.escape(index_file(variant)))
    if shards := sorted(set(folder.weight_map().values())):
        folder = add(*map(glob.escape, shards))
    return folder if any(file.is_file() for file in folder.weight_files()) else add("*.safetensors")
