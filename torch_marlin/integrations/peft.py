"""Importing this lets PEFT's LoRA adapt `nn.Experts` in any model. A model that we load or quantize needs no import."""

from .._peft import inject  # noqa: F401
