"""`DecoderLayers`."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .. import ops
from .._cpu.layers import run_in_turn
from .._cuda.attention.paged_attention import paged_kernels
from .._cuda.fused_moe import ExpertsPlan
from .._cuda.layers.plan import LayersShape, layers_kernels
from .._cuda.linear import LinearPlan
from .._cuda.routing.fused_router import router_kernels
from .._cuda.routing.topk_route import RuleParams
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight
from ..meta.checks import as_integer, check_tensor, require_tensors
from ..meta.layers import DecodeLayers, check_global_layers, decode_layers
from ..meta.pages import PagedAttention
from ..ops._layers import LayerWeights, layer_indices, weight_arguments
from ._attention import check_angles, check_pages, checked_window, empty_pages, pages_and_scales
from ._shared import WithCache, check_counts, own_copy


class _Layer(torch.nn.Module):
    """It copies all of its weights. With only some shared, loading one module would leave another a mixture."""

    def __init__(self, weights: LayerWeights) -> None:
        super().__init__()
        for name, value in weights._asdict().items():
            if not isinstance(value, QuantizedWeight):
                self.register_buffer(name, own_copy(name, value))
                continue
            with torch.inference_mode(False):
                arranged = value.with_gating(name == "gate_up")
                self.add_module(name, copy.deepcopy(value) if arranged is value else arranged)

    @property
    def weights(self) -> LayerWeights:
        return LayerWeights(*(getattr(self, name) for name in LayerWeights._fields))


def _attend_as_prompt(requests: Tensor, call: PagedAttention) -> Tensor:
    """call: with each token as a request of its own."""
    q, k, v = (each[:, 0] for each in (call.q, call.k, call.v))
    cos, sin = (None if table is None else table[:, 0] for table in (call.cos, call.sin))
    places = (call.pages, call.page_table, requests, call.positions)
    scales = call.page_scales
    q, _ = ops.store_pages(
        q, k, v, *places, cos, sin, page_scales=scales, q_norm=call.q_norm, k_norm=call.k_norm, eps=call.eps
    )
    return ops.attend_pages(q, *places, page_scales=scales, sinks=call.sinks, window=call.window, scale=call.scale)


def _check(call: DecodeLayers) -> None:
    """The op's checks, but for the table's, whose rows need not be those of x."""
    require_tensors(x=call.x, positions=call.positions)
    check_tensor("x", call.x, (call.x.dtype,), ("tokens", "hidden"), call.x.device)
    table = call.x.new_empty(len(call.x), 1, dtype=torch.int32)
    decode_layers(call._replace(page_table=table, global_table=table if call.global_layers else None))


class DecoderLayers(WithCache):
    """`ops.decode_layers`: frozen layers that are alike, each with `pages` pages of `page_tokens` tokens.

    It holds copies of the weights. The pages start with any contents, and a `state_dict` leaves them out.
    width, rotated: the columns of a head, and those of them that RoPE turns: twice the angles of `cos`.
    fp8: keeps keys and values as the bytes of float8_e4m3fn, with the bits of their scales in `scale_bits`.
    global_layers: as in the op. Their pages are `global_pages` and `global_scale_bits`, under the same table,
        which must therefore keep the pages that the window has passed.
    The other options are those of the op.
    """

    pages: Tensor
    scale_bits: Tensor | None
    global_pages: Tensor | None
    global_scale_bits: Tensor | None

    def __init__(
        self,
        layers: Sequence[LayerWeights],
        top_k: int,
        pages: int,
        page_tokens: int,
        width: int,
        *,
        rotated: int = 0,
        eps: float = 1e-6,
        window: int | None = None,
        scale: float | None = None,
        activation: str = "silu",
        alpha: float | None = None,
        limit: float | None = None,
        branch_scale: float = 1.0,
        global_layers: Sequence[int] = (),
        fp8: bool = False,
    ) -> None:
        super().__init__()
        weight_arguments(layers)
        check_pages(pages, page_tokens)
        window = checked_window(window)
        global_layers = layer_indices(global_layers)
        check_global_layers(global_layers, len(layers), window)
        router = layers[0].router
        key_rows = layers[0].k.shape[0] if layers[0].k.shape else 0
        check_counts(width=width)
        if key_rows % width:
            raise ValueError(f"width: must divide the {key_rows} rows of k, got {width}")
        if as_integer("rotated", rotated) % 2 or not 0 <= rotated <= width:
            raise ValueError(f"rotated: must be even and lie in 0..{width}, got {rotated}")
        self.layers = torch.nn.ModuleList(map(_Layer, layers))
        self.top_k = as_integer("top_k", top_k)
        self.rotated = rotated
        self.eps = eps
        self.window = window
        self.scale = scale
        self.activation = activation
        self.alpha = alpha
        self.limit = limit
        self.branch_scale = branch_scale
        self.global_layers = tuple(global_layers)
        for prefix, count in (("", len(layers) - len(global_layers)), ("global_", len(global_layers))):
            shape = (count, pages, key_rows // width, 2, page_tokens, width)
            held, scale_bits = empty_pages(shape, fp8, router.dtype, router.device) if count else (None, None)
            self.register_buffer(f"{prefix}pages", held, persistent=False)
            self.register_buffer(f"{prefix}scale_bits", scale_bits, persistent=False)
        _check(self._empty_call(router.dtype))

    def _weights(self) -> list[LayerWeights]:
        return [layer.weights for layer in self.layers]  # type: ignore[misc]

    def _call(
        self, x: Tensor, page_table: Tensor, positions: Tensor, cos: Tensor | None, sin: Tensor | None
    ) -> DecodeLayers:
        check_angles(cos, self.rotated)
        pages, scales = pages_and_scales(self.pages, self.scale_bits)
        state = (pages, page_table, positions, cos, sin, scales)
        settings = (self.eps, self.window, self.scale, self.activation, self.alpha, self.limit, self.branch_scale)
        global_pool: tuple[Tensor | None, ...] = (None, None, None)
        if self.global_pages is not None:
            global_pages, global_scales = pages_and_scales(self.global_pages, self.global_scale_bits)
            global_pool = (global_pages, page_table, global_scales)
        weights = weight_arguments(self._weights())
        return DecodeLayers._make((x, *weights, self.top_k, *state, *settings, self.global_layers, *global_pool))

    def _empty_call(self, dtype: torch.dtype) -> DecodeLayers:
        """One without tokens."""
        first = self._weights()[0]
        empty = first.router.new_empty
        angles = empty(0, self.rotated // 2, dtype=torch.float32) if self.rotated else None
        table = empty(0, 1, dtype=torch.int32)
        return self._call(
            empty(0, first.gate_up.shape[-1], dtype=dtype), table, empty(0, dtype=torch.int64), angles, angles
        )

    def forward(
        self, x: Tensor, page_table: Tensor, positions: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> Tensor:
        """Adds one token a request. x: [requests, hidden], as is the result."""
        return torch.ops.marlin.decode_layers.default(*self._call(x, page_table, positions, cos, sin))

    def prefill(
        self,
        x: Tensor,
        page_table: Tensor,
        requests: Tensor,
        positions: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
    ) -> Tensor:
        """Adds any tokens of any requests, as `ops.store_pages` takes them. x: [tokens, hidden], as is the result."""
        call = self._call(x, page_table, positions, cos, sin)
        if not torch.compiler.is_compiling():  # where the ops' own checks run before any of them does
            _check(call)
        return run_in_turn(call, partial(_attend_as_prompt, requests))

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        call = self._empty_call(dtype)
        shape = LayersShape.of(call)
        layouts = shape.layouts
        specs: list[Spec] = [*layers_kernels(target, shape)]
        specs += ExpertsPlan(target, dtype, layouts.gate_up, layouts.down, self.activation, None, False).specs
        for settled in (False, True):
            specs += LinearPlan(target, dtype, layouts[:3], True, settled).specs
            specs += LinearPlan(target, dtype, (layouts.out,), False, settled).specs
        rule = RuleParams.of(shape.sizes.experts, self.top_k, "softmax", True, 1, None)
        specs += router_kernels(target, dtype, call.router[0], rule, normed=True)
        return specs + paged_kernels(target, shape.heads, shape.sizes.group, shape.pages, (1,))

    def extra_repr(self) -> str:
        return (
            f"layers={len(self.layers)}, top_k={self.top_k}, window={self.window}, pages={list(self.pages.shape[1:])}"
        )
