import pytest
import torch
from reference import poison
from vectors import case_names, load_case

import torch_marlin as tm

NAN, INF = torch.nan, torch.inf


def each_case(file):
    return pytest.mark.parametrize("case", case_names(file))


def assert_matches(got, want):
    for one, other in zip(got, want, strict=True):
        tolerance = 1e-5 if one.is_floating_point() else 0
        torch.testing.assert_close(one.cpu(), other.cpu().to(one.dtype), atol=tolerance, rtol=tolerance, equal_nan=True)


def draws(device, requests, slots, uniform=0.5, temperatures=None, greedy=False):
    with torch.device(device):
        temperatures = torch.tensor(temperatures or [1.0] * requests)
        return torch.full((requests, slots), uniform), temperatures, torch.full((requests,), greedy)


@each_case("selector_walk")
def test_selector_walk_vectors(device, case):
    vector = load_case("selector_walk", case, device)
    want = vector.pop("tokens"), vector.pop("q")
    assert_matches(tm.ops.selector_walk(**vector), want)


@each_case("topk_lse")
def test_topk_lse_vectors(device, case):
    vector = load_case("topk_lse", case, device)
    want = [vector.pop(name) for name in ("values", "ids", "lse")]
    assert_matches(tm.ops.topk_lse(**vector), want)


@each_case("markov_walk")
def test_markov_walk_vectors(device, case):
    vector = load_case("markov_walk", case, device)
    want = vector.pop("tokens")
    sampling = dict(
        zip(("uniforms", "temperatures", "greedy_mask"), draws(device, *want.shape, greedy=True), strict=True)
    )
    tokens, q = tm.ops.markov_walk(**vector, **sampling)
    assert_matches((tokens, q), (want, torch.nn.functional.one_hot(want, q.shape[2])))


@each_case("schedule_verify_lens")
def test_schedule_verify_lens_vectors(device, case):
    vector = load_case("schedule_verify_lens", case, device)
    assert_matches(
        [tm.ops.schedule_verify_lens(vector["confidence"], budget) for budget in vector["budgets"]],
        vector["verify_lens"],
    )


@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in ("verify_greedy", "verify_sampling") for case in case_names(op)]
)
def test_verify_vectors(device, op, case):
    vector = load_case(op, case, device)
    accepted, bonus = vector.pop("num_accepted"), vector.pop("bonus")
    rows = zip(vector["draft_tokens"].tolist(), accepted.tolist(), bonus.tolist(), strict=True)
    tokens = torch.tensor([[*drafts[:count], last] + [-1] * (len(drafts) - count) for drafts, count, last in rows])
    assert_matches(getattr(tm.ops, op)(**vector), (accepted, bonus, tokens))


def test_candidate_selector_vector(device):
    vector = load_case("candidate_selector", "fp32", device)
    selector = tm.nn.CandidateSelector(24, 60, 16, 8).to(device)
    state = {key: vector[key] for key in selector.state_dict()}
    state["successor_codebook.weight"] = state.pop("successor_codebook")
    selector.load_state_dict(state)
    inputs = [vector[key] for key in ("hidden", "anchor_ids", "unary", "candidate_ids")]
    assert_matches([selector.scores(*inputs)], [vector["scores"]])

    selector.output_multiplier, selector.final_logit_softcapping = 2.0, 3.0
    change = 3 * torch.tanh(2 * vector["unary"] / 3) - vector["unary"]
    assert_matches([selector.scores(*inputs)], [vector["scores"] + change[:, :, None]])


def walk(device, op, rows, **sampling):
    """One slot of either walk over the given scores, a request for each row."""
    scores = torch.tensor(rows, device=device)[:, None]
    requests, _, k = scores.shape
    if op == "selector_walk":
        ids = torch.arange(k, device=device).expand_as(scores)
        tokens, q = tm.ops.selector_walk(
            ids, scores[:, :, None].expand(-1, -1, k, -1), *draws(device, requests, 1, **sampling)
        )
    else:
        table, anchors = torch.zeros(k, 4, device=device), torch.zeros(requests, dtype=torch.int64, device=device)
        tokens, q = tm.ops.markov_walk(scores, anchors, table, table, *draws(device, requests, 1, **sampling))
    return tokens[:, 0].tolist(), q[:, 0].tolist()


