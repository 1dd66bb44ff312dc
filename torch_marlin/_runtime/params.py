"""A kernel's parameter struct as a NamedTuple, whose fields have the names and types of the C++ ones."""

import functools
import itertools
import struct
import typing
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

Pointer = Tensor | int | None
Reads = Annotated[Pointer, "reads"]  # const T*
Writes = Annotated[Pointer, "writes"]  # T*
U32 = Annotated[int, "uint32"]
I64 = Annotated[int, "int64"]
FloatType = Annotated[int, "float_type"]

_FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # FloatType in csrc/common/numbers.cuh
_PLAIN_KINDS = {int: "int32", bool: "int32", float: "float32"}
_CODES = {"reads": "P", "writes": "P", "int32": "i", "uint32": "I", "int64": "q", "float32": "f", "float_type": "i"}


def address(pointer: Pointer) -> int:
    return 0 if pointer is None else pointer if isinstance(pointer, int) else pointer.data_ptr()


def float_type(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _FLOAT_TYPES[tensor.dtype]


class Field(NamedTuple):
    path: str  # "weights.rows"
    kind: str  # as FieldKind in csrc/common/params.cuh
    offset: int


class Array(NamedTuple):
    """Annotates a field that holds so many structs, which have no structs within them."""

    element: type
    length: int


Member = str | type | Array


def _members(params_type: type) -> Iterator[tuple[str, Member]]:
    """Each field's name, and its kind or, for a nested struct, its type."""
    for name, hint in typing.get_type_hints(params_type, include_extras=True).items():
        yield name, hint.__metadata__[0] if hasattr(hint, "__metadata__") else _PLAIN_KINDS.get(hint, hint)


def _alignment(member: Member) -> int:
    if isinstance(member, str):
        return struct.calcsize(_CODES[member])
    if isinstance(member, Array):
        return _alignment(member.element)
    return max(_alignment(inner) for _, inner in _members(member))


class Packing:
    """Where C++ puts each field."""

    def __init__(self, params_type: type) -> None:
        self.fields: list[Field] = []
        self.format = ""  # in the notation of the `struct` module
        self._structs: dict[str, list[str]] = {}
        self._add(params_type, "")
        self.size = struct.calcsize(self.format)
        self.pointers = [number for number, field in enumerate(self.fields) if _CODES[field.kind] == "P"]
        self.written = [number for number, field in enumerate(self.fields) if field.kind == "writes"]
        self._values = attrgetter(*(field.path for field in self.fields if "[" not in field.path))
        self._arrays = [at for at, (_, member) in enumerate(_members(params_type)) if isinstance(member, Array)]

    def _add(self, params_type: type, prefix: str) -> None:
        padding = "0q" if _alignment(params_type) == 8 else ""
        self.format += padding
        self._structs[prefix] = [name for name, _ in _members(params_type)]
        for name, member in _members(params_type):
            is_after_array = not prefix and self.fields and "[" in self.fields[-1].path
            assert isinstance(member, Array) or not is_after_array, "arrays come last"
            if isinstance(member, str):
                self.format += _CODES[member]
                self.fields.append(Field(prefix + name, member, struct.calcsize(self.format) - _alignment(member)))
            elif isinstance(member, Array):
                assert not prefix, "no nested struct has an array"
                for index in range(member.length):
                    self._add(member.element, f"{name}[{index}].")
            else:
                self._add(member, f"{prefix}{name}.")
        self.format += padding

    def flatten(self, params: tuple[Any, ...]) -> list[Any]:
        """The fields' values, with addresses for tensors."""
        values = list(self._values(params))
        for at in self._arrays:
            values += itertools.chain.from_iterable(params[at])
        for number in self.pointers:
            values[number] = address(values[number])
        return values

    def assertions(self, kernel: str) -> str:
        """C++ that compiles only if the kernel's struct has exactly these fields, with these types, in this order."""
        lines = ['#include "common/params.cuh"', f"using Packed = decltype(params_of({kernel}));"]
        lines += [f"TM_CHECK_FIELD(Packed, {field.path}, {field.offset}, {field.kind});" for field in self.fields]
        lines.append("TM_DEVICE void has_no_other_field(Packed p) {")
        for prefix, names in self._structs.items():
            lines.append(
                f"  {{ [[maybe_unused]] auto [{', '.join(f'{name}_' for name in names)}] = p.{prefix}"[:-1] + "; }"
            )
        return "\n".join((*lines, "}", ""))


packing_of = functools.cache(Packing)
