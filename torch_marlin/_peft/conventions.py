"""How the writers of adapters have laid out the factors of stacked experts.

PEFT now holds A as [experts * rank, K] and B as [N, rank * experts]. Other writers differ in two ways:
- The factors are those of the transposed matrices, so that A is N wide. That depends on PEFT's version.
- B's columns are [experts * rank]. Unsloth did so, and says it in `lora_B_layout`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from packaging.version import InvalidVersion, Version
from transformers.conversion_mapping import get_model_conversion_mapping

from .._hf.blocks import weights_the_input
from .._hf.float_layers import FloatLayers
from ..nn import Experts
from .layers import weight_names

_RECORD = "unsloth_fused_expert_lora"
LAYOUT_FIELDS = ("lora_B_layout", _RECORD)
_LAST_OLD = Version("0.18.1")
_FIRST_NEW = Version("0.19.1")
_BY_RANK = "rank_major"
_BY_EXPERT = "grouped_by_expert"


def groups_by_expert(fields: Mapping[str, Any], projection: str) -> bool:
    """Whether each expert's columns of B lie together. fields: those of the adapter's file."""
    record = fields.get(_RECORD) or (fields.get("auto_mapping") or {}).get(_RECORD) or {}
    if (layout := record.get("lora_A_layout", _BY_EXPERT)) != _BY_EXPERT:
        raise ValueError(f"lora_A_layout: must be {_BY_EXPERT!r}, got {layout!r}")
    own = (record.get("parameters") or {}).get(projection) or {}
    layout = own.get("lora_B_layout") or record.get("lora_B_layout") or fields.get("lora_B_layout") or _BY_RANK
    if layout not in (_BY_RANK, _BY_EXPERT):
        raise ValueError(f"lora_B_layout: must be {_BY_RANK!r} or {_BY_EXPERT!r}, got {layout!r}")
    return layout == _BY_EXPERT


def version_transposes(peft_version: str | None, model: Any, name: str) -> bool | None:
    """Whether that PEFT wrote transposed factors for the expert layer of this name. None if that cannot be known."""
    template = FloatLayers(model).template(name)
    if template is None:  # only we have adapted such a layer
        return False
    is_llama4 = weights_the_input(template)  # which stores [experts, K, N], and does not tell PEFT so
    stored_transposed = is_llama4 or getattr(template, "is_transposed", False)
    if peft_version is None:  # PEFT 0.17, which agrees with the present one only here; or another writer
        return False if stored_transposed else None
    if (version := _parsed(peft_version)) is None or (is_llama4 and version > _LAST_OLD):
        return None
    if version >= _FIRST_NEW:
        return False
    if _has_changed_its_storage(model):
        return None
    if version <= _LAST_OLD:  # it took every parameter for [experts, K, N]
        return not stored_transposed
    return True if version == Version("0.19.0") else None  # that one turned the wrong parameters round


def _parsed(peft_version: Any) -> Version | None:
    try:
        return Version(str(peft_version).partition("@")[0])
    except InvalidVersion:
        return None


def _has_changed_its_storage(model: Any) -> bool:
    """Whether an earlier transformers held these experts transposed."""
    return any(
        type(operation).__name__ == "Transpose" and conversion.target_patterns[0].endswith("down_proj")
        for conversion in get_model_conversion_mapping(model)
        for operation in getattr(conversion, "operations", ())
    )


def check_peft_reads_it(model: Any, config: Any) -> None:
    """Refuses a file's config for the experts if PEFT's own loading would misread the tensors beside it."""
    if not hasattr(config, "_peft_version_missing"):  # it is from no file
        return
    advice = "Load it with torch_marlin.load_adapter"
    if not config.target_parameters:
        for key in ("use_rslora", "rank_pattern", "alpha_pattern"):
            if value := getattr(config, key):
                raise ValueError(f"{key}: PEFT misreads it in an adapter for each expert, got {value!r}. {advice}")
        return
    fields = getattr(config, "_dropped_fields", {}) | {"auto_mapping": config.auto_mapping}
    if any(groups_by_expert(fields, projection) for projection in ("gate_up_proj", "up_proj", "down_proj")):
        raise ValueError(f"lora_B_layout: PEFT reads only {_BY_RANK!r}, got {_BY_EXPERT!r}. {advice}")
    version = None if config._peft_version_missing else config.peft_version
    if (parsed := _parsed(version)) is not None and parsed >= _FIRST_NEW:
        return
    name = next(name for name, module in model.named_modules() if isinstance(module, Experts))
    if version_transposes(version, model, name.replace(".base_layer", "")) is not False:
        raise ValueError(f"peft_version: PEFT reads the experts' factors of 0.19.1 or later, got {version!r}. {advice}")


def check_llama4_factors(modules: Mapping[str, Any], targets: Sequence[str]) -> None:
    """PEFT gives Llama 4's float experts transposed factors. Only their shapes tell such a file from one of ours."""
    shapes = [
        getattr(layer, ours).shape
        for name, layer in modules.items()
        if isinstance(layer, Experts) and type(modules[name.rpartition(".")[0]]).__name__ == "PackedLlama4TextMoe"
        for theirs, ours in weight_names(layer).items()
        if any(f".{name}.{theirs}".endswith(f".{target}") for target in targets)
    ]
    if shapes and all(rows == columns for _, rows, columns in shapes):
        raise ValueError(
            "target_parameters: on Llama 4's experts, must include a projection that is not square, or an adapter's "
            f"file cannot tell which way round its factors are, got {sorted(targets)}"
        )
