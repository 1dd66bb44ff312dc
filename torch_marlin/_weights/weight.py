"""`QuantizedWeight`, and making one from codes or from floats."""

import builtins
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._runtime.pinned import pinned_bytes
from . import saved
from .cache import ExpertCache
from .formats import find_format
from .layout import Layout, parse_layout
from .plain import Plain, checked_plain
from .rounding import CLIPPINGS, round_to_nearest
from .slicing import Index, Selection, indexes
from .tiling import chunks, tile, untile, untile_g_idx


class UnpackedWeight(NamedTuple):
    """The arguments of `pack`, in their order: `pack(*weight.unpack(), gated=weight.gated)` is the same weight.

    Scales, zero points, minima and global scales have an entry for each row.
    """

    codes: Tensor
    scales: Tensor
    format: str
    group_size: int
    zeros: Tensor | None
    g_idx: Tensor | None
    global_scale: Tensor | None


class _NoParameters(dict[str, Any]):
    """Tools that set a state dict's entries one at a time first ask whether each is a parameter."""

    def __contains__(self, name: object) -> bool:
        if name in saved.KEYS:
            raise TypeError(
                f"{name}: a QuantizedWeight packs its saved tensors together, so they cannot be set one at a time, as "
                "torch.func.functional_call and accelerate's device maps do. Use load_state_dict, or set `packed`."
            )
        return False


