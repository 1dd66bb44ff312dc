"""`decode_attention` and `prepare_attention`, against attention over whole sequences."""

from dataclasses import dataclass

import pytest
import torch
from reference import LIMITS, assert_right, poison

import torch_marlin as tm
from torch_marlin._cpu import calls
from torch_marlin._runtime import host

EPS = 0.01


@dataclass
class Heads:
    heads: int = 8
    key_heads: int = 2
    width: int = 64
    rotated: int = 64
    norm: str | None = "head"
    sinks: bool = False
    window: int | None = None
    causal: bool = True


class Sequences:
    """Random projections of some requests' every token, and a cache full of NaN."""

    def __init__(self, shape, requests, length, capacity, dtype, device):
        self.shape = shape
        with torch.device(device):
            self.q, self.k, self.v = (
                torch.randn(requests, length, count, shape.width, dtype=dtype)
                for count in (shape.heads, shape.key_heads, shape.key_heads)
            )
            self.caches = torch.full((2, requests, shape.key_heads, capacity, shape.width), torch.nan, dtype=dtype)
            angles = 6 * torch.rand(length, shape.rotated // 2)
            self.tables = (angles.cos(), angles.sin()) if shape.rotated else ()
            self.sinks = torch.randn(shape.heads) + 2 if shape.sinks else None
            self.norms = {"eps": EPS}
            for name, count in (("q_norm", shape.heads), ("k_norm", shape.key_heads)) if shape.norm else ():
                self.norms[name] = torch.rand(shape.width * (count if shape.norm == "token" else 1), dtype=dtype) + 0.5

    def prepared(self, heads, name):
        """In float32, with the rotation as a product of complex numbers."""
        heads, half = heads.float(), self.shape.rotated // 2
        if name in self.norms:
            dims = (-2, -1) if self.shape.norm == "token" else -1
            gains = self.norms[name].view(-1, self.shape.width)
            heads = heads / (heads.square().mean(dims, keepdim=True) + EPS).sqrt() * gains
        if not half:
            return heads
        turned = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * torch.complex(*self.tables)[:, None]
        return torch.cat((turned.real, turned.imag, heads[..., 2 * half :]), -1)

    def want(self, request, start, tokens):
        shape, end = self.shape, start + tokens
        queries = self.prepared(self.q[request], "q_norm")[start:end]
        keys, values = (
            each[:end].repeat_interleave(shape.heads // shape.key_heads, 1)
            for each in (self.prepared(self.k[request], "k_norm"), self.v[request].float())
        )
        behind = torch.arange(start, end, device=keys.device)[:, None] - torch.arange(end, device=keys.device)
        hidden = (behind >= (shape.window or end)) | ((behind < 0) & shape.causal)
        weights = (torch.einsum("thw,khw->htk", queries, keys) / shape.width**0.5).exp().masked_fill(hidden, 0)
        total = weights.sum(-1, keepdim=True) + (self.sinks.exp()[:, None, None] if shape.sinks else 0)
        return torch.einsum("htk,khw->thw", weights / total, values)

    def fill(self, lengths):
        lengths = torch.tensor(lengths, device=self.q.device)
        arguments = (self.q, self.k, self.v, *self.caches, torch.zeros_like(lengths), *self.tables)
        return tm.ops.prepare_attention(*arguments, lengths=lengths, **self.norms)

    def check_step(self, starts, tokens, settled=False):
        new = [
            torch.stack([row[at : at + tokens] for row, at in zip(each, starts, strict=True)])
            for each in (self.q, self.k, self.v)
        ]
        positions = torch.tensor(starts, device=self.q.device)
        options = {"sinks": self.sinks, "window": self.shape.window, "causal": self.shape.causal} | self.norms
        poison(self.q.device)
        got = tm.ops.decode_attention(*new, *self.caches, positions, *self.tables, settled=settled, **options)
        for request, start in enumerate(starts):
            # Queries, keys and weights are each rounded to 16 bits on the way.
            assert_right(
                got[request].flatten(0, 1), self.want(request, start, tokens).flatten(0, 1), 2 * LIMITS[got.dtype]
            )


SHAPES = {
    "qwen": Heads(16, 2, 128, 128),
    "gpt-oss": Heads(16, 2, norm=None, sinks=True, window=40),
    "glm": Heads(12, 1, 128, 64),
    "olmoe": Heads(3, 3, norm="token"),
    "narrow": Heads(6, 2, 48, 48, window=1),
    "unrotated": Heads(2, 1, 16, 0, None),
    "drafter": Heads(causal=False),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("tokens", [1, 3, 8, 32])
def test_steps_at_unequal_lengths(device, dtype, name, tokens):
    shape, starts = SHAPES[name], [0, 1, 39, 64, 211]
    length = max(starts) + 2 * tokens
    sequences = Sequences(
        shape, len(starts), length, shape.window + tokens - 1 if shape.window else length, dtype, device
    )
    sequences.fill(starts)
    sequences.check_step(starts, tokens)
    sequences.check_step([start + tokens for start in starts], tokens, settled=True)


@pytest.mark.parametrize("shape", [Heads(sinks=True), Heads(window=700)], ids=["sinks", "window"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_keys_split_over_blocks(device, shape, tokens):
    sequences = Sequences(shape, 3, 1600, 720 if shape.window else 2048, torch.bfloat16, device)
    sequences.fill(starts := [0, 100, 1555])
    sequences.check_step(starts, tokens)


@pytest.mark.parametrize("instructions", ["AVX512", "AVX2", "portable", None])
def test_float32_on_the_cpu_in_each_instruction_set_and_without_a_compiler(instructions, monkeypatch):
    sets = ["AVX512-VNNI", "AVX512", "AVX2", "portable", None]
    instructions = sets[max(sets.index(instructions), sets.index(host.instruction_set()))]
    monkeypatch.setattr(calls, "_decoder", lambda: instructions and host.library("decoder.cpp", "", instructions))
    for shape in (*SHAPES.values(), Heads(4, 2, 22, 6)):
        sequences = Sequences(shape, 2, 70, shape.window + 2 if shape.window else 70, torch.float32, "cpu")
        sequences.fill([0, 60])
        sequences.check_step([0, 60], 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_full_cache_gives_nan_and_keeps_its_keys(device, dtype):
    sequences = Sequences(Heads(), 2, 20, 16, dtype, device)
    sequences.fill([14, 15])
    before = sequences.caches.clone()
    new = [each[:, 14:16] for each in (sequences.q, sequences.k, sequences.v)]
    got = tm.ops.decode_attention(*new, *sequences.caches, torch.tensor([14, 15], device=device))
    assert got[0].isfinite().all() and got[1].isnan().all()
    torch.testing.assert_close(sequences.caches[:, 1], before[:, 1], rtol=0, atol=0, equal_nan=True)


def test_prefill_ignores_what_lies_past_the_lengths(device):
    q, k, v = torch.randn(3, 1, 4, 16, dtype=torch.bfloat16, device=device)
    attention, lengths = (
        tm.nn.CachedAttention(1, 8, 1, 1, 16, dtype=q.dtype, device=device),
        torch.tensor([2], device=device),
    )
    want = attention.prefill(q, k, v, lengths)[:, :2]
    k[:, 2:], v[:, 2:] = torch.nan, torch.nan
    assert torch.equal(attention.prefill(q, k, v, lengths)[:, :2], want)


def test_drafts_are_taken_back_in_a_window(device):
    sequences = Sequences(Heads(window=9), 2, 60, 9 + 3, torch.bfloat16, device)
    sequences.fill(starts := [7, 20])
    for accepted in (1, 4, 2, 1, 3):
        sequences.check_step(starts, 4)
        starts = [starts[0] + accepted, starts[1] + 5 - accepted]


@pytest.mark.parametrize("name", SHAPES)
def test_prepared_queries_and_keys(device, dtype, name):
    sequences = Sequences(SHAPES[name], 2, 9, 4, dtype, device)
    queries, keys = sequences.fill([9, 2])
    assert_right(queries, sequences.prepared(sequences.q, "q_norm"))
    assert_right(keys, sequences.prepared(sequences.k, "k_norm"))
    for cache, new in zip(sequences.caches.transpose(2, 3), (keys, sequences.v), strict=True):
        assert torch.equal(cache[0], new[0, [8, 5, 6, 7]]) and torch.equal(cache[1, :2], new[1, :2])
        assert cache[1, 2:].isnan().all()


def test_rows_of_a_larger_cache_and_a_table_for_each_request(device):
    with torch.device(device):
        q, k, v = torch.randn(3, 3, 2, 1, 16, dtype=torch.bfloat16)
        caches, cos = (
            torch.zeros(2, 4, 1, 8, 16, dtype=torch.bfloat16),
            torch.tensor([1.0, 2, 4]).view(3, 1, 1).repeat(1, 8, 8),
        )
        positions, rows = torch.tensor([0, 5, 1]), torch.tensor([3, 0, 4])
    _, keys = tm.ops.prepare_attention(q, k, v, *caches, positions, cos, 0 * cos, cache_rows=rows)
    want = torch.zeros_like(caches[0])
    want[3, 0, :2], want[0, 0, 5:7] = k[0, :, 0], 2 * k[1, :, 0]
    assert torch.equal(caches[0], want) and torch.equal(keys[2], 4 * k[2])
