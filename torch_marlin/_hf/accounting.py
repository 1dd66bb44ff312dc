"""Every tensor of the model must be stored, and every stored one used, with a few known exceptions."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from .._checkpoints.files import FLOATS, Tensors
from .experts import is_experts
from .prediction_layers import UNNEEDED, prediction_prefixes

_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
_HEAD = re.compile(r"(language_model\.)?(lm_head|score|classifier|qa_outputs)\.")


def _has_another_head(model: Any) -> bool:
    """Whether the caller chose a class such as a bare decoder or a reward model, in place of the one that was saved."""
    return not model.can_generate() and type(model).__name__ not in (model.config.architectures or ())


def spare_test(model: Any, tensors: Tensors) -> Callable[[str], bool]:
    """Tells whether a stored tensor may go unused."""
    return partial(_is_spare, model, tensors, prediction_prefixes(model.config, tensors.names))


def _is_spare(model: Any, tensors: Tensors, prefixes: tuple[str, ...], name: str) -> bool:
    if UNNEEDED.fullmatch(name) or name.startswith(prefixes) or (_HEAD.match(name) and _has_another_head(model)):
        return True
    if any(re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ()):
        return True
    return name.endswith(".bias") and tensors[name].dtype in FLOATS and not tensors[name].read().any()


def check_nothing_is_missing(model: Any, present: set[str], tensors: Tensors) -> None:
    for _ in range(2):  # through one shared source
        present = present | {name for pair in model.all_tied_weights_keys.items() if present & {*pair} for name in pair}
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [
        name
        for name in model.state_dict()
        if name not in present and not any(re.search(each, name) for each in optional)
    ]
    if missing and _has_another_head(model):
        missing = [name for name in missing if not _HEAD.match(name)]  # transformers starts it, and says so
    if not missing:
        return
    more = f" (nor for {len(missing) - 1} more)" if len(missing) > 1 else ""
    message = f"{missing[0]}: {type(model).__name__} needs this tensor, and {tensors.where} holds nothing for it{more}"
    is_spare = spare_test(model, tensors)
    if unused := [name for name in tensors.unclaimed() if not is_spare(name)]:
        message += f". It does hold {len(unused)} under names that match nothing in the model, such as {unused[0]}"
    raise ValueError(message)


def check_top_k(model: Any) -> None:
    config = model.config.get_text_config()
    counts = [len(module.down_proj) for module in model.modules() if is_experts(module)]
    most = max(counts, default=0) + (getattr(config, "zero_expert_num", 0) or 0)
    for key in _TOP_K_KEYS if counts else ():
        if isinstance(top_k := getattr(config, key, None), int) and not 1 <= top_k <= most:
            raise ValueError(f"config.json: {key} must lie in 1..{most}, the number of experts, got {top_k}")
