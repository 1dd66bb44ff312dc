"""vLLM's routed experts as `nn.Experts`. vLLM runs the shared experts and adds up the ranks."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import vllm
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from .._serving.activation import as_configured
from .._serving.checkpoint import Checkpoint, is_tested, refuse
from .._serving.experts import OF_ONE_EXPERT, SHARDS, StoredExperts
from .._serving.receiving import Share
from ._config import TESTED

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu2",
    "swigluoai": "swiglu_oai",
    "swigluoai_uninterleave": "swiglu_oai",
}
# By their layers' names, while they load: the experts of gpt-oss, whose loader drops the tensors of single experts.
_bypassed: "weakref.WeakValueDictionary[str, StoredExperts]" = weakref.WeakValueDictionary()


def without_bypassing_tensors(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Hands those that vLLM's model would drop straight to their layers."""
    for name, tensor in tensors:
        if (match := OF_ONE_EXPERT.fullmatch(name)) and (experts := _bypassed.get(match[1])):
            experts.keep(int(match[2]), SHARDS[match[3]], match[4], tensor)
        else:
            yield name, tensor


def _activation(layer: Any) -> dict[str, Any]:
    """As arguments of `Experts`."""
    theirs = layer.activation.value
    alpha = layer.swiglu_alpha
    beta = layer.swiglu_beta
    limit = layer.swiglu_limit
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
    def __init__(self, layer: Any, checkpoint: Checkpoint) -> None:
        super().__init__(layer.moe_config)
        refuse({"an all-to-all back end for the experts": self.moe.moe_parallel_config.use_all2all_kernels})
        self._checkpoint = checkpoint
        self._runners = get_current_vllm_config().compilation_config.static_forward_context

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        places = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        own = [expert for expert, place in enumerate(places) if place >= 0]
        parallel = self.moe.moe_parallel_config
        text_config = get_current_vllm_config().model_config.hf_text_config
        activation = as_configured(_activation(layer), text_config)
        self._stored = StoredExperts(
            layer.layer_name,
            self._checkpoint,
            words={"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name},
            own=sorted(own, key=places.__getitem__),
            share=Share(parallel.tp_rank, parallel.tp_size) if parallel.tp_size > 1 else Share(),
            hidden=self.moe.hidden_dim,
            width=self.moe.intermediate_size,
            dtype=sizes["params_dtype"],
            has_bias=self.moe.has_bias,
            options=activation | {"apply_router_weight_on_input": layer.apply_router_weight_on_input},
        )
        self._stored.add_receivers(layer)
        if text_config.model_type == "gpt_oss":
            _bypassed[layer.layer_name] = self._stored

    def process_weights_after_loading(self, layer: Any) -> None:
        _bypassed.pop(layer.layer_name, None)
        self._stored.replace_receivers(layer, layer.expert_map)
        if is_tested(vllm.__version__, TESTED):  # vLLM has no seam for this
            from ._router import take_over_routing

            take_over_routing(self._runners[layer.layer_name], self._stored.dtype)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **more: Any) -> Tensor:
        return layer.packed(x, topk_ids, topk_weights)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *args: Any, **kwargs: Any) -> None:
        return None
