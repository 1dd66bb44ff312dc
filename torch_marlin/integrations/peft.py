"""Importing this lets PEFT's LoRA adapt `nn.Experts` in any model. A model that we load or quantize needs no import."""

import functools
from collections.abc import Callable
from typing import Any

from peft.config import PeftConfigMixin
from peft.tuners.lora import LoraModel
from peft.tuners.tuners_utils import BaseTuner

from .._peft import inject


def _around(theirs: Any, ours: Callable[..., Any]) -> Any:
    @functools.wraps(theirs)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs)

    return method


LoraModel.inject_adapter = _around(LoraModel.inject_adapter, inject.inject_adapter)
LoraModel.merge_adapter = _around(LoraModel.merge_adapter, inject.merge_adapter)
LoraModel.merge_and_unload = _around(LoraModel.merge_and_unload, inject.merge_and_unload)
LoraModel.unload = _around(LoraModel.unload, inject.unload)
BaseTuner.merge_adapter = _around(BaseTuner.merge_adapter, inject.merge_other_method)
BaseTuner.merge_and_unload = _around(BaseTuner.merge_and_unload, inject.merge_other_method)
PeftConfigMixin.from_peft_type = classmethod(_around(PeftConfigMixin.from_peft_type.__func__, inject.from_peft_type))
