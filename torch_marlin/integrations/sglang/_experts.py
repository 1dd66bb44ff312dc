"""SGLang's routed experts as `nn.Experts`. SGLang routes, runs the shared experts and adds up the ranks."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import is_cuda

from .._serving.activation import as_configured
from .._serving.checkpoint import Checkpoint, refuse
from .._serving.experts import SHARDS, StoredExperts
from .._serving.receiving import Share, naming
from ._padding import naming_the_padding

# Without CUDA, whether a family's model leaves the routed scaling factor to its experts. With CUDA all do.
_LEAVES_SCALING = {"deepseek_v2": False, "deepseek_v3": False, "glm4_moe": False, "glm4_moe_lite": False}
_LEAVES_SCALING |= {"nemotron_h": True}


def _activation(config: Any) -> dict[str, Any]:
    """As arguments of `Experts`. SGLang tells the variants of SiLU apart by their constants."""
    constants = {
        "alpha": config.gemm1_alpha,
        "beta": config.gemm1_beta,
        "clamp_limit": config.gemm1_clamp_limit,
        "limit": config.swiglu_limit,
    }
    given = {key: value for key, value in constants.items() if value is not None}
    name = config.activation
    if not given and name in (("silu", "gelu", "gelu_tanh") if config.is_gated else ("relu2",)):
        return {"activation": name}
    if name == "silu" and config.is_gated:
        if given.keys() == {"limit"}:
            return {"activation": "swiglu_clamp", "limit": given["limit"]}
        if given.keys() - {"beta"} == {"alpha", "clamp_limit"} and given.get("beta", 1) == 1:
            return {"activation": "swiglu_oai", "alpha": given["alpha"], "limit": given["clamp_limit"]}
    gate = "with" if config.is_gated else "without"
    raise ValueError(f"its activation must be one that torch_marlin has, got {name} {gate} a gate, and {given}")


def _scaling_factor(config: Any, family: str) -> float:
    """What is left for the experts to apply. We do as SGLang's default experts do, which every model is written for."""
    factor = config.routed_scaling_factor or 1.0
    if factor == 1 or is_cuda():
        return factor
    refuse({f"the routed scaling factor of {family} without CUDA": family not in _LEAVES_SCALING})
    return factor if _LEAVES_SCALING[family] else 1.0


def _words(family: str, is_gated: bool) -> dict[str, str]:
    if not is_gated:
        return {"w1": "up_proj", "w2": "down_proj"}
    return {shard: shard if family == "mixtral" else word for word, shard in SHARDS.items()}


class ExpertsMethod(FusedMoEMethodBase):
    """It has no runner, so SGLang gives it the top-k ids among this rank's experts, and -1 for the others."""

    def __init__(self, checkpoint: Checkpoint, text_config: Any) -> None:
        self._checkpoint = checkpoint
        self._family = text_config.model_type
        self._text_config = text_config

    def create_weights(self, layer: Any, num_experts: int, params_dtype: torch.dtype, **others: Any) -> None:
        config = layer.moe_runner_config
        with naming(layer.layer_name):
            refuse(
                {
                    "shared experts among the routed (give --disable-shared-experts-fusion)": (
                        layer.num_fused_shared_experts
                    ),
                    "experts whose results are not added up": config.no_combine or config.no_combine_rows,
                    "experts that are stored for each rank": layer.use_presharded_weights,
                }
            )
            activation = as_configured(_activation(config), self._text_config)
            self._factor = _scaling_factor(config, self._family)
        self.stored = StoredExperts(
            layer.layer_name,
            self._checkpoint,
            words=_words(self._family, config.is_gated),
            own=range(layer.moe_ep_rank * num_experts, (layer.moe_ep_rank + 1) * num_experts),
            share=Share(layer.moe_tp_rank, layer.moe_tp_size),
            hidden=layer.hidden_size,
            width=layer.intermediate_size_per_partition * layer.moe_tp_size,
            dtype=params_dtype,
            has_bias=layer.with_bias,
            options=activation | {"apply_router_weight_on_input": config.apply_router_weight_on_input},
        )
        self.stored.add_receivers(layer)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        with naming_the_padding(self._text_config):
            self.stored.replace_receivers(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routes = dispatch_output.topk_output
        weights = routes.topk_weights if self._factor == 1 else routes.topk_weights * self._factor
        return StandardCombineInput(hidden_states=layer.packed(dispatch_output.hidden_states, routes.topk_ids, weights))
