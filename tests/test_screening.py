"""`screened_linear` gives the whole product's best results, bit for bit, and computes few other rows."""

import copy
import io

import pytest
import torch
from reference import poison
from stand_in import standing_in
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import torch_marlin as tm
from torch_marlin._cuda.tuning import rules
from torch_marlin._runtime import driver


@pytest.fixture(autouse=True)
def estimates_in_one_order(monkeypatch):
    """The tests repeat the sketch's product with `fused_linear`, which must then take the same tile."""
    monkeypatch.setattr(rules, "pick_small", lambda *sizes: None)
    monkeypatch.setattr(rules, "pick_dense_few", lambda tokens, *sizes: int(tokens > 4))
    driver.forget()
    yield
    driver.forget()


def head(rows, columns, dtype=torch.bfloat16, device="cpu"):
    return (torch.randn(rows, columns) / columns**0.5).to(device, dtype)


def as_a_model_does(logits, cap=None):
    return (logits if cap is None else (logits / cap).tanh() * cap) / 6


def assert_keeps_the_best(x, weight, sketch, top_k, valid_rows=None, cap=None, **norm):
    """Returns the share of the results that differ from the sketch's."""
    poison(x.device)
    got = tm.ops.screened_linear(x, weight, sketch, top_k, valid_rows=valid_rows, cap=cap, **norm)
    want = tm.ops.fused_linear(x, weight, **norm)
    final, wanted = (as_a_model_does(each, cap)[..., :valid_rows] for each in (got, want))
    kth = wanted.topk(top_k).values[..., -1:]
    best = wanted >= kth
    assert torch.equal(final >= kth, best)
    assert torch.equal(got[..., :valid_rows][best], want[..., :valid_rows][best])
    estimates = tm.ops.fused_linear(x, sketch.weight, **norm)[..., : len(weight)]
    assert ((got == want) | (got == estimates)).all()
    return (got != estimates).float().mean()


@pytest.mark.parametrize(
    ("dtype", "normed", "format"),
    [(torch.bfloat16, True, "int8"), (torch.bfloat16, False, "int6"), (torch.float16, True, "int8")],
    ids=str,
)
def test_the_best_are_exact(kernels_on, dtype, normed, format):
    weight = head(1043, 256, dtype, kernels_on)
    norm = {"norm_weight": torch.randn(256).to(weight)} if normed else {}
    sketch = tm.sketch(weight, format)
    for tokens, top_k, valid_rows in ((1, 1, None), (3, 64, 1000), (8, 5, 70), (9, 1, None)):
        x = torch.randn(tokens, 264).to(weight)[:, 8:]
        assert_keeps_the_best(x, weight, sketch, top_k, valid_rows, **norm)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("format", ["int8", "int6"])
@pytest.mark.parametrize("columns", [16, 80, 2048])
def test_many_tokens_with_outliers(device, dtype, format, columns):
    if device == "cuda" and dtype == torch.float32:
        dtype = torch.float16
    weight = head(9001, columns, dtype, device) * torch.rand(9001, 1).to(device, dtype)
    sketch = tm.sketch(weight, format)
    for turn in range(24):
        x = torch.randn(1 + turn % 8, columns) * torch.randn(columns).mul(turn % 3).exp()
        assert_keeps_the_best(x.to(weight), weight, sketch, (1, 20, 64)[turn // 8])


def test_few_rows_are_computed(kernels_on):
    weight = head(4096, 128, device=kernels_on)
    assert 0 < assert_keeps_the_best(torch.randn(1, 128).to(weight), weight, tm.sketch(weight), 8) < 0.01


@pytest.mark.parametrize("format", ["int8", "int6"])
def test_a_token_along_the_rounding_error(kernels_on, format):
    """The bound is reached: row 7 has only weights that round to 0, and its estimate is the worst of all."""
    signs = torch.randn(256).sign()
    signs[::128] = 0
    step = 1 / {"int8": 128, "int6": 32}[format]
    weight = 0.4 * step * signs * torch.linspace(0.5, 1, 600)[:, None]
    weight[7] = 0.48 * step * signs
    weight[7, ::128] = 1
    weight, x = (each.to(kernels_on, torch.bfloat16) for each in (weight, signs[None]))
    sketch = tm.sketch(weight, format)
    assert tm.ops.fused_linear(x, sketch.weight)[0, 7] == 0
    assert tm.ops.screened_linear(x, weight, sketch).argmax() == 7
    assert_keeps_the_best(x, weight, sketch, 1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (30, 0), (300, 0), (10, -300)])
def test_a_cap_makes_more_rows_tie(kernels_on, scale, shift):
    weight = head(600, 128, device=kernels_on) * scale
    weight[:, 0] = shift
    x = torch.randn(2, 128).to(weight)
    x[:, 0] = 1
    assert_keeps_the_best(x, weight, tm.sketch(weight), 1, cap=30.0)


def test_rows_that_are_all_alike(kernels_on):
    weight = head(1, 128, device=kernels_on).repeat(600, 1)
    x = torch.randn(1, 2, 128).to(weight)
    assert torch.equal(tm.ops.screened_linear(x, weight, tm.sketch(weight)), tm.ops.fused_linear(x, weight))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0, 1e-30, 1e30])
