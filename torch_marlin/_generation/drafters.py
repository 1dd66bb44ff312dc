"""A drafter for a command, which should fail when it starts rather than at its first request."""

from typing import Any

from .._hf.drafter import checked_drafter, describe_drafter
from .._hf.drafter.pairing import Pairing
from .._hf.wrappers import unwrap
from .fused import fusing
from .kept import kept_for, using


def check_drafter(model: Any, drafter: Any) -> Any:
    """Returns it as a job takes it, and keeps what is made for it."""
    model = unwrap(model)
    config = model.config.get_text_config()
    drafter = checked_drafter(drafter, model, getattr(config, "unpadded_vocab_size", None) or config.vocab_size, None)
    if drafter is not None:
        with using(model, None if isinstance(drafter, str) else drafter) as use:
            fused = fusing(model, drafter, use.kept, use.prints)
            describe_drafter(drafter, Pairing(model, fused, use.kept.store_for(drafter, use.prints)))
    return drafter


def set_default_drafter(model: Any, drafter: Any) -> None:
    """For the calls of transformers' `generate` that the engine takes over."""
    from .._hf.methods import give_methods  # which imports transformers

    drafter = check_drafter(model, drafter)
    model = unwrap(model)
    with using(model, None) as use:
        if isinstance(reason := fusing(model, drafter, use.kept, use.prints), str):
            raise ValueError(f"drafter: the server needs a model on the fused path for it, but {reason}")
    give_methods(model)  # a float model would stay in transformers' loop
    kept_for(model).default_drafter = drafter
