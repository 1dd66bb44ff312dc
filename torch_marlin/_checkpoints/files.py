"""A checkpoint's files: JSON, and tensors by name. Only safetensors are opened, so nothing is unpickled."""

import functools
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from ..meta.checks import MAX_EXPERTS

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32")
CPU = torch.device("cpu")
_MAX_WIDTH = 1 << 24
_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it takes UTF-16 and a byte-order mark too
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: must be valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: must hold a JSON object, got a {type(content).__name__}")
    return content


def check_sizes(raw: dict[str, Any], path: Path, tensor_count: int) -> None:
    """Even on the meta device a model takes memory for each layer, so refuse absurd sizes first."""
    limits = {"layers": tensor_count, "experts": MAX_EXPERTS} | dict.fromkeys(
        ("size", "dim", "heads", "rank"), _MAX_WIDTH
    )
    for key, value in raw.items():
        if isinstance(value, dict):
            check_sizes(value, path, tensor_count)
        limit = _MAX_WIDTH if key == "max_window_layers" else limits.get(key.rpartition("_")[2])
        if limit is not None and isinstance(value, int | float) and not -1 <= value <= limit:
            raise ValueError(f"{path}: {key} must be at most {limit} and not negative, got {value}")


def _weight_map(folder: Path) -> dict[str, str] | None:
    path = folder / INDEX_FILE
    if not path.exists():
        return None
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{path}: must have a weight_map object, got {weight_map!r}")
    for name, shard in weight_map.items():
        # Judged by its spelling, under either separator: the Hub's cache links to files outside the folder.
        if not isinstance(shard, str) or PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise ValueError(f"{path}: {name} must lie in a file inside the folder, got {shard!r}")
    return weight_map


def find_folder(name_or_folder: str | os.PathLike[str], **hub_options: Any) -> Path:
    """A local folder as it is; a Hub name downloaded, but only its JSON files and the shards in use."""
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    name = os.fspath(name_or_folder)
    if not isinstance(name_or_folder, str) or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"name_or_folder: must be a checkpoint's folder or a Hub name, got {name!r}")
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["*config.json", INDEX_FILE], **hub_options))
    shards = sorted(set((_weight_map(folder) or {"": SINGLE_FILE}).values()))
    return Path(snapshot_download(name, allow_patterns=shards, **hub_options))


@dataclass(frozen=True)
class Entry:
    """A tensor that has not been read yet."""

    name: str
    fetch: Callable[[str], Tensor]
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    def read(self, device: torch.device = CPU, *index: int | slice) -> Tensor:
        """A file is mapped, so only the indexed part is touched."""
        return self.fetch(self.name)[index].to(device)


class Tensors:
    """A checkpoint's tensors, and a record of which have been claimed."""

    def __init__(self, names: Collection[str], entry: Callable[[str], Entry], where: str) -> None:
        self.names, self._entry, self.where = names, entry, where
        self._claimed: set[str] = set()

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Tensors":
        @functools.cache
        def entry(name: str) -> Entry:
            tensor = tensors[name]
            return Entry(name, lambda _: tensor, _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))

        return Tensors(tensors, entry, "the mapping")

    @staticmethod
    def in_folder(folder: Path) -> "Tensors":
        from safetensors import SafetensorError, safe_open

        entries: dict[str, Entry] = {}
        weight_map = _weight_map(folder)
        for shard in [SINGLE_FILE] if weight_map is None else sorted(set(weight_map.values())):
            path = folder / shard
            if not path.is_file():
                raise FileNotFoundError(f"{path}: is missing (weights are read from safetensors files only)")
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path}: is cut short or damaged ({error})") from None
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if name in entries:
                    raise ValueError(f"{name}: must be stored once, got another copy in {path}")
                header = file.get_slice(name)
                entries[name] = Entry(name, file.get_tensor, header.get_dtype(), tuple(header.get_shape()))
        for name, shard in (weight_map or {}).items():
            if name not in entries:
                raise ValueError(f"{name}: {INDEX_FILE} places it in {folder / shard}, which does not hold it")
        return Tensors(entries, entries.__getitem__, str(folder))

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: str) -> Entry:
        if name not in self.names:
            raise ValueError(f"{name}: the model needs this tensor, and {self.where} does not hold it")
        return self._entry(name)

    def claim(self, name: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Entry:
        entry = self[name]
        if entry.dtype not in dtypes or entry.shape not in map(tuple, shapes):
            raise ValueError(
                f"{name}: must be {' or '.join(dtypes)} of shape {' or '.join(str(list(shape)) for shape in shapes)}, "
                f"got {entry.dtype} {list(entry.shape)}"
            )
        self._claimed.add(name)
        return entry

    def claim_if_present(self, name: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Entry | None:
        return self.claim(name, dtypes, *shapes) if name in self else None

    def check_all_used(self, is_spare: Callable[[str], bool]) -> None:
        if unused := sorted(name for name in self.names if name not in self._claimed and not is_spare(name)):
            more = f" (nor {len(unused) - 5} more)" if len(unused) > 5 else ""
            raise ValueError(f"{', '.join(unused[:5])}: {self.where} holds this, but the model does not use it{more}")