def test_tokens_of_which_nothing_can_be_said(kernels_on, value):
    weight = head(300, 128, device=kernels_on)
    x = torch.randn(2, 128).to(weight)
    x[1] *= value
    got = tm.ops.screened_linear(x, weight, tm.sketch(weight))
    want = tm.ops.fused_linear(x, weight)
    assert torch.equal(got.argmax(1), want.argmax(1))
    torch.testing.assert_close(got.amax(1), want.amax(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_rows_of_which_nothing_can_be_said(kernels_on, value):
    weight = head(300, 128, device=kernels_on)
    weight[33, 5] = value
    x = torch.rand(1, 128).to(weight)
    assert tm.ops.screened_linear(x, weight, tm.sketch(weight, "int6")).argmax() == 33


@pytest.mark.parametrize("format", ["int8", "int6"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_errors_bound_the_packed_weights(format, dtype):
    weight = head(9001, 256, dtype) * torch.randn(9001, 1).mul(2).exp().to(dtype)
    sketch = tm.sketch(weight, format)
    distances = (sketch.weight.dequantize().double() - weight.double()).norm(dim=1)
    assert (distances <= sketch.errors).all()
    assert (sketch.errors < 1.1 * distances + 0.013 * weight.double().norm(dim=1) + 1e-9).all()


def test_the_launches():
    weight = head(4096, 256)
    module = tm.nn.ScreenedLinear(weight, norm_weight=torch.ones(256).bfloat16())
    screened = ["few_tokens", "bound_groups", "refine_best"]
    with standing_in("H100") as driver:
        for tokens, names in ((1, screened), (1, screened), (8, screened), (9, ["few_floats"]), (0, [])):
            module(torch.ones(tokens, 256).bfloat16())
            assert [each.spec.name for each in driver.take()] == names


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded(module, **options):
    module.load_state_dict({"weight": -module.state_dict()["weight"]}, **options)
    return module


def through_buffers(module):
    """As DistributedDataParallel and moving averages do."""
    for own, other in zip(module.buffers(), loaded(copy.deepcopy(module)).buffers(), strict=True):
        own.data.copy_(other)
    return module


def averaged(module):
    average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.75), use_buffers=True)
    average.update_parameters(module)
    average.update_parameters(loaded(module))
    return average.module


def hooked(module):
    module.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=-state.pop("old")))
    module.load_state_dict({"old": module.state_dict()["weight"]})
    return module


def beside_a_shallow_copy(module):
    copy.copy(module).half()
    return module


def through_state(module):
    state = module.state_dict()
    module.load_state_dict(state, assign=True)
    state["weight"].neg_()
    module.state_dict()["weight"].mul_(2)
    return module


def from_meta(module):
    empty = copy.deepcopy(module).to("meta").to_empty(device=module._weight.device)
    empty.load_state_dict(module.state_dict())
    return empty