@pytest.mark.parametrize("op", ["selector_walk", "markov_walk"])
class TestDraws:
    @pytest.mark.parametrize("greedy", [False, True])
    def test_nothing_to_choose(self, device, op, greedy):
        rows = [[NAN] * 4, [1, NAN, 5, NAN], [-INF] * 4, [0, INF, INF, 1]]
        assert walk(device, op, rows, greedy=greedy) == ([0, 1, 0, 1], [[1, 0, 0, 0], [0, 1, 0, 0]] * 2)

    def test_temperature_edges(self, device, op):
        tokens, q = walk(
            device, op, [[-INF, 5, 5, -INF]] * 7, uniform=0.9, temperatures=[0, 1, -1, NAN, INF, 1e-40, 1e-30]
        )
        assert tokens == [1, 2, 1, 1, 1, 1, 2]
        assert q == [[0, 0.5, 0.5, 0] if token == 2 else [0, 1, 0, 0] for token in tokens]

    @pytest.mark.parametrize(("uniform", "want"), [(0.0, 1), (-1.0, 1), (NAN, 1), (0.5, 2), (1.0, 2), (INF, 2)])
    def test_noise_at_an_end_point(self, device, op, uniform, want):
        assert walk(device, op, [[-INF, 0, 0, -INF]], uniform=uniform)[0] == [want]


def test_padded_vocabulary_and_stale_anchors(device):
    with torch.device(device):
        logits, (w1, w2) = torch.randn(3, 2, 1024), torch.randn(2, 1024, 32, dtype=torch.bfloat16) / 4
        logits[..., 1010], logits[..., 1011], w2[1012] = 99, NAN, NAN
        stale, clamped = torch.tensor([-1, 5000, 1010]), torch.tensor([0, 1023, 1010])
    tokens, q = tm.ops.markov_walk(logits, stale, w1, w2, *draws(device, 3, 2), valid_vocab=1000)
    assert_matches((tokens, q), tm.ops.markov_walk(logits, clamped, w1, w2, *draws(device, 3, 2), valid_vocab=1000))
    assert tokens.max() < 1000 and not q[..., 1000:].any()
    assert_matches([q[:, 0, :1000]], [(logits[:, 0] + w1[clamped].float() @ w2.float().T)[:, :1000].softmax(-1)])
    assert tm.ops.topk_lse(logits, 64, 1000)[1].max() < 1000
    assert tm.ops.verify_greedy(tokens[:, :1], logits, valid_vocab=1000)[2].max() < 1000


def test_selector_is_decided_by_its_last_candidate_and_rank(device):
    selector = tm.nn.CandidateSelector(1, 40, 256, 16).to(device).requires_grad_(False)
    for parameter in selector.parameters():
        parameter.zero_()
    selector.predecessor_codebook[:, -1] = selector.hidden_projection.weight[-1] = selector.successor_codebook[
        15, -1
    ] = 9
    logits, anchors = -torch.arange(40.0, device=device).expand(1, 2, -1), torch.tensor([5000], device=device)
    assert selector(torch.ones(1, 2, 1, device=device), logits, anchors, *draws(device, 1, 2, greedy=True))[
        0
    ].tolist() == [[15, 15]]


def test_top_k_of_rows_without_numbers(device):
    logits = torch.full((3, 9000), -INF, device=device)
    logits[1, [8000, 5]], logits[2, [7000, 8000]] = torch.tensor([NAN, INF], device=device), INF
    _, ids, lse = tm.ops.topk_lse(logits, 4)
    assert ids.tolist() == [[0, 1, 2, 3], [8000, 5, 0, 1], [7000, 8000, 0, 1]]
    assert_matches([lse], [torch.tensor([-INF, NAN, INF])])


def test_verify_sampling_with_bad_values(device):
    with torch.device(device):
        target = torch.tensor([[0.5, NAN, 0.5], [0, 0, 0], [0, 2.0, 1]])[:, None].expand(-1, 2, -1)
        drafts, uniforms = torch.tensor([[1], [-1], [2**40]]), torch.full((3, 1), 0.9)
    assert tm.ops.verify_sampling(drafts, target, uniforms, uniforms[:, 0])[2].tolist() == [[2, -1], [0, -1], [2, -1]]


@pytest.mark.parametrize("law", ["dense", "sparse", "point"])
def test_verify_sampling_is_lossless(device, law):
    count = 40_000
    with torch.device(device):
        p, q = torch.tensor([0.1, 0.2, 0.0, 0.7]), torch.tensor([0.5, 0.0, 0.3, 0.2])
        drafts = torch.zeros(count, 1, dtype=torch.int64) if law == "point" else q.multinomial(count, True)[:, None]
        ids = torch.tensor([3, 0, 2])
        laws = {
            "dense": (q.expand(count, 1, -1),),
            "sparse": (q[ids].expand(count, 1, -1), ids.expand(count, 1, -1)),
            "point": (),
        }
        tokens = tm.ops.verify_sampling(
            drafts, p.expand(count, 2, -1), torch.rand(count, 1), torch.rand(count), *laws[law]
        )[2]
    for column in (tokens[:, 0], tokens[tokens[:, 1] >= 0, 1]):
        assert ((column.bincount(minlength=4) / len(column) - p).abs() <= 5 * (p * (1 - p) / len(column)).sqrt()).all()


