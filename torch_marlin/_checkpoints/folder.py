"""Finding a checkpoint's folder, and its files within it."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from .files import read_json

CONFIG_FILE = "config.json"
# A finished save waits here until its files have been moved into place. See replacing.py.
PENDING = ".torch_marlin-saved"
OUTDATED_LIST = "outdated.json"
_NOT_THE_MODEL = re.compile(r"adapter_.*|consolidated.*")  # PEFT's, and Mistral's second copy


def single_file(variant: str | None = None) -> str:
    return f"model.{variant}.safetensors" if variant else "model.safetensors"


def index_file(variant: str | None = None) -> str:
    return f"model.safetensors.index.{variant}.json" if variant else "model.safetensors.index.json"


class Folder:
    """Its files by name. After a save that was killed while it moved them, they are the new model's."""

    def __init__(self, path: Path, variant: str | None = None) -> None:
        self.path, self.variant = path, variant
        self.files = {file.name: file for file in path.iterdir() if file.is_file()}
        if (listing := path / PENDING / OUTDATED_LIST).is_file():
            outdated = read_json(listing)["files"]
            self.files = {name: file for name, file in self.files.items() if name not in outdated}
            self.files |= {file.name: file for file in listing.parent.iterdir()}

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


def find_folder(
    name_or_folder: str | os.PathLike[str], subfolder: str = "", variant: str | None = None, **hub_options: Any
) -> Folder:
    """A local folder as it is; a Hub name downloaded, but only its JSON files and the shards in use."""
    path, name = Path(name_or_folder).expanduser(), os.fspath(name_or_folder)
    if path.is_dir():
        return Folder(path / subfolder, variant)
    if not isinstance(name_or_folder, str) or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"name_or_folder: must be a checkpoint's folder or a Hub name, got {name!r}")
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Folder:
        allowed = [f"{subfolder}/{pattern}".lstrip("/") for pattern in patterns]
        return Folder(Path(snapshot_download(name, allow_patterns=allowed, **hub_options), subfolder), variant)

    folder = download("*config.json", index_file(variant), single_file(variant))
    if shards := sorted(set(folder.weight_map().values())):
        folder = download(*shards)
    return folder if any(file.is_file() for file in folder.weight_files()) else download("*.safetensors")
