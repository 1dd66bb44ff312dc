import pytest
import torch
from reference import poison

import torch_marlin as tm


def route(logits, top_k, **options):
    ids, weights = tm.ops.topk_route(logits, top_k, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    return ids.long(), weights


@pytest.mark.parametrize(("experts", "top_k"), [(4, 4), (60, 4), (128, 8), (1000, 40), (4096, 2)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_rule(device, experts, top_k, renormalize):
    logits = torch.randn(37, experts, device=device)
    ids, weights = route(logits, top_k, renormalize=renormalize)
    best, want_ids = logits.topk(top_k)
    assert torch.equal(ids, want_ids)
    torch.testing.assert_close(weights, best.softmax(-1) if renormalize else logits.softmax(-1).gather(1, ids))


@pytest.mark.parametrize(("experts", "groups", "kept"), [(256, 8, 4), (384, 1, 1), (80, 40, 5)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_sigmoid_rule(device, experts, groups, kept, renormalize):
    logits, bias = torch.randn(37, experts, device=device), torch.randn(experts, device=device) - 2
    options = {"correction_bias": bias, "groups": groups, "kept_groups": kept, "scale": 2.5, "renormalize": renormalize}
    ids, weights = route(logits, 8, scoring="sigmoid", **options)
    choice = (logits.sigmoid() + bias).view(37, groups, -1)
    worst = choice.topk(2).values.sum(-1).topk(groups - kept, largest=False).indices
    choice[torch.arange(37)[:, None], worst] = -torch.inf
    assert torch.equal(ids, choice.flatten(1).topk(8).indices)
    want = logits.sigmoid().gather(1, ids)
    torch.testing.assert_close(weights, 2.5 * want / (want.sum(-1, keepdim=True) if renormalize else 1))


def test_ties_go_to_the_lower_id(device, dtype):
    logits = torch.tensor([[-0.0, 1, 0, 1] * 20], device=device, dtype=dtype)
    assert route(logits, 42)[0].tolist() == [[*range(1, 80, 2), 0, 2]]


@pytest.mark.parametrize("experts", [13, 60])
def test_equal_logits_tie_after_a_sigmoid(device, experts):
    for logits in torch.randn(300, 1, 1, device=device).expand(-1, -1, experts):
        assert route(logits.contiguous(), 2, scoring="sigmoid")[0].tolist() == [[0, 1]]


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 8, "kept_groups": 2}], ids=str)
def test_poisoned_rows(device, options):
    logits = torch.randn(64, 8, device=device).T
    clean = route(logits, 6, **options)
    logits[5], logits[6], logits[7, ::3] = torch.nan, -torch.inf, torch.inf
    ids, weights = route(logits, 6, **options)
    assert torch.equal(ids[:5], clean[0][:5]) and torch.equal(weights[:5], clean[1][:5])
    assert all(len(set(row)) == 6 and set(row) <= set(range(64)) for row in ids.tolist())


@pytest.mark.parametrize(
    ("tokens", "experts", "block"), [(0, 4, 8), (3, 0, 8), (1, 384, 16), (50, 8, 1), (900, 1500, 64)]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_align_block_size(device, tokens, experts, block, mapped):
    ids = torch.randint(-1, experts + 2, (tokens, 3), device=device)
    expert_map = torch.randint(-1, experts + 1, (experts + 1,), device=device) if mapped else None
    local = dict(enumerate(expert_map.tolist() if mapped else range(experts)))
    owners = [local.get(global_id) for global_id in ids.flatten().tolist()]
    want_routes, want_experts = [], []
    for expert in sorted(set(owners) & set(range(experts))):
        routes = [route for route, owner in enumerate(owners) if owner == expert]
        routes += [ids.numel()] * (-len(routes) % block)
        want_routes += routes
        want_experts += [expert] * (len(routes) // block)

    poison(device)
    routes, blocks, count = (table.tolist() for table in tm.ops.moe_align_block_size(ids, block, experts, expert_map))
    assert count == [len(want_routes)]
    assert routes == want_routes + [ids.numel()] * (len(routes) - len(want_routes))
    assert blocks == want_experts + [-1] * (len(blocks) - len(want_experts))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(17_000, 3), (164_000, 128)])
def test_align_with_several_pieces_for_each_block(tokens, experts):
    ids = torch.randint(-1, experts, (tokens, 8))
    got, want = (tm.ops.moe_align_block_size(each, 16, experts) for each in (ids.cuda(), ids))
    torch.testing.assert_close(got, want, check_device=False)
