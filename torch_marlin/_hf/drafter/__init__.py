"""The kinds of drafter: their tensors, whether they fit a model, and their description as the engine takes it."""

from typing import Any

from ..._engine.drafters import Proposer
from ..._engine.drafters.lookup import Lookup
from ...nn import PromptLookup
from ..experts import require_transformers
from ..own_code.passes import is_causal
from ..wrappers import unwrap
from . import assistant, prediction, small_model
from .pairing import Pairing
from .stored import StoredDrafter

NAMES = ("lookup", "mtp")
_LOOKUP_DRAFTS = 15
_LOCKSTEP_LOOKUP_DRAFTS = 7


def checked_drafter(drafter: Any, model: Any, valid_vocab: int, draft_tokens: int | None) -> Any:
    """The drafter without wrappers. Raises for one that does not fit the model."""
    if drafter is None:
        if draft_tokens is not None:
            raise ValueError(f"draft_tokens: needs a drafter, got {draft_tokens} without one")
        return None
    is_model = isinstance(getattr(drafter, "config", None), require_transformers().PreTrainedConfig)
    if not (is_model or isinstance(drafter, StoredDrafter) or (isinstance(drafter, str) and drafter in NAMES)):
        given = f"{drafter!r}. load_drafter reads a folder" if isinstance(drafter, str) else type(drafter).__name__
        raise ValueError(f"drafter: must be one of {list(NAMES)}, a drafter, a smaller model or None, got {given}")
    if not is_causal(model):
        raise ValueError("drafter: needs a model whose tokens do not see later ones, got one with is_causal=False")
    if isinstance(drafter, StoredDrafter):
        drafter._check_fits(model, valid_vocab, draft_tokens)
    elif drafter == "mtp":
        prediction.check_fits(model)
    elif is_model and assistant.is_assistant(drafter):
        assistant.check_fits(drafter, model)
    elif is_model:
        drafter = _unwrapped(drafter)
        small_model.check_fits(drafter, model)
    return drafter


def _unwrapped(drafter: Any) -> Any:
    try:
        return unwrap(drafter)
    except (TypeError, ValueError) as error:
        raise ValueError(f"drafter{str(error).removeprefix('model')}") from None


def describe_drafter(drafter: Any, pairing: Pairing) -> Proposer:
    """Raises for a kind that cannot run on this call's path."""
    if isinstance(drafter, StoredDrafter):
        proposer = drafter._describe(pairing)
    elif drafter == "lookup":
        count = pairing.draft_tokens or (_LOOKUP_DRAFTS if pairing.is_fused else _LOCKSTEP_LOOKUP_DRAFTS)
        device = pairing.table.device
        proposer = Lookup.of(pairing.store.once(("lookup", count), lambda: PromptLookup(count).to(device)))
    elif drafter == "mtp":
        proposer = prediction.describe_prediction_layer(pairing)
    elif assistant.is_assistant(drafter):
        proposer = assistant.describe_assistant(drafter, pairing)
    else:
        proposer = small_model.describe_small_model(drafter, pairing)
    pairing.prepare()
    return proposer
