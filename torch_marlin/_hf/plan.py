"""What happens to each of a model's tensors, decided from the checkpoint's headers alone.

transformers loads those that are plain floats. The others are withheld from it, and afterwards packed or expanded
here. Every missing, unused or misshapen tensor is found before the first weight is read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checkpoints.files import FLOATS, Entry, Tensors
from .._checkpoints.matrix import Matrix, in_one_format
from .._checkpoints.readers import choose_reader, quantized_projection, stored_shape
from .._checkpoints.settings import Settings
from .._checkpoints.stored import StoredWeight
from .._parallel import Share
from .._weights.layout import Layout
from ..meta.experts import check_activation_format
from ..nn import Embedding, Experts, Linear
from .accounting import check_nothing_is_missing, spare_test
from .calibration import Calls, pack_in_turn
from .conversions import Conversion, linear_conversion, plan_conversions
from .experts import FloatExperts, is_experts, put_in_place
from .layer_options import was_saved_with_packed_vocabulary
from .linears import obstacle
from .recipe import Recipe
from .sources import Source, Sources
from .stored_experts import Stored, StoredProjection, as_floats, read_apart, read_stacked
from .summary import leave
from .vocabulary import table_obstacle
from .wrappers import lm_head

_META = torch.device("meta")
_NUMBERS = (*FLOATS, "F64", "I64", "I32", "I16", "I8", "U8", "BOOL")
Floats = Callable[[torch.device], dict[str, Tensor]]  # by their names in the model


Build = Callable[[torch.device, Calls | None], torch.nn.Module]


class Packing(NamedTuple):
    build: Build
    nbytes: int
    rounds: bool  # floats, and so is calibrated


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _packed_bytes(matrices: Sequence[Matrix]) -> int:
    first = matrices[0]
    rows, columns = first.shape
    scale_type = first.format.scale_types[-1 if first.widened_from else 0]
    has_zeros = first.format.is_integer and bool(first.zeros)
    layout = Layout(first.format, rows + -rows % 8, columns, first.group_size, scale_type, has_zeros, False, 0)
    return len(matrices) * layout.expert_bytes


class Plan:
    def __init__(
        self,
        model: Any,
        tensors: Tensors,
        settings: Settings,
        conversions: Sequence[Any],
        recipe: Recipe,
        share: Share | None,
    ) -> None:
        self.model, self.tensors, self.settings, self.recipe, self.share = model, tensors, settings, recipe, share
        self.reader = choose_reader(tensors, settings)
        self.sources = Sources(model, tensors, conversions)
        tensors.other_names = self.sources.names_in_model
        self.wanted = self.sources.wanted
        self.packings: dict[str, Packing] = {}  # by module
        self.floats: dict[str, Floats] = {}  # how each tensor that stays a float is read
        self.withheld: set[str] = set()  # from transformers
        self.converted: set[str] = set()  # modules that the recipe quantizes
        self._stored_experts: dict[str, Matrix] = {}  # one of each layer that keeps its stored format
        self._kept: dict[str, dict[str, list[Matrix]]] = {}  # of experts whose other projection is rounded again
        self._tables: dict[str, Matrix] = {}  # that keep their stored format
        self._devices: dict[str, torch.device] = {}
        self._place: Callable[[str, Any], None] | None = None
        self.passed_on: dict[str, tuple[str, ...]] = {}  # the stored names behind each that transformers loads

        for name, module in model.named_modules():
            if is_experts(module):
                self._plan_experts(FloatExperts(name, module))
        for target, source in self.sources.by_target.items():
            if target.endswith(".weight") and {key for key, _ in source.keys} <= self.sources.quantized:
                self._plan_linear(_owner(target), source)
        for target, source in self.sources.by_target.items():
            if target not in self.withheld:
                self._plan_floats(source)
        self.ties = {target: source for target, source in model.all_tied_weights_keys.items() if target in self.wanted}
        check_nothing_is_missing(model, {*self.floats, *self.withheld}, tensors)
        tensors.check_all_used(spare_test(model, tensors))
        if recipe.quantizes:
            for name, conversion in plan_conversions(model, recipe, taken=self.packings).items():
                self._plan_conversion(name, conversion)
            self._check_the_format_is_used()
        self._plan_ties()
        tensors.other_names = lambda name: []  # it refers to the model

    def _check_the_format_is_used(self) -> None:
        if self.converted:
            return
        for name, stored in self._stored_experts.items():
            if (scheme := self.recipe.scheme_for(name)) is None or self.recipe.ignores(name):
                continue
            if scheme.format != stored.format.name or scheme.group_size not in (None, stored.group_size):
                raise ValueError(
                    f"format: must have something to apply to, got {scheme.format!r} with group size "
                    f"{scheme.group_size} for a checkpoint whose experts are {stored.format.name} with group size "
                    f"{stored.group_size} already. Rounding them again would only lose accuracy: leave format out"
                )
            if self.recipe.search_clipping or not (scheme.symmetric or stored.zeros):
                option = "search_clipping" if self.recipe.search_clipping else "symmetric"
                raise ValueError(f"{option}: needs weights to round, got a checkpoint that is {scheme.format} already")

    def _plan_conversion(self, name: str, conversion: Conversion) -> None:
        tied_to = None if f"{name}.weight" in self.floats else self.ties.get(f"{name}.weight")
        if tied_to is None and not any(key in self.floats for key in self._tensors_of(name)):
            return
        if tied_to is not None:
            if table := self._tables.get(_owner(tied_to)):
                if not self.recipe.replaces(name, table.format, conversion.scheme):
                    return
                self.floats[f"{name}.weight"] = lambda device: {f"{name}.weight": as_floats(table, device)}
            elif type(self.model.get_submodule(_owner(tied_to))) is type(self.model.get_submodule(name)):
                name = _owner(tied_to)  # the twin that is stored
            else:  # a head of its own, from the embeddings' values
                self.floats[f"{name}.weight"] = partial(self._copy_of, tied_to, f"{name}.weight")
        self.converted.add(name)
        self._pack(name, partial(self._quantize, name, conversion), conversion.nbytes, rounds=True)

    def _tensors_of(self, name: str) -> list[str]:
        return [f"{name}.{key}" for key in self.model.get_submodule(name).state_dict()]

    def _pack(self, name: str, build: Build, nbytes: int, rounds: bool = False) -> None:
        self.packings[name] = Packing(build, nbytes, rounds)
        self.withheld.update(self._tensors_of(name))

    def _pack_stored(self, name: str, build: Build, *weights: Sequence[Matrix], ranks: int = 1) -> None:
        narrower = sorted({matrix.widened_from for weight in weights for matrix in weight if matrix.widened_from})

        def noted(device: torch.device, calls: Calls | None) -> torch.nn.Module:
            layer = build(device, calls)
            leave(layer, f"widened without loss from {' and '.join(narrower)}")
            return layer

        self._pack(name, noted if narrower else build, sum(map(_packed_bytes, weights)) // ranks)

    def _plan_ties(self) -> None:
        """A module that is not stored, and is tied to one that gets packed, becomes the same layer."""
        for pair in self.ties.items():
            for absent, present in (pair, pair[::-1]):
                twin, stored = _owner(absent), absent in self.floats or absent in self.withheld
                if present not in self.withheld or stored:
                    continue
                if _owner(present) not in self.packings:
                    self.floats[absent] = partial(self._same_parameter, present, absent)
                    self.withheld.add(absent)
                elif type(self.model.get_submodule(twin)) is type(self.model.get_submodule(_owner(present))):
                    self._pack(
                        twin, partial(self._same_layer, _owner(present)), 0, self.packings[_owner(present)].rounds
                    )
                elif present in self.floats:
                    self.floats[absent] = partial(self._copy_of, present, absent)
                    self.withheld.add(absent)
                elif self.model.get_submodule(twin) is lm_head(self.model):
                    self._pack(twin, partial(self._head_on_the_table, twin), 0)
                else:
                    raise ValueError(f"{absent}: must be stored, since the {present} that it is tied to is quantized")

    def _same_layer(self, name: str, device: torch.device, calls: Calls | None) -> torch.nn.Module:
        self._build(name, calls)
        return self.model.get_submodule(name)

    def _head_on_the_table(self, name: str, device: torch.device, calls: Calls | None) -> Linear:
        self._fill(f"{name}.bias")
        bias = self.model.get_submodule(name).bias
        return Linear(self.model.get_input_embeddings().weight.to(device), bias, self.recipe.batch_invariant)

    def _same_parameter(self, source: str, target: str, device: torch.device) -> dict[str, Tensor]:
        return {target: self.model.get_parameter(source)}

    def _copy_of(self, source: str, target: str, device: torch.device) -> dict[str, Tensor]:
        return {target: self.floats[source](device)[source]}

    # Tensors that stay floats.

    def _plan_floats(self, source: Source) -> None:
        stored: dict[str, Stored] = {}
        for key, _ in source.keys:
            shape = (
                self.tensors[key].shape
                if source.converter and key in self.tensors
                else self.wanted[source.target].shape
            )
            if key not in self.sources.quantized:
                stored[key] = self.tensors.claim(
                    key, FLOATS if self.wanted[source.target].is_floating_point() else _NUMBERS, shape
                )
            else:
                name = key.removesuffix(".weight")
                stored[key] = self._matrix(name, stored_shape(self.tensors, name) if source.converter else shape)

        def read(device: torch.device) -> dict[str, Tensor]:
            return source.convert(lambda key: as_floats(stored[key], device), self.model)

        targets = self._checked_targets(source, stored) if source.converter else [source.target]
        self.floats |= dict.fromkeys(targets, read)
        if any(isinstance(each, Matrix) or each.name in self.tensors.not_for_transformers for each in stored.values()):
            self.withheld.update(targets)
        else:
            self.passed_on |= dict.fromkeys(targets, tuple(stored))

    def _checked_targets(self, source: Source, stored: dict[str, Stored]) -> list[str]:
        shapes = ", ".join(f"{key} {list(each.shape)}" for key, each in list(stored.items())[:3])
        try:
            results = source.convert(lambda key: torch.empty(stored[key].shape, device=_META), self.model)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"{source.target}: cannot be made from {shapes} ({error})") from None
        for target, result in results.items():
            if target not in self.wanted or result.shape != self.wanted[target].shape:
                need = f"be {list(self.wanted[target].shape)}" if target in self.wanted else "be a tensor of the model"
                raise ValueError(f"{target}: must {need}, got {list(result.shape)} from {shapes}")
        return list(results)

    def _if_quantized(self, name: str, rows: int, columns: int) -> Matrix | None:
        keys = (key for key in (f"{name}.qweight", f"{name}.weight_packed", f"{name}.weight") if key in self.tensors)
        return (
            self._matrix(name, (rows, columns))
            if any(quantized_projection(self.tensors, key) for key in keys)
            else None
        )

    def _matrix(self, name: str, shape: Sequence[int]) -> Matrix:
        if len(shape) != 2 or (matrix := self.reader(name, *shape)) is None:
            raise ValueError(f"{name}: is stored quantized, but not in a way that the quantization settings describe")
        return matrix

    def _fill(self, target: str) -> None:
        """Sets a withheld tensor, and those that come with it, unless that has been done."""
        if target not in self.withheld:
            return
        for name, values in self.floats[target](self._devices[_owner(target)]).items():
            if name in self.withheld:
                self.withheld.remove(name)
                module, key = self.model.get_submodule(_owner(name)), name.rpartition(".")[2]
                old = getattr(module, key)
                if not isinstance(values, torch.nn.Parameter):
                    place = self._devices[_owner(name)]
                    values = values.to(place, old.dtype, copy=values.is_cpu, memory_format=torch.contiguous_format)
                    values = torch.nn.Parameter(values, old.requires_grad) if key in module._parameters else values
                setattr(module, key, values)

    # Modules that are packed.

    def _quantize(
        self, name: str, conversion: Conversion, device: torch.device, calls: Calls | None
    ) -> torch.nn.Module:
        for target in self._tensors_of(name):
            self._fill(target)
        try:
            layer = conversion.convert(self.model.get_submodule(name), device, calls)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        for attribute, matrices in self._kept.pop(name, {}).items():
            weight = StoredWeight(matrices, device, stacked=True, gated=getattr(layer, attribute).gated).read()
            check_activation_format(self.recipe.activation_format, weight._layout)
            setattr(layer, attribute, weight)
        return self.share.take(layer) if self.share and isinstance(layer, Experts) else layer

    def _plan_linear(self, name: str, source: Source) -> None:
        module, keys = self.model.get_submodule(name), source.in_order()
        if name in self.packings:
            return
        if isinstance(module, torch.nn.Embedding) and was_saved_with_packed_vocabulary(self.model.config):
            self._plan_table(name, keys[0].removesuffix(".weight"))
            return
        is_head = module is lm_head(self.model) and was_saved_with_packed_vocabulary(self.model.config)
        joined = source.operations() == ["Concatenate"] and source.converter.operations[0].dim == 0 and len(keys) == 2
        if reason := obstacle(self.model, name, any_rows=is_head) or (
            source.converter and not joined and "it is stored rearranged"
        ):
            leave(module, reason)
            return
        shape = (module.out_features // len(keys), module.in_features)
        stems = [key.removesuffix(".weight") for key in keys]
        if (matrices := in_one_format([self._matrix(stem, shape) for stem in stems])) is None:
            leave(module, "its halves differ in format")
            return
        conversion = linear_conversion(self.model, name, self.recipe)
        scheme = conversion.scheme if isinstance(conversion, Conversion) and not conversion.is_widened else None
        if self.recipe.replaces(name, matrices[0].format, scheme):
            return  # it is read as floats, and quantized as those are
        # Older GPTQ exports store a bias, of zeros, where the model has none.
        has_bias = module.bias is not None or f"{stems[0]}.bias" in self.tensors
        biases = [self.tensors.claim(f"{stem}.bias", FLOATS, shape[:1]) for stem in stems if has_bias]

        def build(device: torch.device, calls: Calls | None) -> Linear:
            bias = torch.cat([entry.read(device) for entry in biases]) if biases else None
            return Linear(StoredWeight(matrices, device, gated=joined).read(is_head), bias, self.recipe.batch_invariant)

        self._pack_stored(name, build, matrices)

    def _plan_table(self, name: str, stem: str) -> None:
        table = self.model.get_submodule(name)
        matrix = self._matrix(stem, table.weight.shape)
        dtype = table.weight.dtype
        if reason := table_obstacle(table) or (matrix.format.code.is_float and f"it is stored as {matrix.format.name}"):
            leave(table, reason)
            return
        scheme = self.recipe.embeddings_scheme(table.embedding_dim) if self.recipe.embeddings else None
        if self.recipe.replaces(name, matrix.format, scheme):
            return  # it is read as floats, and quantized as those are
        self._tables[name] = matrix

        def build(device: torch.device, calls: Calls | None) -> Embedding:
            return Embedding(StoredWeight([matrix], device).read(any_rows=True), dtype)

        self._pack_stored(name, build, [matrix])

    def _plan_experts(self, experts: FloatExperts) -> None:
        stored: dict[str, StoredProjection] = {}
        for projection in experts.projections:
            source = self.sources.by_target.get(f"{experts.name}.{projection}")
            if source and source.keys[0][0] in self.sources.quantized:
                stored[projection] = read_stacked(experts, projection, source, self.tensors, self.settings)
                if bias := self.sources.by_target.get(f"{source.target}_bias"):
                    entry = self.tensors.claim(bias.keys[0][0], FLOATS, self.wanted[bias.target].shape)
                    stored[projection].bias = partial(_gate_first, entry, experts.alternates(projection))
            elif not source and (names := self.sources.by_expert.get(experts.name)):
                stored[projection] = read_apart(experts, projection, names, self.tensors, self._if_quantized)
        quantized = [[each for each in part.matrices if isinstance(each, Matrix)] for part in stored.values()]
        are_all = [len(some) for some in quantized] == [len(part.matrices) for part in stored.values()]
        alike = [in_one_format(matrices) for matrices in quantized] if are_all else []
        if len(alike) == 2 and alike[0] and alike[1]:
            scheme = self.recipe.scheme_for(experts.name)
            both = {"gate_up": alike[0], "down": alike[1]}
            kept = {
                key: each
                for key, each in both.items()
                if not self.recipe.replaces(experts.name, each[0].format, scheme)
            }
            if len(kept) == len(both):
                self._stored_experts[experts.name] = alike[0][0]
                self._pack_experts(experts, alike[0], alike[1], [part.bias for part in stored.values()])
                return
            self._kept[experts.name] = kept
        elif any(quantized):
            leave(experts.module, "its experts are stored in formats that no one format holds")
        for projection, part in stored.items():
            self._expand_experts(experts.name, projection, part)

    def _expand_experts(self, name: str, projection: str, stored: StoredProjection) -> None:
        target = f"{name}.{projection}"
        targets = [key for key in (target, f"{target}_bias") if key in self.wanted]
        if stored.bias and len(targets) == 1 and stored.bias().any():
            raise ValueError(f"{target}: the model has no bias here, got one that is not zero")

        def read(device: torch.device) -> dict[str, Tensor]:
            experts = FloatExperts(name, self.model.get_submodule(name))
            values = {target: stored.floats(experts, projection, self.wanted[target], device)}
            if stored.bias and len(targets) == 2:
                bias = stored.bias()
                values[targets[1]] = (
                    torch.stack(bias.chunk(2, 1), 2).flatten(1) if experts.alternates(projection) else bias
                )
            return values

        present = targets[: 1 + bool(stored.bias)]
        self.floats |= dict.fromkeys(present, read)
        self.withheld.update(present)

    def _pack_experts(
        self,
        experts: FloatExperts,
        first: list[Matrix],
        second: list[Matrix],
        biases: list[Callable[[], Tensor] | None],
    ) -> None:
        options, gated, share = experts.options() | self.recipe.layer_options(), experts.gated, self.share
        for projection, bias in zip(experts.projections, biases, strict=True):
            if experts.module.has_bias and bias is None:
                self.tensors[f"{experts.name}.{projection}_bias"]  # raises
        if share:
            share.check(StoredWeight(second, _META, stacked=True))

        def build(device: torch.device, calls: Calls | None) -> Experts:
            gate_up, down = (
                StoredWeight(first, device, stacked=True, gated=gated),
                StoredWeight(second, device, stacked=True),
            )
            gate_up_bias, down_bias = (bias().to(device) if bias else None for bias in biases)
            if share:
                return share.experts(gate_up, down, gate_up_bias, down_bias, **options)
            return Experts(gate_up.read(), down.read(), gate_up_bias=gate_up_bias, down_bias=down_bias, **options)

        self._pack_stored(experts.name, build, first, second, ranks=share.ranks if share else 1)

    def run(
        self,
        devices: dict[str, torch.device],
        texts: Sequence[Tensor],
        count_one: Callable[[], Any],
        place: Callable[[str, Any], None] | None,
    ) -> None:
        """Once transformers has loaded the rest. `devices` has one for each module with a withheld tensor.

        texts: for calibration, if any. place: may move each layer as soon as it is packed.
        """
        self._devices = devices
        self._place = place
        stored = [name for name, packing in self.packings.items() if not packing.rounds]
        pack_in_turn(self.model, stored, self._build, (), count_one)
        for target in list(self.floats) if texts else ():
            owner = _owner(target)
            if owner not in self.packings or isinstance(self.model.get_submodule(owner), torch.nn.Embedding):
                self._fill(target)
        pack_in_turn(self.model, list(self.packings), self._build, texts, count_one)
        for target in list(self.floats):
            self._fill(target)
        self.floats.clear()  # they refer to this plan, and so would keep the model alive

    def _build(self, name: str, calls: Calls | None) -> None:
        if (packing := self.packings.pop(name, None)) is None:  # its twin has asked for it
            return
        layer = packing.build(self._devices[name], calls)
        self.withheld.difference_update(self._tensors_of(name))
        put_in_place(self.model, name, layer)
        if self._place:
            self._place(name, layer)


def _gate_first(entry: Entry, alternates: bool) -> Tensor:
    values = entry.read()
    return torch.cat((values[:, 0::2], values[:, 1::2]), 1) if alternates else values
