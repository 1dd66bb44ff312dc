"""Packed layers through transformers' own `from_pretrained`, and so through `pipeline`, `Trainer` and the rest."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from transformers.quantizers import auto

from .._checkpoints.engines import OURS_ONLY
from .._checkpoints.readers import METHODS
from .._hf.quantizer import MarlinConfig

__all__ = ["MarlinConfig", "enable"]

MarlinConfig.__module__ = __name__  # pickles then name the public place, which stays

# Where a checkpoint has a config of its own, transformers keeps the caller's options only for these types.
auto.LOADING_ATTRIBUTES_CONFIG_TYPES = (*auto.LOADING_ATTRIBUTES_CONFIG_TYPES, MarlinConfig)


def enable() -> AbstractContextManager[Any]:
    """Makes transformers load GPTQ, AWQ, AutoRound, compressed-tensors, ModelOpt, FP8 and MXFP4 checkpoints packed.

    It holds for the process; or, in a `with` statement, until its end.
    """
    table = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    undo = ExitStack()
    for method in (*METHODS, *(OURS_ONLY + method for method in METHODS)):
        if method in table:
            undo.callback(table.__setitem__, method, table[method])
        else:
            undo.callback(table.pop, method)
        table[method] = MarlinConfig
    return undo
