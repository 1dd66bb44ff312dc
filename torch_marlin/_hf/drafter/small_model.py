"""A smaller transformers model as a drafter."""

from typing import Any

from ..._engine.drafters import DrafterLayout
from ..._engine.drafters.costs import DrafterCost
from ..._engine.drafters.small_model import SmallModel
from ..families import describe
from ..rotation import Rotation
from ..trial import try_fusing
from ..vocabulary import table_like
from ..wrappers import lm_head
from .pairing import USUAL_DRAFTS, Pairing, check_rules, same_place
from .weights import model_weights

_MAX_PADDING_ROWS = 1024  # by which the tables of one tokenizer's models differ


def check_fits(drafter: Any, model: Any) -> None:
    own = len(table_like(drafter))
    rows = len(table_like(model))
    padding = min(_MAX_PADDING_ROWS, rows // 16)
    check_rules(
        (abs(own - rows) <= padding, f"must have the target's tokenizer, and so about its {rows} tokens", own),
        same_place(table_like(drafter), model),
    )


def describe_small_model(drafter: Any, pairing: Pairing) -> SmallModel:
    pairing.fused("a smaller model")
    fused = pairing.store.once("trial", lambda: try_fusing(drafter, not pairing.table.is_cpu))
    if isinstance(fused, str):
        raise ValueError(f"drafter: must be a model for the fused path, got a {type(drafter).__name__}, and {fused}")
    decoder = describe(drafter, pairing.parts(fused.called_layers, fused.rotations))
    head, head_weights = pairing.head(lm_head(drafter))
    head.norm = decoder.norm
    head.divisor = decoder.logits_divisor
    head.cap = decoder.logits_cap
    count = pairing.draft_tokens or USUAL_DRAFTS
    body = pairing.store.once("weights", lambda: model_weights(drafter, with_head=False))
    return SmallModel(
        draft_tokens=count,
        layout=DrafterLayout(fused.states_for(count + 1), fused.angles),
        cost=DrafterCost(body, head_weights, upkeep=1.0),
        fill_angles=Rotation(drafter, fused.rotations).fill_all,
        decoder=decoder,
        table_rows=len(table_like(drafter)),
        head=head,
    )
