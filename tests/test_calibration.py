"""Error-compensated rounding, the pass that feeds it, and `compare`."""

import copy
import math
import threading
import weakref

import pytest
import torch
from families import logits, tiny_family
from reference import error

import torch_marlin as tm
from torch_marlin._hf import calibration, conversions
from torch_marlin._weights import calibrated
from torch_marlin._weights.compensation import round_with_compensation
from torch_marlin._weights.weight import layout_for

TEXT, OTHER = torch.randint(3, 100, (2, 16, 64), generator=torch.Generator().manual_seed(0))
SCHEMES = [
    ("int4", 128, True),
    ("int4", 32, False),
    ("int4", -1, True),
    ("int8", 64, True),
    ("mxfp4", None, True),
    ("nvfp4", None, True),
    ("fp8", None, True),
]


def quantize(model, format="int4", group_size=32, **options):
    return tm.quantize_model(model, format, group_size, progress=False, **options)


def correlated(tokens, device="cpu"):
    """[2, tokens, 128], from one distribution in which some directions matter far more."""
    return (torch.randn(2, tokens, 128) * torch.logspace(0, -2, 128) @ torch.randn(128, 128)).to(device)


def uneven(family="qwen3_moe", **overrides):
    model = tiny_family(family, **overrides)
    table = model.get_input_embeddings().weight.data
    table.mul_(torch.logspace(0, 2, table.shape[1]))
    return model


