"""`verify_sampling`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ...meta.registry import on_cuda
from ..tensors import contiguous
from .choosing import BLOCK, Choosing, Chunks, RowsParams, Verdict, VerdictParams


class SamplingParams(NamedTuple):
    verdict: VerdictParams
    target: RowsParams
    draft: RowsParams
    draft_ids: Reads
    uniforms: Reads
    bonus_uniforms: Reads
    masses: Writes
    columns: int
    chunk_columns: int
    chunks: int
    candidates: int
    drawing: bool


@dataclass(frozen=True)
class VerifySampling(Choosing):
    source = "sampling/verify_sampling.cu"
    params = SamplingParams


@on_cuda
def verify_sampling(
    out: Verdict,
    draft_tokens: Tensor,
    target_probs: Tensor,
    uniforms: Tensor,
    bonus_uniforms: Tensor,
    draft_probs: Tensor | None = None,
    draft_ids: Tensor | None = None,
    verify_lens: Tensor | None = None,
) -> None:
    requests, chunks = len(draft_tokens), Chunks.of(target_probs.shape[2])
    params = SamplingParams(
        verdict=VerdictParams.of(out, draft_tokens, verify_lens),
        target=RowsParams.of(target_probs),
        draft=RowsParams.of(draft_probs),
        draft_ids=contiguous(draft_ids),
        uniforms=uniforms.contiguous(),
        bonus_uniforms=bonus_uniforms.contiguous(),
        masses=uniforms.new_empty(requests, chunks.number, 2),
        columns=chunks.columns,
        chunk_columns=chunks.size,
        chunks=chunks.number,
        candidates=0 if draft_ids is None else draft_ids.shape[2],
        drawing=False,
    )
    chain = Chain(target_probs.get_device())
    chain.launch(VerifySampling(), params, (requests, chunks.number, 1), BLOCK)
    chain.launch(VerifySampling(), params._replace(drawing=True), (requests, 1, 1), BLOCK)
