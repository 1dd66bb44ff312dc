"""Writing tensors into safetensors files of a bounded size."""

import json
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from .folder import index_file, single_file


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors.torch import save_file

    save_file(tensors, path, {"format": "pt"})
    with path.open("rb+") as file:
        os.fsync(file.fileno())


class Shards:
    """Collects contiguous CPU tensors. One shard is written while the next fills."""

    def __init__(self, folder: Path, max_bytes: int, variant: str | None) -> None:
        self._folder, self._max_bytes, self._variant = folder, max_bytes, variant
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        self._names: list[list[str]] = []
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def add(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._max_bytes:
            self._flush()
        self._pending[name] = tensor
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def _flush(self) -> None:
        if self._writing:
            self._writing.result()
        self._writing = self._writer.submit(_write, self._pending, self._folder / f"{len(self._names)}.part")
        self._names.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, error_type: Any, *details: Any) -> None:
        with self._writer:
            if error_type is None:
                self._flush()
        if error_type is None and self._writing:
            self._writing.result()
            self._name_files()

    def _name_files(self) -> None:
        count, whole = len(self._names), single_file(self._variant)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._names):
            file = whole if count == 1 else whole.replace(".safetensors", f"-{number + 1:05}-of-{count:05}.safetensors")
            (self._folder / f"{number}.part").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / index_file(self._variant)).write_text(json.dumps(index, indent=2))
