"""The state of a generation, and one step of it. A step touches only tensors, so it can be a CUDA graph.

Between steps both caches hold positions 0..n-1 of each request, and token n, the anchor, is the
newest one emitted. A plain step is a speculative step with no drafts.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..nn import AuxHiddenCapture
from .attention import PositionCache
from .drafter import Draft, Drafter, Sampling
from .target import run_target

_PREFILL_TOKENS = 4096  # in one pass, over the whole batch


@dataclass(frozen=True)
class Shape:
    """All that a compiled step depends on, besides the model and the capacity."""

    batch: int
    valid_vocab: int
    stop_count: int
    sampled: bool
    top_k: int | None
    with_top_p: bool


class Loop:
    def __init__(self, model: Any, drafter: Drafter | None, shape: Shape, capacity: int) -> None:
        table, batch = model.get_input_embeddings().weight, shape.batch
        self.shape, self.capacity, self.slots = shape, capacity, 0 if drafter is None else drafter.slots
        self.cache, self.drafter_cache = PositionCache(capacity), PositionCache(capacity)
        self.chunk = max(self.slots + 1, min(capacity, _PREFILL_TOKENS // batch))
        self.taps = None
        if drafter is not None:
            self.taps = AuxHiddenCapture(
                drafter.target_layer_ids, table.shape[1], batch * self.chunk, table.dtype, table.device
            )
        with torch.device(table.device):
            self.tokens = torch.zeros(batch, capacity, dtype=torch.int64)  # by position
            self.anchor = torch.zeros(batch, dtype=torch.int64)  # its position
            self.end = torch.zeros(batch, dtype=torch.int64)  # the position of the last token to emit
            self.stop_tokens = torch.zeros(shape.stop_count, dtype=torch.int64)
            self.temperatures = torch.zeros(batch, dtype=torch.float32)
            self.top_p = torch.zeros((), dtype=torch.float32)
            # Each step takes the row at its anchor's position: for the walk, the verdicts and the bonus.
            self.uniforms = torch.zeros(
                batch, capacity if shape.sampled else 1, 2 * self.slots + 1, dtype=torch.float32
            )
            self.tally = torch.zeros(2, dtype=torch.int64)  # over unfinished requests: steps, and accepted drafts

    def prefill(
        self, model: Any, drafter: Drafter | None, input_ids: Tensor, lengths: Tensor, max_new_tokens: int
    ) -> None:
        """input_ids: [B, width], padded on the left. Emits the first token."""
        for cache in (self.cache, self.drafter_cache):
            cache.clear()
        width = input_ids.shape[1]
        positions = torch.arange(width, device=lengths.device) - (width - lengths[:, None])
        rows = torch.where(positions < 0, self.capacity - 1, positions)  # a row that no real token sees
        self.anchor.copy_(lengths - 1)
        self.end.copy_(self.anchor + max_new_tokens)
        for part in zip(
            *(tensor.split(self.chunk, 1) for tensor in (input_ids, positions.clamp(min=0), rows)), strict=True
        ):
            logits = self._run(model, drafter, part[0], part[1], part[2], keep=1)
        self._verify_and_emit(Draft(input_ids[:, :0]), logits, self._uniforms())
        self.tally.zero_()

    def step(self, model: Any, drafter: Drafter | None) -> None:
        anchor_ids, uniforms = self.tokens.gather(1, self.anchor[:, None]), self._uniforms()
        draft = Draft(anchor_ids[:, :0])
        if drafter is not None:
            shape = self.shape
            sampling = Sampling(
                uniforms[:, : self.slots], self.temperatures, self.temperatures == 0, shape.valid_vocab, shape.sampled
            )
            draft = drafter._propose(model, self.drafter_cache, anchor_ids[:, 0], self.anchor, sampling)
        positions = self.anchor[:, None] + torch.arange(self.slots + 1, device=anchor_ids.device)
        logits = self._run(
            model, drafter, torch.cat((anchor_ids, draft.tokens), 1), positions, positions, self.slots + 1
        )
        self._verify_and_emit(draft, logits, uniforms)

    def _uniforms(self) -> Tensor:
        return self.uniforms.take_along_dim(self.anchor[:, None, None] * self.shape.sampled, 1)[:, 0]

    def _run(
        self, model: Any, drafter: Drafter | None, input_ids: Tensor, positions: Tensor, rows: Tensor, keep: int
    ) -> Tensor:
        logits = run_target(model, self.cache, input_ids, positions, rows, keep)
        if drafter is not None and self.taps is not None:
            drafter._append(
                self.drafter_cache, self.taps.read(input_ids.numel()).unflatten(0, input_ids.shape), positions, rows
            )
        return logits

    def _probabilities(self, logits: Tensor) -> Tensor:
        scores = logits.float().masked_fill(
            torch.arange(logits.shape[2], device=logits.device) >= self.shape.valid_vocab, -torch.inf
        )
        scores = (scores - scores.amax(-1, keepdim=True)) / self.temperatures[:, None, None]
        if top_k := self.shape.top_k:
            best = ops.topk_lse(scores, top_k)[0] if top_k <= 64 else scores.topk(top_k).values
            scores = scores.masked_fill(scores < best[..., -1:], -torch.inf)
        if self.shape.with_top_p:  # keeps the fewest best tokens whose probabilities reach top_p
            ordered, order = scores.softmax(-1).sort(descending=True, stable=True)
            dropped = ordered.cumsum(-1) - ordered >= self.top_p
            scores = scores.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
        return scores.softmax(-1)

    def _verify_and_emit(self, draft: Draft, logits: Tensor, uniforms: Tensor) -> None:
        slots = draft.tokens.shape[1]
        if self.shape.sampled:
            verdicts = uniforms[:, self.slots : self.slots + slots]
            accepted, _, new = ops.verify_sampling(
                draft.tokens, self._probabilities(logits), verdicts, uniforms[:, -1], *draft[1:]
            )
        else:
            accepted, _, new = ops.verify_greedy(draft.tokens, logits, valid_vocab=self.shape.valid_vocab)
        unfinished = self.anchor < self.end
        positions = self.anchor[:, None] + 1 + torch.arange(slots + 1, device=new.device)
        self.tokens.scatter_(1, positions, new)
        self.tally += torch.stack((unfinished.sum(), (accepted * unfinished).sum()))
        if self.shape.stop_count:
            stops = (new[..., None] == self.stop_tokens).any(-1)
            self.end.copy_(torch.where(stops, positions, self.capacity).amin(1).minimum(self.end))
        self.anchor.copy_((self.anchor + accepted + 1).minimum(self.end))
