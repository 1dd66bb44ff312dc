"""What turns a drafter's states, or the text itself, into drafts. docs/speculative.md gives their formulas."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.sampling.draw_tokens import DrawTokens
from .._cuda.sampling.lookup_drafts import LookupDrafts
from .._cuda.sampling.markov_scores import MarkovScores
from .._cuda.sampling.selector_walk import SelectorWalk
from .._cuda.sampling.summarize_rows import SummarizeRows
from .._cuda.sampling.topk_lse import TopkLse
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.checks import check_finite, require_tensors
from ..meta.speculative import MAX_CANDIDATES
from ._shared import without_autocast

# That the next token continues a match, by the match's length. Roughly as in Granite's answers to varied questions.
_MATCH_CONFIDENCE = (0.0, 0.2, 0.35, 0.45, 0.55, 0.6, 0.7, 0.7, 0.75, 0.75, 0.75, 0.75, 0.9, 0.9, 0.9, 0.9, 0.95)
_LONGEST_MATCH = len(_MATCH_CONFIDENCE) - 1


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids.clamp(0, len(table) - 1)].float()


class CandidateSelector(torch.nn.Module):
    """DFlash2's lattice: scores each pair of candidates in neighbouring slots, and walks through them."""

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        rank: int,
        top_k: int,
        *,
        output_multiplier: float = 1.0,
        final_logit_softcapping: float | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= min(MAX_CANDIDATES, vocab_size):
            raise ValueError(f"top_k: must lie in 1..{min(MAX_CANDIDATES, vocab_size)}, got {top_k}")
        check_finite("output_multiplier", output_multiplier)
        check_finite("final_logit_softcapping", final_logit_softcapping or 0.0)
        self.top_k = top_k
        self.output_multiplier, self.final_logit_softcapping = output_multiplier, final_logit_softcapping
        self.predecessor_codebook = torch.nn.Parameter(torch.randn(vocab_size, rank) / rank**0.5)
        self.successor_codebook = torch.nn.Parameter(torch.randn(vocab_size, rank) / rank**0.5)
        self.hidden_projection = torch.nn.Linear(hidden_size, rank, bias=False)

    def scores(self, hidden: Tensor, anchor_ids: Tensor, values: Tensor, candidate_ids: Tensor) -> Tensor:
        """hidden: [B, S, H]; values, candidate_ids: [B, S, K] from `topk_lse`. Returns float32 [B, S, K, K]."""
        require_tensors(hidden=hidden, anchor_ids=anchor_ids, values=values, candidate_ids=candidate_ids)
        unary = values.float() * self.output_multiplier
        if cap := self.final_logit_softcapping:
            unary = cap * torch.tanh(unary / cap)
        anchors = anchor_ids[:, None, None].expand(-1, 1, candidate_ids.shape[2])
        previous = _look_up(self.predecessor_codebook, torch.cat((anchors, candidate_ids), 1)[:, :-1])
        previous = previous * self.hidden_projection(hidden).float()[:, :, None]
        with without_autocast(hidden.device):
            return unary[:, :, None] + previous @ _look_up(self.successor_codebook, candidate_ids).mT

    def forward(
        self,
        hidden: Tensor,
        logits: Tensor,
        anchor_ids: Tensor,
        uniforms: Tensor,
        temperatures: Tensor,
        greedy_mask: Tensor,
        valid_vocab: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """logits: [B, S, V]. Returns tokens [B, S], and their laws and candidates, both [B, S, K]."""
        values, ids, _ = ops.topk_lse(logits, self.top_k, valid_vocab)
        return *ops.selector_walk(
            ids, self.scores(hidden, anchor_ids, values, ids), uniforms, temperatures, greedy_mask
        ), ids

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [SummarizeRows(), TopkLse(), SelectorWalk()]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in (f"{prefix}predecessor_codebook", f"{prefix}successor_codebook"):
            if f"{key}.weight" in state_dict and key not in state_dict:
                state_dict[key] = state_dict.pop(f"{key}.weight")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return "vocab_size={}, rank={}, top_k={}".format(*self.successor_codebook.shape, self.top_k)


class MarkovHead(torch.nn.Module):
    """DSpark's low-rank correction of each slot's logits by the token before it. See `ops.markov_walk`.

    columns: of the logits, if they are fewer than the tokens. Such a head takes one slot at a time.
    """

    def __init__(self, vocab_size: int, rank: int, columns: int | None = None) -> None:
        super().__init__()
        self.markov_w1 = torch.nn.Embedding(vocab_size, rank)
        self.markov_w2 = torch.nn.Linear(rank, columns or vocab_size, bias=False)

    def embed(self, anchor_ids: Tensor, tokens: Tensor) -> Tensor:
        """[B, S, rank]: the row of the token before each slot, which `ConfidenceHead` reads."""
        require_tensors(anchor_ids=anchor_ids, tokens=tokens)
        return _look_up(self.markov_w1.weight, torch.cat((anchor_ids[:, None], tokens), 1)[:, :-1])

    def forward(
        self,
        base_logits: Tensor,
        anchor_ids: Tensor,
        uniforms: Tensor,
        temperatures: Tensor,
        greedy_mask: Tensor,
        valid_vocab: int | None = None,
        return_q: bool = True,
    ) -> tuple[Tensor, Tensor]:
        tables = self.markov_w1.weight, self.markov_w2.weight
        return ops.markov_walk(
            base_logits, anchor_ids, *tables, uniforms, temperatures, greedy_mask, valid_vocab, return_q
        )

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [MarkovScores.for_tables(self.markov_w1.weight, self.markov_w2.weight), DrawTokens()]


class ConfidenceHead(torch.nn.Module):
    """DSpark's estimate that a slot is accepted if all before it were. With rank 0 it reads only the hidden states."""

    def __init__(self, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.proj = torch.nn.Linear(hidden_size + rank, 1)

    def forward(self, hidden: Tensor, previous: Tensor | None = None, tau: Tensor | float = 1.0) -> Tensor:
        """hidden: [B, S, H]; previous: from `MarkovHead.embed`; tau: a calibration [S]. Returns float32 [B, S]."""
        require_tensors(hidden=hidden)
        features = hidden.float() if previous is None else torch.cat((hidden.float(), previous.float()), -1)
        if features.shape[-1] != self.proj.in_features:
            raise ValueError(
                f"hidden and previous: must have {self.proj.in_features} features, got {features.shape[-1]}"
            )
        return torch.sigmoid(((features * self.proj.weight.float()).sum(-1) + self.proj.bias.float()) / tau)


class PromptLookup(torch.nn.Module):
    """Drafts what followed the text's last tokens earlier in the text. See `ops.lookup_drafts`."""

    confidences: Tensor

    def __init__(self, draft_tokens: int) -> None:
        super().__init__()
        self.draft_tokens = draft_tokens
        longer = torch.arange(_LONGEST_MATCH + 1)[:, None] + torch.arange(draft_tokens)  # with each accepted draft
        confidences = torch.tensor(_MATCH_CONFIDENCE, dtype=torch.float32)[longer.clamp(max=_LONGEST_MATCH)]
        confidences[0] = 0
        self.register_buffer("confidences", confidences, persistent=False)

    def forward(self, text: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns tokens [B, S], and an estimate [B, S] that each is accepted if all before it are."""
        tokens, lengths = ops.lookup_drafts(text, positions, self.draft_tokens, _LONGEST_MATCH)
        return tokens, self.confidences.index_select(0, lengths)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [LookupDrafts()]

    def extra_repr(self) -> str:
        return f"draft_tokens={self.draft_tokens}"
