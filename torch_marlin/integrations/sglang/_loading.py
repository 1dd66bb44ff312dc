"""Stands around the building and loading of a model. SGLang's models drop what they cannot place, without a word."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from torch import Tensor

import torch_marlin as tm

from ..._checkpoints.files import Tensors
from ..._checkpoints.folder import CONFIG_FILE, Folder
from ..._checkpoints.readers import quantized_projection, stored_shape
from ..._checkpoints.settings import take_settings
from .._serving.checkpoint import NAME, Checkpoint, checked_settings, refuse, refuse_packed_embeddings, warn_if_untested
from .._serving.experts import OF_ONE_EXPERT, SHARDS, STACKS
from .._serving.loading import Named, filling_floats, inspected
from .._serving.receiving import SUFFIXES, holds_codes
from ._config import MarlinConfig
from ._experts import ExpertsMethod
from ._hooks import wrap
from ._linear import FUSED, READ_AS_FLOATS

_TESTED = ("1.0",)
_LOAD_FORMATS = ("auto", "safetensors", "dummy")
_RUNNERS = ("auto", "triton", "marlin")  # the others change what the layers around the experts do
_NO_UPDATES = f"quantization: {NAME} does not support updating the weights of a loaded model"


def add_hooks() -> None:
    warn_if_untested("SGLang", sglang.__version__, _TESTED)
    wrap("sglang.srt.model_loader.loader._initialize_model", _build)
    wrap("sglang.srt.layers.moe.utils.resolve_shared_experts_config", _keep_shared_experts_apart)


class _ModelWithoutFusion:
    @staticmethod
    def shared_experts_fusion_disable_reason(hf_config: Any, quant_config: Any) -> str:
        return f"{NAME} runs shared experts as linear layers."


def _keep_shared_experts_apart(theirs: Callable[..., Any], model_class: type, hf_config: Any, quant_config: Any) -> Any:
    """Not every model asks `can_fuse_shared_expert`."""
    return theirs(
        _ModelWithoutFusion if isinstance(quant_config, MarlinConfig) else model_class, hf_config, quant_config
    )


def _read_settings(model_config: Any, load_config: Any) -> dict[str, Any]:
    path = model_config.model_path
    if not Path(path).is_dir():
        from huggingface_hub import snapshot_download

        path = snapshot_download(
            path, revision=model_config.revision, allow_patterns="*.json", cache_dir=load_config.download_dir
        )
    folder = Folder(Path(path))
    values = take_settings(folder, folder.json(CONFIG_FILE)).values
    if model_config.is_draft_model and not values:
        refuse({"a draft model in floats (give --speculative-draft-model-quantization unquant)": True})
    return checked_settings(values)


def _check_engine(checkpoint: Checkpoint, load_format: str) -> None:
    moe = get_exec().moe
    offload = get_exec().offload
    refuse(
        {
            f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
            "LoRA (--enable-lora)": get_lora().enable_lora or get_lora().lora_paths,
            "load balancing (--enable-eplb)": moe.enable_eplb,
            "redundant experts (--ep-num-redundant-experts)": moe.ep_num_redundant_experts,
            "placing experts by a table (--init-expert-location)": moe.init_expert_location != "trivial",
            "elastic expert parallelism (--elastic-ep-backend)": moe.elastic_ep_backend,
            "an all-to-all back end for the experts (--moe-a2a-backend)": moe.moe_a2a_backend != "none",
            f"--moe-runner-backend {moe.moe_runner_backend} (give triton; our kernels run all the same)": (
                moe.moe_runner_backend not in _RUNNERS
            ),
            "paged experts (--enable-paged-experts)": moe.enable_paged_experts,
            "KTransformers (--kt-weight-path)": moe.kt_weight_path,
            "fetching other ranks' experts (--dwdp-size)": get_parallel().dwdp_size > 1,
            "sequence parallelism (--enable-layernorm-sp)": get_parallel().enable_layernorm_sp,
            "offloading (--cpu-offload-gb)": offload.cpu_offload_gb > 0,
            "offloading (--offload-group-size)": offload.offload_group_size > 0,
            "the weight cache (--weight-cache-mode)": get_model().weight_cache_mode != "off",
            "loading during the capture of graphs (--startup-weight-load-mode)": (
                get_model().startup_weight_load_mode != "serial"
            ),
            "a checkpoint's scales for an FP8 cache (give --kv-cache-dtype bfloat16)": (
                checkpoint.has_cache_scales and get_model().kv_cache_dtype.startswith("fp8")
            ),
        }
    )


def _build(theirs: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    if not isinstance(quant_config, MarlinConfig):
        return theirs(model_config, load_config, quant_config)
    load_format = get_model().load_format  # some loaders overwrite the one in `load_config`
    checkpoint = Checkpoint(_read_settings(model_config, load_config), is_dummy=load_format == "dummy")
    refuse_packed_embeddings(model_config.hf_config)
    _check_engine(checkpoint, load_format)
    quant_config.checkpoint = checkpoint
    quant_config.model_config = model_config
    model = theirs(model_config, load_config, quant_config)
    # Such a model copies each expert's `weight` into a stack, past every quantization method.
    stacks_floats = any(hasattr(module, "pack_params") for module in model.modules())
    refuse({f"SGLang's {type(model).__name__}, whose experts take only floats": stacks_floats})
    model._derived_weight_cache_error = _NO_UPDATES  # SGLang answers a request to update them with this
    if checkpoint.is_dummy:
        model.load_weights = _refuse_more_weights
    else:
        model.load_weights = partial(_load, model, model.load_weights, checkpoint, model_config)
    return model


def _refuse_more_weights(*args: Any, **kwargs: Any) -> None:
    raise ValueError(_NO_UPDATES)


def _load(model: Any, theirs: Callable[[Named], Any], checkpoint: Checkpoint, config: Any, weights: Named) -> Any:
    model.load_weights = _refuse_more_weights
    weights = inspected(weights)
    family = config.hf_text_config.model_type
    if family == "gpt_oss":
        weights = _without_experts(weights, model)
    elif family == "mixtral":
        weights = ((_as_mixtral_names_it(name), tensor) for name, tensor in weights)
    with filling_floats(model, config.is_draft_model) as floats:
        if "lm_head.weight" in floats and getattr(config.hf_text_config, "tie_word_embeddings", False):
            weights = _with_a_head(weights)
        return theirs(_expanding(weights, floats, checkpoint, config.dtype))


def _with_a_head(weights: Named) -> Iterator[tuple[str, Tensor]]:
    """For a tied checkpoint, where SGLang's model has a head of its own."""
    for name, tensor in weights:
        yield name, tensor
        if name.endswith("embed_tokens.weight"):
            yield "lm_head.weight", tensor