def against_the_cpu(op, *args):
    poison("cuda")
    return op(*(arg.cuda() if torch.is_tensor(arg) else arg for arg in args)), op(*args)


@pytest.mark.gpu
@pytest.mark.parametrize(("requests", "columns"), [(1, 151936), (35, 9001), (1, 1_100_000)])
def test_wide_rows_match_the_cpu(requests, columns):
    logits, valid = (4 * torch.randn(columns, requests, 4)).bfloat16().permute(1, 2, 0), columns - 7
    for k in (1, 16, 64):
        assert_matches(*against_the_cpu(tm.ops.topk_lse, logits, k, valid))
    assert_matches(*against_the_cpu(tm.ops.topk_lse, torch.arange(float(columns)), 64))
    drafts, lens = logits[:, :3, :valid].argmax(-1), torch.randint(6, (requests,), dtype=torch.int32)
    drafts[1::2, 1] = 0
    assert_matches(*against_the_cpu(tm.ops.verify_greedy, drafts, logits, lens, valid))

    w1, w2 = torch.randn(2, columns, 160 if columns < 10**6 else 32).bfloat16() / 4
    sampling = torch.rand(requests, 4), torch.rand(requests) / 2 + 0.3, torch.arange(requests) % 3 == 1
    got, want = against_the_cpu(tm.ops.markov_walk, logits, torch.arange(requests), w1, w2, *sampling, valid)
    assert_matches(got, want)
    inputs = want[0][:, :3], (2 * logits.float()).softmax(-1), torch.rand(requests, 3), torch.rand(requests)
    for law in ((None, None), (want[1][:, :3], None), want[1][:, :3].topk(16)):
        assert_matches(*against_the_cpu(tm.ops.verify_sampling, *inputs, *law, lens))


