"""Chooses the reader for a checkpoint."""

from collections.abc import Callable

from .compressed_tensors import compressed_tensors_reader
from .files import Tensors
from .floats import fp8_reader, modelopt_reader, mxfp8_reader
from .gptq import autoround_reader, awq_reader, gptq_reader
from .matrix import Reader
from .settings import Settings


def _no_reader(tensors: Tensors, settings: Settings) -> Reader:
    return lambda name, rows, columns: None


_READERS: dict[str, Callable[[Tensors, Settings], Reader]] = {
    "gptq": gptq_reader,
    "awq": awq_reader,
    "auto-round": autoround_reader,
    "intel/auto-round": autoround_reader,
    "compressed-tensors": compressed_tensors_reader,
    "modelopt": modelopt_reader,
    "fp8": fp8_reader,
    "mxfp8": mxfp8_reader,
    "mxfp4": _no_reader,  # gpt-oss quantizes only its stacked experts, which their tensors' names give away
}


def choose_reader(tensors: Tensors, settings: Settings) -> Reader:
    if not settings.values:
        return _no_reader(tensors, settings)
    if "quant_algo" in settings.values and "quant_method" not in settings.values:
        return modelopt_reader(tensors, settings)
    return _READERS[settings.choice("quant_method", list(_READERS))](tensors, settings)
