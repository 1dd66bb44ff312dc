"""Chooses the reader for a checkpoint."""

from collections.abc import Callable
from functools import partial

from .compressed_tensors import compressed_tensors_reader
from .engines import without_refusals
from .files import Tensors
from .floats import fp8_reader, modelopt_reader, mxfp8_reader
from .gptq import autoround_reader, awq_reader, gptq_reader
from .known_keys import check_keys
from .matrix import Reader
from .settings import Settings


def _no_reader(tensors: Tensors, settings: Settings) -> Reader:
    return lambda name, rows, columns: None


READERS: dict[str, Callable[[Tensors, Settings], Reader]] = {
    "gptq": gptq_reader,
    "awq": awq_reader,
    "auto-round": autoround_reader,
    "compressed-tensors": compressed_tensors_reader,
    "modelopt": modelopt_reader,
    "fp8": fp8_reader,
    "mxfp8": mxfp8_reader,
    "mxfp4": _no_reader,  # gpt-oss quantizes only its stacked experts, which their tensors' names give away
}
_SAME_METHOD = {"intel/auto-round": "auto-round"}
METHODS = (*READERS, *_SAME_METHOD)


def choose_reader(tensors: Tensors, settings: Settings) -> Reader:
    """Raises for any setting that would be ignored."""
    if tensors.reader is not None:
        return partial(tensors.reader, tensors)
    if not settings.values:
        return _no_reader(tensors, settings)
    implied = {"quant_method": "modelopt"} if "quant_algo" in settings.values else {}
    settings = Settings(settings.where, implied | without_refusals(settings.values))
    method = settings.choice("quant_method", METHODS)
    method = _SAME_METHOD.get(method, method)
    reader = READERS[method](tensors, settings)
    check_keys(settings, method)
    return reader


def quantized_projection(tensors: Tensors, name: str) -> str | None:
    """The projection whose codes this tensor holds, in whatever format."""
    projection, _, suffix = name.rpartition(".")
    entry = tensors[name]
    in_bytes = suffix == "weight" and len(entry.shape) == 2 and entry.dtype.startswith(("F8", "U8", "I8"))
    return projection if in_bytes or suffix in ("qweight", "weight_packed") else None


def stored_shape(tensors: Tensors, name: str) -> tuple[int, int]:
    """A quantized projection's (N, K), for where the model does not tell."""
    if f"{name}.weight_shape" in tensors:
        rows, columns = tensors[f"{name}.weight_shape"].read().tolist()
        return rows, columns
    if f"{name}.qweight" in tensors:
        (height, width), rows = tensors[f"{name}.qweight"].shape, tensors[f"{name}.scales"].shape[1]
        return rows, height * rows // tensors[f"{name}.qzeros"].shape[1] if width == rows else height  # GPTQ, or AWQ
    codes = tensors[f"{name}.weight_packed" if f"{name}.weight_packed" in tensors else f"{name}.weight"]
    two_to_a_byte = codes.dtype == "U8" or (codes.dtype == "I8" and f"{name}.weight_scale" not in tensors)
    return codes.shape[0], codes.shape[1] * (1 + two_to_a_byte)