def _without_experts(weights: Named, model: Any) -> Iterator[tuple[str, Tensor]]:
    """gpt-oss's model takes quantized experts only under the names of SGLang's own methods, so they go past it."""
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    experts = {name: method.stored for name, method in methods.items() if isinstance(method, ExpertsMethod)}
    for name, tensor in weights:
        layer, _, word = name.rpartition(".")
        if layer in experts and word in STACKS.values():
            experts[layer].keep_stack(word, tensor)
        elif (match := OF_ONE_EXPERT.fullmatch(name)) and match[1] in experts:
            experts[match[1]].keep(int(match[2]), SHARDS[match[3]], match[4], tensor)
        else:
            yield name, tensor


def _as_mixtral_names_it(name: str) -> str:
    """Some quantizers store Mixtral under the names of Qwen's tensors."""
    if match := OF_ONE_EXPERT.fullmatch(name):
        name = f"{match[1]}.{match[2]}.{SHARDS[match[3]]}.{match[4]}"
    return name.replace(".mlp.", ".block_sparse_moe.")


def _takes_floats(projection: str, floats: set[str]) -> bool:
    word = projection.rpartition(".")[2]
    layer = next((fused for fused, parts in FUSED.items() if word in parts), word)
    names = {f"{projection}.weight", f"{projection.removesuffix(word)}{layer}.weight"}
    return word in READ_AS_FLOATS or not floats.isdisjoint(names)


def _expanding(
    weights: Named, floats: set[str], checkpoint: Checkpoint, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Expands the matrices of layers that take only floats, once all their tensors have come. floats: such weights."""
    held: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        projection, _, suffix = name.rpartition(".")
        if (suffix in SUFFIXES or holds_codes(suffix, tensor)) and _takes_floats(projection, floats):
            held[projection][name] = tensor
        else:
            yield name, tensor
    for projection, tensors in held.items():
        stored = Tensors.of(tensors)
        if any(quantized_projection(stored, name) for name in tensors):
            shape = stored_shape(stored, projection)
            weight = tm.read_weight(tensors, projection, shape, checkpoint.settings, device="cpu")
            yield f"{projection}.weight", weight.dequantize().to(dtype)
        else:
            yield from tensors.items()
