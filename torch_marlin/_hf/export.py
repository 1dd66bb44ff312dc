"""A model's tensors under the names that its checkpoints use, which transformers' conversion mapping gives."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion

from .._checkpoints.compressed_tensors import needs_our_format
from .._checkpoints.engines import refused_by_engines, refused_by_sglang
from .._checkpoints.shards import ENTRY_BYTES
from .._checkpoints.writers import CompressedTensors, Gptq, Scheme, stacked_mxfp4
from .._weights.plain import Plain
from .._weights.tiling import chunks
from .._weights.weight import QuantizedWeight
from ..nn import Embedding, Experts, Linear
from .experts import GATED_WORDS, is_float_linear
from .layer_options import has_packed_vocabulary
from .prediction_export import PredictionExport
from .prediction_layers import PredictionLayers
from .vocabulary import has_one_packed_weight
from .wrappers import lm_head

Named = Iterator[tuple[str, Tensor]]
_TAG = torch.float64  # no model holds one, so it marks the stand-ins for packed weights among the floats


class _Part(NamedTuple):
    """A packed weight, and the stored name of each of its matrices' equal runs of rows."""

    name: str
    weight: QuantizedWeight
    bias: Tensor | None  # of experts; a linear layer's goes with the floats
    stored: list[list[str]]  # [experts][runs]


def _run_of_rows(plain: Plain, run: int, runs: int) -> Plain:
    rows = replace(plain, g_idx=None).map(lambda tensor: tensor.chunk(runs, 1)[run])
    if plain.g_idx is None:
        return rows
    if plain.g_idx.shape[1] > runs:
        raise ValueError("no checkpoint format has two activation orders in one matrix")
    return replace(rows, g_idx=plain.g_idx[:, run % plain.g_idx.shape[1], None])


def _check_is_the_models(name: str, module: Experts | QuantizedWeight, state: Mapping[str, Tensor]) -> None:
    """Packed layers are written from the model, so other values in `state` would be lost."""
    own = module.state_dict() if isinstance(module, QuantizedWeight) else dict(module.named_buffers(recurse=False))
    for key, tensor in own.items():
        if (given := state.get(f"{name}.{key}")) is not None and not torch.equal(given.to(tensor), tensor):
            raise ValueError(
                f"state_dict: must hold the model's own packed weights, got another {name}.{key}. "
                "Give it to model.load_state_dict first"
            )


