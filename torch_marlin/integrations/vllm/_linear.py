"""vLLM's linear layers. Their tensors decide: quantized ones run on our dense product, and floats as vLLM's own."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

import torch_marlin as tm

from ._stored import SUFFIXES, add_receiver, dummy_scheme

Shards = tuple[int, ...]  # the parts of a fused layer that one stored matrix holds
_ROUTERS = ("gate", "router", "shared_expert_gate")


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


class LinearMethod(LinearMethodBase):
    def __init__(self, settings: dict[str, Any], prefix: str, fused_names: dict[str, list[str]]) -> None:
        self._settings, self._prefix, self._dummy = settings, prefix, dummy_scheme(settings)
        parent, _, self._word = prefix.rpartition(".")
        self._part_names = [f"{parent}.{word}" for word in fused_names.get(self._word, ())]
        self._floats, self._float_shards = UnquantizedLinearMethod(), 0
        self._stored: dict[Shards, dict[str, Tensor]] = defaultdict(dict)

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *args: Any, **kwargs: Any
    ) -> None:
        self._columns, self._rows = input_size_per_partition, output_partition_sizes
        load_floats = kwargs["weight_loader"]
        kwargs["weight_loader"] = partial(self._take_weight, load_floats)
        self._floats.create_weights(layer, input_size_per_partition, output_partition_sizes, *args, **kwargs)
        for suffix in SUFFIXES:
            add_receiver(layer, suffix, self._take)

    def _take_weight(self, load_floats: Any, param: Tensor, loaded_weight: Tensor, *shard: Any) -> None:
        if loaded_weight.is_floating_point() and loaded_weight.itemsize > 1:
            self._float_shards += 1
            load_floats(param, loaded_weight, *(each for each in shard if each is not None))
        else:
            self._take("weight", param, loaded_weight, *shard)

    def _take(self, suffix: str, param: Tensor, loaded_weight: Tensor, shard: Any = None) -> None:
        shard = "qkv".index(shard) if isinstance(shard, str) else range(len(self._rows)) if shard is None else shard
        self._stored[(shard,) if isinstance(shard, int) else tuple(shard)][suffix] = loaded_weight.cpu()

    def _read(self, layer: Any, shards: Shards, device: torch.device) -> tm.QuantizedWeight:
        """This rank's part. Where there are more ranks than key heads, several hold the same."""
        splits_rows, height, runs = sum(self._rows) != layer.output_size, 0, []
        for shard in shards:
            copies = getattr(layer, "num_kv_head_replicas", 1) if shard else 1
            ranks, rank = (layer.tp_size // copies, layer.tp_rank // copies) if splits_rows else (1, 0)
            runs.append(height + rank * self._rows[shard] + torch.arange(self._rows[shard], device=device))
            height += ranks * self._rows[shard]
        first = layer.tp_rank * self._columns
        is_one_part = len(shards) == 1 and len(self._part_names) == len(self._rows)
        name = self._part_names[shards[0]] if is_one_part else self._prefix
        return tm.read_weight(
            {f"{name}.{suffix}": tensor for suffix, tensor in self._stored[shards].items()},
            name,
            (height, layer.input_size),
            self._settings,
            device=device,
            rows=torch.cat(runs) if splits_rows else None,
            columns=None if self._columns == layer.input_size else slice(first, first + self._columns),
        )

    def _weights(self, layer: Any) -> list[tm.QuantizedWeight]:
        if self._dummy:  # checkpoints of integers quantize their attention too
            is_quantized = self._dummy[0].startswith("int") and self._word not in _ROUTERS
            return [tm.quantize(layer.weight.data, *self._dummy)] if is_quantized else []
        held = [shard for shards in sorted(self._stored) for shard in shards]
        if held and (self._float_shards or held != list(range(len(self._rows)))):
            raise ValueError(f"its {len(self._rows)} parts must be all quantized or all floats, got quantized {held}")
        return [self._read(layer, shards, layer.weight.device) for shards in sorted(self._stored)]

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            weights, dtype = self._weights(layer), layer.weight.dtype
        except ValueError as error:
            raise ValueError(f"{self._prefix}: {error}") from None
        self._stored.clear()
        for suffix in SUFFIXES:
            delattr(layer, suffix)
        if not weights:
            layer.quant_method = self._floats
            self._floats.process_weights_after_loading(layer)
            return
        del layer.weight
        layer.packed = torch.nn.ModuleList(map(tm.nn.Linear, _joined(weights)))
        if weights[0].device.type == "cuda":
            tm.warm_up(layer.packed, dtype, progress=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(layer.packed) == 1:
            return tm.ops.marlin_gemm(x, layer.packed[0].weight, bias)
        y = torch.cat([part(x) for part in layer.packed], -1)
        return y if bias is None else y + bias