def onto_meta(module):
    empty = copy.deepcopy(module).to("meta", torch.float32)
    empty.load_state_dict(module.state_dict(), assign=True)
    return empty


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("change", "factor"),
    [
        (copy.deepcopy, 1),
        (pickled, 1),
        (loaded, -1),
        (lambda module: loaded(module, assign=True), -1),
        (through_buffers, -1),
        (through_state, 1),
        (averaged, 0.5),
        (hooked, -1),
        (beside_a_shallow_copy, 1),
        (lambda module: module.type(torch.bfloat16), 1),
        (from_meta, 1),
        (onto_meta, 1),
    ],
)
def test_the_modules_sketch_follows_its_weight(device, change, factor, inference):
    weight = head(1000, 128, torch.float32)
    with torch.inference_mode(inference):
        module = change(tm.nn.ScreenedLinear(weight, 5).to(device, torch.bfloat16))
    weight = factor * weight.to(device, torch.bfloat16)
    x = torch.randn(3, 128).to(weight)
    assert list(module.state_dict()) == ["weight"] and torch.equal(module.state_dict()["weight"], weight)
    assert torch.equal(module(x), tm.ops.screened_linear(x, weight, tm.sketch(weight), 5))


def test_the_modules_weight_can_only_be_loaded():
    weight = head(1000, 128)
    module = tm.nn.ScreenedLinear(weight)
    assert module.weight is None
    for other in (weight, torch.nn.Parameter(weight)):
        with pytest.raises((AttributeError, KeyError), match="weight"):
            module.weight = other
    with pytest.raises(ValueError, match=r"weight: shape must be \[1000, 128\], got \[1, 128\]"):
        module.load_state_dict({"weight": weight[:1]})
    assert module.load_state_dict({"bias": weight}, strict=False) == (["weight"], ["bias"])
    assert torch.equal(module.state_dict()["weight"], weight)


def test_tools_that_bring_another_weight(device):
    module, other = (tm.nn.ScreenedLinear(head(1000, 128)).to(device) for _ in range(2))
    x = torch.randn(1, 128, device=device).bfloat16()
    want = module(x)
    assert torch.equal(torch.func.functional_call(module, dict(other.named_buffers()), (x,)), other(x))
    half = copy.deepcopy(other).half()
    assert torch.equal(torch.func.functional_call(module, dict(half.named_buffers()), (x.half(),)), half(x.half()))
    assert torch.equal(module(x), want)
    assert torch.equal(torch.export.export(module, (x,)).module()(x), want)
    compiled = torch.compile(module, fullgraph=True)
    assert torch.equal(compiled(x), want)
    assert not torch.equal(loaded(module, assign=True)(x), want) and torch.equal(compiled(x), module(x))
    addresses = [each.data_ptr() for each in module.buffers()]
    set_model_state_dict(module, get_model_state_dict(other))
    assert torch.equal(compiled(x), other(x)) and addresses == [each.data_ptr() for each in module.buffers()]


def test_the_module_checks_its_arguments_at_once():
    with pytest.raises(ValueError, match="valid_rows: must lie in 1..100, got 101"):
        tm.nn.ScreenedLinear(head(100, 32), valid_rows=101)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_k": 0}, r"top_k: must lie in 1..64, got 0"),
        ({"top_k": 65}, r"top_k: must lie in 1..64, got 65"),
        ({"top_k": 9, "valid_rows": 8}, r"top_k: must lie in 1..8, got 9"),
        ({"valid_rows": 101}, r"valid_rows: must lie in 1..100, got 101"),
        ({"cap": 0.0}, "cap: must be positive and finite, got 0.0"),
        ({"weight": torch.ones(90, 32)}, r"sketch: must be of the \[90, 32\] weight, got \[104, 32\]"),
        ({"weight": torch.ones(99, 32)}, r"errors: shape must be \[99\], got \[100\]"),
    ],
)
def test_refusals(arguments, message):
    weight = torch.ones(100, 32)
    with pytest.raises(ValueError, match=message):
        tm.ops.screened_linear(torch.ones(1, 32), **{"weight": weight, "sketch": tm.sketch(weight)} | arguments)


@pytest.mark.parametrize(
    ("weight", "format", "message"),
    [
        (torch.ones(8, 32), "int4", r"format: must be one of \['int8', 'int6'\], got 'int4'"),
        (torch.ones(2, 8, 32), "int8", r"weight: shape must be \[N, K\] and not empty, got \[2, 8, 32\]"),
        (torch.ones(8, 24), "int8", "weight: columns must be a positive multiple of 16, got 24"),
    ],
)
def test_what_has_no_sketch(weight, format, message):
    with pytest.raises(ValueError, match=message):
        tm.sketch(weight, format)