class Export:
    def __init__(
        self, model: Any, state: Mapping[str, Tensor] | None, prediction_layers: PredictionLayers | None
    ) -> None:
        self._model = model
        self._conversions = [
            each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
        ]
        self._reverse_converters = [
            each.reverse_transform() for each in self._conversions if isinstance(each, WeightConverter)
        ]
        self._parts: list[_Part] = []
        self._tagged: list[tuple[_Part, int, int]] = []
        self._stacked_only: list[str] = []  # experts that transformers reads only as stacked floats
        self._schemes: dict[str, Scheme] = {}
        tensors: dict[str, Tensor] = {}
        tied_head = lm_head(model) if has_one_packed_weight(model) else None
        for name, module in model.named_modules():
            own = dict(self._own_tensors(name, module, state))
            if state is not None and isinstance(module, Experts | QuantizedWeight):
                _check_is_the_models(name, module, state)
            if isinstance(module, Experts):
                own = self._tag_experts(name, module)
            elif isinstance(module, Linear | Embedding) and module is not tied_head:
                own |= self._tag_linear(name, module)
            tensors |= own
        self._own_matrices = [
            name.rpartition(".")[0] for name, each in tensors.items() if each.dim() == 2 and each.dtype != _TAG
        ]
        self._floats = self._reverted(tensors)

        layouts = [part.weight._layout for part in self._parts]
        needs_gptq = any(each.orders for each in layouts) and all(
            Gptq.holds(each.format, (part.weight.shape[-2] // len(part.stored[0]), each.columns))
            for part, each in zip(self._parts, layouts, strict=True)
        )
        self._own_formats = sorted({each.format.name for each in layouts if needs_our_format(each.format)})
        self._writer = Gptq() if needs_gptq else CompressedTensors()
        self._as_gpt_oss = (
            model.config.model_type == "gpt_oss"
            and bool(layouts)
            and all(
                part.weight.format == "mxfp4" and len(part.weight.shape) == 3 and not each.orders
                for part, each in zip(self._parts, layouts, strict=True)
            )
        )
        self._prediction = PredictionExport(prediction_layers, model) if prediction_layers else None

    def _own_tensors(self, name: str, module: torch.nn.Module, state: Mapping[str, Tensor] | None) -> Named:
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            full = f"{name}.{key}".lstrip(".")
            source = self._model.all_tied_weights_keys.get(full)
            if key in module._non_persistent_buffers_set or (source and self._model.get_parameter(source) is tensor):
                continue
            if state is not None and full not in state:
                raise ValueError(f"state_dict: must hold every float of the model, got none for {full}")
            if (tensor := tensor if state is None else state[full]).is_meta:
                raise ValueError(f"{full}: must be in memory to be saved, got a tensor on the meta device")
            yield full, tensor.detach()

    # Each stored matrix gets a number. A tensor of these numbers goes through the mapping, and comes out named.

    def _tags(self, name: str, weight: QuantizedWeight, bias: Tensor | None, runs: int) -> Tensor:
        experts, first = len(weight.packed), len(self._tagged)
        self._parts.append(part := _Part(name, weight, bias, [[""] * runs for _ in range(experts)]))
        self._tagged += [(part, expert, run) for expert in range(experts) for run in range(runs)]
        return torch.arange(first, len(self._tagged), dtype=_TAG, device="cpu").view(experts, runs, 1)

    def _converter_for(self, key: str) -> Any:
        return next((each for each in self._reverse_converters if each.rename_source_key(key)[1]), None)

    def _tag_linear(self, name: str, layer: Linear | Embedding) -> dict[str, Tensor]:
        converter = self._converter_for(f"{name}.weight")
        if converter and [type(each).__name__ for each in converter.operations] != ["Chunk"]:
            raise ValueError(f"{name}: checkpoints of this family hold it rearranged, which a packed layer cannot be")
        runs = len(converter.target_patterns) if converter else 1
        return {f"{name}.weight": self._tags(name, layer.weight, None, runs)[0]}

    def _tag_experts(self, name: str, layer: Experts) -> dict[str, Tensor]:
        gate, up, down = GATED_WORDS[0]
        first = ("gate_up_proj", (gate, up)) if layer.gate_up.gated else ("up_proj", (up,))
        tensors = {}
        for (key, words), weight, bias in (
            (first, layer.gate_up, layer.gate_up_bias),
            (("down_proj", (down,)), layer.down, layer.down_bias),
        ):
            tags, converter = (
                self._tags(f"{name}.{key}", weight, bias, len(words)),
                self._converter_for(f"{name}.{key}"),
            )
            if converter and "*" in converter.target_patterns[0]:
                tensors[f"{name}.{key}"] = tags
                continue
            self._stacked_only.append(name)
            for expert in range(len(tags)):  # in capitals, so that the mapping renames only the prefix
                tensors |= {
                    f"{name}.{expert}.{word.upper()}.weight": tags[expert, run, None] for run, word in enumerate(words)
                }
        return tensors

    def _reverted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Names the parts, and returns the floats. It uses the family's whole mapping, however the model was loaded."""
        model, used = self._model, getattr(self._model, "_weight_conversions", None)
        model._weight_conversions = self._conversions
        try:
            stored = revert_weight_conversion(model, tensors)
        finally:
            model._weight_conversions = used
        for name in [name for name, tensor in stored.items() if tensor.dtype == _TAG]:
            part, expert, run = self._tagged[int(stored.pop(name))]
            part.stored[expert][run] = re.sub(
                r"[A-Z]+_PROJ$", lambda word: word[0].lower(), name.removesuffix(".weight")
            )
        return stored

    def header_bytes(self) -> int:
        """At most. A stored matrix has up to six tensors."""
        names = [
            *self._floats,
            *6 * [f"{name}.weight_global_scale" for part in self._parts for each in part.stored for name in each],
        ]
        own = sum(len(name) + 2 + ENTRY_BYTES for name in names)
        return own + (self._prediction.layers.header_bytes() if self._prediction else 0)

    def steps(self) -> list[Callable[[], Named]]:
        encode = self._encode_as_gpt_oss if self._as_gpt_oss else self._encode
        steps: list[Callable[[], Named]] = [lambda: iter(self._floats.items())]
        steps += [partial(encode, part) for part in self._parts]
        if self._prediction:
            writer = self._writer if self._parts and not self._as_gpt_oss else None
            steps.append(partial(self._prediction.encode, writer))
        return steps

    def _encode(self, part: _Part) -> Named:
        weight, runs = part.weight, len(part.stored[0])
        for some in chunks(len(part.stored), weight.shape[-2:].numel(), weight.device):
            plain = weight._plain(some)
            for run in range(runs):
                try:
                    tensors, scheme = self._writer.encode(_run_of_rows(plain, run, runs))
                except ValueError as error:
                    raise ValueError(f"{part.name}: {error}") from None
                if part.bias is not None:
                    tensors["bias"] = part.bias[some].chunk(runs, 1)[run]
                names = [each[run] for each in part.stored[some]]
                self._schemes |= dict.fromkeys(names, scheme)
                for suffix, stack in tensors.items():
                    yield from zip((f"{name}.{suffix}" for name in names), stack.contiguous(), strict=True)

    def _encode_as_gpt_oss(self, part: _Part) -> Named:
        weight = part.weight
        pieces = [
            stacked_mxfp4(weight._plain(some), weight.gated)
            for some in chunks(len(part.stored), weight.shape[-2:].numel(), weight.device)
        ]
        for key in pieces[0]:
            yield f"{part.name}_{key}", torch.cat([piece[key] for piece in pieces])
        if part.bias is not None:
            yield (
                f"{part.name}_bias",
                (torch.stack(part.bias.chunk(2, 1), 2).flatten(1) if weight.gated else part.bias),
            )

    def settings(self) -> dict[str, Any] | None:
        """The `quantization_config`, once the steps have run."""
        # transformers looks for its own names here, and the engines for the stored ones.
        stored = [name.rpartition(".")[0] for name, each in self._floats.items() if each.dim() == 2]
        heads = [name for name, module in self._model.named_modules() if is_float_linear(module)]
        unquantized = list(dict.fromkeys((*stored, *self._own_matrices, *heads)))
        if self._model.config.model_type == "mixtral":  # SGLang's names for it lack the prefix
            unquantized += [name.removeprefix("model.") for name in unquantized if name.startswith("model.")]
        if self._as_gpt_oss:
            return {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [name for name in unquantized if not name.endswith(".experts")],
            }
        if not self._schemes:
            return None
        linears = (part for part in self._parts if len(part.weight.shape) == 2)
        schemes = {part.name: self._schemes[part.stored[0][0]] for part in linears} | self._schemes
        if self._prediction:
            schemes = schemes | self._prediction.schemes()
            unquantized += self._prediction.unquantized()
        return self._with_refusals(self._writer.describe(schemes, unquantized))

    def _with_refusals(self, settings: dict[str, Any]) -> dict[str, Any]:
        """vLLM and SGLang pass over tensors whose names they do not expect, and leave those experts empty."""
        formats = {part.weight.format for part in self._parts if len(part.weight.shape) == 3}
        model_type = self._model.config.model_type
        if (formats and model_type == "gpt_oss") or has_packed_vocabulary(self._model) or self._own_formats:
            return refused_by_engines(settings)
        if "mxfp4" in formats and model_type != "granitemoe":
            return refused_by_sglang(settings)
        return settings

    def unreadable_by_transformers(self) -> str | None:
        if has_packed_vocabulary(self._model):
            return "it does not read packed embeddings"
        if self._own_formats:
            return f"it does not read weights in {' or '.join(self._own_formats)}"
        if self._stacked_only and not self._as_gpt_oss:
            return "it reads this family's experts only as stacked floats"
        experts = [part.weight for part in self._parts if len(part.weight.shape) == 3]
        if isinstance(self._writer, Gptq) and experts:
            return "it leaves GPTQ experts random"
        if any(weight.format == "nvfp4" for weight in experts):
            return "it drops the global scales of NVFP4 experts"
        stacks = (part.stored for part in self._parts if len(part.weight.shape) == 3)
        schemes = [self._schemes.get(name) for stored in stacks for names in stored for name in names]
        if any(scheme != schemes[0] for scheme in schemes):
            return "it reads all experts in one format"
        return None