def test_it_is_gptq_column_by_column(device):
    weight = torch.randn(2, 16, 128)
    x = correlated(512)
    moments = x.mT @ x / x.square().sum(1).mean()
    plain = round_with_compensation(weight.to(device), moments.to(device), layout_for(weight, "int4", 32, True, False))
    for values, own, scales, codes in zip(weight.double(), moments, plain.scales.cpu(), plain.codes.cpu(), strict=True):
        inverse = torch.linalg.inv(own.double() + torch.diag(0.01 + 1e-4 * own.diagonal()))
        want = torch.empty_like(codes)
        for column in own.diagonal().argsort(descending=True).tolist():
            step = scales[:, column // 32].double()
            code = (values[:, column] / step).round().clamp(-8, 7)
            want[:, column] = code + 8
            values -= torch.outer(values[:, column] - code * step, inverse[column] / inverse[column, column])
            inverse -= torch.outer(inverse[column], inverse[column]) / inverse[column, column]
        assert (codes != want).any(1).sum() <= 1  # float32 may settle a near-tie otherwise, which changes that row


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_other_inputs_get_a_smaller_error(device, scheme):
    weight = torch.randn(136, 128, device=device)
    x, other = correlated(2048, device)
    ours = calibrated.quantize_linear(weight, layout_for(weight, *scheme, gated=False), x.split(700))
    errors = [error(other @ each.dequantize().T, other @ weight.T) for each in (ours, tm.quantize(weight, *scheme))]
    assert errors[0] < 0.7 * errors[1] and ours.layout == tm.quantize(weight, *scheme).layout


def test_rows_in_pieces_give_the_same_codes(monkeypatch):
    weight = torch.randn(40, 128)
    arguments = (weight, layout_for(weight, "int4", 32, False, False), correlated(256))
    whole = calibrated.quantize_linear(*arguments)
    monkeypatch.setattr("torch_marlin._weights.compensation._PIECE_ELEMENTS", 16 * 128)
    assert torch.equal(calibrated.quantize_linear(*arguments).packed, whole.packed)


@pytest.mark.parametrize("kind", ["zero", "singular", "negative", "nan", "inf"])
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_bad_moments_give_sound_weights(device, kind, format):
    weight = torch.randn(2, 16, 128, device=device)
    weight[:, 3] = 0
    moments = torch.eye(128, device=device).repeat(2, 1, 1)
    moments[0] = {"zero": 0, "singular": 1, "negative": -1, "nan": math.nan, "inf": math.inf}[kind]
    rounded = round_with_compensation(weight, moments, layout_for(weight, format, None, True, False)).dequantize()
    assert error(rounded[0], weight[0]) < 0.2 and error(rounded[1], weight[1]) < 0.11 and not rounded[:, 3].any()


@pytest.mark.parametrize("batch_bytes", [1, 1 << 30])
def test_experts_with_many_tokens_one_and_none(device, batch_bytes, monkeypatch):
    monkeypatch.setattr(calibrated, "_BATCH_BYTES", {"cpu": batch_bytes, "cuda": batch_bytes})
    gate_up = torch.randn(3, 128, 128, device=device) / 40
    down = torch.randn(3, 128, 64, device=device)
    x, other = correlated(1024, device)
    x[7] = math.nan
    ids = torch.tensor([[0, 9]] * 1023 + [[1, -1]], device=device)
    layouts = [layout_for(gate_up, "int4", 32, True, gated=True), layout_for(down, "int4", 32, True, gated=False)]

    def activate(values, expert=None):
        return torch.nn.functional.silu(values[..., :64]) * values[..., 64:]

    def errors(first, second):
        got = activate(other @ first.dequantize().mT) @ second.dequantize().mT
        return torch.tensor([*map(error, got, activate(other @ gate_up.mT) @ down.mT)])

    routes = calibrated.Routes(x, ids, torch.rand(1024, 2, device=device))
    ours = errors(*calibrated.quantize_experts(gate_up, down, layouts, routes, activate, False))
    assert (ours < 0.8 * errors(tm.quantize(gate_up, "int4", 32), tm.quantize(down, "int4", 32))).all()


def test_a_few_massive_tokens_are_fitted_and_do_not_drown_the_others():
    weight = torch.randn(64, 128)
    layout = layout_for(weight, "int4", 32, True, False)
    x, other = correlated(1024)
    sink = 1e4 * torch.randn(1, 128)
    without, ours = (calibrated.quantize_linear(weight, layout, each).dequantize() for each in ([x], [x, sink]))
    assert error(sink @ ours.T, sink @ weight.T) < 0.1 * error(sink @ without.T, sink @ weight.T)
    assert error(other @ ours.T, other @ weight.T) < 1.3 * error(other @ without.T, other @ weight.T)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_a_model_comes_closer_in_memory_and_while_loading(family, tmp_path):
    floats = uneven(family)
    options = {"linears": "int4", "embeddings": "int8"}
    plain = quantize(copy.deepcopy(floats), **options)
    model = quantize(copy.deepcopy(floats), calibration=TEXT, **options)
    assert tm.summary(model) == tm.summary(plain)
    assert tm.compare(model, floats, OTHER).kl < 0.8 * tm.compare(plain, floats, OTHER).kl
    copy.deepcopy(floats).save_pretrained(tmp_path)
    loaded = tm.from_pretrained(tmp_path, format="int4", group_size=32, calibration=TEXT, progress=False, **options)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.gpu
def test_a_model_in_host_memory_is_calibrated_on_the_gpu():
    floats = uneven().bfloat16()
    plain = quantize(copy.deepcopy(floats), linears="int4", device="cuda")
    model = quantize(copy.deepcopy(floats), linears="int4", calibration=TEXT, device="cuda")
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert tm.compare(model, floats, OTHER).kl < 0.8 * tm.compare(plain, floats, OTHER).kl


def test_a_save_is_an_ordinary_one(tmp_path):
    for name, options in (("plain", {}), ("calibrated", {"calibration": TEXT[:2]})):
        model = quantize(uneven(), linears=True, **options)
        model.save_pretrained(tmp_path / name, progress=False)
    assert (tmp_path / "plain/config.json").read_text() == (tmp_path / "calibrated/config.json").read_text()
    assert torch.equal(logits(tm.from_pretrained(tmp_path / "calibrated", progress=False)), logits(model))


def test_each_layer_gets_the_real_tokens_as_the_packed_model_computes_them(monkeypatch):
    monkeypatch.setattr(calibration, "_BATCH_TOKENS", 24)
    texts = [TEXT[row, :length].tolist() for row, length in enumerate((30, 12, 9, 5, 1, 0))]
    seen = []

    def watching(weight, layout, inputs):
        seen.append(torch.cat(inputs))
        return calibrated.quantize_linear(weight, layout, inputs)

    monkeypatch.setattr(conversions, "quantize_linear", watching)
    threads = threading.active_count()
    model = tiny_family("qwen3_moe", attention_dropout=0.5).train()
    quantize(model, overrides={"layers.1.self_attn.o_proj": "int4"}, calibration=texts)
    assert all(module.training for module in model.modules()) and threading.active_count() == threads
    want = []
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: want.append(inputs[0][0]))
    for text in texts[:-1]:
        model.eval()(torch.tensor([text]))
    assert len(seen) == 1 and error(seen[0], torch.cat(want)) < 1e-5


