"""Drafting and verifying. docs/speculative.md defines each op."""

import torch
from torch import Tensor

from .checks import FLOAT_DTYPES, ID_DTYPES, check_finite, check_tensor
from .registry import op

MAX_CANDIDATES = 64
MAX_VOCAB = 1 << 22
_MAX_POSITIONS = 1 << 30
_IDS, _FLOAT32 = (torch.int64,), (torch.float32,)


def _check_vocab(name: str, columns: int, valid_vocab: int | None) -> int:
    if not 1 <= columns <= MAX_VOCAB:
        raise ValueError(f"{name}: the vocabulary must have 1..{MAX_VOCAB} columns, got {columns}")
    if valid_vocab is not None and not 1 <= valid_vocab <= columns:
        raise ValueError(f"valid_vocab: must lie in 1..{columns}, got {valid_vocab}")
    return columns if valid_vocab is None else valid_vocab


def _check_sampling(like: Tensor, uniforms: Tensor, temperatures: Tensor, greedy_mask: Tensor) -> None:
    check_tensor("uniforms", uniforms, _FLOAT32, like.shape[:2], like.device)
    check_tensor("temperatures", temperatures, _FLOAT32, like.shape[:1], like.device)
    check_tensor("greedy_mask", greedy_mask, (torch.bool,), like.shape[:1], like.device)


@op(
    "(Tensor candidate_ids, Tensor scores, Tensor uniforms, Tensor temperatures, Tensor greedy_mask) -> (Tensor, "
    "Tensor)"
)
def selector_walk(
    candidate_ids: Tensor, scores: Tensor, uniforms: Tensor, temperatures: Tensor, greedy_mask: Tensor
) -> tuple[Tensor, Tensor]:
    check_tensor("candidate_ids", candidate_ids, _IDS, ("requests", "slots", "candidates"), scores.device)
    requests, slots, candidates = candidate_ids.shape
    if not 1 <= candidates <= MAX_CANDIDATES:
        raise ValueError(f"candidate_ids: a slot must have 1..{MAX_CANDIDATES} candidates, got {candidates}")
    check_tensor("scores", scores, FLOAT_DTYPES, (requests, slots, candidates, candidates), scores.device)
    _check_sampling(scores, uniforms, temperatures, greedy_mask)
    return candidate_ids.new_empty(requests, slots), uniforms.new_empty(requests, slots, candidates)


