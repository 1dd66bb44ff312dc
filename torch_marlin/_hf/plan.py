"""Matches a model's modules with a checkpoint's tensors, from the headers alone.

Each module gets a step that fills or replaces it, so every missing or misshapen tensor is found
before the first weight is read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._checkpoints.files import FLOATS, Entry, Tensors
from .._checkpoints.floats import read_stacked_mxfp4
from .._checkpoints.matrix import Matrix, Reader
from .._checkpoints.stored import StoredWeight
from .._parallel import Share
from ..nn import Experts, Linear
from .experts import FloatExperts, is_experts, put_in_place
from .names import GATED_NAMES, UNGATED_NAMES, spellings

Step = Callable[[], None]
_WEIGHT_SUFFIXES = ("weight", "qweight", "weight_packed")


@dataclass
class Planner:
    model: Any  # on the meta device
    tensors: Tensors
    reader: Reader
    device: torch.device
    options: dict[str, Any]
    share: Share | None

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        for name, module in self.model.named_modules():
            if is_experts(module):
                steps += self._experts(FloatExperts(name, module))
            elif own := [key for key in module.state_dict() if "." not in key]:
                steps += self._module(name, module, own)
        return steps

    def _stored(self, name: str, *suffixes: str) -> str | None:
        """The spelling of `name` that the checkpoint has a tensor for."""
        return next((found for found in spellings(name) if any(found + end in self.tensors for end in suffixes)), None)

    def _stored_module(self, name: str) -> str | None:
        return self._stored(name, *(f".{suffix}" for suffix in _WEIGHT_SUFFIXES))

    def _assign(self, name: str, module: torch.nn.Module, key: str, values: Tensor) -> None:
        old = getattr(module, key)
        in_float32 = any(word in f"{name}.{key}" for word in self.model._keep_in_fp32_modules_strict or ())
        values = values.to(self.device, torch.float32 if in_float32 else old.dtype, copy=True)
        setattr(
            module,
            key,
            torch.nn.Parameter(values, old.requires_grad) if isinstance(old, torch.nn.Parameter) else values,
        )

    def _copy(self, name: str, module: torch.nn.Module, key: str) -> Step:
        full, old = f"{name}.{key}".lstrip("."), getattr(module, key)
        dtypes = FLOATS if old.is_floating_point() else ("I64", "I32", "U8", "BOOL")
        entry = self.tensors.claim(self._stored(full, "") or full, dtypes, old.shape)
        return lambda: self._assign(name, module, key, entry.read())

    def _module(self, name: str, module: Any, keys: list[str]) -> list[Step]:
        stored = self._stored_module(name)
        if stored is None and f"{name}.weight" in self.model.all_tied_weights_keys:
            keys.remove("weight")
        is_projection = "weight" in keys and module.weight.dim() == 2
        matrix = self.reader(stored, *module.weight.shape) if stored and is_projection else None
        if matrix is None:
            return [self._copy(name, module, key) for key in keys]
        rows, columns = matrix.shape
        if type(module) is not torch.nn.Linear or rows % 8 or columns % 16:  # a router, or a gate of one row
            others = [self._copy(name, module, key) for key in keys if key != "weight"]
            return [
                *others,
                lambda: self._assign(name, module, "weight", StoredWeight([matrix], self.device).dequantize()),
            ]
        bias = self._bias(matrix.name, rows, required=module.bias is not None)

        def step() -> None:
            weight = StoredWeight([matrix], self.device).read()
            layer = Linear(weight, bias.read(self.device) if bias else None, self.options.get("batch_invariant", False))
            put_in_place(self.model, name, layer)

        return [step]

    def _bias(self, name: str, rows: int, required: bool) -> Entry | None:
        """Older GPTQ exports store a bias, of zeros, where the model has none."""
        claim = self.tensors.claim if required else self.tensors.claim_if_present
        return claim(f"{name}.bias", FLOATS, (rows,))

    def _experts(self, experts: FloatExperts) -> list[Step]:
        module, (first, second) = experts.module, experts.projections
        if self._stored(f"{experts.name}.{first}", ""):
            return [self._copy(experts.name, module, key) for key in module.state_dict()]
        count, hidden, inner = experts.matrices(second).shape
        shapes = {first: (inner, hidden), second: (hidden, inner)}
        halves = {first: 1 + experts.gated, second: 1}
        if stacked := self._stored(f"{experts.name}.{first}", "_blocks"):
            prefix = stacked.removesuffix(first)
            matrices = {
                key: read_stacked_mxfp4(self.tensors, prefix + key, count, *shapes[key], halves[key]) for key in shapes
            }
            return [
                self._pack_experts(experts, matrices, {key: self._stacked_bias(experts, prefix, key) for key in shapes})
            ]

        prefix, words = self._find_experts(experts)
        by_projection = {first: words[:-1], second: words[-1:]}
        names = {key: [f"{prefix}.{e}.{word}" for e in range(count) for word in by_projection[key]] for key in shapes}
        found = {name: self.reader(name, *shapes[key]) for key in shapes for name in names[key]}
        floats = {
            name: self.tensors.claim(f"{name}.weight", FLOATS, shapes[key])
            for key in shapes
            for name in names[key]
            if found[name] is None
        }
        if len(floats) == len(found):
            return [self._stack_floats(experts, key, names[key], floats) for key in shapes]
        if floats:
            raise ValueError(f"{next(iter(floats))}: must be quantized like the other experts of its layer, got floats")
        matrices = {key: [matrix for name in names[key] if (matrix := found[name])] for key in shapes}
        biases = {key: self._joined_bias(names[key], count, shapes[key][0], module.has_bias) for key in shapes}
        return [self._pack_experts(experts, matrices, biases)]

    def _find_experts(self, experts: FloatExperts) -> tuple[str, tuple[str, ...]]:
        choices = GATED_NAMES if experts.gated else UNGATED_NAMES
        for words in choices:
            for word in words:
                if stored := self._stored_module(f"{experts.name}.0.{word}"):
                    return stored.removesuffix(f".0.{word}"), words
        return experts.name, choices[0]

    def _stacked_bias(self, experts: FloatExperts, prefix: str, key: str) -> Callable[[], Tensor | None]:
        if (bias := experts.bias(key)) is None:
            return lambda: None
        entry = self.tensors.claim(f"{prefix}{key}_bias", FLOATS, bias.shape)
        return lambda: experts.gate_first(key, entry.read(self.device))

    def _joined_bias(self, names: list[str], count: int, rows: int, required: bool) -> Callable[[], Tensor | None]:
        if not required and not any(f"{name}.bias" in self.tensors for name in names):
            return lambda: None
        entries = [self.tensors.claim(f"{name}.bias", FLOATS, (rows,)) for name in names]
        return lambda: torch.stack([entry.read() for entry in entries]).view(count, -1).to(self.device)

    def _pack_experts(
        self, experts: FloatExperts, matrices: dict[str, list[Matrix]], biases: dict[str, Callable[[], Tensor | None]]
    ) -> Step:
        first, second = experts.projections
        options = experts.options() | self.options
        gate_up = StoredWeight(matrices[first], self.device, stacked=True, gated=experts.gated)
        down = StoredWeight(matrices[second], self.device, stacked=True)
        if self.share:
            self.share.check(down)

        def step() -> None:
            both: dict[str, Any] = {"gate_up_bias": biases[first](), "down_bias": biases[second]()}
            if self.share:
                layer = self.share.experts(gate_up, down, **both, **options)
            else:
                layer = Experts(gate_up.read(), down.read(), **both, **options)
            put_in_place(self.model, experts.name, layer)

        return step

    def _stack_floats(self, experts: FloatExperts, key: str, names: list[str], floats: dict[str, Entry]) -> Step:
        module = experts.module
        entries = {key: [floats[name] for name in names]}
        if module.has_bias:
            entries[f"{key}_bias"] = [
                self.tensors.claim(f"{name}.bias", FLOATS, floats[name].shape[:1]) for name in names
            ]

        def step() -> None:
            for own, sources in entries.items():
                old = getattr(module, own)
                setattr(module, own, torch.nn.Parameter(torch.empty_like(old, device=self.device)))
                parts = experts.parts(key, experts.matrices(key) if own == key else getattr(module, own).detach())
                for index, entry in enumerate(sources):
                    parts[index % len(parts)][index // len(parts)].copy_(entry.read())

        return step
