"""`load_adapter`."""

import os
import re
from typing import Any

import torch
from torch import Tensor

from .hook import attach_to_peft


def load_adapter(
    model: Any, folder: str | os.PathLike[str], is_trainable: bool = False, *, adapter_name: str = "default"
) -> Any:
    """Loads a PEFT adapter, its expert weights included, and makes it the active one. Returns the model to call.

    folder: or a name on the Hugging Face Hub.
    adapter_name: for a model that has adapters already, a new one.

    It also reads factors for each expert, and those of earlier PEFT versions and of Unsloth.
    A tensor that is missing or goes unused raises, and leaves the model as it was.
    """
    try:
        import peft
    except ImportError as error:
        raise ImportError("this needs peft: pip install 'peft>=0.22'") from error
    attach_to_peft()
    from .files import read_adapter

    folder = os.path.expanduser(folder)
    has_adapters = isinstance(model, peft.PeftModel)
    if has_adapters and adapter_name in model.peft_config:
        raise ValueError(f"adapter_name: must be none of the model's {list(model.peft_config)}, got {adapter_name!r}")
    if not has_adapters and (adapted := [name for name, each in model.named_modules() if hasattr(each, "base_layer")]):
        raise ValueError(
            f"model: must be a PeftModel or have no adapter, got a {type(model).__name__} with one in {adapted[0]}. "
            "Give the PeftModel that holds it and a new adapter_name, or unload that adapter first"
        )
    config, tensors = read_adapter(model.get_base_model() if has_adapters else model, folder, is_trainable)
    trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
    modes = {module: module.training for module in model.modules()}
    if has_adapters:
        (wrapped := model).add_adapter(adapter_name, config)
    else:
        wrapped = peft.get_peft_model(model, config, adapter_name)
    overwritten = _shared_tensors(wrapped, tensors)
    try:
        _fill(wrapped, adapter_name, tensors, folder)
    except Exception as error:
        wrapped.delete_adapter(adapter_name) if has_adapters else wrapped.unload()
        for parameter, requires_grad in trained.items():
            parameter.requires_grad_(requires_grad)
        for module, training in modes.items():
            module.training = training
        for tensor, values in overwritten.items():
            tensor.detach().copy_(values)
        if type(error) in (RuntimeError, KeyError):
            raise ValueError(f"folder: the tensors in {folder} must be those that its config names: {error}") from None
        raise
    wrapped.set_adapter(adapter_name, inference_mode=not is_trainable)
    return wrapped if is_trainable else wrapped.eval()


def _shared_tensors(wrapped: torch.nn.Module, tensors: dict[str, Tensor]) -> dict[Tensor, Tensor]:
    """The model's own that the adapter overwrites, such as biases, each with a copy."""
    own = (*wrapped.named_parameters(), *wrapped.named_buffers())
    return {tensor: tensor.detach().to("cpu", copy=True) for name, tensor in own if name in tensors}


def _factor_names(wrapped: torch.nn.Module, adapter_name: str) -> dict[str, str]:
    """The names of the adapter's parameters, by their keys in a file."""
    names = {}
    for name, _ in wrapped.named_parameters():
        if match := re.fullmatch(rf"(.+\.lora_\w+)\.{re.escape(adapter_name)}(\.weight|\.bias|)", name):
            owner, suffix = match.groups()
            names[owner if owner.endswith("magnitude_vector") else owner + suffix] = name
    return names


def _fill(wrapped: Any, adapter_name: str, tensors: dict[str, Tensor], folder: str) -> None:
    import peft

    if wrapped.peft_config[adapter_name].peft_type == peft.PeftType.LORA:
        # PEFT applies the renamings for old checkpoints to every key, and DeepSeek-OCR 2's also match the new names.
        names = _factor_names(wrapped, adapter_name)
        matching = {names[key]: tensor for key, tensor in tensors.items() if key in names}
        others = {key: tensor for key, tensor in tensors.items() if key not in names}
        wrapped.load_state_dict(matching, strict=False)
        result = peft.set_peft_model_state_dict(wrapped, others, adapter_name)
        missing = [key for key in result.missing_keys if "lora_" in key and key not in matching]
    else:  # PEFT knows which of the other methods' tensors are not stored
        result = wrapped.load_adapter(folder, adapter_name, True, torch_device="cpu", strict_adapter_check="ignore")
        missing = result.missing_keys
    missing = [key for key in missing if f".{adapter_name}." in f"{key}."]  # not those of the model's other adapters
    unused = result.unexpected_keys
    if missing or unused:
        raise RuntimeError(f"{len(missing)} are missing {missing[:1]}, and {len(unused)} unused {unused[:1]}")
