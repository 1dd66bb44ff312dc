"""A checkpoint's files: JSON, and tensors by name. Only safetensors are opened, so nothing is unpickled."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FLOATS = ("BF16", "F16", "F32")
CPU = torch.device("cpu")
DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.int16: "I16",
    torch.bool: "BOOL",
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it takes UTF-16 and a byte-order mark too
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: must be valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: must hold a JSON object, got a {type(content).__name__}")
    return content


@dataclass(frozen=True)
class Entry:
    """A tensor that has not been read yet."""

    name: str
    fetch: Callable[[str], Tensor]
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    def read(self, device: torch.device = CPU, *index: int | slice) -> Tensor:
        """A file is mapped, so only the indexed part is touched."""
        tensor = self.fetch(self.name)
        return (tensor[index] if index else tensor).to(device)


class Tensors:
    """A checkpoint's tensors, and a record of which have been claimed."""

    def __init__(self, names: Collection[str], entry: Callable[[str], Entry], where: str) -> None:
        self.names, self._entry, self.where = names, entry, where
        self.not_for_transformers: set[str] = set()  # since it would take another copy, or has no file for them
        self.reader: Callable[..., Any] | None = None  # a `Reader` after these tensors, where no settings choose one
        self.other_names: Callable[[str], list[str]] = lambda name: []  # a stored projection's, in the model
        self._claimed: set[str] = set()

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Tensors":
        @functools.cache
        def entry(name: str) -> Entry:
            tensor = tensors[name]
            return Entry(name, lambda _: tensor, DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))

        return Tensors(tensors, entry, "the mapping")

    @staticmethod
    def in_files(files: Sequence[Path], where: Path, weight_map: Mapping[str, str]) -> "Tensors":
        """The index only chooses between copies of a tensor, so a stale one does no harm."""
        from safetensors import SafetensorError, safe_open

        entries: dict[str, Entry] = {}
        copied = set()
        for path in files or [where / "model.safetensors"]:
            if not path.is_file():
                raise FileNotFoundError(f"{path}: is missing (weights are read from safetensors files only)")
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path}: is cut short or damaged ({error})") from None
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if name in entries:
                    if name not in weight_map:
                        raise ValueError(
                            f"{name}: must be stored once or placed by an index, got another copy in {path}"
                        )
                    copied.add(name)
                    if Path(weight_map[name]).name != path.name:
                        continue
                header = file.get_slice(name)
                entries[name] = Entry(name, file.get_tensor, header.get_dtype(), tuple(header.get_shape()))
        tensors = Tensors(entries, entries.__getitem__, str(where))
        tensors.not_for_transformers = copied
        return tensors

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

    def unclaimed(self) -> list[str]:
        return sorted(name for name in self.names if name not in self._claimed)

    def check_all_used(self, is_spare: Callable[[str], bool]) -> None:
        if unused := [name for name in self.unclaimed() if not is_spare(name)]:
            more = f" (nor {len(unused) - 5} more)" if len(unused) > 5 else ""
            raise ValueError(f"{', '.join(unused[:5])}: {self.where} holds this, but the model does not use it{more}")