@op("(Tensor logits, int k, int? valid_vocab=None) -> (Tensor, Tensor, Tensor)")
def topk_lse(logits: Tensor, k: int, valid_vocab: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    lead = logits.shape[:-1]
    check_tensor("logits", logits, FLOAT_DTYPES, (*lead, "vocabulary"), logits.device)
    most = min(MAX_CANDIDATES, _check_vocab("logits", logits.shape[-1], valid_vocab))
    if not 1 <= k <= most:
        raise ValueError(f"k: must lie in 1..{most}, got {k}")
    values = logits.new_empty((*lead, k), dtype=torch.float32)
    return values, logits.new_empty((*lead, k), dtype=torch.int64), values.new_empty(lead)


@op(
    "(Tensor base_logits, Tensor anchor_ids, Tensor w1, Tensor w2, Tensor uniforms, Tensor temperatures, Tensor "
    "greedy_mask, int? valid_vocab=None, bool return_q=True) -> (Tensor, Tensor)"
)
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
    device = base_logits.device
    check_tensor("base_logits", base_logits, FLOAT_DTYPES, ("requests", "slots", "vocabulary"), device)
    valid = _check_vocab("base_logits", base_logits.shape[2], valid_vocab)
    check_tensor("anchor_ids", anchor_ids, _IDS, base_logits.shape[:1], device)
    check_tensor("w1", w1, FLOAT_DTYPES, ("vocabulary", "rank"), device)
    check_tensor("w2", w2, FLOAT_DTYPES, ("vocabulary", w1.shape[1]), device)
    for name, table in (("w1", w1), ("w2", w2)):
        if table.shape[0] < valid:
            raise ValueError(f"{name}: must have a row for each of the {valid} tokens, got {table.shape[0]}")
    _check_sampling(base_logits, uniforms, temperatures, greedy_mask)
    return anchor_ids.new_empty(uniforms.shape), uniforms.new_empty(base_logits.shape if return_q else (0,))


@op("(Tensor text, Tensor positions, int count, int longest=16) -> (Tensor, Tensor)")
def lookup_drafts(text: Tensor, positions: Tensor, count: int, longest: int = 16) -> tuple[Tensor, Tensor]:
    check_tensor("text", text, _IDS, ("requests", "positions"), text.device)
    check_tensor("positions", positions, _IDS, text.shape[:1], text.device)
    if not 1 <= text.shape[1] <= _MAX_POSITIONS:
        raise ValueError(f"text: must have 1..{_MAX_POSITIONS} columns, got {text.shape[1]}")
    for name, value in (("count", count), ("longest", longest)):
        if not 1 <= value <= _MAX_POSITIONS:
            raise ValueError(f"{name}: must lie in 1..{_MAX_POSITIONS}, got {value}")
    return text.new_empty(text.shape[0], count), text.new_empty(text.shape[0])


@op("(Tensor confidence, Tensor budget, float survival_eps=1e-06) -> Tensor")
def schedule_verify_lens(confidence: Tensor, budget: Tensor, survival_eps: float = 1e-6) -> Tensor:
    check_tensor("confidence", confidence, FLOAT_DTYPES, ("requests", "slots"), confidence.device)
    check_tensor("budget", budget, ID_DTYPES, (1,) * budget.dim(), confidence.device)
    check_finite("survival_eps", survival_eps)
    return confidence.new_empty(confidence.shape[0], dtype=torch.int32)


def _verdict(
    draft_tokens: Tensor, name: str, target: Tensor, verify_lens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("draft_tokens", draft_tokens, _IDS, ("requests", "slots"), target.device)
    requests, slots = draft_tokens.shape
    check_tensor(name, target, FLOAT_DTYPES, (requests, slots + 1, "vocabulary"), target.device)
    if verify_lens is not None:
        check_tensor("verify_lens", verify_lens, (torch.int32,), (requests,), target.device)
    new = draft_tokens.new_empty
    return new(requests, dtype=torch.int32), new(requests), new(requests, slots + 1)


@op(
    "(Tensor draft_tokens, Tensor target_logits, Tensor? verify_lens=None, int? valid_vocab=None) -> (Tensor, "
    "Tensor, Tensor)"
)
def verify_greedy(
    draft_tokens: Tensor, target_logits: Tensor, verify_lens: Tensor | None = None, valid_vocab: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    out = _verdict(draft_tokens, "target_logits", target_logits, verify_lens)
    _check_vocab("target_logits", target_logits.shape[2], valid_vocab)
    return out


@op(
    "(Tensor draft_tokens, Tensor target_probs, Tensor uniforms, Tensor bonus_uniforms, Tensor? draft_probs=None, "
    "Tensor? draft_ids=None, Tensor? verify_lens=None) -> (Tensor, Tensor, Tensor)"
)
def verify_sampling(
    draft_tokens: Tensor,
    target_probs: Tensor,
    uniforms: Tensor,
    bonus_uniforms: Tensor,
    draft_probs: Tensor | None = None,
    draft_ids: Tensor | None = None,
    verify_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    out = _verdict(draft_tokens, "target_probs", target_probs, verify_lens)
    device, columns = target_probs.device, _check_vocab("target_probs", target_probs.shape[2], None)
    check_tensor("uniforms", uniforms, _FLOAT32, draft_tokens.shape, device)
    check_tensor("bonus_uniforms", bonus_uniforms, _FLOAT32, draft_tokens.shape[:1], device)
    if draft_ids is not None:
        check_tensor("draft_ids", draft_ids, _IDS, (*draft_tokens.shape, "candidates"), device)
        columns = draft_ids.shape[2]
        if draft_probs is None or not columns:
            raise ValueError(
                f"draft_ids: needs draft_probs and at least one candidate, got shape {list(draft_ids.shape)}"
            )
    if draft_probs is not None:
        check_tensor("draft_probs", draft_probs, FLOAT_DTYPES, (*draft_tokens.shape, columns), device)
    return out


@op(
    "(Tensor(a!) anchors, Tensor(b!) positions, Tensor(c!) report, Tensor tokens, Tensor scores, Tensor? active=None) "
    "-> ()"
)
def commit_tokens(
    anchors: Tensor, positions: Tensor, report: Tensor, tokens: Tensor, scores: Tensor, active: Tensor | None = None
) -> None:
    device = scores.device
    check_tensor("tokens", tokens, _IDS, ("requests", "slots + 1"), device)
    check_tensor("scores", scores, FLOAT_DTYPES, (*tokens.shape, "vocabulary"), device)
    _check_vocab("scores", scores.shape[2], None)
    if tokens.shape[1] == 0:
        raise ValueError(f"tokens: must have a column for the bonus token, got shape {list(tokens.shape)}")
    check_tensor("anchors", anchors, _IDS, tokens.shape[:1], device)
    check_tensor("positions", positions, _IDS, ("counters", tokens.shape[0]), device)
    check_tensor("report", report, (torch.float64,), (*tokens.shape, 2), device)
    if active is not None:
        check_tensor("active", active, (torch.bool,), tokens.shape[:1], device)
    for name, written in (("anchors", anchors), ("positions", positions), ("report", report)):
        if any(stride == 0 and size > 1 for size, stride in zip(written.shape, written.stride(), strict=True)):
            raise ValueError(f"{name}: is written, so it must not be expanded, got strides {list(written.stride())}")


@op("(Tensor(a!) buffer, int slot, Tensor hidden, Tensor? residual=None) -> ()", copies_inputs=True)
def capture_hidden(buffer: Tensor, slot: int, hidden: Tensor, residual: Tensor | None = None) -> None:
    check_tensor("buffer", buffer, FLOAT_DTYPES, ("max_tokens", "taps * hidden"), buffer.device)
    check_tensor("hidden", hidden, FLOAT_DTYPES, ("tokens", "hidden"), buffer.device)
    if residual is not None:
        check_tensor("residual", residual, FLOAT_DTYPES, hidden.shape, buffer.device)
    tokens, width = hidden.shape
    if tokens > buffer.shape[0]:
        raise ValueError(f"hidden: the buffer holds {buffer.shape[0]} tokens, got {tokens}")
    if slot < 0 or (slot + 1) * width > buffer.shape[1]:
        raise ValueError(f"slot: must lie within the buffer's {buffer.shape[1]} columns, got {slot} of width {width}")
