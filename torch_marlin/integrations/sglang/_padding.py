"""On the CPU, SGLang pads the heads and widths that its ranks do not divide. Only its floats can follow that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIZES = ("num_attention_heads", "moe_intermediate_size", "intermediate_size", "shared_expert_intermediate_size")


@contextmanager
def naming_the_padding(text_config: Any) -> Iterator[None]:
    """Otherwise the error would blame the checkpoint's shapes."""
    try:
        yield
    except ValueError as error:
        sizes = (
            (name, getattr(text_config, f"original_{name}", None), getattr(text_config, name, None)) for name in _SIZES
        )
        padded = [f"{name} from {old} to {new}" for name, old, new in sizes if old not in (None, new)]
        if not padded:
            raise
        cause = f"SGLang has padded {' and '.join(padded)} for its ranks, which quantized weights cannot follow"
        raise ValueError(f"{error}. {cause}") from None
