"""Settings that make an engine raise on a save that it would otherwise load with empty experts."""

from typing import Any

# Before a `quant_method`. Engines refuse a method that they do not know.
OURS_ONLY = "torch_marlin:"
# Only SGLang reads this key of compressed-tensors' settings, and it raises with the text of a scheme that it lacks.
SGLANG_KEY = "linear_fp8_config"
NOT_FOR_SGLANG = {"activation_scheme": "(none): SGLang would leave these MXFP4 experts empty; save as int4 or nvfp4"}


def refused_by_engines(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"quant_method": OURS_ONLY + settings["quant_method"]}


def refused_by_sglang(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {SGLANG_KEY: NOT_FOR_SGLANG}


def without_refusals(settings: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in settings.items() if (key, value) != (SGLANG_KEY, NOT_FOR_SGLANG)}
    if isinstance(method := values.get("quant_method"), str):
        values["quant_method"] = method.strip().lower().removeprefix(OURS_ONLY)
    return values
