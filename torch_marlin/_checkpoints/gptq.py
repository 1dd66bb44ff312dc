"""GPTQ, AWQ and AutoRound: integers in `qweight`, `qzeros` and `scales`.

Bit width and group size can differ by module, and are read off the shapes.
"""

import re
from functools import partial

from torch import Tensor

from .._weights.formats import FORMATS, ceil_div, in_units
from .files import CPU, FLOATS, Entry, Tensors
from .matrix import Matrix, Reader, split_words, usual_group_size, word_decoder
from .settings import Settings

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field that holds each of eight neighbouring columns


def gptq_reader(tensors: Tensors, settings: Settings) -> Reader:
    settings.choice("bits", (4, 8), None)
    settings.choice("pack_dtype", ("int32", "torch.int32"), None)
    settings.choice("is_marlin_format", (False,), None)
    versions = ("gptq", "gptq_v2")
    version = settings.choice("checkpoint_format", versions, None) or settings.choice("format", versions, "gptq")
    return partial(_read_gptq, tensors, settings, version == "gptq")


def awq_reader(tensors: Tensors, settings: Settings) -> Reader:
    for key, supported in (("bits", 4), ("w_bit", 4), ("version", "gemm"), ("format", "gemm")):
        settings.choice(key, (supported,), None)
    settings.choice("checkpoint_format", ("gemm",), None)
    settings.choice("pack_dtype", ("int32", "torch.int32"), None)
    if str(backend := settings.values.get("backend")).lower() == "llm-awq":
        raise ValueError(f"{settings.where}.backend: must be one that packs as AutoAWQ does, got {backend!r}")
    return partial(_read_awq, tensors, settings)


def autoround_reader(tensors: Tensors, settings: Settings) -> Reader:
    settings.choice("data_type", ("int", "int_sym", "int_asym"), None)
    readers: dict[str, Reader] = {
        "auto_round:auto_gptq": partial(_read_gptq, tensors, settings, True),
        "auto_round": partial(_read_gptq, tensors, settings, False),
        "auto_round:gptqmodel": partial(_read_gptq, tensors, settings, False),
        "auto_round:auto_awq": partial(_read_awq, tensors, settings),
    }
    key = "packing_format" if "packing_format" in settings.values else "backend"  # its name in older exports
    return readers[settings.choice(key, list(readers), "auto_round:auto_gptq")]


def _claim_groups(
    tensors: Tensors, settings: Settings, name: str, rows: int, columns: int, bits: int
) -> tuple[int, Entry, Entry]:
    shape, format = tensors[f"{name}.scales"].shape, FORMATS[f"int{bits}"]
    groups = shape[0] if shape else 0
    stated = settings.get("group_size", int, 0) or settings.get("q_group_size", int, 0)
    even = columns // groups if groups and columns % groups == 0 else 0
    fitting = [size for size in (stated, even, *format.group_sizes) if size > 0 and ceil_div(columns, size) == groups]
    if not fitting:
        raise ValueError(f"{name}.scales: its groups must cover the {columns} columns, got shape {list(shape)}")
    scales = tensors.claim(f"{name}.scales", FLOATS, (groups, rows))
    zeros = tensors.claim(f"{name}.qzeros", ("I32",), (groups, ceil_div(rows * bits, 32)))
    return usual_group_size(fitting[0], columns, format), scales, zeros


def _has_activation_order(settings: Settings, names: list[str]) -> bool:
    """The first entry of `dynamic` that matches overrides the rest. With static groups the columns keep theirs."""
    values = settings.values
    if not values.get("desc_act") and "dynamic" not in values:
        return False
    for pattern, own in settings.get("dynamic", dict, {}).items():
        try:
            found = any(re.match(pattern.removeprefix("+:").removeprefix("-:"), name) for name in names)
        except re.error as error:
            raise ValueError(
                f"{settings.where}.dynamic: must hold valid expressions, got {pattern!r} ({error})"
            ) from None
        if found:
            values = values | Settings(f"{settings.where}.dynamic", own or {}).values
            break
    is_static = values.get("static_groups") or settings.section("meta").values.get("static_groups")
    return Settings(settings.where, values).get("desc_act", bool, False) and not is_static


def _read_gptq(
    tensors: Tensors, settings: Settings, zeros_less_one: bool, name: str, rows: int, columns: int
) -> Matrix | None:
    words = tensors.claim_if_present(f"{name}.qweight", ("I32",), (columns // 8, rows), (columns // 4, rows))
    if words is None:
        return None
    bits = 32 * words.shape[0] // columns
    group_size, scales, zeros = _claim_groups(tensors, settings, name, rows, columns, bits)
    g_idx = tensors.claim_if_present(f"{name}.g_idx", ("I32", "I64"), (columns,))
    if g_idx is None and scales.shape[0] > 1 and _has_activation_order(settings, [name, *tensors.other_names(name)]):
        raise ValueError(f"{name}.g_idx: must be stored, since desc_act is set, and {tensors.where} does not hold it")
    # Version 1 subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
    ones = (0x11111111 if bits == 4 else 0x01010101) * zeros_less_one
    symmetric = settings.values.get("sym") is True

    def zero_points() -> Tensor:
        values = split_words((zeros.read().long() + ones).int(), bits)[:, :rows].T
        # Some writers name one version and store the other. A symmetric weight has only one right answer.
        middle, first = 2 ** (bits - 1), int(values[0, 0])
        return values - first + middle if symmetric and abs(first - middle) == 1 and (values == first).all() else values

    return Matrix(
        name,
        FORMATS[f"int{bits}"],
        group_size,
        (rows, columns),
        stored=lambda n, k: words.read(CPU, in_units(k, 32 // bits), n),
        decode=word_decoder(bits, transposed=True),
        scales=lambda: scales.read().T,
        zeros=zero_points,
        g_idx=g_idx.read if g_idx else None,
    )


def _split_awq(words: Tensor) -> Tensor:
    return split_words(words, 4).unflatten(-1, (-1, 8))[..., _AWQ_FIELDS].flatten(-2).mT


def _read_awq(tensors: Tensors, settings: Settings, name: str, rows: int, columns: int) -> Matrix | None:
    words = tensors.claim_if_present(f"{name}.qweight", ("I32",), (columns, ceil_div(rows, 8)))
    if words is None:
        return None
    # The zero points are stored and used whatever `zero_point` says.
    group_size, scales, zeros = _claim_groups(tensors, settings, name, rows, columns, 4)
    return Matrix(
        name,
        FORMATS["int4"],
        group_size,
        (rows, columns),
        stored=lambda n, k: words.read(CPU, k, in_units(n, 8)),
        decode=_split_awq,
        scales=lambda: scales.read().T,
        zeros=lambda: _split_awq(zeros.read())[:rows],
    )
