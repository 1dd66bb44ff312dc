"""`paged_attention`, `store_pages` and `attend_pages`, against attention over whole sequences."""

import pytest
import torch
from reference import LIMITS, assert_right, poison
from test_attention import SHAPES, Heads, Sequences

import torch_marlin as tm

FP8_LIMIT = 0.1  # keys and values keep 4 bits each


class Paged(Sequences):
    """The requests' pages lie shuffled among each other, and start full of NaN."""

    def __init__(self, shape, requests, length, dtype, device, page_tokens=32, fp8=False):
        super().__init__(shape, requests, length, 1, dtype, device)
        columns = -(-length // page_tokens)
        self.table = torch.randperm(requests * columns, device=device).int().view(requests, columns)
        sizes = (requests * columns, shape.key_heads, 2, page_tokens)
        self.pages = torch.full((*sizes, shape.width), torch.nan, dtype=dtype, device=device)
        self.scales = torch.full(sizes, torch.nan, device=device) if fp8 else None
        self.pages = self.pages.to(torch.float8_e4m3fn if fp8 else dtype)
        self.scores = {"sinks": self.sinks, "window": shape.window, "page_scales": self.scales}
        self.limit = FP8_LIMIT if fp8 else 2 * LIMITS[dtype]  # queries, keys and weights are each rounded

    def check(self, got, request, start):
        assert_right(got.flatten(0, 1), self.want(request, start, len(got)).flatten(0, 1), self.limit)

    def chunks(self, *chunks):
        """Each is (request, start, tokens). Returns their attention."""
        device = self.q.device
        rows = torch.tensor([request for request, _, count in chunks for _ in range(count)], device=device)
        positions = torch.tensor([start + n for _, start, count in chunks for n in range(count)], device=device)
        new = [each[rows, positions] for each in (self.q, self.k, self.v)]
        places = (self.pages, self.table, rows, positions)
        angles = [table[positions] for table in self.tables]
        poison(device)
        q, _ = tm.ops.store_pages(*new, *places, *angles, page_scales=self.scales, **self.norms)
        return tm.ops.attend_pages(q, *places, **self.scores).split([count for *_, count in chunks])

    def step(self, starts, tokens, **options):
        device = self.q.device
        positions = torch.tensor(starts, device=device)
        own = (positions[:, None] + torch.arange(tokens, device=device)).clamp(0, self.q.shape[1] - 1)
        new = [each[torch.arange(len(starts), device=device)[:, None], own] for each in (self.q, self.k, self.v)]
        options |= self.scores | self.norms | {"causal": self.shape.causal}
        poison(device)
        return tm.ops.paged_attention(
            *new, self.pages, self.table, positions, *(t[own] for t in self.tables), **options
        )

    def check_steps(self, starts, tokens, **options):
        for request, got in enumerate(self.step(starts, tokens, **options)):
            self.check(got, request, starts[request])


def filled(shape, starts, more, dtype, device, **options):
    paged = Paged(shape, len(starts), max(starts) + more, dtype, device, **options)
    paged.chunks(*((request, 0, start) for request, start in enumerate(starts)))
    return paged


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("tokens", [1, 3, 32])
def test_steps_at_unequal_lengths(device, name, tokens):
    starts, dtype = [0, 1, 39, 64, 211], torch.float16 if tokens == 3 else torch.bfloat16
    paged = filled(SHAPES[name], starts, 2 * tokens, dtype, device, page_tokens=48 if tokens == 3 else 32)
    paged.check_steps(starts, tokens)
    paged.check_steps([start + tokens for start in starts], tokens, settled=True)


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "drafter"])
@pytest.mark.parametrize("fp8", [False, True])
def test_chunks_of_several_requests(device, dtype, name, fp8):
    paged = Paged(SHAPES[name], 4, 340, dtype, device, page_tokens=16, fp8=fp8)
    for chunks in ([(2, 0, 131), (0, 0, 1), (3, 0, 17), (1, 0, 2)], [(3, 17, 200), (0, 1, 1), (2, 131, 64)]):
        for got, (request, start, _) in zip(paged.chunks(*chunks), chunks, strict=True):
            paged.check(got, request, start)
    paged.check_steps([2, 2, 195, 217], 2)


@pytest.mark.parametrize(
    "shape", [Heads(sinks=True), Heads(window=700), Heads(128, 128, 16, 16)], ids=["sinks", "window", "unsplit"]
)
@pytest.mark.parametrize("tokens", [1, 5])
def test_long_requests(device, shape, tokens):
    starts = [0, 100, 4300 if device == "cuda" else 900]
    filled(shape, starts, tokens, torch.bfloat16, device).check_steps(starts, tokens)


@pytest.mark.parametrize("shape", [Heads(sinks=True), Heads(7, 1, 48, 0), Heads(16, 2, 128, 128, window=300)], ids=str)
@pytest.mark.parametrize("length", [300, 2100])
@pytest.mark.parametrize("start", [1, -1])
def test_one_token_of_one_request(device, shape, length, start):
    """From one old key, which leaves most blocks nothing, and from the last position."""
    starts = [start % length]
    filled(shape, starts, length - starts[0], torch.bfloat16, device).check_steps(starts, 1)


