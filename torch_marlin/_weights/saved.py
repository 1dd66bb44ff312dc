"""The saved form of a weight: plain tensors that no change to the kernels' tiles can outdate."""

import functools
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from .codes import join_fields, split_fields
from .formats import find_format
from .layout import Layout
from .plain import TENSOR_FIELDS, Plain, checked_plain
from .tiling import chunks, untile

VERSION = 1
REQUIRED_KEYS = ("header", "codes", "scales")
KEYS = ("header", *TENSOR_FIELDS)


def to_saved(data: Tensor, layout: Layout) -> dict[str, Tensor]:
    """CPU tensors, so that saving a model takes no more memory on its device. Meta data gives meta tensors."""
    header = {"version": VERSION, "format": layout.format.name, "group_size": layout.group_size}
    saved = {"header": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu")}
    parts = [] if data.is_meta else list(chunks(len(data), layout.rows * layout.columns, data.device))
    for part in parts or [slice(None)]:
        for name, tensor in untile(data[part], layout).tensors().items():
            if name == "codes":
                tensor = join_fields(tensor, layout.format.bits)
            if tensor.dtype == torch.float8_e4m3fn:  # which plain pickles cannot hold
                tensor = tensor.view(torch.uint8)
            if name not in saved:
                saved[name] = tensor.new_empty(len(data), *tensor.shape[1:], device="meta" if data.is_meta else "cpu")
            saved[name][part] = tensor
    return saved


@functools.lru_cache(maxsize=64)
def stand_ins(experts: int, layout: Layout) -> dict[str, Tensor]:
    """The shapes and dtypes of `to_saved`, on the meta device."""
    data = torch.empty(experts, layout.expert_bytes, dtype=torch.uint8, device="meta")
    return {key: tensor.to("meta") for key, tensor in to_saved(data, layout).items()}


def from_saved(saved: Mapping[str, Tensor], device: torch.device) -> Plain:
    try:
        header = json.loads(bytes(saved["header"].tolist()))
        version, name, group_size = header["version"], header["format"], header["group_size"]
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise ValueError(f"header: is not that of a torch_marlin weight ({error})") from error
    if version != VERSION:
        raise ValueError(f"header: this release reads saved weights of version {VERSION}, got {version!r}")
    format = find_format(name)
    tensors = {key: saved[key].to(device) for key in TENSOR_FIELDS if key in saved}
    codes, g_idx = tensors["codes"], tensors.get("g_idx")
    if codes.dtype == torch.uint8 and codes.dim():
        codes = split_fields(codes, format.bits)
    if g_idx is not None and g_idx.dim() == 3:
        g_idx = g_idx.squeeze(1)
    zeros, global_scale = tensors.get("zeros"), tensors.get("global_scale")
    return checked_plain(codes, tensors["scales"], format, group_size, zeros, g_idx, global_scale)
