"""Restates a stored LoRA adapter that reaches the experts, so that PEFT has nothing left to convert or to guess.

The new config names each target in full, with its own rank and alpha.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .._hf.experts import GATED_WORDS
from .conventions import groups_by_expert, version_transposes
from .stacking import ExpertLayer, Pair

_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B)")
_PARTS = {word: part for words in GATED_WORDS for part, word in enumerate(words)}
_OF_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_PARTS)})")


class Adapter(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]


class _Size(NamedTuple):
    rank: int
    alpha: float


def translated(model: Any, stored: Adapter, fields: Mapping[str, Any]) -> Adapter:
    """fields: those of the adapter's file, of which its config has only the ones that PEFT knows."""
    translation = _Translation(model, stored, fields)
    return translation.run() if translation.reaches_experts() else stored


class _Translation:
    """An `owner` is the name of an adapted module in the file, and a `name` one in the model."""

    def __init__(self, model: Any, stored: Adapter, fields: Mapping[str, Any]) -> None:
        self._model = model
        self._config = stored.config
        self._fields = fields
        named = ((name, module) for name, module in model.named_modules() if ".lora_" not in name)
        self._modules = {name.replace(".base_layer", ""): module for name, module in named}
        self._layers = {name: layer for name, module in self._modules.items() if (layer := ExpertLayer.of(module))}
        conversions = get_model_conversion_mapping(model) if hasattr(model, "base_model_prefix") else []
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

        self._factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by owner
        self._tensors: dict[str, Tensor] = {}
        for key, tensor in stored.tensors.items():
            if match := _FACTOR.fullmatch(key):
                self._factors[match[1]][match[2]] = tensor
            else:
                self._tensors[key] = tensor
        self._stacked: dict[str, list[str]] = defaultdict(list)  # the owners, by the name of their layer
        self._apart: dict[str, list[str]] = defaultdict(list)
        self._others: list[str] = []
        for owner in self._factors:
            match = _OF_ONE_EXPERT.fullmatch(owner)
            if (name := self._name_of(owner.replace(".base_layer", ""), "down_proj")) in self._layers:
                self._stacked[name].append(owner)
            elif match and (name := self._name_of(match[1], "down_proj")) in self._layers:
                self._apart[name].append(owner)
            else:
                self._others.append(owner)
        self._target_modules: dict[str, _Size] = {}
        self._target_parameters: dict[str, _Size] = {}

    def reaches_experts(self) -> bool:
        return bool(self._stacked or self._apart)

    def run(self) -> Adapter:
        if both := self._stacked.keys() & self._apart.keys():
            raise ValueError(f"folder: {min(both)} must have stacked factors or some for each expert, got both")
        for owner in self._others:
            self._take_other(owner)
        self._take_stacked()
        for name, owners in self._apart.items():
            self._take_apart(name, owners)
        self._check_none_is_missing()
        return Adapter(self._new_config(), self._tensors)

    def _name_of(self, owner: str, key: str = "weight") -> str:
        """An earlier transformers may have named the module otherwise."""
        if owner in self._modules:
            return owner
        return rename_source_key(f"{owner}.{key}", self._renamings, [])[0].removesuffix(f".{key}")

    def _size_of(self, owner: str) -> _Size:
        ranks = self._config.rank_pattern or {}
        alphas = self._config.alpha_pattern or {}
        return _Size(
            ranks.get(get_pattern_key(ranks, owner), self._config.r),
            alphas.get(get_pattern_key(alphas, owner), self._config.lora_alpha),
        )

    def _divisor(self, rank: int) -> float:
        return rank**0.5 if self._config.use_rslora else rank

    def _is_target_module(self, owner: str) -> bool:
        return bool(self._config.target_modules and check_target_module_exists(self._config, owner))

    def _is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._config.target_parameters or ())

    def _pair(self, owner: str) -> Pair:
        factors = self._factors[owner]
        if factors.keys() != {"A.weight", "B.weight"}:
            raise _mismatch(f"{owner} needs lora_A and lora_B, and has only lora_{', lora_'.join(factors)}")
        return Pair(factors["A.weight"], factors["B.weight"])

    def _take_other(self, owner: str) -> None:
        name = self._name_of(owner.replace(".base_layer", ""))
        if (module := self._modules.get(name)) is None:
            raise _mismatch(f"{owner} is no part of the model")
        is_targeted = self._is_target_module(owner) or self._config.target_modules == "all-linear"
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and is_targeted:
            self._target_modules[name] = self._size_of(owner)
        elif parameters := [key for key in module._parameters if self._is_target_parameter(f"{name}.{key}")]:
            self._target_parameters |= {f"{name}.{key}": self._size_of(f"{name}.{key}") for key in parameters}
        elif is_targeted and "weight" in module._parameters:  # a router, which was a linear layer
            self._target_parameters[f"{name}.weight"] = self._size_of(owner)
        else:
            raise _mismatch(f"{owner} is unused")
        inner = ".base_layer" * owner.count(".base_layer")
        self._tensors |= {f"{_PREFIX}{name}{inner}.lora_{key}": each for key, each in self._factors[owner].items()}

    def _take_stacked(self) -> None:
        pairs: dict[tuple[str, str], Pair] = {}
        for name, owners in self._stacked.items():
            projections = [each for each in self._layers[name].shapes if self._names_projection(name, owners[0], each)]
            if len(projections) != len(owners):
                raise _mismatch(f"{name} has {len(owners)} pairs of factors for the targets {projections}")
            # The first projection's wrapper lies within the second's, and so has the longer name.
            for projection, owner in zip(projections, sorted(owners, key=len, reverse=True), strict=True):
                pairs[name, projection] = self._pair(owner)
        if not pairs:
            return
        is_transposed = self._is_transposed(pairs)
        for name, owners in self._stacked.items():
            layer = self._layers[name]
            own = {}
            for projection in (each for each in layer.shapes if (name, each) in pairs):
                by_expert = groups_by_expert(self._fields, projection)
                own[projection] = layer.rearranged(pairs[name, projection], is_transposed, by_expert)
                self._target_parameters[f"{name}.{projection}"] = self._size_of(f"{min(owners, key=len)}.{projection}")
            self._put(name, own)

    def _names_projection(self, name: str, owner: str, projection: str) -> bool:
        return any(self._is_target_parameter(f"{each}.{projection}") for each in (name, owner.split(".base_layer")[0]))

    def _is_transposed(self, pairs: Mapping[tuple[str, str], Pair]) -> bool:
        """One writer made them all, so any matrix that is not square tells. If none does, the version has to."""
        told = {self._layers[name].shapes_transpose(name, key, pair) for (name, key), pair in pairs.items()} - {None}
        if len(told) > 1:
            raise ValueError("folder: the experts' factors must be all transposed or none, got some of each")
        version = self._fields.get("peft_version")
        answer = told.pop() if told else version_transposes(version, self._model, next(iter(self._stacked)))
        if answer is None:
            raise ValueError(
                f"peft_version: must tell whether the factors of square experts are transposed, got {version!r}. "
                "In adapter_config.json, set it to '0.19.1' if lora_A multiplies the experts' input, "
                "or to '0.19.0' if lora_B does"
            )
        return answer

    def _take_apart(self, name: str, owners: list[str]) -> None:
        """Each pair's own scale goes into its B, relative to one scale for all."""
        layer = self._layers[name]
        common = self._config.lora_alpha / self._divisor(self._config.r) or 1.0
        own = {}
        unused = set(owners)
        for projection, (experts, rows, columns) in layer.shapes.items():
            parts = layer.parts(projection)
            pairs = {}
            for owner in filter(self._is_targeted_expert, owners):
                _, number, word = owner.rsplit(".", 2)
                if _PARTS[word] not in parts or int(number) >= experts:
                    continue
                a, b = self._pair(owner)
                rank, alpha = self._size_of(owner)
                if (a.shape, b.shape) != (shapes := ((rank, columns), (rows // len(parts), rank))):
                    raise _mismatch(f"{owner} needs factors of {shapes}, and has {tuple(a.shape), tuple(b.shape)}")
                pairs[int(number), _PARTS[word]] = Pair(a.float(), b.float() * (alpha / self._divisor(rank) / common))
                unused.remove(owner)
            if pairs:
                own[projection] = layer.stacked(projection, pairs)
                rank = len(own[projection].a) // experts
                self._target_parameters[f"{name}.{projection}"] = _Size(rank, common * self._divisor(rank))
        if unused:
            raise _mismatch(f"{min(unused)} is unused")
        self._put(name, own)

    def _is_targeted_expert(self, owner: str) -> bool:
        return self._config.target_modules == "all-linear" or self._is_target_module(owner)

    def _put(self, name: str, pairs: Mapping[str, Pair]) -> None:
        for depth, pair in enumerate(reversed(list(pairs.values()))):
            owner = _PREFIX + name + ".base_layer" * depth
            self._tensors |= {f"{owner}.lora_A.weight": pair.a, f"{owner}.lora_B.weight": pair.b}

    def _check_none_is_missing(self) -> None:
        wanted = [
            name
            for name, module in self._modules.items()
            if isinstance(module, torch.nn.Linear) and self._is_target_module(name)
        ]
        missing = [name for name in wanted if name not in self._target_modules]
        for name, module in self._modules.items():
            keys = self._layers[name].shapes if name in self._layers else module._parameters
            wanted = [f"{name}.{key}" for key in keys if self._is_target_parameter(f"{name}.{key}")]
            missing += [each for each in wanted if each not in self._target_parameters and name not in self._apart]
        missing += [each for each in self._experts_apart() if each not in self._factors]
        if missing:
            raise _mismatch(f"{len(missing)} targets have none, such as {missing[0]}")

    def _experts_apart(self) -> list[str]:
        """The owners that the config names, if each expert has factors of its own."""
        if not self._apart:
            return []
        first, (example, *_) = next(iter(self._apart.items()))
        prefix, _, word = example.rsplit(".", 2)
        words = next(words for words in GATED_WORDS if word in words)
        owners = []
        for name, layer in self._layers.items():
            if name in self._stacked or _without_numbers(name) != _without_numbers(first):
                continue
            own = _with_numbers(prefix, re.findall(r"\b\d+\b", name))
            parts = [part for projection in layer.shapes for part in layer.parts(projection)]
            owners += [f"{own}.{expert}.{words[part]}" for expert in range(layer.count) for part in parts]
        return list(filter(self._is_target_module, owners))

    def _new_config(self) -> Any:
        config = copy.deepcopy(self._config)
        sizes = self._target_modules | self._target_parameters
        config.target_modules = self._shortened(self._target_modules)
        config.target_parameters = self._parameter_targets()
        config.rank_pattern = {re.escape(name): size.rank for name, size in sizes.items() if size.rank != config.r}
        config.alpha_pattern = {
            re.escape(name): size.alpha for name, size in sizes.items() if size.alpha != config.lora_alpha
        }
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        config.peft_version = peft.__version__
        config.auto_mapping = None  # which may record a layout
        if config.inference_mode:
            config.lora_dropout = 0.0  # it plays no part, and PEFT takes none on a parameter
        return config

    def _shortened(self, targets: Mapping[str, _Size]) -> set[str]:
        """A name's last word stands for it, where that means no other module and no projection of an expert."""
        taken = {name.rpartition(".")[2] for name in self._modules if name not in targets} | set(_PARTS) | {"gate"}
        return {name if (word := name.rpartition(".")[2]) in taken else word for name in targets}

    def _parameter_targets(self) -> list[str]:
        """All adapters of a model must spell them alike, so the spelling of an earlier one is tried first."""
        names = [f"{name}.{key}" for name, module in self._modules.items() for key in module._parameters]
        names += [f"{name}.{key}" for name, layer in self._layers.items() for key in layer.shapes]
        wanted = set(self._target_parameters)
        earlier = (
            getattr(each, "target_parameters", None) for each in getattr(self._model, "peft_config", {}).values()
        )
        words = {".".join(name.split(".")[-2:]) if name.endswith(".weight") else name.split(".")[-1] for name in wanted}
        for targets in (*filter(None, earlier), self._config.target_parameters or (), words):
            if {name for name in names for target in targets if f".{name}".endswith(f".{target}")} == wanted:
                return sorted(targets)
        return sorted(wanted)


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "", name)


def _with_numbers(name: str, numbers: list[str]) -> str:
    others = iter(numbers)
    return re.sub(r"\b\d+\b", lambda number: next(others, number[0]), name)


def _mismatch(detail: str) -> ValueError:
    return ValueError(f"folder: the tensors in it must be those that its config names: {detail}")
