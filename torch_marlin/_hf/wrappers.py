"""Finds the transformers model within other wrappers, and tells transformers' own code from anyone else's."""

import inspect
from typing import Any

import torch

from .experts import require_transformers


def unwrap(model: Any) -> Any:
    """The causal language model inside torch.compile's and PEFT's wrappers."""
    given = model
    while not isinstance(model, require_transformers().PreTrainedModel):
        if "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif hasattr(model, "get_base_model") and hasattr(model, "active_peft_config"):
            config = model.active_peft_config
            # These act in the wrapper's own forward pass.
            if config.is_prompt_learning:
                raise ValueError(f"model: its adapter must lie in the model's layers, got {config.peft_type}")
            if tokens := getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    f"model: its adapter must act on every token, got an aLoRA with alora_invocation_tokens={tokens}. "
                    "The PeftModel's own generate takes it"
                )
            model = model.get_base_model()
        else:
            raise TypeError(f"model: must be a transformers causal language model, got {type(given).__name__}")
    if not model.can_generate() or lm_head(model) is None:
        raise TypeError(f"model: must be a transformers causal language model, got {type(model).__name__}")
    if model.config.is_encoder_decoder:
        raise ValueError(f"model: must be a decoder alone, got the encoder-decoder {type(model).__name__}")
    return model


def lm_head(model: Any) -> Any:
    """Or None. Nemotron's omni models leave it to the language model within them."""
    owners: tuple[Any, Any] = (model, getattr(model, "language_model", None))
    heads = (owner.get_output_embeddings() for owner in owners if hasattr(owner, "get_output_embeddings"))
    return next((head for head in heads if head is not None), None)


def text_decoder(model: Any) -> Any:
    """The stack of layers without the LM head. For Llama 4, `get_decoder` gives the model with its head."""
    decoder = model.get_decoder()
    if any(isinstance(child, torch.nn.ModuleList) for child in decoder.children()):
        return decoder
    return next((child for child in decoder.children() if hasattr(child, "get_decoder")), decoder)


def decoder_layers(model: Any) -> Any:
    lists = (module for module in text_decoder(model).children() if isinstance(module, torch.nn.ModuleList))
    return max(lists, key=len, default=())


def is_from_transformers(code: Any) -> bool:
    """code: a function, a method, or an object of a class."""
    owner = code if inspect.isroutine(code) else type(code)
    return (getattr(owner, "__module__", None) or "").startswith("transformers.")
