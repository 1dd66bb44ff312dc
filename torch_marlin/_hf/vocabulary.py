"""A transformers model's embedding table and LM head, which may be packed and may share one weight."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..nn import Embedding
from .wrappers import lm_head


class Vocabulary(NamedTuple):
    """The names of the two modules."""

    table: str | None = None
    head: str | None = None
    is_tied: bool = False

    @staticmethod
    def of(model: Any) -> "Vocabulary":
        if not hasattr(model, "get_input_embeddings"):
            raise TypeError(f"embeddings: needs a transformers model, got a {type(model).__name__}")
        names = {module: name for name, module in model.named_modules()}
        table = model.get_input_embeddings()
        head = lm_head(model)
        if head is None:
            return Vocabulary(names[table])
        is_tied = head.weight is table.weight
        if not is_tied and table.weight.device.type == "meta":  # while loading, nothing is tied yet
            is_tied = model.all_tied_weights_keys.get(f"{names[head]}.weight") == f"{names[table]}.weight"
        return Vocabulary(names[table], names[head], is_tied)


def table_obstacle(table: Any) -> str | None:
    """Why an `nn.Embedding` of ours would not compute what this module does."""
    if type(table) is not torch.nn.Embedding or table.max_norm is not None:
        return f"a {type(table).__name__} is no plain embedding table"
    return f"its width {table.embedding_dim} is no multiple of 16" if table.embedding_dim % 16 else None


def has_one_packed_weight(model: Any) -> bool:
    """Whether the table is packed, and the head shares its weight."""
    table = next((module for module in model.modules() if isinstance(module, Embedding)), None)
    return table is not None and getattr(lm_head(model), "weight", None) is table.weight


def table_like(model: Any) -> Tensor:
    """A tensor with the embedding table's shape, and its results' dtype and device. Its values may mean nothing."""
    table = model.get_input_embeddings()
    return table._stand_in() if isinstance(table, Embedding) else table.weight


def lookup_of(model: Any) -> Callable[[Tensor], Tensor]:
    """From ids to the table's rows, without any scale that the module applies."""
    table = model.get_input_embeddings()
    return table.forward if isinstance(table, Embedding) else partial(embedding, weight=table.weight)
