"""`markov_walk`: two kernels for each slot."""

from torch import Tensor

from ..._runtime.chain import Chain
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from .choosing import BLOCK, RowsParams
from .draw_tokens import PIECE_COLUMNS, DrawParams, DrawTokens
from .markov_scores import BLOCK_REQUESTS, CHUNK_COLUMNS, MarkovParams, MarkovScores


@on_cuda
def markov_walk(
    out: tuple[Tensor, Tensor],
    base_logits: Tensor,
    anchor_ids: Tensor,
    w1: Tensor,
    w2: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
    valid_vocab: int | None = None,
    return_q: bool = True,
) -> None:
    tokens, q = out
    requests, slots, columns = base_logits.shape
    valid = valid_vocab or columns
    chunks, q_pieces = ceil_div(valid, CHUNK_COLUMNS), ceil_div(columns, PIECE_COLUMNS) if return_q else 0
    uniforms, temperatures, greedy_mask = (tensor.contiguous() for tensor in (uniforms, temperatures, greedy_mask))
    scores, summaries = uniforms.new_empty(requests, valid), tokens.new_empty(requests, chunks, 2)
    chain, scorer, previous = Chain(tokens.get_device()), MarkovScores.for_tables(w1, w2), anchor_ids
    for slot in range(slots):
        scoring = MarkovParams(
            base=RowsParams.of(base_logits[:, slot]),
            w1=RowsParams.of(w1),
            w2=RowsParams.of(w2),
            previous=previous,
            previous_stride=previous.stride(0),
            temperatures=temperatures,
            z=scores,
            summaries=summaries,
            requests=requests,
            columns=valid,
            rank=w1.shape[1],
            w1_rows=len(w1),
            slot=slot,
            w2_is_settled=chain.is_settled(w2),
        )
        chain.launch(scorer, scoring, (ceil_div(requests, BLOCK_REQUESTS), chunks, 1), BLOCK)
        previous = tokens[:, slot]
        drawing = DrawParams(
            scores=scores,
            summaries=summaries,
            uniforms=uniforms[:, slot],
            temperatures=temperatures,
            greedy_mask=greedy_mask,
            tokens=previous,
            q=q[:, slot] if return_q else None,
            slots=slots,
            columns=valid,
            chunk_columns=CHUNK_COLUMNS,
            chunks=chunks,
            q_columns=columns,
        )
        chain.launch(DrawTokens(), drawing, (requests, 1 + q_pieces, 1), BLOCK)
