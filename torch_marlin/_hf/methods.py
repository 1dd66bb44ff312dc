"""Gives a transformers model with packed layers our methods, and leaves transformers' classes as they are.

The model gets a subclass of its class, under the same name. `PackedModel` comes just before `PreTrainedModel` in it,
so a model's own override still runs first, and reaches ours through `super()`.
"""

import functools
import gc
import inspect
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation import GenerationMode

from .._generation.handover import asked_drafter, hand_over
from .._peft.hook import attach_to_peft
from ..nn import Embedding, Experts, Linear
from .drafter.stored import StoredDrafter
from .merged import merged_formats
from .prediction_layers import prediction_layers_of
from .prepared_configs import prepared_config
from .save import save_pretrained
from .use_mtp import with_readable_prediction_layers
from .wrappers import lm_head


class PackedModel(PreTrainedModel):
    """The methods that replace transformers'. Each defers to the original for a model that no longer needs it."""

    _original: Any

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        """As `torch_marlin.save_pretrained`. transformers' own would write files that it loads with random experts."""
        if not _needs_methods(self) and not merged_formats(self):
            return super().save_pretrained(*args, **options)
        names = list(inspect.signature(super().save_pretrained).parameters)
        options = dict(zip(names, args, strict=False)) | options
        options["is_main_process"] = self.should_save_on_this_rank(options.get("is_main_process", True))
        return save_pretrained(self, **options)

    def dequantize(self, dtype: torch.dtype | None = None) -> Any:
        """Replaces the packed layers by transformers' float ones, in place. Returns the model."""
        from .dequantize import dequantize  # these need this class
        from .quantizer import MarlinQuantizer

        quantizer = getattr(self, "hf_quantizer", None)
        if not has_packed_layers(self) and not isinstance(quantizer, MarlinQuantizer | None):
            return super().dequantize(dtype)
        dequantize(self, dtype)
        attach_methods_and_peft(self)  # again, if it has prediction layers to save
        return self

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **options: Any
    ) -> Any:
        table = self.get_input_embeddings()
        if not has_packed_layers(table) and not has_packed_layers(lm_head(self)):
            return super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, *args, **options)
        rows = table.weight.shape[0]
        wanted = rows if new_num_tokens is None else new_num_tokens
        if (wanted := wanted + -wanted % (pad_to_multiple_of or 1)) != rows:
            raise ValueError(
                f"new_num_tokens: must be the {rows} rows of a packed embedding table or LM head, got {wanted}. "
                "Resize the model before you quantize it"
            )
        return table

    def _prepare_generation_config(self, generation_config: Any, **arguments: Any) -> Any:
        if generation_config is not None:
            return super()._prepare_generation_config(generation_config, **arguments)
        return prepared_config(self, super()._prepare_generation_config, arguments)

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        """The loop of transformers' `generate`, for greedy and sampled calls."""
        loop = (input_ids, logits_processor, stopping_criteria, generation_config)
        if not synced_gpus and (tokens := hand_over(self, *loop, streamer, arguments)) is not None:
            return tokens
        return super()._sample(*loop, synced_gpus=synced_gpus, streamer=streamer, **arguments)

    def _validate_generation_mode(self, generation_mode: Any, generation_config: Any, options: dict[str, Any]) -> None:
        """The engine takes drafters and models that transformers' loop refuses, so that is asked only if it runs."""
        assistants = (options.get("assistant_model"), options.get("assistant_tokenizer"))
        is_assisted = generation_mode == GenerationMode.ASSISTED_GENERATION
        if not is_assisted or asked_drafter(generation_config, *assistants) is None:
            self._validate_for_transformers(generation_mode, generation_config, options)

    def _validate_for_transformers(self, generation_mode: Any, generation_config: Any, options: dict[str, Any]) -> None:
        if isinstance(drafter := options.get("assistant_model"), StoredDrafter):
            raise ValueError(
                f"assistant_model: {type(drafter).__name__} needs a call that the fused path takes over, got one that "
                "is left to transformers' loop. torch_marlin.generate takes more, and says why if it refuses"
            )
        super()._validate_generation_mode(generation_mode, generation_config, options)

    def _assisted_decoding(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        inputs_tensor: torch.Tensor | None = None,
        assistant_model: Any = None,
        assistant_tokenizer: Any = None,
        **arguments: Any,
    ) -> Any:
        """Its loop for calls with `use_mtp`, `prompt_lookup_num_tokens` or an `assistant_model`."""
        loop = (input_ids, logits_processor, stopping_criteria, generation_config)
        drafter = None if synced_gpus else asked_drafter(generation_config, assistant_model, assistant_tokenizer)
        if drafter is not None and (tokens := hand_over(self, *loop, streamer, arguments, drafter)) is not None:
            return tokens
        options = {"assistant_model": assistant_model, "assistant_tokenizer": assistant_tokenizer}
        options["tokenizer"] = arguments.get("tokenizer")
        given = {name: value for name, value in options.items() if value is not None}
        self._validate_for_transformers(GenerationMode.ASSISTED_GENERATION, generation_config, given)
        return super()._assisted_decoding(
            *loop, synced_gpus, streamer, inputs_tensor, assistant_model, assistant_tokenizer, **arguments
        )

    def _get_candidate_generator(self, generation_config: Any, *args: Any, **options: Any) -> Any:
        model = with_readable_prediction_layers(self) if generation_config.use_mtp else self
        return super()._get_candidate_generator.__func__(model, generation_config, *args, **options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore, (self._original,), self.__getstate__()


@functools.cache
def _class_for(original: Any) -> Any:
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    return type(original.__name__, (original, PackedModel), names | {"_original": original})


def restore(original: type) -> Any:
    """Pickles name this function, so its name stays."""
    _prepare_process()
    return object.__new__(_class_for(original))


def has_packed_layers(module: Any) -> bool:
    return any(isinstance(part, Experts | Linear | Embedding) for part in _parts(module))


def _needs_methods(model: Any) -> bool:
    return has_packed_layers(model) or prediction_layers_of(model) is not None


def give_methods(model: Any) -> None:
    if not isinstance(model, PackedModel):
        model.__class__ = _class_for(model.__class__)


def _on_attaching(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """A larger model that is put together around a packed one has to save as that does."""
    if isinstance(parent, PreTrainedModel):
        if has_packed_layers(child):
            give_methods(parent)
    elif isinstance(child, PackedModel):
        for model in _living_models():
            if any(module is parent for module in _parts(model)):
                give_methods(model)


def _parts(module: Any) -> list[Any]:
    """As `modules()`, for one that may be half built or in use by another thread."""
    parts = [module]
    seen = {id(module)}
    for part in parts:
        for child in tuple(getattr(part, "__dict__", {}).get("_modules", {}).values()):
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    return parts


def _living_models() -> list[Any]:
    """A module does not know what it is a part of, so the garbage collector is asked."""
    return [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]


@functools.cache
def _prepare_process() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_attaching)
    attach_to_peft()


def attach_methods_and_peft(model: torch.nn.Module) -> None:
    """Gives our methods to `model` and its parts, where they need them, and lets PEFT adapt packed layers."""
    _prepare_process()
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _needs_methods(module):
            give_methods(module)
    note_packed_linears(model)


def note_packed_linears(model: torch.nn.Module) -> None:
    """By this note, transformers' code avoids reading a linear layer's weight. Some of that code rounds more."""
    is_any_packed = any(isinstance(module, Linear) for module in model.modules())
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
            if is_any_packed:
                module.config._is_quantized = True


def attach_to_larger_models() -> None:
    """For the models of which a part was just packed, or is being unpickled. The latter are still empty."""
    _prepare_process()
    for model in _living_models():
        if not vars(model) or has_packed_layers(model):
            give_methods(model)
