"""What a plug-in knows of the checkpoint before any tensor comes."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._checkpoints.engines import OURS_ONLY
from ..._checkpoints.readers import METHODS

NAME = "torch_marlin"


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]  # its `quantization_config`
    is_dummy: bool  # with `--load-format dummy` nothing is read, and the weights are random

    @property
    def has_cache_scales(self) -> bool:
        return any("kv_cache" in key and value for key, value in self.settings.items())

    def dummy_scheme(self) -> tuple[str, int | None]:
        """The format and group size of the random weights."""
        method = self.settings["quant_method"]
        if "bits" in self.settings:
            return f"int{self.settings['bits']}", self.settings.get("group_size")
        schemes = [group.get("weights") or {} for group in self.settings.get("config_groups", {}).values()]
        if len(schemes) == 1 and schemes[0].get("type") == "int":
            return f"int{schemes[0]['num_bits']}", schemes[0].get("group_size")
        if method not in ("fp8", "mxfp8", "mxfp4"):
            raise ValueError(f"load_format: dummy weights need a config that names one format, got one of {method}")
        return method, None

    def lists_as_quantized(self, name: str) -> bool:
        """Whether the settings count this linear layer in. It matters only where there are no tensors to tell."""
        for pattern in self.settings.get("ignore") or ():
            if pattern == name or (pattern.startswith("re:") and re.match(pattern[3:], name)):
                return False
        listed = self.settings.get("modules_in_block_to_quantize")
        if not listed:
            return True
        return any(word in name for each in listed for word in ([each] if isinstance(each, str) else each))


def checked_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """With the method under the name that `read_weight` knows."""
    values = dict(settings or {})
    method = str(values.get("quant_method")).lower().removeprefix("gpt_oss_")  # vLLM renames some
    method = method.removeprefix(OURS_ONLY)  # a save that an engine alone would load with empty experts
    if method.startswith("modelopt") or "producer" in values:
        method = "modelopt"
    if method not in METHODS:
        raise ValueError(f"quantization: {NAME} needs a checkpoint of one of {list(METHODS)}, got {method}")
    return values | values.get("quantization", {}) | {"quant_method": method}


def refuse(features: Mapping[str, Any]) -> None:
    """features: whether each is in use."""
    for feature, is_used in features.items():
        if is_used:
            raise ValueError(f"quantization: {NAME} does not support {feature}")


def refuse_packed_embeddings(model_config: Any) -> None:
    ours = getattr(model_config, NAME, None) or {}
    refuse({"a save with packed embeddings": ours.get("packed_embeddings")})


def is_tested(version: str, tested: Sequence[str]) -> bool:
    return version.startswith(tuple(f"{each}." for each in tested))


def warn_if_untested(engine: str, version: str, tested: Sequence[str]) -> None:
    if not is_tested(version, tested):
        warnings.warn(f"{NAME} is written for {engine} {', '.join(tested)}, got {version}", stacklevel=3)
