"""`verify_greedy`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads
from ...meta.registry import on_cuda
from .choosing import BLOCK, Choosing, Chunks, Verdict, VerdictParams
from .summarize_rows import summarize_rows


class GreedyParams(NamedTuple):
    verdict: VerdictParams
    summaries: Reads
    chunks: int


@dataclass(frozen=True)
class VerifyGreedy(Choosing):
    source = "sampling/verify_greedy.cu"
    params = GreedyParams


@on_cuda
def verify_greedy(
    out: Verdict,
    draft_tokens: Tensor,
    target_logits: Tensor,
    verify_lens: Tensor | None = None,
    valid_vocab: int | None = None,
) -> None:
    verdict = VerdictParams.of(out, draft_tokens, verify_lens)
    chain, chunks = Chain(target_logits.get_device()), Chunks.of(valid_vocab or target_logits.shape[2])
    summaries = summarize_rows(chain, target_logits, chunks, with_mass=False)
    params = GreedyParams(verdict=verdict, summaries=summaries, chunks=chunks.number)
    chain.launch(VerifyGreedy(), params, (len(draft_tokens), 1, 1), BLOCK)
