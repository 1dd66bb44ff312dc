"""Recognizes transformers' expert modules and reads their weights in our order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _activations
from ..nn import Embedding, Experts, Linear
from . import blocks

GATED_WORDS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # an expert's projections in checkpoints


def require_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: pip install 'transformers>=5.17,<6'") from error
    return transformers


def is_float_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and not isinstance(module, Linear)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it follows transformers' experts interface."""
    blocks.add_interface_flags(module)
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "is_concatenated"))


@dataclass(frozen=True)
class FloatExperts:
    name: str
    module: Any

    @property
    def gated(self) -> bool:
        return bool(self.module.has_gate)

    @property
    def projections(self) -> tuple[str, str]:
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"

    @property
    def count(self) -> int:
        return len(self.module.down_proj)

    def matrices(self, projection: str) -> Tensor:
        """[E, N, K], a view; gate and up rows may still alternate."""
        weight = getattr(self.module, projection).detach()[: self.count]
        return weight.mT if self.module.is_transposed else weight

    def bias(self, projection: str) -> Tensor | None:
        return getattr(self.module, f"{projection}_bias").detach() if self.module.has_bias else None

    def alternates(self, projection: str) -> bool:
        return projection == "gate_up_proj" and not self.module.is_concatenated

    def gate_first(self, projection: str, values: Tensor) -> Tensor:
        """Weights or biases [E, N, ...] with all the gate's rows before the up's."""
        return torch.cat((values[:, 0::2], values[:, 1::2]), 1) if self.alternates(projection) else values

    def parts(self, projection: str, values: Tensor) -> tuple[Tensor, ...]:
        """Views of weights or biases [E, N, ...]: the gate's and the up's, or the whole."""
        if projection != "gate_up_proj":
            return (values,)
        return (values[:, 0::2], values[:, 1::2]) if self.alternates(projection) else values.chunk(2, 1)

    def options(self) -> dict[str, Any]:
        """The activation, as arguments of `Experts`. Raises unless `Experts` can do all that the module does."""
        label = f"{self.name} ({type(self.module).__name__})"
        known = {f"{projection}{suffix}" for projection in self.projections for suffix in ("", "_bias")}
        if others := sorted(set(self.module.state_dict()) - known):
            raise ValueError(f"{label}: an expert must be two projections and an activation, got also {others}")
        # The config's name for it proves nothing, since models add clamps in code. So try it.
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            sizes = torch.logspace(-2, 4, 61, dtype=torch.float32)
            gate, up = torch.cartesian_prod(*[torch.cat((-sizes, sizes))] * 2).T[:, None]
        values = torch.cat((gate, up), 1) if self.gated else gate
        if not self.gated:
            got = self.module.act_fn(values)
        elif not hasattr(self.module, "_apply_gate"):
            got = self.module.act_fn(gate) * up
        else:
            got = self.module._apply_gate(
                values if self.module.is_concatenated else torch.stack((gate, up), 2).flatten(1)
            )
        for options in self._candidates():
            settings = _activations.resolve(options["activation"], options.get("alpha"), options.get("limit"))
            want = _activations.apply(values, options["activation"], *settings)
            if ((got - want).abs() <= 1e-5 * (want.abs() + up.abs() + 1)).all():
                return options | {"apply_router_weight_on_input": blocks.weights_the_input(self.module)}
        known_names = [name for name in _activations.NAMES if (name in _activations.GATED) == self.gated]
        raise ValueError(
            f"{label}: its activation must compute one of {known_names} {'with' if self.gated else 'without'} a gate, "
            f"got {self._describe_activation()}"
        )

    def _describe_activation(self) -> str:
        activation = getattr(self.module, "act_fn", None)
        if activation is None:
            return "its own _apply_gate"
        has_children = isinstance(activation, torch.nn.Module) and any(True for _ in activation.children())
        # The repr of a leaf gives its settings, but that of a parent takes a line for each child.
        shown = type(activation).__name__ if has_children else repr(activation)
        return f"{shown} as used by its _apply_gate"

    def _candidates(self) -> list[dict[str, Any]]:
        if not self.gated:
            return [{"activation": "relu2"}]

        def numbers(word: str) -> list[float]:
            found = (value for key, value in vars(self.module).items() if word in key)
            return [float(value) for value in found if isinstance(value, int | float) and value > 0]

        return [
            *({"activation": name} for name in ("silu", "gelu", "gelu_tanh")),
            *(
                {"activation": name, "limit": limit}
                for limit in numbers("limit")
                for name in ("swiglu_clamp", "swiglu_step")
            ),
            *(
                {"activation": "swiglu_oai", "alpha": alpha, "limit": limit}
                for limit in numbers("limit")
                for alpha in numbers("alpha")
            ),
        ]


def put_in_place(model: Any, name: str, layer: torch.nn.Module) -> None:
    floats = model.get_submodule(name)
    layer.train(model.training)
    for module in layer.modules():
        module._is_hf_initialized = True  # type: ignore[assignment]
    if isinstance(layer, Experts):
        vars(layer)["_rows_alternate"] = not floats.is_concatenated  # as they do in an adapter
        blocks.fit_in(model.get_submodule(name.rpartition(".")[0]), floats, layer)
    elif isinstance(layer, Embedding):
        layer.padding_idx = floats.padding_idx
    if hook := getattr(floats, "_hf_hook", None):  # accelerate's, which brings the inputs to its device
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    if hasattr(model, "all_tied_weights_keys"):
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {
            a: b for a, b in ties if name not in (a.rpartition(".")[0], b.rpartition(".")[0])
        }
        if floats is model.get_output_embeddings():
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.set_submodule(name, layer)


def has_experts(model: torch.nn.Module) -> bool:
    return any(isinstance(module, Experts) for module in model.modules())