class QuantizedWeight(torch.nn.Module):
    """A packed matrix [N, K], or a stack of them [..., N, K]. Make one with `quantize`, `pack` or `read_weight`.

    It is a module, so it moves with `.to(device)`; a change of dtype leaves it alone. `packed` and
    `layout` are what `torch.ops.marlin.*` take, and their contents are private to a release.
    `state_dict` and pickles hold a plain, versioned form instead. Where a model's vocabulary is no multiple of 8,
    the ops see rows of zeros after it.
    """

    packed: Tensor
    _expert_cache: ExpertCache | None = None  # with one, `packed` is pinned host memory, which passes for the GPU's

    def __init__(self, packed: Tensor, layout: str, shape: torch.Size) -> None:
        super().__init__()
        self.register_buffer("packed", packed, persistent=False)
        self.layout = layout
        self.shape = shape
        self._parameters = _NoParameters()

    @property
    def _layout(self) -> Layout:
        return parse_layout(self.layout)

    @property
    def format(self) -> str:
        return self._layout.format.name

    @property
    def group_size(self) -> int:
        return self._layout.group_size

    @property
    def _column_unit(self) -> int:
        return self._layout.format.column_unit(self.group_size)

    @property
    def gated(self) -> bool:
        """Whether it is arranged as a gate and an up projection, for a gated activation."""
        return self._layout.gated

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the packed bytes, by which PEFT tells a quantized weight."""
        return self.packed.dtype

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[..., N, K], in the caller's row and column order."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ValueError(f"dtype: must be a floating-point dtype, got {dtype}")
        layout = self._layout
        out = self.packed.new_empty(len(self.packed), *self.shape[-2:], dtype=dtype)
        for part in chunks(len(out), layout.rows * layout.columns, self.device):
            out[part] = self._plain(part).dequantize()
        return out.view(self.shape)

    def unpack(self) -> UnpackedWeight:
        """Its codes and scales as plain tensors, in the caller's row and column order."""
        plain = self._plain(builtins.slice(None))
        lead = self.shape[:-2]
        tensors = {name: tensor.reshape(*lead, *tensor.shape[1:]).clone() for name, tensor in plain.tensors().items()}
        return UnpackedWeight(
            codes=tensors["codes"],
            scales=tensors["scales"],
            format=self.format,
            group_size=self.group_size,
            zeros=tensors.get("zeros"),
            g_idx=self.column_groups(),
            global_scale=tensors.get("global_scale"),
        )

    def column_groups(self) -> Tensor | None:
        """With activation order, the `g_idx` of `pack`: int32 [..., K], or [..., 2, K] if the halves differ."""
        g_idx = untile_g_idx(self.packed, self._layout)
        return None if g_idx is None else g_idx.reshape(*self.shape[:-2], *g_idx.shape[1:]).squeeze(-2)

    def slice(self, experts: Index = None, rows: Index = None, columns: Index = None) -> "QuantizedWeight":
        """A copy of a part. Nothing is rounded. Each argument is a slice, or a tensor of indexes [n].

        experts: of a stack [E, N, K].
        rows: of a gated weight, these are taken from both halves. Also [experts, n], for each expert its own.
        columns: whole groups, wherever their columns lie; or whole superblocks. Also [experts, n].
        """
        layout, lead = self._layout, self.shape[:-2]
        if experts is not None and len(lead) != 1:
            raise ValueError(f"experts: the weight must be [E, N, K] to choose from, got {list(self.shape)}")
        chosen = indexes("experts", experts, len(self.packed), self.device)
        lead = lead if experts is None else chosen.shape
        if rows is None and columns is None:
            with torch.inference_mode(False):
                return QuantizedWeight(self.packed[chosen], self.layout, lead + self.shape[-2:])
        height = self.shape[-2] // (1 + layout.gated)
        rows = indexes("rows", rows, height, self.device, len(chosen))
        g_idx = untile_g_idx(self.packed, layout)
        selection = Selection.of(
            layout,
            g_idx=None if g_idx is None else g_idx[chosen],
            rows=torch.cat((rows, rows + height), 1) if layout.gated else rows,
            columns=indexes("columns", columns, layout.columns, self.device, len(chosen)),
        )

        def source(part: builtins.slice) -> Plain:
            return selection.take(untile(self.packed[chosen[part]], layout), part)

        shape = torch.Size((*lead, selection.layout.rows, selection.layout.columns))
        return build(source, selection.layout, shape, self.device, source_elements=layout.rows * layout.columns)

    def with_gating(self, gated: bool) -> "QuantizedWeight":
        """The same values, arranged for a gated activation or for a plain product. Itself if it already is."""
        if gated == self.gated:
            return self
        return build(self._plain, replace(self._layout, gated=gated), self.shape, self.device)

    @property
    def _is_in_host(self) -> bool:
        return self._expert_cache is not None

    def _hold_in_host(self, memory: Tensor, cache: ExpertCache) -> None:
        self.packed = memory.view(self.packed.shape).copy_(self.packed)
        self._expert_cache = cache

    def _leave_host(self, device: torch.device) -> None:
        if self._is_in_host:
            with torch.inference_mode(False):
                self.packed = self.packed.to(device, copy=True)
            self._expert_cache = None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = self.packed
        super()._apply(*args, **kwargs)
        if self._is_in_host and self.packed is not before:
            self._expert_cache = None
        return self

    def _plain(self, part: builtins.slice) -> Plain:
        plain = untile(self.packed[part], self._layout)
        rows = self.shape[-2]
        return plain if rows == self._layout.rows else plain.with_rows(rows)

    def extra_repr(self) -> str:
        layout = self._layout
        extras = ", zero points" * layout.has_zeros + ", activation order" * bool(layout.orders)
        return (
            f"{list(self.shape)}, format={self.format}, group_size={self.group_size}{extras}"
            + ", in host memory" * self._is_in_host
        )

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "a QuantizedWeight cannot be indexed: use its slice or dequantize. TRL's loss does this to the LM head, "
            "which must then be in floats. For a GGUF file, give from_pretrained the option torch_marlin=None"
        )

    def __getattr__(self, name: str) -> Any:
        # torch.distributed.checkpoint looks up each key of a state dict as an attribute.
        if name in saved.KEYS:
            if name not in (stand_ins := saved.stand_ins(len(self.packed), self._layout)):
                raise AttributeError(f"a weight of layout '{self.layout}' has no {name}")
            return stand_ins[name]
        return super().__getattr__(name)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, tensor in saved.to_saved(self.packed, self._layout).items():
            destination[prefix + key] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + key for key in own if key not in saved.KEYS]
        if missing := [prefix + key for key in saved.REQUIRED_KEYS if key not in own]:
            missing_keys += missing
            return
        try:
            self._load(own, assign=local_metadata.get("assign_to_params_buffers", False))
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")

    def _load(self, state: dict[str, Tensor], assign: bool) -> None:
        """In place, so that a captured graph sees the new values; nothing changes unless all is well."""
        plain = saved.from_saved(state, state["codes"].device if self.packed.is_meta else self.device)
        layout = plain.layout(self.gated)
        if layout != self._layout or len(plain.codes) != len(self.packed):
            raise ValueError(
                f"codes: must be {len(self.packed)} matrices of layout '{self.layout}', "
                f"got {len(plain.codes)} of '{layout}'"
            )
        packed = from_plain(plain, self.shape, self.gated).packed
        if assign and not self._is_in_host:
            self.packed = packed
        else:
            self.packed.copy_(packed)
        if self._expert_cache is not None:
            self._expert_cache.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        # The empty tensor carries the device, and lets torch.load's map_location change it.
        state = saved.to_saved(self.packed, self._layout)
        return restore_weight, (state, tuple(self.shape), self.gated, self.packed.new_empty(0))

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        copy = QuantizedWeight(self.packed if self._is_in_host else self.packed.clone(), self.layout, self.shape)
        if self._expert_cache is not None:
            copy._hold_in_host(pinned_bytes(self.nbytes, self.device), deepcopy(self._expert_cache, memo))
        return copy.train(self.training)


