"""Gathers one rank's part of a layer's routed experts, and packs it as `nn.Experts`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import torch_marlin as tm

from .checkpoint import Checkpoint
from .receiving import SUFFIXES, Share, add_receiver, holds_codes, naming, noted_projection

# Both engines call an expert's projections by Mixtral's names.
SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
OF_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(SHARDS)})\.(\w+)")
_RECEIVERS = [f"{stack}_{suffix}" for stack in ("w13", "w2") for suffix in (*SUFFIXES, "weight", "bias")]
# vLLM's receivers for gpt-oss's stacks, and the stacks' names in the checkpoint.
STACKS = {
    f"{stack}_{suffix}": f"{projection}_{stored}"
    for stack, projection in (("w13", "gate_up_proj"), ("w2", "down_proj"))
    for suffix, stored in (("weight", "blocks"), ("weight_scale", "scales"), ("bias", "bias"))
}


@dataclass
class StoredExperts:
    name: str
    checkpoint: Checkpoint
    words: Mapping[str, str]  # from the shards to the projections' names in the checkpoint
    own: Sequence[int]  # the experts that this rank holds, in its order
    share: Share  # of each expert's width
    hidden: int
    width: int  # of a whole expert
    dtype: torch.dtype
    has_bias: bool
    options: dict[str, Any]  # of `Experts`
    _tensors: dict[tuple[int, str, str], Tensor] = field(default_factory=dict)  # by expert, shard and suffix
    _stored_names: dict[tuple[int, str], str] = field(default_factory=dict)
    _stacks: dict[str, Tensor] = field(default_factory=dict)  # this rank's part of gpt-oss's

    def add_receivers(self, layer: torch.nn.Module) -> None:
        for name in _RECEIVERS:
            add_receiver(layer, name, self._take)

    def keep(self, expert: int, shard: str, suffix: str, tensor: Tensor) -> None:
        if expert not in self.own:
            return
        self._tensors[expert, shard, suffix] = tensor.cpu()
        if holds_codes(suffix, tensor) and (noted := noted_projection(tensor)):
            self._stored_names[expert, shard] = noted.name

    def keep_stack(self, name: str, tensor: Tensor) -> None:
        """One of gpt-oss's, whole. Gate and up alternate in its rows, and its columns come in blocks of 32."""
        if name != "down_proj_bias":
            axis = 2 if name.startswith("down") else 1
            if tensor.shape[axis] % self.share.ranks:
                raise ValueError(
                    f"{self.name}.{name}: each rank must get whole blocks of 32 columns, got {self.width} columns "
                    f"for {self.share.ranks} ranks; use expert parallelism"
                )
            tensor = tensor.chunk(self.share.ranks, axis)[self.share.rank]
        self._stacks[name] = tensor[list(self.own)].cpu()

    def replace_receivers(self, layer: Any, expert_map: Tensor | None = None) -> None:
        """Leaves the experts in `layer.packed`, ready to be captured in a graph."""
        device = layer.w2_weight.device
        with naming(self.name):
            if self.checkpoint.is_dummy:
                parts = self._random(device)
            elif self._stacks:
                parts = self._read_stacks(device)
            else:
                parts = self._read_each(device)
        if parts["down_bias"] is not None and self.share.rank:
            parts["down_bias"] = torch.zeros_like(parts["down_bias"])  # the ranks' results are added up
        self._tensors.clear()
        self._stored_names.clear()
        self._stacks.clear()
        for name in _RECEIVERS:
            delattr(layer, name)
        layer.packed = tm.nn.Experts(**parts, expert_map=expert_map, **self.options)
        if device.type == "cuda":
            tm.warm_up(layer.packed, self.dtype, progress=False)

    @property
    def _is_gated(self) -> bool:
        return self.options["activation"] != "relu2"

    def _projection(self, expert: int, shard: str) -> str:
        return self._stored_names.get((expert, shard), f"{self.name}.{expert}.{self.words[shard]}")

    def _take(
        self,
        receiver: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        if expert_id is None and receiver in STACKS and self.checkpoint.settings["quant_method"] == "mxfp4":
            is_codes = receiver.endswith("weight")
            self._stacks[STACKS[receiver]] = (loaded_weight.unflatten(2, (-1, 16)) if is_codes else loaded_weight).cpu()
            return True
        if expert_id is None or shard_id is None or shard_id not in self.words:
            raise ValueError(f"{weight_name}: must be one of an expert's three projections, got {shard_id}")
        self.keep(expert_id, shard_id, receiver.partition("_")[2], loaded_weight)
        return expert_id in self.own

    def _read_each(self, device: torch.device) -> dict[str, Any]:
        settings = self.checkpoint.settings
        tensors = {
            f"{self._projection(expert, shard)}.{suffix}": tensor
            for (expert, shard, suffix), tensor in self._tensors.items()
        }
        channels = self.share.index(self.width)
        shards = ("w1", "w3") if self._is_gated else ("w1",)
        firsts: Any = [tuple(self._projection(expert, shard) for shard in shards) for expert in self.own]
        downs = [self._projection(expert, "w2") for expert in self.own]
        shape = (self.width, self.hidden)
        return {
            "gate_up": tm.read_weight(tensors, firsts, shape, settings, device=device, rows=channels),
            "down": tm.read_weight(tensors, downs, shape[::-1], settings, device=device, columns=channels),
            "gate_up_bias": self._biases(tensors, [name for each in firsts for name in each], channels, device),
            "down_bias": self._biases(tensors, downs, None, device),
        }

    def _biases(
        self, tensors: dict[str, Tensor], names: list[str], rows: slice | None, device: torch.device
    ) -> Tensor | None:
        """[experts, N] from each expert's matrices, or None if they have none but zeros."""
        stored = {name: tensors.get(f"{name}.bias") for name in names}
        found = [bias for bias in stored.values() if bias is not None]
        if not self.has_bias and not any(bias.any() for bias in found):
            return None
        if missing := [name for name, bias in stored.items() if bias is None]:
            raise ValueError(f"{missing[0]}.bias: must be stored, as the layer has biases, and is not")
        return torch.cat([bias[rows or slice(None)] for bias in found]).view(len(self.own), -1).to(device, self.dtype)

    def _read_stacks(self, device: torch.device) -> dict[str, Any]:
        if missing := [name for name in STACKS.values() if name not in self._stacks]:
            raise ValueError(f"{missing[0]}: must be stored, and is not")
        parts: dict[str, Any] = {}
        for key, halves in (("gate_up", 2), ("down", 1)):
            _, rows, blocks, _ = self._stacks[f"{key}_proj_blocks"].shape
            shape = (rows // halves, 32 * blocks)
            parts[key] = tm.read_weight(self._stacks, f"{key}_proj", shape, self.checkpoint.settings, device=device)
            bias = self._stacks[f"{key}_proj_bias"]
            parts[f"{key}_bias"] = bias.unflatten(1, (-1, halves)).mT.flatten(1).to(device)  # the gate's come first
        return parts

    def _random(self, device: torch.device) -> dict[str, Any]:
        width = self.width // self.share.ranks
        shapes = {"gate_up": (width * (1 + self._is_gated), self.hidden), "down": (self.hidden, width)}
        parts: dict[str, Any] = {}
        for key, shape in shapes.items():
            floats = torch.empty(len(self.own), *shape, dtype=self.dtype, device=device).normal_(std=0.02)
            parts[key] = tm.quantize(floats, *self.checkpoint.dummy_scheme(), gated=self._is_gated and key == "gate_up")
            parts[f"{key}_bias"] = floats.new_zeros(floats.shape[:2]) if self.has_bias else None
        return parts
