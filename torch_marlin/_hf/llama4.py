"""Llama 4's block, which in transformers runs every expert on every token."""

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class PackedLlama4TextMoe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(tokens)  # zero for the experts that it did not choose
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(tokens) + self.experts(tokens, ids, weights), logits
