"""`warm_up`."""

from collections import defaultdict
from itertools import chain

import torch

from ._cuda import driver, specs
from ._cuda.compiler import Spec
from ._cuda.experts import ExpertsPlan
from ._cuda.products import dense_projection
from ._cuda.speculative import markov_spec
from ._cuda.target import Target, target_of
from .meta.checks import HALF_DTYPES
from .nn import AuxHiddenCapture, CandidateSelector, Experts, GroupQuant, Linear, MarkovHead, Router


def kernels_of(layer: torch.nn.Module, dtype: torch.dtype, target: Target) -> list[Spec]:
    """The kernels that one module can need, not counting its children."""
    if isinstance(layer, Experts):
        return ExpertsPlan(
            target,
            dtype,
            layer.gate_up.layout,
            layer.down.layout,
            layer.activation,
            fp8=layer.activation_format == "fp8",
        ).specs
    if isinstance(layer, Linear):
        return dense_projection(target, dtype, layer.weight.layout).specs
    if isinstance(layer, GroupQuant):
        return [specs.per_token_group_quant(dtype, layer.group_size, layer.code_dtype, layer.silu_mul, target)]
    if isinstance(layer, CandidateSelector):
        return [specs.SUMMARIZE_ROWS, specs.TOPK_LSE, specs.SELECTOR_WALK]
    if isinstance(layer, MarkovHead):
        return [markov_spec(layer.markov_w1.weight, layer.markov_w2.weight), specs.DRAW_TOKENS]
    if isinstance(layer, AuxHiddenCapture):
        return [specs.CAPTURE_HIDDEN]
    return [specs.TOPK_ROUTE] if isinstance(layer, Router) else []


def warm_up(module: torch.nn.Module, dtype: torch.dtype | None = None, progress: bool = True) -> None:
    """Compiles, in parallel, and loads every kernel that the module's layers on CUDA devices can need.

    Afterwards nothing is compiled at any token count, and the module can be captured in a CUDA graph.
    dtype: that of the activations. By default it is the 16-bit dtype of the module's parameters,
        or both if they do not tell.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module: must be a torch.nn.Module, got {type(module).__name__}")
    if dtype is not None and dtype not in HALF_DTYPES:
        raise ValueError(f"dtype: the kernels take torch.bfloat16 or torch.float16, got {dtype}")
    dtypes = {dtype} if dtype else {p.dtype for p in module.parameters()} & {*HALF_DTYPES} or {*HALF_DTYPES}
    by_device: dict[int, list[Spec]] = defaultdict(list)
    for layer in module.modules():
        if isinstance(
            layer, Experts | Linear | Router | GroupQuant | CandidateSelector | MarkovHead | AuxHiddenCapture
        ):
            # A layer without tensors runs where the rest of the module is, or else on the current device.
            held = next(chain(layer.buffers(), layer.parameters(), module.buffers(), module.parameters()), None)
            if torch.cuda.is_available() if held is None else held.is_cuda:
                index = torch.cuda.current_device() if held is None else held.get_device()
                by_device[index] += [spec for each in dtypes for spec in kernels_of(layer, each, target_of(index))]
    for index, needed in by_device.items():
        driver.load(needed, index, progress)
