"""What a drafter's description takes from the model that it drafts for."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._decoder.decoder import Decoder
from ..._decoder.products import Product, Projection
from ..._engine.drafters.costs import CPU, GPU, Weights
from ..._engine.drafters.heads import Head
from ..._engine.workspace import Buffers
from ...nn import Linear
from ..families import describe
from ..families.parts import Parts, product_of
from ..rotation import Rotations
from ..trial import Fused
from ..vocabulary import table_like
from ..wrappers import lm_head
from .weights import model_weights, weights_of

Made = TypeVar("Made")
Rule = tuple[bool, str, Any]  # whether it holds, its words, and the value

USUAL_DRAFTS = 7  # the most of a drafter that gives one at a time
_LEAST_PACKED_VALUES = 1 << 24  # a smaller head takes no longer than its launch
_HEAD_GROUP = 128


def check_rules(*rules: Rule) -> None:
    for holds, rule, value in rules:
        if not holds:
            raise ValueError(f"drafter: {rule}, got {value}")


def same_place(like: Tensor, model: Any) -> Rule:
    table = table_like(model)
    place = (table.dtype, table.device)
    return (like.dtype, like.device) == place, f"must be {place} like the target", (like.dtype, like.device)


class DrafterStore:
    """What is made once for a model and a drafter. Graphs name its tensors. It holds nothing of either."""

    def __init__(self, key: Any = None) -> None:
        self.key = key
        self.buffers = Buffers()
        self._made: dict[Hashable, Any] = {}

    def once(self, name: Hashable, make: Callable[[], Made]) -> Made:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]


def _is_worth_packing(product: Product) -> bool:
    weight = product.weight
    return isinstance(weight, Tensor) and weight.numel() >= _LEAST_PACKED_VALUES and weight.shape[1] % _HEAD_GROUP == 0


def _in_4_bits(product: Product) -> Linear:
    """Its rows are padded, and the ops that choose tokens leave those out."""
    assert isinstance(product.weight, Tensor)
    rows = -len(product.weight) % 8
    bias = None if product.bias is None else pad(product.bias, (0, rows))
    return Linear.from_float(
        pad(product.weight, (0, 0, 0, rows)) if rows else product.weight, bias, "int4", _HEAD_GROUP
    )


class Pairing:
    """fused: the trial's verdict, or why the model runs its own code. draft_tokens: as the call fixes them."""

    def __init__(
        self, model: Any, fused: Fused | str, store: DrafterStore | None = None, draft_tokens: int | None = None
    ) -> None:
        self.model = model
        self.table = table_like(model)
        self.store = store or DrafterStore()
        self.draft_tokens = draft_tokens
        self.is_fused = not isinstance(fused, str)
        self.machine = CPU if self.table.is_cpu else GPU
        self._fused = fused
        self._new_tensor = self.store.buffers.handing_out()
        self._parts: list[Parts] = []

    def fused(self, kind: str) -> Fused:
        if isinstance(self._fused, str):
            raise ValueError(f"drafter: {kind} needs the fused path, but this call is not on it, since {self._fused}")
        return self._fused

    def parts(self, called_layers: frozenset[int] = frozenset(), rotations: Rotations | None = None) -> Parts:
        self._parts.append(Parts(self.table.dtype, called_layers, self._new_tensor, rotations))
        return self._parts[-1]

    @property
    def calls_modules(self) -> bool:
        return any(parts.calls_modules for parts in self._parts)

    def prepare(self) -> None:
        for parts in self._parts:
            for preparation in parts.preparations:
                preparation()

    def model_ends(self) -> Decoder:
        """For the model's embedding and its last norm."""
        return describe(self.model, self.parts(), lazily=True)

    def model_weights(self) -> Weights:
        return self.store.once("model weights", lambda: model_weights(self.model))

    def projection(self, module: Any) -> Projection:
        return product_of(module, self.table.dtype) or module

    def head(self, module: Any = None, offsets: Tensor | None = None) -> tuple[Head, Weights]:
        """By default the model's. A large one in floats is copied into 4 bits. offsets: from each row to its token."""
        divisor = 1.0
        if module is None:
            module = lm_head(self.model)
            divisor = getattr(self.model.config.get_text_config(), "logits_mup_width_multiplier", None) or 1.0
        columns = module.out_features
        product = product_of(module, self.table.dtype)
        if product is not None and _is_worth_packing(product):
            module = self.store.once("head", lambda: _in_4_bits(product))
        token_ids = None
        if offsets is not None:
            token_ids = self.token_ids("d2t", lambda: offsets + torch.arange(len(offsets), device=offsets.device))
        return Head(self.projection(module), columns, token_ids, divisor=divisor), weights_of([module])

    def token_ids(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        """A checked copy. If a token came twice, its probability as a draft would be wrong."""

        def checked() -> Tensor:
            ids = make().to(torch.int64, copy=True)
            if not ids.is_meta:
                rows = len(self.table)
                low, high = int(ids.min()), int(ids.max())
                check_rules(
                    (0 <= low <= high < rows, f"{name} must lead to the target's {rows} tokens", f"{low}..{high}"),
                    ((count := len(ids.unique())) == ids.numel(), f"{name} must lead to {ids.numel()} tokens", count),
                )
            return ids

        return self.store.once(name, checked)
