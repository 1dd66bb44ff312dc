"""`sglang serve MODEL --quantization torch_marlin`. SGLang finds `register` through an entry point."""

import os

__all__ = ["register"]

OPS_VARIABLE = "TORCH_MARLIN_SGLANG_OPS"  # SGLang lets no plug-in add an option, and its processes inherit this


def register() -> None:
    """Makes the name known. Nothing else changes until a model is loaded with it, or the ops are asked for."""
    if names := os.environ.get(OPS_VARIABLE):
        try:
            from ._ops import replace_ops

            replace_ops([name.strip() for name in names.split(",")])
        except Exception as error:  # SGLang would log it and start without the ops
            raise SystemExit(f"{OPS_VARIABLE}: {error}") from error

    from sglang.srt.layers.quantization import QUANTIZATION_METHODS
    from sglang.srt.server_args import add_quantization_method_choices

    from .._serving.checkpoint import NAME
    from ._config import MarlinConfig

    # The first method to claim a checkpoint gets it, and ModelOpt's claims its own whatever was asked for.
    others = dict(QUANTIZATION_METHODS)
    QUANTIZATION_METHODS.clear()
    QUANTIZATION_METHODS.update({NAME: MarlinConfig} | others)
    add_quantization_method_choices([NAME])
