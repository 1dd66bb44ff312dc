"""Holds the activation that an engine's model asks for against the config, which many models never read."""

from typing import Any

_KEYS = ("hidden_activation", "mlp_hidden_act", "hidden_act")  # the first that a config has counts
_MEANINGS = {
    "silu": ("silu", "swiglu_clamp"),
    "swish": ("silu", "swiglu_clamp"),
    "gelu": ("gelu",),
    "gelu_pytorch_tanh": ("gelu_tanh",),
    "relu2": ("relu2",),
}


def as_configured(options: dict[str, Any], text_config: Any) -> dict[str, Any]:
    """options: the engine's activation, as arguments of `Experts`."""
    theirs = options["activation"]
    if theirs == "swiglu_oai":
        constants = {key: getattr(text_config, f"swiglu_{key}", None) for key in ("alpha", "limit")}
        return options | {key: value for key, value in constants.items() if value is not None}
    key = next((key for key in _KEYS if getattr(text_config, key, None)), None)
    if key is None:
        return options
    named = getattr(text_config, key)
    if theirs == "gelu" and named == "gelu_pytorch_tanh":  # SGLang asks for the exact one in Gemma-4's experts
        return options | {"activation": "gelu_tanh"}
    if theirs not in _MEANINGS.get(named, ()):
        raise ValueError(f"config.json: {key} must be what the engine's model computes, {theirs}, got {named!r}")
    return options
