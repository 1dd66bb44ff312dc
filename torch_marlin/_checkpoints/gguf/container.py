"""The settings and tensors of a GGUF file, or of all the parts of a split one."""

import struct
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf

from .weights import Weight

_MAX_ENTRIES = 1 << 16  # of settings, and of tensors
_MAX_LISTED = 1 << 12  # a longer list is a vocabulary's
_MAX_VOCABULARY = 1 << 22
TOKENS_KEY = "tokenizer.ggml.tokens"


class _Reader(gguf.GGUFReader):
    """It trusts no size in the header, and steps over the vocabulary, which would take seconds and a gigabyte."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if (end := offset + dtype().itemsize * int(count)) > len(self.data):
            raise ValueError(f"its header needs {end:,} bytes, and it has {len(self.data):,}")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        return super()._build_fields(offs, _checked("settings", count, _MAX_ENTRIES))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _checked("tensors", count, _MAX_ENTRIES))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("=IQ", data, orig_offs)
        if item_type == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists")
        if _checked("items in a list", count, _MAX_VOCABULARY) <= _MAX_LISTED:
            return super()._get_field_parts(orig_offs, raw_type)
        end = orig_offs + 12
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("Q", data, end)[0]
        else:
            end += count * self.gguf_scalar_to_np[gguf.GGUFValueType(item_type)]().itemsize
        if end > len(data):
            raise ValueError(f"its header needs {end:,} bytes, and it has {len(data):,}")
        return end - orig_offs, [], [], []

    def long_list(self, field: Any) -> list[Any]:
        """One that was stepped over. The field's parts are then its name and type, which the list follows."""
        data = self.data.data
        offset = field.offset + sum(part.nbytes for part in field.parts)
        item_type, count = struct.unpack_from("=IQ", data, offset)
        offset += 12
        if item_type != gguf.GGUFValueType.STRING:
            return list(self._get(offset, self.gguf_scalar_to_np[gguf.GGUFValueType(item_type)], count).tolist())
        strings = []
        for _ in range(count):
            start = offset + 8
            offset = start + struct.unpack_from("Q", data, offset)[0]
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings

    def settings(self, long_lists: Collection[str]) -> dict[str, Any]:
        """Of the long lists, only those that are named."""
        settings = {}
        for name, field in self.fields.items():
            if field.types:
                settings[name] = field.contents()
            elif name in long_lists:
                settings[name] = self.long_list(field)
        return settings

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        known = set(gguf.GGMLQuantizationType)
        for field in fields:
            if (kind := int(field.parts[4][0])) not in known:
                raise ValueError(f"{field.name} has the type {kind}, which the gguf package does not know")
        super()._build_tensors(start_offs, fields)
        for first, second in pairwise(sorted(self.tensors, key=lambda tensor: tensor.data_offset)):
            if first.data_offset + first.n_bytes > second.data_offset:
                raise ValueError(f"its {first.name} and {second.name} overlap")


def _checked(subject: str, count: int, most: int) -> int:
    if count > most:
        raise ValueError(f"its header counts {int(count):,} {subject}")
    return count


def _read(path: Path) -> _Reader:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: is missing")
    try:
        return _Reader(path)
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise ValueError(f"{path}: must be a whole GGUF file ({error})") from None


def read_settings(path: Path) -> dict[str, Any]:
    """With all of the tokenizer's lists."""
    reader = _read(path)
    return reader.settings(long_lists=reader.fields)


def read_parts(paths: Sequence[Path]) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The first part's settings, and all the tensors. The files are mapped, and no tensor is read."""
    readers = [_read(path) for path in paths]
    settings = readers[0].settings(long_lists=[TOKENS_KEY])
    if (count := settings.get("split.count", 1) or 1) != len(paths):
        raise ValueError(f"{paths[0]}: must be named like NAME-00001-of-{count:05}.gguf, as one of {count} parts")
    weights = {}
    for path, reader in zip(paths, readers, strict=True):
        for tensor in reader.tensors:
            if tensor.name in weights:
                raise ValueError(f"{tensor.name}: must be stored once, got another copy in {path}")
            weights[tensor.name] = Weight(tensor.name, tensor.tensor_type, tensor.data)
    return settings, weights
