"""Writes the compressed-tensors format."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._weights.codes import join_nibbles
from .._weights.formats import FP8_BLOCK, PER_CHANNEL
from .._weights.plain import Plain
from .files import INDEX_FILE, SINGLE_FILE

_OLD_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(hf_)?quant(ize|ization)?_config\.json")


def _join_words(fields: Tensor, bits: int) -> Tensor:
    return (
        (join_nibbles(fields) if bits == 4 else fields).flatten().contiguous().view(torch.int32).view(len(fields), -1)
    )


def encode(name: str, plain: Plain) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a stack of one matrix, by suffix, and its scheme."""
    codes, scales, format = plain.codes[0], plain.scales[0], plain.format
    weights: dict[str, Any] = {"num_bits": format.bits, "type": "int" if format.is_integer else "float"}
    weights |= {"symmetric": plain.zeros is None, "dynamic": False, "strategy": "channel"}
    if plain.group_size != PER_CHANNEL:
        weights |= {"strategy": "group", "group_size": plain.group_size}
    if len(format.scale_types) == 1:
        weights["scale_dtype"] = str(scales.dtype)
    if plain.g_idx is not None and not format.is_integer:
        raise ValueError(f"{name}: compressed-tensors has activation order only for integers, got {format.name}")

    tensors = {"weight_scale": scales}
    if format.is_integer:
        kind = "pack-quantized"
        tensors |= {"weight_packed": _join_words(codes, format.bits), "weight_shape": torch.tensor(codes.shape)}
        if plain.zeros is not None:
            tensors["weight_zero_point"] = _join_words(plain.zeros[0].T, format.bits).T
        if plain.g_idx is not None:
            tensors["weight_g_idx"], weights["actorder"] = plain.g_idx[0, 0], "group"
    elif format.bits == 4:
        kind, tensors["weight_packed"] = f"{format.name}-pack-quantized", join_nibbles(codes)
        if plain.global_scale is not None:
            if (plain.global_scale != plain.global_scale[0, 0]).any():
                raise ValueError(
                    f"{name}: compressed-tensors has one global scale a matrix, got one that varies by row"
                )
            tensors["weight_global_scale"], weights["strategy"] = plain.global_scale[0, :1].reciprocal(), "tensor_group"
    else:
        kind = "mxfp8-quantized" if format.name == "mxfp8" else "float-quantized"
        tensors["weight"] = codes.view(torch.float8_e4m3fn)
        if _has_block_scales(plain):
            tensors["weight_scale"] = scales[::FP8_BLOCK]
            weights |= {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK], "group_size": None}
    return tensors, {"format": kind, "weights": weights}


def _has_block_scales(plain: Plain) -> bool:
    if plain.format.name != "fp8" or plain.group_size == PER_CHANNEL:
        return False
    spread = plain.scales[:, ::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 1)[:, : plain.scales.shape[1]]
    return torch.equal(spread, plain.scales)


def describe(schemes: dict[str, dict[str, Any]], unquantized: list[str]) -> dict[str, Any]:
    """The `quantization_config` for the schemes of the named modules. The commonest one targets `Linear`."""
    by_scheme: dict[str, list[str]] = {}
    for name, scheme in schemes.items():
        by_scheme.setdefault(json.dumps(scheme), []).append(name)
    ranked = sorted(by_scheme.items(), key=lambda item: -len(item[1]))
    groups = [
        json.loads(text) | {"targets": names if rank else ["Linear"]} for rank, (text, names) in enumerate(ranked)
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{rank}": group for rank, group in enumerate(groups)},
        "ignore": unquantized,
    }


class Shards:
    """Collects tensors on the CPU and writes them out whenever a shard is full."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        self._written: list[list[str]] = []

    def add(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._max_bytes:
            self._flush()
        self._pending[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def _flush(self) -> None:
        from safetensors.torch import save_file

        save_file(self._pending, self._folder / f"{len(self._written)}.part", {"format": "pt"})
        self._written.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = SINGLE_FILE if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            (self._folder / f"{number}.part").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder` once it is complete.

    What else `folder` holds, such as a tokenizer, stays. After a failure it is as it was.
    """
    folder = folder.expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder: must be a folder, got the file {folder}")
    if Path.cwd().is_relative_to(folder) or os.path.ismount(folder):
        raise ValueError(
            f"folder: is swapped as a whole, so it cannot be a mount or hold the working directory, got {folder}"
        )
    draft, old = (folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.{role}") for role in ("new", "old"))
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if folder.exists():
            replaced = [
                path.name
                for path in folder.iterdir()
                if _OLD_FILES.fullmatch(path.name) or (draft / path.name).exists()
            ]
            shutil.copytree(
                folder,
                draft,
                symlinks=True,
                ignore=lambda directory, names: replaced if Path(directory) == folder else [],
                copy_function=_link_or_copy,
                dirs_exist_ok=True,
            )
            folder.rename(old)
        draft.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