@pytest.mark.parametrize("width", [48, 128])
def test_a_token_is_stored_alike_in_a_call_of_any_length(kernels_on, width):
    """The fewer the tokens, the more blocks share a token's heads."""
    paged = Paged(Heads(20, 4, width, 32), 1, 1100, torch.bfloat16, kernels_on)
    positions = torch.arange(1100, device=kernels_on)

    def stored(*ends):
        pages = paged.pages.clone()
        parts = []
        for own in positions.tensor_split(ends):
            new = (each[0, own] for each in (paged.q, paged.k, paged.v))
            places = (pages, paged.table, 0 * own, own, *(table[own] for table in paged.tables))
            poison(kernels_on)
            parts.append(tm.ops.store_pages(*new, *places, **paged.norms))
        return *map(torch.cat, zip(*parts, strict=True)), pages.view(torch.uint8)

    whole = stored()
    assert_right(whole[0].flatten(1), paged.prepared(paged.q[0], "q_norm").flatten(1))
    assert all(map(torch.equal, stored(0, 1, 100, 500), whole))


def test_requests_share_the_pages_that_one_pass_writes(device):
    paged = Paged(Heads(), 2, 100, torch.bfloat16, device)
    for each in (paged.q, paged.k, paged.v):
        each[1, :64] = each[0, :64]
    paged.table[1, :2] = paged.table[0, :2]
    paged.check(paged.chunks((0, 0, 70), (1, 64, 9))[1], 1, 64)
    paged.check_steps([70, 73], 1)


def test_pages_behind_a_window_are_not_read(device):
    paged = filled(Heads(window=40), [200], 40, torch.bfloat16, device)
    paged.table[0, :5] = -1
    paged.check_steps([200], 3)
    paged.check(paged.chunks((0, 203, 30))[0], 0, 203)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 9])
def test_padding_gets_zeros_and_a_missing_page_nan(device, dtype, tokens):
    paged = filled(Heads(), [70] * 6, 26, dtype, device)
    before = paged.pages.clone()
    paged.table[2, 0], paged.table[3, 2] = 10**6, -1
    got = paged.step([70, -5, 70, 70, 96, 1 << 50], tokens)
    paged.check(got[0], 0, 70)
    assert not got[1].any() and got[2:].isnan().all()
    untouched = paged.table[[1, 4, 5]].flatten()
    torch.testing.assert_close(paged.pages[untouched], before[untouched], rtol=0, atol=0, equal_nan=True)
    rows, positions = torch.tensor([[0, 1, 1, 2, 7, 4], [5, -1, -9, 5, 5, 96]], device=device)
    got = tm.ops.attend_pages(paged.q[0, :6], paged.pages, paged.table, rows, positions)
    assert got[0].isfinite().all() and not got[1:3].any() and got[3:].isnan().all()


@pytest.mark.parametrize("size", [1e-3, 1.0, 3e3])
def test_fp8_pages_hold_each_head_at_its_own_scale(device, dtype, size):
    paged = Paged(Heads(norm=None, rotated=0), 1, 32, dtype, device, fp8=True)
    paged.k[:, ::2] *= size
    paged.chunks((0, 0, 31))
    paged.step([31], 1)
    want = torch.stack((paged.k[0], paged.v[0])).permute(2, 0, 1, 3).float()
    scales = (want.abs().amax(-1) / 448).log2().ceil().exp2()
    assert torch.equal(paged.scales[0], scales)
    assert torch.equal(paged.pages[0].float(), (want / scales[..., None]).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("fp8", [False, True])
def test_the_module_compiles(device, fp8):
    paged = Paged(Heads(norm=None, window=20), 1, 40, torch.bfloat16, device, fp8=fp8)
    module = tm.nn.PagedAttention(2, 32, 8, 2, 64, rotated=64, window=20, fp8=fp8).to(device, torch.bfloat16)
    tm.warm_up(module, torch.bfloat16, progress=False)
    heads, positions = [each[0].flatten(1) for each in (paged.q, paged.k, paged.v)], torch.arange(40, device=device)

    def run():
        angles = [table[:39] for table in paged.tables]
        prompt = module.prefill(
            *(each[:39] for each in heads), paged.table, 0 * positions[:39], positions[:39], *angles
        )
        last = [each[None, 39:] for each in (*heads, *paged.tables)]
        return torch.cat((prompt, module(*last[:3], paged.table, positions[39:], *last[3:])[0]))

    paged.check(torch.compile(run, fullgraph=True, backend="aot_eager")().view(40, 8, 64), 0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": torch.zeros(2, 1, 2, 24, 16)}, "pages: must be one or more, of a multiple of 16 tokens"),
        ({"page_scales": torch.zeros(2, 1, 2, 16)}, "page_scales: must be given for FP8 pages and only for those"),
        ({"page_table": torch.zeros(1, 2).long()}, "page_table: dtype must be torch.int32"),
        ({"window": 0}, "window: must be None or at least 1, got 0"),
    ],
)
def test_refusal(change, message):
    q = torch.zeros(1, 1, 1, 16)
    arguments = {"pages": torch.zeros(2, 1, 2, 16, 16), "page_table": torch.zeros(1, 2).int()} | change
    with pytest.raises(ValueError, match=message):
        tm.ops.paged_attention(q, q, q, positions=torch.zeros(1).long(), **arguments)
