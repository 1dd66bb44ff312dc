"""Token ids that a model is run on, for calibration or for a comparison."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .own_code.passes import forward_options, is_causal
from .rotation import position_limit

TokenIds = Tensor | Sequence[Sequence[int] | Tensor]


class Batch(NamedTuple):
    """Texts that are padded on the right, on the CPU."""

    ids: Tensor
    is_real: Tensor | None  # None without padding

    def arguments(self, model: Any) -> dict[str, Any]:
        """Those of the model's forward pass."""
        device = model.get_input_embeddings().weight.device
        tensors = {"input_ids": self.ids.to(device)}
        looks_ahead = model.config.is_encoder_decoder or not is_causal(model)
        if self.is_real is not None and looks_ahead:
            tensors["attention_mask"] = self.is_real.to(device).long()
        if model.config.is_encoder_decoder:
            tensors["decoder_input_ids"] = tensors["input_ids"]
        return tensors | forward_options(model) | {"use_cache": False}

    def without_padding(self, values: Tensor) -> Tensor:
        """Rows [tokens, width] of values [..., width]. All are kept unless there is one for each token."""
        rows = values.flatten(0, -2)
        if self.is_real is None or len(rows) != self.is_real.numel():
            return rows
        return rows[self.is_real.flatten().to(rows.device)]


def read_texts(argument: str, given: TokenIds, config: Any) -> list[Tensor]:
    """Each text as int64 on the CPU, after checking it against the model's config."""
    need = f"{argument}: must be token ids, as a tensor [texts, tokens] or a list of lists"
    if isinstance(given, str | bytes) or not (isinstance(given, Sequence) or hasattr(given, "shape")):
        raise TypeError(f"{need}, got {type(given).__name__}")
    if len(shape := getattr(given, "shape", (0, 0))) != 2:
        raise ValueError(f"{need}, got the shape {list(shape)}")
    texts = []
    for row in given:
        try:
            ids = torch.as_tensor(row, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{need}, got {row!r:.60} in place of a text") from None
        if ids.dim() != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
            raise TypeError(f"{need}, got {row!r:.60} in place of a text")
        if len(ids):
            texts.append(ids.long())
    if not texts:
        raise ValueError(f"{argument}: must hold at least one token, got none")

    config = config.get_text_config()
    for token in map(int, torch.cat(texts).aminmax()):
        if not 0 <= token < config.vocab_size:
            raise ValueError(f"{argument}: ids must lie in 0..{config.vocab_size - 1}, got {token}")
    longest = max(map(len, texts))
    if (limit := position_limit(config)) is not None and longest > limit:
        raise ValueError(f"{argument}: each text must fit the model's {limit} positions, got {longest} tokens")
    return texts


def into_batches(texts: Sequence[Tensor], tokens: int) -> list[Batch]:
    """Texts of like lengths go together, up to so many tokens with the padding. A longer text goes alone."""
    waiting = sorted(texts, key=len, reverse=True)
    batches = []
    while waiting:
        count = max(1, tokens // len(waiting[0]))
        lengths = torch.tensor([len(text) for text in waiting[:count]], device="cpu")
        ids = pad_sequence(waiting[:count], batch_first=True)
        is_real = torch.arange(ids.shape[1], device="cpu") < lengths[:, None]
        batches.append(Batch(ids, None if is_real.all() else is_real))
        del waiting[:count]
    return batches