def test_loading_holds_one_layer_of_floats(tmp_path, monkeypatch):
    tiny_family("qwen3_moe", num_hidden_layers=4).save_pretrained(tmp_path)
    floats = []

    def watching(gate_up, *arguments):
        assert all(each() is None for each in floats)
        floats.append(weakref.ref(gate_up.untyped_storage()))
        return calibrated.quantize_experts(gate_up, *arguments)

    monkeypatch.setattr(conversions, "quantize_experts", watching)
    tm.from_pretrained(tmp_path, format="int4", calibration=TEXT[:1], progress=False)
    assert len(floats) == 4


def test_activations_that_are_not_finite():
    model = tiny_family("qwen3_moe")
    model.model.embed_tokens.weight.data[1] = math.inf
    with pytest.warns(UserWarning, match="some tokens have activations that are not finite"):
        quantize(model, linears=True, calibration=[[1, 2], [3, 4]])
    assert logits(model).isfinite().all()


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([], "must hold at least one token"),
        (torch.zeros(3, 0, dtype=torch.long), "must hold at least one token"),
        ([[1, 10**6]], r"ids must lie in 0\.\.\d+, got 1000000"),
        ([[1], [-100]], "ids must lie in .* got -100"),
        (TEXT[0], r"must be token ids, .* got the shape \[64\]"),
        (TEXT.float(), "must be token ids"),
        (["some text"], "must be token ids, .* got 'some text' in place of a text"),
        ("text.txt", "must be token ids, .* got str"),
        ([[1] * 10**5], "each text must fit the model's .* positions, got 100000 tokens"),
    ],
)
def test_bad_calibration_is_refused_before_any_weight_is_read(texts, message, tmp_path):
    model = tiny_family("qwen3_moe")
    model.config.save_pretrained(tmp_path)
    with pytest.raises((ValueError, TypeError), match=f"calibration: {message}"):
        tm.from_pretrained(tmp_path, format="int4", calibration=texts)
    with pytest.raises((ValueError, TypeError), match=f"calibration: {message}"):
        quantize(model, calibration=texts)
    assert "int4" not in tm.summary(model)


def test_calibration_that_would_do_nothing_is_refused(tmp_path):
    quantize(tiny_family("qwen3_moe")).save_pretrained(tmp_path, progress=False)
    with pytest.raises(ValueError, match="calibration: needs a format"):
        tm.from_pretrained(tmp_path, calibration=TEXT)
    with pytest.raises(ValueError, match="calibration: needs weights to round, got a checkpoint that is int4 already"):
        tm.from_pretrained(tmp_path, format="int4", calibration=TEXT, progress=False)
    with pytest.raises(ValueError, match="gpu_memory: must be None with calibration"):
        tm.from_pretrained(tmp_path, format="int4", calibration=TEXT, gpu_memory=1e9)