@pytest.mark.gpu
@pytest.mark.parametrize(("slots", "k"), [(1, 1), (15, 32), (9, 12), (7, 33), (20, 64), (400, 3)])
def test_every_lattice_matches_the_cpu(slots, k):
    sampling = torch.rand(5, slots), torch.rand(5) + 0.5, torch.arange(5) % 3 == 1
    assert_matches(
        *against_the_cpu(
            tm.ops.selector_walk, torch.randint(999, (5, slots, k)), torch.randn(5, slots, k, k), *sampling
        )
    )
    got, want = against_the_cpu(tm.ops.schedule_verify_lens, torch.rand(70, slots).pow(0.2), 10 * slots)
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("slots", [1, 4, 32, 70])
@pytest.mark.parametrize(("masked", "strided"), [(False, False), (True, False), (True, True)])
def test_commit_tokens(kernels_on, dtype, slots, masked, strided):
    counts = [slots, 0, 1, slots // 2, slots - 1, min(slots, 32), min(slots, 33), slots]
    tokens = torch.randint(50, (8, slots))
    for row, count in enumerate(counts):
        tokens[row, count : count + 1] = (-1, 50, 2**32 + 3, -(2**40))[row % 4]  # valid ones follow, but too late
    scores = torch.randn(50, slots, 8, dtype=dtype).permute(2, 1, 0)
    scores = scores if strided else scores.contiguous()
    scores[0, 0] = NAN
    active = torch.arange(8) < 7 if masked else None
    before = torch.randint(-(2**40), 2**40, (9, 41))
    state = before.to(kernels_on, copy=True)
    report = torch.full((8, slots, 5), 7.0, dtype=torch.float64, device=kernels_on)
    inputs = (None if each is None else each.to(kernels_on) for each in (tokens, scores, active))
    tm.ops.commit_tokens(state[:8, 0], state[:8, 1:].T, report[..., 1::2], *inputs)

    want = torch.full_like(report, 7.0, device="cpu")
    want[..., 1::2] = torch.tensor([-1.0, 0.0])
    for row, count in enumerate(counts[: 7 if masked else 8]):
        for slot, token in enumerate(tokens[row, :count].tolist()):
            want[row, slot, 1::2] = torch.tensor([token, scores[row, slot, token].item()])
            before[row, 0] = token
            before[row, 1:] += 1
    assert torch.equal(state.cpu(), before)
    torch.testing.assert_close(report.cpu(), want, atol=0, rtol=0, equal_nan=True)


def test_running_requests(device):
    running = tm.nn.RunningRequests(3, device)
    running.positions[:] = torch.tensor([5, 9, 2])
    logits = torch.eye(4, device=device)[torch.tensor([[1, 2, 3], [3, 0, 0]])] * 2
    _, _, tokens = tm.ops.verify_greedy(torch.tensor([[1, 2], [1, 0]], device=device), logits)
    assert running(tokens, logits).tolist() == [[[1, 2], [2, 2], [3, 2]], [[3, 2], [-1, 0], [-1, 0]]]
    assert running.anchors.tolist() == [3, 3, 0] and running.positions.tolist() == [8, 10, 2]
    with pytest.raises(ValueError, match=r"at most 3 requests, got shape \[4, 3\]"):
        running(tokens.repeat(2, 1), logits.repeat(2, 1, 1))
    report = torch.zeros(2, 3, 2, dtype=torch.float64, device=device)
    with pytest.raises(ValueError, match="positions: is written, so it must not be expanded"):
        tm.ops.commit_tokens(running.anchors[:2], running.positions[:2].expand(2, 2), report, tokens, logits)


def test_commit_tokens_refuses_overlap(device):
    state = torch.arange(12, device=device).view(4, 3)
    report = torch.zeros(3, 1, 2, dtype=torch.float64, device=device)
    scores = torch.ones(3, 1, 9, device=device)
    tokens = state[0, :, None]
    apart = "is written, so it must not overlap"
    for message, arguments in {
        f"anchors: {apart} positions, got views that start at bytes 48 and 24 of": (state[2], state[1:], report),
        f"anchors: {apart} tokens": (state[:3, 2], state[3:], report),
        f"positions: {apart} report": (state[3], state[1:2], state[1:3].view(torch.float64).view(3, 1, 2)),
        r"positions: is written, so no two .* got shape \[2, 3\] with strides \[1, 1\]": (
            state[3],
            state.flatten()[3:7].unfold(0, 3, 1),
            report,
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            tm.ops.commit_tokens(*arguments, tokens, scores)
    assert state.flatten().tolist() == list(range(12))
    tm.ops.commit_tokens(state[1], state[2:], report, tokens, scores)
    assert state.tolist() == [[0, 1, 2], [0, 1, 2], [7, 8, 9], [10, 11, 12]]


def test_capture_hidden(device, dtype):
    capture = tm.nn.AuxHiddenCapture([-1, 3], 1100, 9, dtype, device)
    hidden, residual = torch.randn(2, 1100, 5, device=device, dtype=dtype).mT
    for layer in (-1, 0, 3):
        capture(layer, hidden, residual if layer == 3 else None)
    assert torch.equal(capture.read(5), torch.cat((hidden, hidden + residual), 1)) and not capture.buffer[5:].any()
    with pytest.raises(ValueError, match="the buffer holds 9 tokens, got 10"):
        capture(3, hidden.repeat(2, 1))
    with pytest.raises(ValueError, match="layer_ids: must rise"):
        tm.nn.AuxHiddenCapture([3, 3], 8, 9)


def test_capture_hidden_from_its_own_buffer(device):
    buffer = torch.randn(3000, 64, device=device)
    hidden, residual = buffer[1:, 8:40], buffer[:-1, 20:52]
    want = hidden + residual
    tm.ops.capture_hidden(buffer, 0, hidden, residual)
    assert torch.equal(buffer[:-1, :32], want)
    want = hidden.clone()
    tm.ops.capture_hidden(buffer, 1, hidden)
    assert torch.equal(buffer[:-1, 32:], want)
    with pytest.raises(ValueError, match="buffer: is written, so no two of its elements may share memory"):
        tm.ops.capture_hidden(buffer[:1].expand(3000, -1), 0, want)


@pytest.mark.parametrize(("vocab", "columns", "longest"), [(2, 70, 16), (40, 2500, 2), (1, 9, 4), (1000, 30, 16)])
def test_lookup_drafts(kernels_on, vocab, columns, longest):
    text = torch.randint(vocab, (6, columns + 3))[:, 3:]
    positions = torch.tensor([-(2**40), 0, 1, columns // 2, columns - 1, 2**40])
    tokens, lengths = tm.ops.lookup_drafts(text.to(kernels_on), positions.to(kernels_on), 300, longest)
    for row, position in enumerate(positions.clamp(0, columns - 1).tolist()):
        own = text[row, : position + 1].tolist()
        sizes = [(size, end) for end in range(position) for size in range(1, min(end + 1, longest) + 1)]
        matches = [(size, end) for size, end in sizes if own[end + 1 - size : end + 1] == own[-size:]]
        length, end = max(matches, default=(0, position - 1))
        assert lengths[row] == length and tokens[row].tolist() == (own[end + 1 :] * 300)[:300]
