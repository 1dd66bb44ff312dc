"""`load_adapter`."""

import os
from typing import Any

from .hook import attach_to_peft


def load_adapter(
    model: Any, folder: str | os.PathLike[str], is_trainable: bool = False, *, adapter_name: str = "default"
) -> Any:
    """Loads a PEFT adapter, its expert weights included, and makes it the active one. Returns the model to call.

    folder: or a name on the Hugging Face Hub.
    adapter_name: for a model that has adapters already, a new one.

    A tensor that is missing or goes unused raises, and leaves the model as it was.
    """
    try:
        import peft
    except ImportError as error:
        raise ImportError("this needs peft: pip install 'peft>=0.22'") from error
    attach_to_peft()
    folder, has_adapters = os.path.expanduser(folder), isinstance(model, peft.PeftModel)
    if has_adapters and adapter_name in model.peft_config:
        raise ValueError(f"adapter_name: must be none of the model's {list(model.peft_config)}, got {adapter_name!r}")
    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = not is_trainable
    trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
    if has_adapters:
        (wrapped := model).add_adapter(adapter_name, config)
    else:
        wrapped = peft.get_peft_model(model, config, adapter_name)
    try:
        # PEFT's own check takes another adapter's tensors for missing if this name is a part of theirs.
        result = wrapped.load_adapter(
            folder, adapter_name, is_trainable, torch_device="cpu", strict_adapter_check="ignore"
        )
        missing, unused = (
            [key for key in result.missing_keys if f".{adapter_name}." in f"{key}."],
            result.unexpected_keys,
        )
        if missing or unused:
            raise RuntimeError(f"{len(missing)} are missing {missing[:1]}, and {len(unused)} unused {unused[:1]}")
    except Exception as error:
        wrapped.delete_adapter(adapter_name) if has_adapters else wrapped.unload()
        for parameter, requires_grad in trained.items():
            parameter.requires_grad_(requires_grad)
        if type(error) is RuntimeError:
            raise ValueError(f"folder: the tensors in {folder} must be those that its config names: {error}") from None
        raise
    wrapped.set_adapter(adapter_name, inference_mode=not is_trainable)
    return wrapped
