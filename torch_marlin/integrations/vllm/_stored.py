"""Gathers a layer's tensors as vLLM's loader brings them, for `read_weight`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config

# The last parts of all the names that the checkpoints give a quantized matrix's tensors, besides `weight`.
SUFFIXES = (
    *("qweight", "qzeros", "scales", "g_idx"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)


def add_receiver(layer: torch.nn.Module, name: str, take: Callable[..., Any]) -> None:
    """An empty parameter. vLLM finds it by its name, and hands the tensors of that name to `take`."""
    receiver: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
    receiver.weight_loader = partial(take, name)
    layer.register_parameter(name, receiver)


def dummy_scheme(settings: dict[str, Any]) -> tuple[str, int | None] | None:
    """With `--load-format dummy`, the format and group size of the random weights."""
    if get_current_vllm_config().load_config.load_format != "dummy":
        return None
    method = settings["quant_method"]
    if "bits" in settings:
        return f"int{settings['bits']}", settings.get("group_size")
    if method not in ("fp8", "mxfp8", "mxfp4"):
        raise ValueError(f"load_format: dummy weights need a config that names one format, got one of {method}")
    return method, None
