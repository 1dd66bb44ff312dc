"""Linear layers, whose tensors decide: quantized ones run on our dense product, and floats as the engine's own.

vLLM and SGLang call a linear layer's method in the same way, so these are the methods, less the engine's base class.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import torch_marlin as tm

from .checkpoint import Checkpoint
from .receiving import (
    SUFFIXES,
    Projection,
    Share,
    add_receiver,
    holds_floats,
    is_unfilled,
    mark_unfilled,
    naming,
    noted_projection,
)

Shards = tuple[int, ...]  # the parts of a fused layer that one stored matrix holds
ROUTERS = ("gate", "router", "shared_expert_gate")


class Part(NamedTuple):
    """What a rank holds of a stored matrix."""

    shape: tuple[int, int]  # of the whole
    rows: Tensor | slice | None = None
    columns: slice | None = None


def _joined(weights: list[tm.QuantizedWeight]) -> list[tm.QuantizedWeight]:
    """One matrix, if they share their format and activation order."""
    if len(weights) == 1:
        return weights
    parts = [weight.unpack() for weight in weights]
    orders = [None if part.g_idx is None else tuple(part.g_idx.tolist()) for part in parts]
    kinds = {(part.format, part.group_size, part.scales.dtype, part.zeros is None) for part in parts}
    if len(kinds) > 1 or len(set(orders)) > 1:
        return weights
    by_row = ("codes", "scales", "zeros", "global_scale")
    names = [name for name in by_row if getattr(parts[0], name) is not None]
    stacked: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return [tm.pack(**parts[0]._replace(**stacked)._asdict())]


class PackedLinear:
    def __init__(self, name: str, checkpoint: Checkpoint, floats: Any, fused: Mapping[str, Sequence[str]]) -> None:
        """floats: the engine's method for floats. fused: for the last word of a fused layer's name, its parts'."""
        self.name = name
        self._checkpoint = checkpoint
        self._floats = floats
        self._part_words = fused.get(name.rpartition(".")[2], ())
        self._has_floats = False
        self._stored: dict[Shards, dict[str, Tensor]] = defaultdict(dict)
        self._noted: dict[Shards, Projection] = {}

    def share(self, layer: Any, part: int) -> Share:
        """This rank's share of a part's rows, or of the columns, if the layer splits them."""
        raise NotImplementedError

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *args: Any, **kwargs: Any
    ) -> None:
        self._columns = input_size_per_partition
        self._rows = output_partition_sizes
        kwargs["weight_loader"] = partial(self._take_weight, layer, kwargs["weight_loader"])
        self._floats.create_weights(layer, input_size_per_partition, output_partition_sizes, *args, **kwargs)
        mark_unfilled(layer.weight)
        for suffix in SUFFIXES:
            add_receiver(layer, suffix, self._take)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._check_bias(layer)
        with naming(self.name):
            weights = self._random(layer) if self._checkpoint.is_dummy else self._read_all(layer)
        self._stored.clear()
        for suffix in SUFFIXES:
            delattr(layer, suffix)
        if not weights:
            layer.quant_method = self._floats
            self._floats.process_weights_after_loading(layer)
            return
        dtype = layer.weight.dtype
        del layer.weight
        layer.packed = torch.nn.ModuleList(map(tm.nn.Linear, _joined(weights)))
        if weights[0].device.type == "cuda":
            tm.warm_up(layer.packed, dtype, progress=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(layer.packed) == 1:
            return tm.ops.marlin_gemm(x, layer.packed[0].weight, bias)
        y = torch.cat([part(x) for part in layer.packed], -1)
        return y if bias is None else y + bias

    def _take_weight(self, layer: Any, load_floats: Any, param: Tensor, loaded_weight: Tensor, *shard: Any) -> None:
        if not holds_floats(loaded_weight):
            self._take("weight", param, loaded_weight, *shard)
            return
        self._has_floats = True
        if noted := noted_projection(loaded_weight):
            shards = self._shards(*shard)
            self._noted[shards] = noted
            shape = self._own_part(layer, shards).shape
            # The engines take the start of a matrix that is too large. They pad some that are smaller, by design.
            if any(got > wanted for got, wanted in zip(loaded_weight.shape, shape, strict=False)):
                raise ValueError(f"{noted.name}.weight: must be {list(shape)}, got {list(loaded_weight.shape)}")
        load_floats(param, loaded_weight, *(each for each in shard if each is not None))

    def _take(self, suffix: str, param: Tensor, loaded_weight: Tensor, shard: Any = None) -> None:
        shards = self._shards(shard)
        self._stored[shards][suffix] = loaded_weight.cpu()
        if noted := noted_projection(loaded_weight):
            self._noted[shards] = noted

    def _shards(self, shard: Any = None) -> Shards:
        """From an engine's `shard_id`."""
        if shard is None:
            return tuple(range(len(self._rows)))
        if isinstance(shard, str):
            return ("qkv".index(shard),)
        return (shard,) if isinstance(shard, int) else tuple(shard)

    def _check_bias(self, layer: Any) -> None:
        """Some models keep a router's bias beside the layer, for the choice alone."""
        if getattr(layer, "bias", None) is not None or self.name.rpartition(".")[2] in ROUTERS:
            return
        for noted in self._noted.values():
            if noted.has_bias:
                raise ValueError(f"{noted.name}.bias: must be absent or zero, since the engine's layer has no bias")

    def _rejoin_codes(self) -> None:
        """A model may cut a matrix's `weight` into its parts, and hand over its scales whole."""
        for shards in [shards for shards in self._stored if len(shards) > 1]:
            if all(self._stored.get((shard,), {}).keys() == {"weight"} for shard in shards):
                self._stored[shards]["weight"] = torch.cat([self._stored.pop((shard,))["weight"] for shard in shards])

    def _check_floats(self, layer: Any) -> None:
        if is_unfilled(layer.weight):
            raise ValueError("its weight must be stored, with all its parts and without NaN, and is not")

    def _read_all(self, layer: Any) -> list[tm.QuantizedWeight]:
        """Empty if the layer runs on the floats in its `weight`."""
        self._rejoin_codes()
        held = [shard for shards in sorted(self._stored) for shard in shards]
        if not held:
            self._check_floats(layer)
        elif self._has_floats or held != list(range(len(self._rows))):
            raise ValueError(f"its {len(self._rows)} parts must be all quantized or all floats, got quantized {held}")
        if held and self._needs_floats():
            layer.weight.data.copy_(torch.cat([self._expand(layer, shards) for shards in sorted(self._stored)]))
            return []
        return [self._read(layer, shards, self._own_part(layer, shards)) for shards in sorted(self._stored)]

    def _needs_floats(self) -> bool:
        """Latent attention multiplies by the halves of a weight, and our product takes rows in multiples of 8."""
        heights = [sum(self._rows[shard] for shard in shards) for shards in self._stored]
        return self.name.endswith(".kv_b_proj") or any(height % 8 for height in heights)

    def _own_part(self, layer: Any, shards: Shards) -> Part:
        if sum(self._rows) == layer.output_size:
            is_split = self._columns != layer.input_size
            columns = self.share(layer, 0).index(layer.input_size) if is_split else None
            return Part((sum(self._rows[shard] for shard in shards), layer.input_size), columns=columns)
        height = 0
        runs = []
        for shard in shards:
            share = self.share(layer, shard)
            whole = share.ranks * self._rows[shard]
            runs.append(torch.arange(height, height + whole, device=layer.weight.device)[share.of(whole)])
            height += whole
        return Part((height, layer.input_size), rows=torch.cat(runs))

    def _expand(self, layer: Any, shards: Shards) -> Tensor:
        part = self._own_part(layer, shards)
        values = self._read(layer, shards, part._replace(rows=None)).dequantize()
        return values if part.rows is None else values[part.rows]

    def _part_name(self, part: int) -> str:
        if len(self._part_words) != len(self._rows):
            return self.name
        return f"{self.name.rpartition('.')[0]}.{self._part_words[part]}"

    def _stored_name(self, shards: Shards) -> str:
        """A part that lost its name beside one that kept it is the engine's copy, as Gemma-4's values are of keys."""
        if noted := self._noted.get(shards) or self._noted.get((shards[0] - 1,)):
            return noted.name
        return self._part_name(shards[0]) if len(shards) == 1 else self.name

    def _read(self, layer: Any, shards: Shards, part: Part) -> tm.QuantizedWeight:
        name = self._stored_name(shards)
        return tm.read_weight(
            {f"{name}.{suffix}": tensor for suffix, tensor in self._stored[shards].items()},
            name,
            part.shape,
            self._checkpoint.settings,
            device=layer.weight.device,
            rows=part.rows,
            columns=part.columns,
        )

    def _random(self, layer: Any) -> list[tm.QuantizedWeight]:
        """Checkpoints of integers quantize their attention too, unless their settings say otherwise."""
        format, group_size = self._checkpoint.dummy_scheme()
        is_router = self.name.rpartition(".")[2] in ROUTERS
        if is_router or not format.startswith("int") or not self._checkpoint.lists_as_quantized(self._part_name(0)):
            return []
        return [tm.quantize(layer.weight.data, format, group_size)]


class PackedHead(PackedLinear):
    """An LM head, whose rows are padded before they are split over the ranks."""

    def __init__(self, name: str, checkpoint: Checkpoint, floats: Any, may_be_empty: bool) -> None:
        """may_be_empty: a draft model gets its head from the target, after loading."""
        super().__init__(name or "lm_head", checkpoint, floats, {})
        self._may_be_empty = may_be_empty

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = layer.packed[0](x)
        if padding := layer.num_embeddings_per_partition - logits.shape[-1]:
            logits = pad(logits, (0, padding))
        return logits if bias is None else logits + bias

    def _check_floats(self, layer: Any) -> None:
        if not self._may_be_empty:
            super()._check_floats(layer)

    def _own_part(self, layer: Any, shards: Shards) -> Part:
        own = layer.shard_indices
        rows = slice(own.org_vocab_start_index, own.org_vocab_end_index)
        return Part((layer.org_vocab_size, layer.embedding_dim), rows)

    def _random(self, layer: Any) -> list[tm.QuantizedWeight]:
        return []
