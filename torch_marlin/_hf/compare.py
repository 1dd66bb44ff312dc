"""`compare`."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import nll_loss, pad
from tqdm.auto import tqdm

from .calibration import evaluating
from .texts import Batch, TokenIds, into_batches, read_texts
from .wrappers import lm_head, unwrap

_BATCH_TOKENS = 2048
_PIECE_LOGITS = 1 << 25
_NO_TARGET = -100


class Comparison(NamedTuple):
    """How far a model is from its reference. Each figure is over all tokens of the texts."""

    kl: float  # the mean KL divergence of the model's next token from the reference's, in nats
    same_top_token: float  # the share of positions at which both prefer the same token, from 0 to 1
    perplexity: float  # NaN if no text has a second token
    reference_perplexity: float

    def __str__(self) -> str:
        return (
            f"KL divergence {self.kl:.4f}, same top token {self.same_top_token:.1%}, "
            f"perplexity {self.perplexity:.3f} against {self.reference_perplexity:.3f}"
        )


@torch.no_grad()
def compare(model: Any, reference: Any, token_ids: TokenIds, *, progress: bool = False) -> Comparison:
    """Measures how far a causal language model's predictions are from a reference's, such as its float self.

    token_ids: a tensor [texts, tokens] without padding, or lists of ids. Use text that was not calibrated on.

    The models may be on different devices. Only the logits of a few hundred tokens are held at a time.
    """
    model = unwrap(model)
    try:
        reference = unwrap(reference)
    except (TypeError, ValueError) as error:
        raise type(error)(f"reference{str(error).removeprefix('model')}") from None
    vocab, theirs = (each.config.get_text_config().vocab_size for each in (model, reference))
    if vocab != theirs:
        raise ValueError(f"reference: must have the model's vocabulary of {vocab} tokens, got {theirs}")
    texts = read_texts("token_ids", token_ids, model.config)
    piece = max(1, _PIECE_LOGITS // vocab)

    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    with evaluating(model), evaluating(reference):
        for batch in tqdm(into_batches(texts, _BATCH_TOKENS), "Comparing", unit="batch", disable=not progress):
            pieces = (_log_probs(model, batch, piece), _log_probs(reference, batch, piece))
            for got, want, targets in zip(*pieces, _targets(batch).split(piece), strict=True):
                sums += _sums(got, want.to(got.device), targets.to(got.device)).cpu()
    tokens = sum(map(len, texts))
    kl, same_top_token = (sums[:2] / tokens).tolist()
    return Comparison(kl, same_top_token, *(sums[2:] / (tokens - len(texts))).exp().tolist())


def _targets(batch: Batch) -> Tensor:
    ids = batch.ids if batch.is_real is None else batch.ids.masked_fill(~batch.is_real, _NO_TARGET)
    return batch.without_padding(pad(ids[:, 1:], (0, 1), value=_NO_TARGET)[..., None])[:, 0]


def _sums(got: Tensor, want: Tensor, targets: Tensor) -> Tensor:
    probs = want.exp()
    kl = torch.where(probs == 0, 0, probs * (want - got)).sum()
    same = torch.where(kl.isnan(), kl, (got.argmax(-1) == want.argmax(-1)).sum())  # NaN logits have no top token
    losses = (nll_loss(each, targets, ignore_index=_NO_TARGET, reduction="sum") for each in (got, want))
    return torch.stack((kl, same, *losses))


def _log_probs(model: Any, batch: Batch, piece: int) -> Iterator[Tensor]:
    """float32 [piece, vocabulary] at a time.

    Models scale or cap their logits in their own code. So for each piece the model runs on one token, and its head gets
    the piece's hidden states in place of that token's.
    """
    states = []

    def keep(hidden: Tensor) -> Tensor:
        states.append(batch.without_padding(hidden))
        return hidden[:, :1]

    logits = _with_head_input(model, batch, keep)
    if not states:  # it reads its head's weight directly
        yield from (each.float().log_softmax(-1) for each in batch.without_padding(logits).split(piece))
        return
    one_token = Batch(batch.ids[:1, :1], None)
    for hidden in states[0].split(piece):
        yield _with_head_input(model, one_token, lambda _, own=hidden: own[None])[0].float().log_softmax(-1)


def _with_head_input(model: Any, batch: Batch, replace: Callable[..., Tensor]) -> Tensor:
    thread = threading.get_ident()

    def hook(head: Any, args: tuple[Tensor, ...]) -> Tensor | None:
        return replace(args[0]) if threading.get_ident() == thread else None

    with lm_head(model).register_forward_pre_hook(hook):
        return model(**batch.arguments(model)).logits
