"""vLLM's routed experts as `nn.Experts`. vLLM routes, runs the shared experts and adds up the ranks."""

import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import torch_marlin as tm

from ._stored import SUFFIXES, add_receiver, dummy_scheme

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu2",
    "swigluoai": "swiglu_oai",
    "swigluoai_uninterleave": "swiglu_oai",
}
_RECEIVERS = [f"{stack}_{suffix}" for stack in ("w13", "w2") for suffix in (*SUFFIXES, "weight", "bias")]
_SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_OF_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_SHARDS)})\.(\w+)")
# By their layers' names, while they load: the methods of gpt-oss, whose loader drops the tensors of single experts.
_bypassed: "weakref.WeakValueDictionary[str, ExpertsMethod]" = weakref.WeakValueDictionary()


def without_bypassing_tensors(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Hands those that vLLM's model would drop straight to their layers."""
    for name, tensor in tensors:
        if (match := _OF_ONE_EXPERT.fullmatch(name)) and (method := _bypassed.get(match[1])):
            method.keep(int(match[2]), _SHARDS[match[3]], match[4], tensor)
        else:
            yield name, tensor


def _activation(layer: Any) -> dict[str, Any]:
    """As arguments of `Experts`."""
    theirs, alpha, beta, limit = layer.activation.value, layer.swiglu_alpha, layer.swiglu_beta, layer.swiglu_limit
    ours = _ACTIVATIONS.get(theirs)
    if ours == "swiglu_oai" and (beta == 1 or (beta is None and theirs == "swigluoai")):
        return {"activation": ours, "alpha": alpha, "limit": limit}
    if ours == "silu" and limit and alpha is None and beta is None:
        return {"activation": "swiglu_clamp", "limit": limit}
    if ours in (None, "swiglu_oai") or limit or alpha is not None or beta is not None:
        raise ValueError(
            f"{layer.layer_name}: its activation must be one of {list(_ACTIVATIONS)} in its usual form, "
            f"got {theirs} with alpha {alpha}, beta {beta} and limit {limit}"
        )
    return {"activation": ours}


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, settings: dict[str, Any]) -> None:
        super().__init__(layer.moe_config)
        if self.moe.moe_parallel_config.use_all2all_kernels:
            raise ValueError("quantization: torch_marlin does not support an all-to-all back end for the experts")
        self._settings, self._dummy = settings, dummy_scheme(settings)
        self._options = _activation(layer) | {"apply_router_weight_on_input": layer.apply_router_weight_on_input}
        self._prefix, self._is_gated = layer.layer_name, self._options["activation"] != "relu2"
        self._words = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name}
        self._tensors: dict[str, Tensor] = {}
        self._stacks: dict[str, Tensor] = {}  # gpt-oss's, of which vLLM gives only this rank's part

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        places = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        self._own = {expert: place for expert, place in enumerate(places) if place >= 0}
        self._dtype = sizes["params_dtype"]
        for name in _RECEIVERS:
            add_receiver(layer, name, self._take)
        if get_current_vllm_config().model_config.hf_text_config.model_type == "gpt_oss":
            _bypassed[self._prefix] = self

    def keep(self, expert: int, shard: str, suffix: str, tensor: Tensor) -> None:
        if expert in self._own:
            self._tensors[f"{self._name(expert, shard)}.{suffix}"] = tensor.cpu()

    def _name(self, expert: int, shard: str) -> str:
        return f"{self._prefix}.{expert}.{self._words[shard]}"

    def _take(
        self,
        receiver: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        if expert_id is None:
            self._stacks[receiver] = loaded_weight.cpu()
        elif shard_id not in self._words:
            raise ValueError(f"{weight_name}: must be one of an expert's three projections, got {shard_id}")
        else:
            self.keep(expert_id, shard_id, receiver.partition("_")[2], loaded_weight)
        return expert_id is None or expert_id in self._own

    def _read_each(self, device: torch.device) -> dict[str, Any]:
        parallel, hidden, width = self.moe.moe_parallel_config, self.moe.hidden_dim, self.moe.intermediate_size
        share = width // parallel.tp_size
        channels = slice(parallel.tp_rank * share, (parallel.tp_rank + 1) * share) if parallel.tp_size > 1 else None
        experts, firsts = sorted(self._own, key=self._own.__getitem__), ("w1", "w3")[: 1 + self._is_gated]
        names: Any = [tuple(self._name(expert, shard) for shard in firsts) for expert in experts]
        downs = [self._name(expert, "w2") for expert in experts]
        down_bias = self._biases([(name,) for name in downs], None, device)
        if down_bias is not None and parallel.tp_size > 1 and parallel.tp_rank:
            down_bias.zero_()  # the ranks' results are added up
        return {
            "gate_up_bias": self._biases(names, channels, device),
            "down_bias": down_bias,
            "gate_up": tm.read_weight(
                self._tensors, names, (width, hidden), self._settings, device=device, rows=channels
            ),
            "down": tm.read_weight(
                self._tensors, downs, (hidden, width), self._settings, device=device, columns=channels
            ),
        }

    def _biases(self, names: list[tuple[str, ...]], rows: slice | None, device: torch.device) -> Tensor | None:
        """[experts, N] from each expert's matrices, or None if they have none but zeros."""
        stored = {name: self._tensors.get(f"{name}.bias") for each in names for name in each}
        found = [bias for bias in stored.values() if bias is not None]
        if not self.moe.has_bias and not any(bias.any() for bias in found):
            return None
        if missing := [name for name, bias in stored.items() if bias is None]:
            raise ValueError(f"{missing[0]}.bias: must be stored, as the layer has biases, and is not")
        return torch.cat([bias[rows or slice(None)] for bias in found]).view(len(names), -1).to(device, self._dtype)

    def _read_stacks(self, device: torch.device) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        for stack, key, halves in (("w13", "gate_up", 2), ("w2", "down", 1)):
            name, codes, bias = f"{key}_proj", self._stacks[f"{stack}_weight"], self._stacks[f"{stack}_bias"]
            stored = {
                f"{name}_blocks": codes.unflatten(2, (-1, 16)),
                f"{name}_scales": self._stacks[f"{stack}_weight_scale"],
            }
            shape = (codes.shape[1] // halves, 2 * codes.shape[2])
            parts[key] = tm.read_weight(stored, name, shape, self._settings, device=device)
            parts[f"{key}_bias"] = bias.unflatten(1, (-1, halves)).mT.flatten(1).to(device)  # the gate's come first
        return parts

    def _random(self, scheme: tuple[str, int | None], device: torch.device) -> dict[str, Any]:
        hidden, width = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        parts: dict[str, Any] = {}
        for key, rows, columns in (("gate_up", width * (1 + self._is_gated), hidden), ("down", hidden, width)):
            floats = torch.empty(len(self._own), rows, columns, dtype=self._dtype, device=device).normal_(std=0.02)
            parts[key] = tm.quantize(floats, *scheme, gated=self._is_gated and key == "gate_up")
            parts[f"{key}_bias"] = floats.new_zeros(floats.shape[:2]) if self.moe.has_bias else None
        return parts

    def process_weights_after_loading(self, layer: Any) -> None:
        device = layer.w2_weight.device
        try:
            if self._dummy:
                parts = self._random(self._dummy, device)
            else:
                parts = self._read_stacks(device) if self._stacks else self._read_each(device)
        except ValueError as error:
            raise ValueError(f"{self._prefix}: {error}") from None
        self._tensors, self._stacks = {}, {}
        _bypassed.pop(self._prefix, None)
        for name in _RECEIVERS:
            delattr(layer, name)
        layer.packed = tm.nn.Experts(**parts, expert_map=layer.expert_map, **self._options)
        if device.type == "cuda":
            tm.warm_up(layer.packed, self._dtype, progress=False)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **more: Any) -> Tensor:
        return layer.packed(x, topk_ids, topk_weights)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *args: Any, **kwargs: Any) -> None:
        return None