@pytest.mark.parametrize("texts", [None, TEXT[:1]])
def test_a_bad_weight_half_way(texts):
    model = tiny_family("qwen3_moe")
    weight = model.model.layers[1].mlp.experts.down_proj.data
    weight[0, 0, 0] = math.nan
    with pytest.raises(ValueError, match="layers.1.mlp.experts: scales: .* 1 of 2 modules were packed, up to .*0"):
        quantize(model, calibration=texts)
    weight[0, 0, 0] = 0
    assert logits(model).isfinite().all()
    assert isinstance(quantize(model, calibration=texts).model.layers[1].mlp.experts, tm.nn.Experts)


@pytest.mark.filterwarnings("ignore:transformers alone")
@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failure_in_the_models_own_code_leaves_it_usable(failure, tmp_path):
    model = tiny_family("llama4_text")
    threads = threading.active_count()

    def fail(*_):
        raise failure

    with (
        model.model.layers[1].register_forward_pre_hook(fail),
        pytest.warns(UserWarning, match="Quantizing has stopped. 1 of 2 modules were packed"),
        pytest.raises(failure),
    ):
        quantize(model, calibration=TEXT.repeat(5, 1))
    assert threading.active_count() == threads and not any("forward" in vars(each) for each in model.modules())
    model.save_pretrained(tmp_path, progress=False)
    assert torch.equal(logits(tm.from_pretrained(tmp_path, progress=False)), logits(model))


@torch.no_grad()
@pytest.mark.parametrize(("family", "overrides"), [("granitemoe", {"logits_scaling": 0.1}), ("qwen3_next", {})])
def test_compare_agrees_with_whole_logits(device, family, overrides, monkeypatch):
    reference = tiny_family(family, **overrides)
    model = quantize(copy.deepcopy(reference)).to(device, torch.float32 if device == "cpu" else torch.float16)
    texts = [TEXT[0, :20], TEXT[1, :7], TEXT[2, :1]]
    got, want = (
        [each(text[None].to(each.device)).logits[0].float().log_softmax(-1).cpu() for text in texts]
        for each in (model, reference)
    )
    losses = [
        torch.cat([-row[:-1].gather(1, text[1:, None]) for row, text in zip(rows, texts, strict=True)]).mean()
        for rows in (got, want)
    ]
    got = torch.cat(got)
    want = torch.cat(want)
    sizes = []
    reference.lm_head.register_forward_hook(lambda _, inputs, y: sizes.append(y.shape[:-1].numel()))
    monkeypatch.setattr("torch_marlin._hf.compare._PIECE_LOGITS", 8 * want.shape[1])
    result = tm.compare(model, reference, texts)
    kl = (want.exp() * (want - got)).sum(1).mean()
    same = (got.argmax(1) == want.argmax(1)).float().mean()
    expected = [float(each) for each in (kl, same, losses[0].exp(), losses[1].exp())]
    # A divergence is a difference of near-equal numbers. In 16 bits, a batch also rounds otherwise than one text.
    assert list(result) == pytest.approx(expected, rel=0.02 if device == "cpu" else 0.2) and max(sizes) == 8
    assert result.reference_perplexity == pytest.approx(expected[3], rel=1e-4)


def test_compare_refuses():
    model = tiny_family("qwen3_moe")
    with pytest.raises(ValueError, match="reference: must have the model's vocabulary of .* got 104"):
        tm.compare(model, tiny_family("qwen3_moe", vocab_size=104), TEXT)
    with pytest.raises(TypeError, match="reference: must be a transformers causal language model, got str"):
        tm.compare(model, "name", TEXT)
    with pytest.raises(ValueError, match="token_ids: must hold at least one token"):
        tm.compare(model, model, [[]])


def test_experts_that_are_linear_layers_and_get_no_token():
    floats = tiny_family("switch_transformers")
    model = quantize(copy.deepcopy(floats), linears=True, calibration=[[5]])
    ids = {"input_ids": TEXT[:1], "decoder_input_ids": TEXT[:1]}
    assert "wo" in tm.summary(model) and error(model(**ids).logits, floats(**ids).logits) < 0.3
