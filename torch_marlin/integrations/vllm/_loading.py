"""Checks what vLLM's loader brings. vLLM does so itself only for models that are not quantized."""

import functools
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .._serving.checkpoint import NAME
from .._serving.loading import filling_floats, inspected


@functools.cache
def check_loading() -> None:
    """From now on, for the models that ask for us. vLLM has no seam for this."""
    their_load = DefaultModelLoader.load_weights
    their_tensors = DefaultModelLoader.get_all_weights

    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        if model_config.quantization != NAME:
            return their_load(loader, model, model_config)
        with filling_floats(model, is_draft=model_config.runner_type == "draft"):
            return their_load(loader, model, model_config)

    def get_all_weights(loader: Any, model_config: Any, model: Any) -> Any:
        weights = their_tensors(loader, model_config, model)
        return inspected(weights) if model_config.quantization == NAME else weights

    DefaultModelLoader.load_weights = load_weights
    DefaultModelLoader.get_all_weights = get_all_weights
