"""Drafting and verifying on the CPU."""

from contextlib import suppress
from itertools import cycle, islice, takewhile
from operator import eq

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..meta.registry import on_cpu
from . import calls

Verdict = tuple[Tensor, Tensor, Tensor]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    """For each row, the last positive weight that starts at or before uniform * total; 0 if there is none."""
    sums = weights.cumsum(-1)
    target = torch.where(uniforms > 0, uniforms * sums[:, -1], 0)
    reached = (weights > 0) & (pad(sums[:, :-1], (1, 0)) <= target[:, None])
    return (reached * torch.arange(weights.shape[1], device=weights.device)).amax(-1)


def _draw(scores: Tensor, temperatures: Tensor, greedy: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    best, top = scores.argmax(-1), scores.amax(-1, keepdim=True)
    sampled = ~greedy & (temperatures >= 2.0**-126) & temperatures.isfinite() & top[:, 0].isfinite()
    weights = torch.where(
        sampled[:, None], ((scores - top) / temperatures[:, None]).exp(), one_hot(best, scores.shape[1])
    )
    return _pick(weights, uniforms), weights / weights.sum(-1, keepdim=True)


@on_cpu
def selector_walk(
    out: tuple[Tensor, Tensor],
    candidate_ids: Tensor,
    scores: Tensor,
    uniforms: Tensor,
    temperatures: Tensor,
    greedy_mask: Tensor,
) -> None:
    tokens, q = out
    requests = torch.arange(len(scores), device=scores.device)
    previous = torch.zeros_like(requests)
    for slot in range(scores.shape[1]):
        previous, q[:, slot] = _draw(
            scores[requests, slot, previous].float(), temperatures, greedy_mask, uniforms[:, slot]
        )
        tokens[:, slot] = candidate_ids[requests, slot, previous]


@on_cpu
def topk_lse(out: tuple[Tensor, Tensor, Tensor], logits: Tensor, k: int, valid_vocab: int | None = None) -> None:
    logits = logits[..., :valid_vocab].float()
    values, ids = logits.sort(dim=-1, descending=True, stable=True)
    lse = torch.where(values[..., 0].isfinite(), logits.logsumexp(-1), values[..., 0])
    for target, result in zip(out, (values[..., :k], ids[..., :k], lse), strict=True):
        target.copy_(result)


@on_cpu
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
    valid = valid_vocab or base_logits.shape[2]
    previous, table = anchor_ids.clamp(0, len(w1) - 1), w2[:valid].float()
    q.zero_()
    for slot in range(base_logits.shape[1]):
        scores = base_logits[:, slot, :valid].float() + w1[previous].float() @ table.T
        previous, law = _draw(scores, temperatures, greedy_mask, uniforms[:, slot])
        tokens[:, slot] = previous
        if return_q:
            q[:, slot, :valid] = law


def _best_match(text: list[int], longest: int) -> tuple[int, int]:
    """Its length, and how far before the text's end it ends."""
    backwards = text[::-1]
    best = (0, 1)
    distance = 0
    with suppress(ValueError):
        while best[0] < longest:
            distance = backwards.index(backwards[0], distance + 1)
            same = map(eq, backwards, backwards[distance : distance + longest])
            if (length := sum(takewhile(bool, same))) > best[0]:
                best = (length, distance)
    return best


@on_cpu
def lookup_drafts(out: tuple[Tensor, Tensor], text: Tensor, positions: Tensor, count: int, longest: int = 16) -> None:
    for row, position in enumerate(positions.tolist()):
        own = text[row, : max(position, 0) + 1].tolist()
        out[1][row], period = _best_match(own, longest)
        out[0][row] = torch.tensor(list(islice(cycle(own[-period:]), count)), device="cpu")


@on_cpu
def schedule_verify_lens(out: Tensor, confidence: Tensor, budget: Tensor, survival_eps: float = 1e-6) -> None:
    survival = confidence.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for slot in range(1, len(survival)):  # cumprod would multiply in float64
        survival[slot] *= survival[slot - 1]
    eligible = (survival.flatten() >= survival_eps).nonzero()[:, 0]
    admitted = eligible[survival.flatten()[eligible].argsort(descending=True, stable=True)][: max(int(budget), 0)]
    out.copy_(1 + (admitted % max(len(out), 1)).bincount(minlength=len(out)))


def _accept(passes: Tensor, verify_lens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The number of leading passes among the drafts on trial, and whether a draft was rejected."""
    requests, slots = passes.shape
    trial = (
        passes.new_full((requests,), slots, dtype=torch.int64)
        if verify_lens is None
        else verify_lens.clamp(1, slots + 1) - 1
    )
    accepted = torch.minimum(passes.cumprod(1).sum(1), trial)
    return accepted, accepted < trial


def _write(out: Verdict, drafts: Tensor, accepted: Tensor, bonus: Tensor) -> None:
    kept = torch.arange(drafts.shape[1] + 1, device=drafts.device) < accepted[:, None]
    tokens = torch.where(kept, pad(drafts, (0, 1)), -1).scatter(1, accepted[:, None], bonus[:, None])
    for target, result in zip(out, (accepted, bonus, tokens), strict=True):
        target.copy_(result)


@on_cpu
def verify_greedy(
    out: Verdict,
    draft_tokens: Tensor,
    target_logits: Tensor,
    verify_lens: Tensor | None = None,
    valid_vocab: int | None = None,
) -> None:
    if calls.verify_greedy(out, draft_tokens, target_logits, verify_lens, valid_vocab):
        return
    best = target_logits[..., :valid_vocab].argmax(-1)
    accepted, _ = _accept(draft_tokens == best[:, :-1], verify_lens)
    _write(out, draft_tokens, accepted, best.gather(1, accepted[:, None])[:, 0])


def _law(values: Tensor) -> Tensor:
    return torch.where((values >= 0) & (values <= 1), values.float(), 0)


@on_cpu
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
    requests, _, columns = target_probs.shape

    def known(ids: Tensor) -> Tensor:
        return torch.where((ids >= 0) & (ids < columns), ids, columns)  # an extra column takes the others

    p, drafts = pad(_law(target_probs), (0, 1)), known(draft_tokens)[..., None]
    q = torch.zeros_like(p)
    if draft_probs is None:
        q.scatter_(2, drafts, 1.0)
    elif draft_ids is None:
        q[:, :-1, :-1] = _law(draft_probs)
    else:
        q.scatter_(2, known(draft_ids), _law(draft_probs))
    p_draft, q_draft = (law.gather(2, drafts)[..., 0] for law in (p, q))
    accepted, rejected = _accept(
        (q_draft > 0) & (torch.where(uniforms > 0, uniforms * q_draft, 0) < p_draft), verify_lens
    )
    p_row, q_row = (law[torch.arange(requests, device=p.device), accepted] for law in (p, q))
    residual = (p_row - q_row).clamp(min=0)
    weights = torch.where((rejected & residual.any(-1))[:, None], residual, p_row)
    _write(out, draft_tokens, accepted, _pick(weights, bonus_uniforms))


@on_cpu
def commit_tokens(
    out: None,
    anchors: Tensor,
    positions: Tensor,
    report: Tensor,
    tokens: Tensor,
    scores: Tensor,
    active: Tensor | None = None,
) -> None:
    if calls.commit_tokens(anchors, positions, report, tokens, scores, active):
        return
    ids = tokens.clamp(0, scores.shape[2] - 1)
    is_token = ids == tokens
    if active is not None:
        is_token &= active[:, None]
    is_taken = is_token.cummin(1).values
    counts = is_taken.sum(1)
    report[..., 0] = ids.where(is_taken, -1)
    report[..., 1] = scores.detach().gather(2, ids[..., None])[..., 0].where(is_taken, 0)
    anchors.copy_(torch.cat((anchors[:, None], ids), 1).gather(1, counts[:, None])[:, 0])
    positions += counts


@on_cpu
def capture_hidden(out: None, buffer: Tensor, slot: int, hidden: Tensor, residual: Tensor | None = None) -> None:
    tokens, width = hidden.shape
    buffer[:tokens, slot * width : (slot + 1) * width] = (
        hidden.clone() if residual is None else hidden.float() + residual.float()
    )
