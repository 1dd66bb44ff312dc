"""A layer's kernels run beside each other, and must give the bits that they give one after another."""

import pytest
import torch
from reference import Layer, Scheme, poison
from stand_in import CARDS, standing_in
from test_launches import blank_weight, inputs

import torch_marlin as tm
from torch_marlin._cuda.fused_moe import ExpertsPlan
from torch_marlin._cuda.tuning import rules
from torch_marlin._cuda.tuning.tiles import WHOLE
from torch_marlin._runtime import driver


def narrow_layer(hidden):
    return tm.nn.Experts(blank_weight(384, 512, hidden, gated=True), blank_weight(384, hidden, 256))


@pytest.mark.parametrize("card", CARDS)
def test_the_second_product_awaits_what_the_first_reports(card):
    with standing_in(card) as stand_in:
        narrow_layer(7168)(*inputs(1024, 7168))
    sort, up, down, total = (launch.params for launch in stand_in.launches)
    bands = sort["band_reports"] if CARDS[card].major >= 9 else 0
    assert up["overlap.reports"] == down["overlap.awaited"] == bands
    assert down["overlap.awaited_per_tile"] == 512 // 32  # a warp has 32 rows
    assert down["overlap.reports"] == total["reports"] == (sort["section_reports"] if card == "H100" else 0)
    assert down["sections"] == (14 if card == "H100" else 1)


@pytest.mark.parametrize("hidden", [2048, 2944, 3328, 5120, 7168, 16384])
def test_the_product_and_the_sum_agree_on_the_sections(hidden):
    layer, counts = narrow_layer(hidden), set()
    with standing_in("H100") as stand_in:
        for tokens in range(100, 4200, 100):
            layer(*inputs(tokens, hidden))
            *_, product, total = stand_in.take()
            down, sums, count = product.params, total.params, product.params["sections"]
            counts.add(count)
            assert down["output.width"] == 8 * sums["section_chunks"] and down["section_rows"] == 8 * tokens
            assert (count - 1) * sums["section_pieces"] < total.grid[1] <= count * sums["section_pieces"]
            if count > 1:
                assert down["row_blocks"] * product.spec.tile.slabs * 128 == down["output.width"]
                assert sums["section_pieces"] * total.block[0] == sums["section_chunks"]
                assert sums["reports_per_tile"] == down["output.width"] // 32
                assert 100 < product.grid[0] < 132 and count <= rules.MAX_SECTIONS
    assert len(counts) > 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "scheme", "options"),
    [
        (4096, Scheme(), {}),
        (2912, Scheme(), {}),  # the last section is not full, and a row is not whole lines
        (4096, Scheme("int4", 128), {"activation_format": "fp8"}),
        (4096, Scheme("mxfp4"), {"activation_format": "fp8_token"}),
    ],
    ids=str,
)
def test_same_bits_as_in_turn(hidden, scheme, options, monkeypatch):
    layer = Layer("cuda", 96, hidden, 128, scheme, bias=torch.bfloat16, **options)
    calls = []
    for tokens, top_k, skew in ((40, 4, 0.0), (300, 12, 0.0), (700, 8, 2.0), (1500, 8, 0.3), (1500, 8, 0.0)):
        x, ids, weights = layer.inputs(tokens, top_k, skew=skew)
        ids[::7, 1] = -1
        calls.append((x, ids, weights))
    calls.append((x, torch.full_like(ids, -1), weights))

    def run_all():
        return [layer.module(*call, residual=call[0]) for call in calls]

    with monkeypatch.context() as patch:
        patch.setattr(rules, "pick_sections", lambda *args: WHOLE)
        patch.setattr(ExpertsPlan, "_band_reports", lambda *args: None)
        want = run_all()
    driver.forget()
    poison("cuda")
    assert all(map(torch.equal, run_all(), want))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # each call finds the one before's scratch
        got = run_all()
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, got, want))
