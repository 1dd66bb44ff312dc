"""Which of a checkpoint's tensors each of a model's comes from, by transformers' own conversion mapping."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from .._checkpoints.files import Tensors
from .._checkpoints.readers import quantized_projection
from .experts import GATED_WORDS, is_experts

_WORDS = (*GATED_WORDS, ("fc1", "fc3", "fc2"))  # the last in the vision tower of Dots 3
_WORD = "|".join(word for words in _WORDS for word in words)
_OF_ONE_EXPERT = re.compile(rf"(.+)\.(?:(\d+)\.({_WORD})|({_WORD})\.\d+)\.\w+")


class ExpertNames(NamedTuple):
    """How a layer's experts are named, where each has tensors of its own."""

    prefix: str
    words: tuple[str, ...]  # gate, up and down
    index_first: bool
    first: int  # the number of its first expert

    def projection(self, expert: int, word: str) -> str:
        number = self.first + expert
        return f"{self.prefix}.{number}.{word}" if self.index_first else f"{self.prefix}.{word}.{number}"


@dataclass
class Source:
    """Stored tensors that together give one or several of the model's. A quantized one is named as its floats were."""

    target: str  # the first of them
    converter: Any = None  # None: one tensor, as it is
    keys: list[tuple[str, str]] = field(default_factory=list)  # and the converter's pattern that each matched

    def operations(self) -> list[str]:
        return [type(operation).__name__ for operation in self.converter.operations] if self.converter else []

    def in_order(self) -> list[str]:
        patterns = self.converter.source_patterns if self.converter else [""]
        return [key for key, _ in sorted(self.keys, key=lambda each: patterns.index(each[1]))]

    def convert(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: read(self.keys[0][0])}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.target, key, pattern, partial(read, key))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class Sources:
    def __init__(self, model: Any, tensors: Tensors, conversions: Sequence[Any]) -> None:
        self._model, self.wanted = model, model.state_dict()
        conversions = copy.deepcopy(conversions)  # they keep a state
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._experts = {name: len(module.down_proj) for name, module in model.named_modules() if is_experts(module)}
        self.by_target: dict[str, Source] = {}
        self.by_expert: dict[str, ExpertNames] = {}  # by the name of the module
        self.quantized: set[str] = set()  # keys

        layers: dict[tuple[str, str], bool] = {}
        keys = []
        for name in tensors.names:
            if match := _OF_ONE_EXPERT.fullmatch(name):
                layer = (match[1], match[3] or match[4])
                if layer not in layers:
                    layers[layer] = self._add_experts(*layer, index_first=match[2] is not None)
                if layers[layer]:
                    continue
            entry = tensors[name]
            if (projection := quantized_projection(tensors, name)) is not None:
                self.quantized.add(name := f"{projection}.weight")
            elif name.endswith(("_blocks", "_packed")):
                self.quantized.add(name := name.rpartition("_")[0])
            elif len(entry.shape) == 3 and entry.dtype == "F8_E4M3" and not name.endswith("_scale"):
                self.quantized.add(name)
            keys.append(name)
        for key in sorted(set(keys), key=dot_natural_key):
            if not self._lies_beside_codes(key):
                self._add(key)

    def names_in_model(self, projection: str) -> list[str]:
        """What a writer that had the model in memory may have called a stored projection."""
        if match := _OF_ONE_EXPERT.fullmatch(f"{projection}.weight"):
            word = match[3] or match[4]
            usual = next(GATED_WORDS[0][words.index(word)] for words in _WORDS if word in words)
            owners = [owner for owner, names in self.by_expert.items() if names.prefix == match[1]]
            expert = match[2] or projection.rpartition(".")[2]
            if owners:  # a tower's `layers.0.fc1` only looks like an expert's
                endings = (f".{expert}.{usual}", f".{expert}.{word}", "")
                return [owner + ending for owner in owners for ending in endings]
        return [self._rename(f"{projection}.weight")[0].removesuffix(".weight")]

    def _lies_beside_codes(self, key: str) -> bool:
        """A converter's pattern may match a scale too."""
        owner, _, suffix = key.rpartition(".")
        return f"{owner}.weight" in self.quantized and suffix not in ("weight", "bias")

    def _rename(self, key: str) -> tuple[str, Any, str]:
        """The model's name for it, as transformers finds it; its converter; and the pattern that matched."""
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.wanted)
        if target not in self.wanted and key in self.wanted:
            return key, None, ""
        converter = next((each for each in reversed(self._converters) if pattern in each.source_patterns), None)
        return target, converter, pattern or ""

    def _add(self, key: str) -> None:
        target, converter, pattern = self._rename(key)
        if target in self.wanted:
            source = self.by_target.setdefault(target, Source(target, converter))
            if source.keys and (converter is None or converter is not source.converter):
                raise ValueError(f"{key}: must be the only source of {target}, got also {source.keys[0][0]}")
            source.keys.append((key, pattern))

    def _add_experts(self, prefix: str, word: str, index_first: bool) -> bool:
        """Whether `prefix` is that of an expert layer of the model."""
        owners = [self._rename(f"{prefix}.down_proj")[0].removesuffix(".down_proj")]
        if owners[0] not in self._experts:  # one run of experts may be dealt out to several layers
            target, converter, _ = self._rename(f"{prefix}.0.{word}.weight")
            targets = converter.target_patterns if converter else []
            owners = [target.replace(targets[0], each).rpartition(".")[0] for each in targets]
        if not owners or any(owner not in self._experts for owner in owners):
            return False
        words, first = next(words for words in _WORDS if word in words), 0
        for owner in owners:
            self.by_expert.setdefault(owner, ExpertNames(prefix, words, index_first, first))
            first += self._experts[owner]
        return True
