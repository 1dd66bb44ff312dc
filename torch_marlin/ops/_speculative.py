"""Drafting and verifying. docs/speculative.md gives the exact rules.

B requests, S draft slots, K candidates, V logit columns. Ids are int64, lengths int32, and uniforms,
temperatures and returned probabilities float32. Columns from `valid_vocab` on do not exist. No
value in a tensor can cause a fault, and one request's values never reach another's result.
"""

import torch
from torch import Tensor

from ..meta.checks import require_tensors


def selector_walk(
    candidate_ids: Tensor, scores: Tensor, uniforms: Tensor, temperatures: Tensor, greedy_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Walks left to right through candidate_ids [B, S, K], K <= 64. Returns tokens [B, S] and their laws q [B, S, K].

    scores: [B, S, K, K], by (previous candidate, this candidate); the walk starts from candidate 0.
    uniforms: [B, S]. temperatures, greedy_mask: [B].
    """
    return torch.ops.marlin.selector_walk.default(candidate_ids, scores, uniforms, temperatures, greedy_mask)


def topk_lse(logits: Tensor, k: int, valid_vocab: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The k <= 64 best of logits [..., V] as (values, ids), ties to the lower id, and the rows' log-sum-exp."""
    return torch.ops.marlin.topk_lse.default(logits, k, valid_vocab)


def markov_walk(
    base_logits: Tensor,
    anchor_ids: Tensor,
    w1: Tensor,
    w2: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
    valid_vocab: int | None = None,
    return_q: bool = True,
) -> tuple[Tensor, Tensor]:
    """Draws each slot from base_logits [B, S, V] + w2 @ w1[previous token], starting from anchor_ids [B].

    w1, w2: [vocabulary, rank]. Returns tokens [B, S] and their laws q [B, S, V], empty unless `return_q`.
    """
    return torch.ops.marlin.markov_walk.default(
        base_logits, anchor_ids, w1, w2, uniforms, temperatures, greedy_mask, valid_vocab, return_q
    )


def lookup_drafts(text: Tensor, positions: Tensor, count: int, longest: int = 16) -> tuple[Tensor, Tensor]:
    """Finds the tokens of text [B, T] that end at positions [B] earlier in their row, and copies what followed there.

    Returns tokens [B, count], and each match's length [B] in int64, from 0 to `longest`.
    """
    return torch.ops.marlin.lookup_drafts.default(text, positions, count, longest)


def schedule_verify_lens(confidence: Tensor, budget: Tensor | int, survival_eps: float = 1e-6) -> Tensor:
    """Gives `budget` draft tokens to the slots of confidence [B, S] that are likeliest to be reached.

    Returns lengths [B] in 1..S+1, counting the anchor. Under a CUDA graph pass a one-element tensor.
    """
    if budget is not None and not isinstance(budget, Tensor):
        require_tensors(confidence=confidence)
        budget = confidence.new_full((1,), budget, dtype=torch.int64)
    return torch.ops.marlin.schedule_verify_lens.default(confidence, budget, survival_eps)


def verify_greedy(
    draft_tokens: Tensor, target_logits: Tensor, verify_lens: Tensor | None = None, valid_vocab: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Accepts draft_tokens [B, S] while they are the best of target_logits [B, S+1, V].

    Returns num_accepted [B], the bonus token [B], and tokens [B, S+1]: the accepted drafts, the bonus, then -1.
    """
    return torch.ops.marlin.verify_greedy.default(draft_tokens, target_logits, verify_lens, valid_vocab)


def verify_sampling(
    draft_tokens: Tensor,
    target_probs: Tensor,
    uniforms: Tensor,
    bonus_uniforms: Tensor,
    draft_probs: Tensor | None = None,
    draft_ids: Tensor | None = None,
    verify_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `verify_greedy`, but the tokens are distributed as target_probs [B, S+1, V].

    uniforms: [B, S]; bonus_uniforms: [B]. The drafts' law is draft_probs [B, S, V], or draft_probs
    over draft_ids [B, S, K], or without either a point mass.
    """
    return torch.ops.marlin.verify_sampling.default(
        draft_tokens, target_probs, uniforms, bonus_uniforms, draft_probs, draft_ids, verify_lens
    )


def commit_tokens(
    anchors: Tensor, positions: Tensor, report: Tensor, tokens: Tensor, scores: Tensor, active: Tensor | None = None
) -> None:
    """Moves each request on by its int64 tokens [B, S+1], as `verify_greedy` and `verify_sampling` return them.

    It writes the last of them to anchors [B], and adds their number to each row of positions [counters, B]; both are
    int64. The float64 report [B, S+1, 2] gets each token and its entry of scores [B, S+1, V], and after them -1 and 0.

    positions: a row for each count that a request keeps, such as its place in the cache and its rotary position.
    scores: logits or probabilities, of 16 or 32 bits.
    active: bool [B], where only some requests take their tokens. The first three must overlap no other tensor.
    """
    torch.ops.marlin.commit_tokens.default(anchors, positions, report, tokens, scores, active)


def capture_hidden(buffer: Tensor, slot: int, hidden: Tensor, residual: Tensor | None = None) -> None:
    """buffer[:T, slot * H : (slot + 1) * H] = hidden [T, H] + residual. The inputs may be views of the buffer."""
    torch.ops.marlin.capture_hidden.default(buffer, slot, hidden, residual)
