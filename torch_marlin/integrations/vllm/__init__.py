"""`vllm serve MODEL --quantization torch_marlin`. vLLM finds `register` through an entry point."""

__all__ = ["register"]


def register() -> None:
    """Makes the name known. Nothing else happens until a model is loaded with it."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .._serving.checkpoint import NAME
    from ._config import MarlinConfig

    register_quantization_config(NAME)(MarlinConfig)
