"""The fused step, and the passes that fill its cache from the prompts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention import Heads, LayerCache, Place
from ..._cpu.replay import Replay
from ..graphs import Graphs
from ..prompts import Prompts
from ..targets import Sizes, Taps, Target, bucket
from . import layers
from .layers import Decoder
from .rotation import Tables

_PASS_ELEMENTS = 1 << 27  # in a pass's widest activation
_GRAPH_TOKENS = 2048  # a pass of fewer takes longer to launch than to run


class Pass(NamedTuple):
    requests: list[int]
    start: int
    width: int


def plan_passes(lengths: list[int], kept: list[int], most_tokens: int, in_buckets: bool) -> Iterator[Pass]:
    """Prompts of like length go together. One that is too long, or partly cached, goes alone."""
    together = [row for row, length in enumerate(lengths) if not kept[row] and length <= most_tokens]
    for row in sorted(set(range(len(lengths))) - set(together)):
        for start in range(kept[row], lengths[row], most_tokens):
            yield Pass([row], start, min(most_tokens, lengths[row] - start))
    together.sort(key=lambda row: -lengths[row])
    while together:
        width = bucket(lengths[together[0]], 16) if in_buckets else lengths[together[0]]
        fitting = enumerate(together[: max(1, most_tokens // width)], 1)
        group = [row for count, row in fitting if count * width <= _GRAPH_TOKENS or 4 * lengths[row] >= 3 * width]
        yield Pass(group, 0, width)
        del together[: len(group)]


class FusedTarget(Target):
    path, in_lockstep = "fused", False

    def __init__(self, model: Any, decoder: Decoder, sizes: Sizes, graphs: Graphs, stretches_rope: bool) -> None:
        self._decoder, self._sizes, self._graphs, self._stretches_rope = decoder, sizes, graphs, stretches_rope
        table, (batch, capacity, _) = model.get_input_embeddings().weight, sizes
        attentions = [module.self_attn for module in model.get_decoder().layers]
        self._caches = [
            LayerCache.empty(table, batch, layers.head_counts(attention)[1], attention.head_dim, capacity, layer.window)
            for attention, layer in zip(attentions, decoder.layers, strict=True)
        ]
        config = model.config.get_text_config()
        self._tables = Tables(config, batch, capacity, decoder.angles, stretches_rope, table.device)
        self._widest = max(table.shape[1], *(attention.q_proj.out_features for attention in attentions))
        self._last_hidden = table.new_empty(batch, 1, table.shape[1])
        self._inputs: dict[int, Tensor] = {}  # of the captured passes, by width
        self._written = [0] * batch  # the positions that each request may have written since it started anew
        self._replay = Replay()

    @property
    def nbytes(self) -> int:
        return 2 * (self._tables.cos.nbytes + sum(cache.keys.nbytes for cache in self._caches))

    def keep(self, wanted: list[int], held: list[int]) -> list[int]:
        if self._stretches_rope:
            return [0] * len(wanted)
        rings = [cache.keys.shape[2] - cache.window for cache in self._caches if cache.window]
        spare = min(rings, default=self._sizes.capacity)
        written = [max(most, count + self._sizes.slots + 1) for most, count in zip(self._written, held, strict=True)]
        kept = [count if most - count <= spare else 0 for count, most in zip(wanted, written, strict=True)]
        self._written = [most if count else 0 for count, most in zip(kept, written, strict=True)]
        return kept

    def _run(
        self, model: Any, ids: Tensor, place: Place, attend: Callable[..., Tensor], taps: Taps | None, last_only: bool
    ) -> Tensor:
        """The residual stream after the last layer. `attend` takes a layer's cache first."""
        x, rotation = layers.embed(model, ids), self._tables.of(place.rows)
        tapped = taps.layer_ids if taps else ()
        taken = [x] if -1 in tapped else []

        def last_tokens(x: Tensor) -> Tensor:
            assert place.lengths is not None
            return x.take_along_dim(place.lengths[:, None, None] - 1, 1)

        stack = zip(model.get_decoder().layers, self._decoder.layers, self._caches, strict=True)
        for index, (module, layer, cache) in enumerate(stack):
            x = layers.run_attention(module, x, rotation, partial(attend, cache))
            if last_only and index == len(self._caches) - 1 and index not in tapped:
                x, last_only = last_tokens(x), False
            x = layers.run_block(module, layer, x)
            if index in tapped:
                taken.append(x)
        if taps:
            taps.take(torch.cat(taken, 2), place)
        return last_tokens(x) if last_only else x

    def step(self, model: Any, ids: Tensor, positions: Tensor, taps: Taps | None) -> Tensor:
        if taps is None:
            work = partial(layers.run_step, model, self._decoder, self._caches, self._tables.of())
            return layers.logits_of(model, self._replay(work, layers.embed(model, ids), positions))

        def attend(cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
            return cache.decode(q, k, v, positions, heads)

        return layers.logits_of(model, self._run(model, ids, Place(positions), attend, taps, last_only=False))

    def prefill(self, model: Any, prompts: Prompts, kept: list[int], total: int, taps: Taps | None) -> Tensor:
        rows, lengths, hidden = prompts.rows, prompts.lengths, self._last_hidden
        fill_tables = partial(self._tables.fill, model.get_decoder().rotary_emb, lengths, total)
        if self._tables.are_constant:
            self._graphs.run("tables", fill_tables)
        else:
            fill_tables()
        widest = max(self._widest, len(taps.layer_ids) * hidden.shape[2] if taps else 0)
        for each in plan_passes(lengths, kept, max(1, _PASS_ELEMENTS // widest), in_buckets=hidden.is_cuda):
            inputs = self._pack(rows, each)
            if each.start or len(each.requests) < len(rows) or len(rows) * each.width > _GRAPH_TOKENS:
                self._run_pass(model, inputs.to(hidden.device), each, taps)
                continue
            if each.width not in self._inputs:
                self._inputs[each.width] = torch.empty_like(inputs, device=hidden.device)
            static = self._inputs[each.width].copy_(inputs)
            self._graphs.run(each.width, partial(self._run_pass, model, static, each, taps))
        return layers.logits_of(model, hidden)

    @staticmethod
    def _pack(rows: list[Tensor], part: Pass) -> Tensor:
        """For one copy to the device: a `Place`, then the ids."""
        ids = torch.zeros(len(part.requests), part.width, dtype=torch.int64, device="cpu")
        pieces = [rows[request][part.start : part.start + part.width] for request in part.requests]
        for padded, piece in zip(ids, pieces, strict=True):
            padded[: len(piece)] = piece
        place = [[part.start] * len(pieces), [len(piece) for piece in pieces], part.requests]
        return torch.cat((torch.tensor(place, device="cpu").flatten(), ids.flatten()))

    def _run_pass(self, model: Any, inputs: Tensor, part: Pass, taps: Taps | None) -> None:
        count = len(part.requests)
        positions, lengths, requests, ids = inputs.split([count, count, count, count * part.width])
        place = Place(positions, lengths, requests)

        def attend(cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
            if part.start:
                return cache.extend(q, k, v, place, heads, part.requests[0], part.start)
            return cache.prefill(q, k, v, place, heads)

        hidden = self._run(model, ids.view(count, -1), place, attend, taps, last_only=True)
        self._last_hidden.index_copy_(0, requests, hidden)
