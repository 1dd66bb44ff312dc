"""Latent attention, as in DeepSeek-V2, on pages that hold only the compressed keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from .checks import activation_dtypes, check_finite, check_tensor
from .decoder import check_eps
from .pages import check_page_memory, check_places
from .registry import op

MAX_LATENT_WIDTH = 576
_PLACES = "Tensor page_table, Tensor requests, Tensor positions"


class StoreLatents(NamedTuple):
    q: Tensor
    kv: Tensor
    pages: Tensor
    page_table: Tensor
    requests: Tensor
    positions: Tensor
    norm_weight: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    eps: float = 1e-6
    interleaved: bool = False


class AttendLatents(NamedTuple):
    q: Tensor
    q_rotated: Tensor
    pages: Tensor
    page_table: Tensor
    requests: Tensor
    positions: Tensor
    scale: float


def kernels_take_latents(rank: int, rotated: int) -> bool:
    return rank % 16 == 0 and rotated % 16 == 0 and rank <= 512 and rank + rotated <= MAX_LATENT_WIDTH


def _check_pages(call: StoreLatents | AttendLatents, rank: int, rotated: int) -> None:
    q = call.q
    if rank < 1 or rotated % 2 or (q.is_cuda and not kernels_take_latents(rank, rotated)):
        raise ValueError(
            "q: needs a latent, and an even number of rotated columns. On CUDA both are multiples of 16, of at most "
            f"512 and together {MAX_LATENT_WIDTH}, got {rank} and {rotated}"
        )
    check_tensor("pages", call.pages, (q.dtype,), ("pages", "page tokens", rank + rotated), q.device)
    check_page_memory(call.pages, call.page_table, "requests")
    check_places(call)


@op(
    f"(Tensor q, Tensor kv, Tensor(a!) pages, {_PLACES}, Tensor norm_weight, Tensor? cos=None, Tensor? sin=None, "
    "float eps=1e-06, bool interleaved=False) -> Tensor",
    record=StoreLatents,
)
def store_latents(call: StoreLatents) -> Tensor:
    q = call.q
    check_tensor("q", q, activation_dtypes(q.device), ("tokens", "heads", "rotated"), q.device)
    check_tensor("norm_weight", call.norm_weight, (q.dtype,), ("rank",), q.device)
    check_tensor("kv", call.kv, (q.dtype,), (q.shape[0], call.norm_weight.shape[0] + q.shape[2]), q.device)
    _check_pages(call, call.norm_weight.shape[0], q.shape[2])
    if call.cos is not None or call.sin is not None:
        for name, table in (("cos", call.cos), ("sin", call.sin)):
            if table is None:
                raise ValueError(f"{name}: cos and sin must be given together, got None")
            check_tensor(name, table, (torch.float32,), (q.shape[0], q.shape[2] // 2), q.device)
    check_eps(call.eps)
    return q.new_empty(q.shape)


@op(f"(Tensor q, Tensor q_rotated, Tensor pages, {_PLACES}, float scale) -> Tensor", record=AttendLatents)
def attend_latents(call: AttendLatents) -> Tensor:
    q = call.q
    check_tensor("q", q, activation_dtypes(q.device), ("tokens", "heads", "rank"), q.device)
    check_tensor("q_rotated", call.q_rotated, (q.dtype,), (*q.shape[:2], "rotated"), q.device)
    if q.shape[1] < 1:
        raise ValueError(f"q: must have heads, got shape {list(q.shape)}")
    _check_pages(call, q.shape[2], call.q_rotated.shape[2])
    check_finite("scale", call.scale)
    return q.new_empty(q.shape)
