"""`fused_linear` and `fused_qkv`: which kernels run, and in what order."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.repeats import Work
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.decoder import FusedLinear, FusedQkv, Projection
from ..meta.mlp import FusedGateUp
from ..meta.registry import on_cuda_repeating
from .gemm.few_floats import FewFloats, InputParams, MatrixParams
from .gemm.few_tokens import FewTokens
from .gemm.fusion import NO_NORM, NO_RESIDUAL, NormParams, ResidualParams, takes_norm
from .gemm.operands import EpilogueSettings, Tokens, Weights
from .gemm.rms_norm import RmsNorm, normalize
from .gemm.small_gemm import SmallGemm
from .low_rank.add_low_rank import add_low_rank
from .products import ProductPlan
from .routing.routing import check_route_count
from .tensors import aligned, as_rows
from .tuning import rules
from .tuning.tables import table_for


class _Floats:
    """Unquantized weights. cuBLAS takes more than a handful of tokens."""

    def __init__(self, target: Target, dtype: torch.dtype, normed: bool) -> None:
        self.target, self.few = target, FewFloats.family(target, dtype, normed and takes_norm(dtype))
        self.specs: list[Spec] = [*self.few]

    def run(
        self,
        chain: Chain,
        outs: Sequence[Tensor],
        rows: Tensor,
        parts: Sequence[Projection],
        norm: NormParams,
        residual: ResidualParams,
    ) -> None:
        is_few = len(rows) <= rules.MAX_FLOAT_TOKENS
        kernel = next((spec for spec in self.few if len(rows) <= spec.floats.max_tokens), self.few[-1])
        matrices = [MatrixParams.of(part.weight, part.bias) for part in parts]
        if norm.weight is not None and not (is_few and kernel.floats.normed):
            rows, norm = normalize(chain, rows, norm), NO_NORM
        if is_few:
            early = chain.is_settled(norm.weight, *(each.data for each in matrices), *(each.bias for each in matrices))
            kernel.launch(chain, self.target, outs, InputParams.of(rows, norm, early), matrices, residual)
            return
        for out, part in zip(outs, parts, strict=True):
            chain.call(_multiply, out, rows, part.weight, part.bias)
        _add(chain, outs[0], residual)


class _Packed:
    """Quantized weights of one format. Up to some hundred tokens, they are one launch."""

    def __init__(self, target: Target, dtype: torch.dtype, layouts: Sequence[str], normed: bool, settled: bool) -> None:
        self.target, self.plain = target, [ProductPlan(target, dtype, layout, dense=True) for layout in layouts]
        first, fuses_norm = self.plain[0], normed and takes_norm(dtype)
        tiles = [
            tile._replace(normed=fuses_norm and tile.max_tokens <= rules.MAX_NORMED_TOKENS, joined=len(layouts) > 1)
            for tile in table_for(target).few_dense
        ]
        tiles = [] if first.layout.orders else [tile._replace(early=settled) for tile in tiles]
        self.few = [FewTokens.of(first.layout, first.format, tile, EpilogueSettings(dtype)) for tile in tiles]
        self.small: list[SmallGemm] = []
        for tile in () if first.layout.orders else table_for(target).small:
            tile = tile._replace(normed=fuses_norm and tile.max_tokens <= rules.MAX_NORMED_TOKENS)
            self.small.append(SmallGemm.of(first.layout, first.format, tile, target))
        self.specs: list[Spec] = [*first.specs, *self.small, *self.few]
        self._together = first.layout.with_rows(sum(plan.layout.rows for plan in self.plain))

    def _pick(self, tokens: int) -> FewTokens | None:
        choices = [rules.pick_dense_few(tokens, plan.layout, self.target) for plan in self.plain]
        if not self.few or None in choices:
            return None
        choice = rules.pick_dense_few(tokens, self._together, self.target)
        kernel = self.few[-1 if choice is None else choice]
        return kernel if rules.fits_grid(kernel.tile, *(plan.layout for plan in self.plain)) else None

    def run(
        self,
        chain: Chain,
        outs: Sequence[Tensor],
        rows: Tensor,
        parts: Sequence[Projection],
        norm: NormParams,
        residual: ResidualParams,
    ) -> None:
        named = zip("qkv"[: len(parts)] if len(parts) > 1 else ["weight"], parts, self.plain, strict=True)
        weights = [Weights(name, part.weight, plan.layout, part.bias) for name, part, plan in named]
        small = rules.pick_small(len(rows), [plan.layout for plan in self.plain], self.target)
        if self.small and small is not None:
            if norm.weight is not None and not self.small[small].tile.normed:
                rows, norm = normalize(chain, rows, norm), NO_NORM
            matrices = list(zip(weights, outs, strict=True))
            self.small[small].launch(chain, self.target, Tokens(rows), matrices, residual=residual, norm=norm)
            return
        split = rules.pick_split(len(rows), self.plain[0].layout, self.target) if len(parts) == 1 else None
        kernel = None if split else self._pick(len(rows))
        if norm.weight is not None and not (kernel and kernel.tile.normed):
            rows, norm = normalize(chain, rows, norm), NO_NORM
        if split:
            self.plain[0].launch_split(chain, outs[0], Tokens(rows), weights[0], split, residual)
            return
        if kernel is None:
            if len(parts) == 1:
                self.plain[0].launch_unsplit(chain, outs[0], Tokens(rows), weights[0], small)
            else:  # a matrix alone may suit a kernel that they do not suit together
                for plan, out, each in zip(self.plain, outs, weights, strict=True):
                    plan.launch(chain, out, Tokens(rows), each)
            _add(chain, outs[0], residual)
            return
        if kernel.tile.early and not chain.is_settled(norm.weight, *(each.bias for each in weights)):
            raise ValueError("settled: needs contiguous biases, and a contiguous norm_weight at a multiple of 16 bytes")
        joined = list(zip(weights[1:], outs[1:], strict=True))
        output = Tokens(outs[0]).as_output()
        kernel.launch(chain, self.target, output, Tokens(rows), weights[0], residual=residual, norm=norm, joined=joined)


def one_token_kernel(target: Target, dtype: torch.dtype, layouts: Sequence[str], normed: bool) -> FewTokens:
    """That of quantized weights of one format, without activation order."""
    return _Packed(target, dtype, layouts, normed, settled=False).few[0]


def _multiply(out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(rows, weight.T, out=out.view(len(rows), len(weight)))
    else:
        torch.addmm(bias.to(rows.dtype), rows, weight.T, out=out.view(len(rows), len(weight)))


def _add_scaled(scale: float, out: Tensor, residual: Tensor) -> None:
    torch.add(residual, out, alpha=scale, out=out)


def _add(chain: Chain, out: Tensor, residual: ResidualParams) -> None:
    if isinstance(residual.data, Tensor):
        chain.call(partial(_add_scaled, residual.scale), out, residual.data)


class LinearPlan:
    """Every kernel that one product, or up to three of the same tokens, can need."""

    def __init__(
        self, target: Target, dtype: torch.dtype, layouts: tuple[str | None, ...], normed: bool, settled: bool
    ) -> None:
        def product(some: Sequence[str | None], with_norm: bool) -> _Floats | _Packed:
            packed = [layout for layout in some if layout is not None]
            return _Packed(target, dtype, packed, with_norm, settled) if packed else _Floats(target, dtype, with_norm)

        formats = {layout and ProductPlan(target, dtype, layout, dense=True).kind for layout in layouts}
        together = len(formats) == 1
        self.products = [product(layouts, normed)] if together else [product([each], False) for each in layouts]
        self.specs: list[Spec] = [spec for each in self.products for spec in each.specs]
        if normed:
            self.specs.append(RmsNorm(dtype))


def project(
    outs: Sequence[Tensor],
    call: FusedLinear | FusedQkv | FusedGateUp,
    parts: Sequence[Projection],
    residual: ResidualParams,
) -> Work | None:
    x, layouts = call.x, tuple(part.layout for part in parts)
    normed = call.norm_weight is not None
    products = driver.loaded_plan(LinearPlan, x.get_device(), x.dtype, layouts, normed, call.settled).products
    rows, norm = as_rows(x), NormParams.of(call.norm_weight, call.eps)
    check_route_count("x", len(rows))
    if not len(rows):
        return None

    def new_chain() -> Chain:
        constants = (call.norm_weight, *(part.weight for part in parts), *(part.bias for part in parts))
        return Chain(x.get_device(), settled=constants if call.settled else ())

    updates = [(out, a, b) for out, (*_, a, b) in zip(outs, parts, strict=True) if a is not None and b is not None]
    if len(products) == 1:
        chain = new_chain()
        products[0].run(chain, outs, rows, parts, norm, residual)
        if not updates:
            return chain.work()
    else:
        if norm.weight is not None:
            rows = normalize(new_chain(), rows, norm)
            norm = NO_NORM
        for product, out, part in zip(products, outs, parts, strict=True):
            product.run(new_chain(), [out], rows, [part], NO_NORM, NO_RESIDUAL)
    if updates:
        add_low_rank(updates, rows, norm, residual.scale, call.settled)
    return None


@on_cuda_repeating
def fused_linear(out: Tensor, call: FusedLinear) -> Work | None:
    residual = NO_RESIDUAL if call.residual is None else ResidualParams(aligned(call.residual), call.scale)
    return project([out], call, [call.projection], residual)


@on_cuda_repeating
def fused_qkv(out: tuple[Tensor, Tensor, Tensor], call: FusedQkv) -> Work | None:
    return project(out[: len(call.projections)], call, call.projections, NO_RESIDUAL)