def restore_weight(state: dict[str, Tensor], shape: tuple[int, ...], gated: bool, place: Tensor) -> QuantizedWeight:
    """Pickles name this function, so its module, name and arguments must stay."""
    return from_plain(saved.from_saved(state, place.device), torch.Size(shape), gated)


def build(
    source: Callable[[slice], Plain], layout: Layout, shape: torch.Size, device: torch.device, source_elements: int = 0
) -> QuantizedWeight:
    """source_elements: what `source` expands for each matrix, if that is more than the result holds."""
    parts = chunks(shape[:-2].numel(), max(source_elements, layout.rows * layout.columns), device)
    # An inference tensor could not be overwritten by a later load_state_dict.
    with torch.inference_mode(False), torch.no_grad():
        return QuantizedWeight(tile(source, layout, shape[:-2].numel(), parts, device), str(layout), shape)


def from_plain(plain: Plain, shape: torch.Size, gated: bool) -> QuantizedWeight:
    plain.format.code.check(plain.codes)
    return build(plain.select, plain.layout(gated), shape, plain.codes.device)


def pack(
    codes: Tensor,
    scales: Tensor,
    format: str,
    group_size: int | None = None,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    global_scale: Tensor | None = None,
    *,
    gated: bool = False,
) -> QuantizedWeight:
    """Packs weights that are already quantized. Nothing is rounded.

    codes: uint8 [..., N, K], one unsigned code for each weight. K is a multiple of 16 and N of 8.
    scales: [..., N, groups]: floats, E4M3 for nvfp4, E8M0 bytes for mxfp4 and mxfp8. fp8 also takes
        one for each 128 x 128 block, or one for each matrix ([..., 1, 1] with group_size -1). With
        `gated`, the gate's blocks come first and then the up projection's own.
    group_size: None for the format's usual one, -1 for one scale a row. A last group of integers or fp8 may be short.
    zeros: integers shaped as the scales. A weight is (code - zero) * scale; the default is 2^(bits-1).
        A format with minima takes those here, in the scales' dtype, and a weight is code * scale + minimum.
    g_idx: the group of each column, [..., K]; or [..., 2, K] if the two halves of the rows differ.
    global_scale: nvfp4's second factor, for each matrix [...], half [..., 2] or row [..., N].
        In a format with superblocks, scales and minima are small integers, and this holds their 16-bit factors
        for each 128 columns: [..., N, superblocks, 1], or with minima [..., N, superblocks, 2].
    gated: the rows are a gate projection and then an up projection, for `ops.fused_moe`.
    """
    plain = checked_plain(codes, scales, find_format(format), group_size, zeros, g_idx, global_scale, gated)
    return from_plain(plain, codes.shape, gated)


def layout_for(
    weight: Tensor, format: str, group_size: int | None, symmetric: bool, gated: bool, any_rows: bool = False
) -> Layout:
    """Checks the arguments of `quantize`. any_rows: the layout has the next multiple of 8, as for a vocabulary."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight: must be a tensor of floats, got {type(weight).__name__}")
    if not weight.is_floating_point() or weight.itemsize == 1 or weight.dim() < 2:
        raise ValueError(f"weight: must be unquantized floats [..., N, K], got {weight.dtype} {list(weight.shape)}")
    chosen = find_format(format)
    if not symmetric and not (chosen.is_integer or chosen.has_minima):
        raise ValueError(f"symmetric: only integer formats have zero points, got False with format {format!r}")
    rows, columns = weight.shape[-2:]
    rows += -rows % 8 * any_rows
    group = chosen.group_size_for(group_size, columns, rounding=True)
    has_zeros = chosen.is_integer and not symmetric
    return Layout(chosen, rows, columns, group, chosen.rounded_scale_type(weight.dtype), has_zeros, gated, orders=0)


def quantize(
    weight: Tensor,
    format: str = "int4",
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    gated: bool = False,
    search_clipping: bool = False,
) -> QuantizedWeight:
    """Rounds floats [..., N, K] to the nearest values of a format, on their own device.

    group_size: None for the format's usual one, -1 for one scale a row.
    symmetric: False gives the integer formats zero points.
    gated: the rows are a gate projection and then an up projection, for `ops.fused_moe`.
    search_clipping: tries 17 ranges for each group, and keeps the one with the least squared error, in which a
        large weight counts for more.
    """
    return rounded(weight, layout_for(weight, format, group_size, symmetric, gated), search_clipping)


def rounded(
    weight: Tensor, layout: Layout, search_clipping: bool, dither: torch.Generator | None = None
) -> QuantizedWeight:
    stack = weight.detach().reshape(-1, *weight.shape[-2:])

    def source(part: slice) -> Plain:
        clippings = CLIPPINGS if search_clipping else ()
        return round_to_nearest(stack[part], layout, clippings, are_experts=weight.dim() > 2, dither=dither)

    return build(source, layout, weight.shape, weight.device)
