"""Packed layers through transformers' own `from_pretrained`, and so through `pipeline`, `Trainer` and the rest."""

from .._hf.quantizer import MarlinConfig, enable

__all__ = ["MarlinConfig", "enable"]

MarlinConfig.__module__ = __name__  # pickles then name the public place, which stays
