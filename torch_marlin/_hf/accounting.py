"""Every tensor of the model must be stored, and every stored one used, with a few known exceptions."""

import re
from typing import Any

from .._checkpoints.files import FLOATS, Tensors
from .experts import is_experts

# Scales of activations and of the cache, and buffers that older exports stored.
_UNNEEDED = re.compile(
    r".*[._](input_scale|input_global_scale|input_zero_point|output_scale|activation_scale|[qkv]_scale|prob_scale"
    r"|[kv]_zero_point|[kv]_proj\.[kv]_bias|kv_scale|[kv]_cache_scale|rotary_emb\.inv_freq|position_ids)"
)
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")


def is_spare(model: Any, tensors: Tensors, name: str) -> bool:
    if _UNNEEDED.fullmatch(name) or any(
        re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ()
    ):
        return True
    config = model.config.get_text_config()
    predictors = max(
        getattr(config, key, 0) or 0 for key in ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
    )
    layer = re.search(r"\blayers\.(\d+)\.", name)
    if re.search(r"(^|\.)mtp(_layers)?\.", name) or (
        layer and 0 <= int(layer[1]) - getattr(config, "num_hidden_layers", 0) < predictors
    ):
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
    if not missing:
        return
    more = f" (nor for {len(missing) - 1} more)" if len(missing) > 1 else ""
    message = f"{missing[0]}: {type(model).__name__} needs this tensor, and {tensors.where} holds nothing for it{more}"
    if unused := [name for name in tensors.unclaimed() if not is_spare(model, tensors, name)]:
        message += f". It does hold {len(unused)} under names that match nothing in the model, such as {unused[0]}"
    raise ValueError(message)


def check_top_k(model: Any) -> None:
    config = model.config.get_text_config()
    counts = [len(module.down_proj) for module in model.modules() if is_experts(module)]
    most = max(counts, default=0) + (getattr(config, "zero_expert_num", 0) or 0)
    for key in _TOP_K_KEYS if counts else ():
        if isinstance(top_k := getattr(config, key, None), int) and not 1 <= top_k <= most:
            raise ValueError(f"config.json: {key} must lie in 1..{most}, the number of experts, got {top_k}")
