"""Writing tensors into safetensors files of a bounded size, as they come.

safetensors' own writer needs a whole file's tensors in memory first, which halves the rate. Here a file starts with
room for its header, which is filled in last and padded with spaces, as the format allows.
"""

import json
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .files import DTYPE_NAMES
from .folder import index_file, single_file

ENTRY_BYTES = 128  # of the header, for a tensor besides its name
_MAX_HEADER_BYTES = 4 << 20
_PIECE_BYTES = 16 << 20  # copied from a device and written at a time
_SYNC_BYTES = 128 << 20  # the disk takes these while the next are prepared
_WRITERS = 4


def _write_at(descriptor: int, data: Tensor, offset: int) -> None:
    left = data.numpy().data
    while left:
        count = os.pwrite(descriptor, left, offset)
        left, offset = left[count:], offset + count


class _Stream:
    """Bytes from any device to a file. They are gathered there into pieces, which other threads write."""

    def __init__(self, path: Path, offset: int) -> None:
        self._file, self._threads = path.open("wb", buffering=0), ThreadPoolExecutor(_WRITERS + 1)
        self._offset = self._synced = offset
        self._gathered: list[Tensor] = []
        self._gathered_bytes = 0
        self._writes: deque[Future[None]] = deque()
        self._syncs: list[Future[None]] = []

    def write(self, data: Tensor) -> None:
        for part in data.split(_PIECE_BYTES) if len(data) > _PIECE_BYTES else (data,):
            if self._gathered_bytes + len(part) > _PIECE_BYTES or any(
                part.device != x.device for x in self._gathered[:1]
            ):
                self._flush()
            self._gathered.append(part)
            self._gathered_bytes += len(part)

    def _flush(self) -> None:
        if not self._gathered:
            return
        if len(self._writes) >= _WRITERS:
            self._writes.popleft().result()
        piece = self._gathered[0] if len(self._gathered) == 1 else torch.cat(self._gathered)
        if piece.is_cuda:
            piece = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)[: len(piece)].copy_(
                piece
            )
        self._writes.append(self._threads.submit(_write_at, self._file.fileno(), piece.cpu(), self._offset))
        self._offset += len(piece)
        self._gathered, self._gathered_bytes = [], 0
        if self._offset - self._synced >= _SYNC_BYTES and (not self._syncs or self._syncs[-1].done()):
            self._synced = self._offset
            self._syncs.append(self._threads.submit(os.fsync, self._file.fileno()))

    def finish(self, start: bytes) -> None:
        """`start` goes before the first offset."""
        self._flush()
        _write_at(self._file.fileno(), torch.frombuffer(bytearray(start), dtype=torch.uint8), 0)
        for job in (*self._writes, *self._syncs):
            job.result()
        self.close()

    def close(self) -> None:
        self._threads.shutdown()
        self._file.close()


class _Shard:
    def __init__(self, path: Path, header_bytes: int) -> None:
        self.names: list[str] = []
        self.nbytes, self.room = 0, header_bytes - ENTRY_BYTES
        self.stream = _Stream(path, 8 + header_bytes)
        self._header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._header_bytes, self._written = header_bytes, 0
        self._uneven: dict[str, Tensor] = {}  # they go last, so that every tensor stays aligned

    def add(self, name: str, tensor: Tensor) -> None:
        self.names.append(name)
        self.nbytes += tensor.nbytes
        self.room -= len(json.dumps(name)) + ENTRY_BYTES
        if tensor.nbytes % 8:
            self._uneven[name] = tensor.to("cpu", copy=True)
        else:
            self._write(name, tensor)

    def _write(self, name: str, tensor: Tensor) -> None:
        start, self._written = self._written, self._written + tensor.nbytes
        entry = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, self._written)}
        self._header[name] = entry
        if tensor.numel():
            self.stream.write(tensor.flatten().contiguous().view(torch.uint8))

    def finish(self) -> None:
        for name in sorted(self._uneven, key=lambda name: -self._uneven[name].itemsize):
            self._write(name, self._uneven[name])
        header = json.dumps(self._header, separators=(",", ":")).encode().ljust(self._header_bytes)
        assert len(header) == self._header_bytes
        self.stream.finish(len(header).to_bytes(8, "little") + header)


class Shards:
    """header_bytes: enough for the entries of all the tensors, or else more files are begun."""

    def __init__(self, folder: Path, max_bytes: int, header_bytes: int, variant: str | None) -> None:
        self._folder, self._max_bytes, self._variant = folder, max_bytes, variant
        self._header_bytes = min(header_bytes + 1024, _MAX_HEADER_BYTES) // 64 * 64 - 8  # mapped tensors are aligned
        self._shards: list[_Shard] = []
        self._begin()

    def _begin(self) -> None:
        self._shards.append(_Shard(self._folder / f"{len(self._shards)}.part", self._header_bytes))

    def add(self, name: str, tensor: Tensor) -> None:
        shard = self._shards[-1]
        is_full = shard.nbytes + tensor.nbytes > self._max_bytes or shard.room < len(json.dumps(name)) + ENTRY_BYTES
        if shard.names and is_full:
            shard.finish()
            self._begin()
        self._shards[-1].add(name, tensor)

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, error_type: Any, *details: Any) -> None:
        with closing(self._shards[-1].stream):
            if error_type is None:
                self._shards[-1].finish()
                self._name_files()

    def _name_files(self) -> None:
        count, whole = len(self._shards), single_file(self._variant)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(self._shards):
            file = whole if count == 1 else whole.replace(".safetensors", f"-{number + 1:05}-of-{count:05}.safetensors")
            (self._folder / f"{number}.part").rename(self._folder / file)
            weight_map |= dict.fromkeys(shard.names, file)
        if count > 1:
            index = {"metadata": {"total_size": sum(shard.nbytes for shard in self._shards)}, "weight_map": weight_map}
            (self._folder / index_file(self._variant)).write_text(json.dumps(index, indent=2))
