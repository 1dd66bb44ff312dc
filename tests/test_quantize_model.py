import copy
import weakref

import pytest
import torch
from families import logits, tiny_family
from models import FAMILIES, tiny_model
from reference import error
from transformers import CompileConfig

import torch_marlin as tm

PROMPT = torch.arange(1, 25).view(2, 12)


def quantize(model, *args, **options):
    return tm.quantize_model(model, *args, progress=False, **options)


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_model_on_its_dequantized_weights(family):
    floats = tiny_model(family)
    model = quantize(copy.deepcopy(floats), "int4", 32, linears=True)
    assert error(model(PROMPT).logits, floats(PROMPT).logits) > 0.01
    for name, layer in model.named_modules():
        if isinstance(layer, tm.nn.Linear):
            assert "lm_head" not in name and not name.endswith(("gate", "router"))
            floats.get_submodule(name).weight.copy_(layer.weight.dequantize())
        if isinstance(layer, tm.nn.Experts):
            theirs, (gate_up, down) = floats.get_submodule(name), layer.dequantize()
            if family == "gpt_oss":
                gate_up, down = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2).mT, down.mT
            theirs.gate_up_proj.copy_(gate_up)
            theirs.down_proj.copy_(down)
    assert error(model(PROMPT).logits, floats(PROMPT).logits) < 1e-5


@pytest.mark.parametrize(("theirs", "ours"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("swish", "silu")])
def test_activation_is_recognized(theirs, ours):
    assert quantize(tiny_model("mixtral", hidden_act=theirs), "int4", 32).model.layers[0].mlp.experts.activation == ours


def test_clamp_in_code_is_recognized():
    model = tiny_model("mixtral")
    experts = model.model.layers[1].mlp.experts
    experts.swiglu_limit = 10.0
    experts._apply_gate = lambda x: experts.act_fn(x.chunk(2, -1)[0].clamp(max=10)) * x.chunk(2, -1)[1].clamp(-10, 10)
    layer = quantize(model, "int4", 32).model.layers[1].mlp.experts
    assert (layer.activation, layer.limit) == ("swiglu_clamp", 10.0)


@pytest.mark.parametrize(
    ("activation", "shown"),
    [(torch.nn.ELU(0.5), r"ELU\(alpha=0.5\)"), (torch.nn.Sequential(torch.nn.Tanh()), "Sequential")],
)
def test_unknown_activation_is_named_in_one_line(activation, shown):
    model = tiny_model("mixtral")
    model.model.layers[0].mlp.experts.act_fn = activation
    with pytest.raises(ValueError, match=f"with a gate, got {shown} as used by its _apply_gate"):
        quantize(model, "int4", 32)


def test_unknown_activation_is_refused_before_any_change():
    model = tiny_model("mixtral")
    model.model.layers[2].mlp.experts.act_fn = torch.nn.Mish()
    with pytest.raises(ValueError, match=r"model.layers.2.mlp.experts \(MixtralExperts\): its activation .* Mish"):
        quantize(model, "int4", 32)
    assert not any(isinstance(module, tm.nn.Experts) for module in model.modules())


def test_refusals():
    model = tiny_model("mixtral")
    with pytest.raises(
        ValueError, match="layers.0.mlp.experts.gate_up_proj: group_size: must divide .* 192 columns, got 128"
    ):
        quantize(model)
    with pytest.raises(ValueError, match="quantized already"):
        quantize(quantize(model, "int4", 32), "int4", 32)
    with pytest.raises(ValueError, match="Linear has none"):
        quantize(torch.nn.Linear(4, 4))


def test_floats_are_released():
    model = tiny_model("qwen3_moe")
    floats = [weakref.ref(layer.mlp.experts.down_proj) for layer in model.model.layers]
    quantize(model, "int4", 32)
    assert not any(weight() is not None for weight in floats)


@pytest.mark.gpu
@torch.no_grad()
def test_generates_in_cuda_graphs():
    model = quantize(tiny_model("qwen3_moe").bfloat16(), "int4", 32, device="cuda")
    tm.warm_up(model, progress=False)
    options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    plain = model.generate(PROMPT[:1].cuda(), disable_compile=True, **options)
    # Forcing the same tokens keeps a near-tie from sending the two runs apart.
    options["prefix_allowed_tokens_fn"] = lambda _, ids: [int(plain.sequences[0, len(ids)])]
    counters = torch._dynamo.utils.counters
    counters.clear()
    config = CompileConfig(fullgraph=True, mode="reduce-overhead")
    compiled = model.generate(PROMPT[:1].cuda(), compile_config=config, **options)
    assert counters["stats"]["unique_graphs"] >= 1 and not counters["inductor"]["cudagraph_skips"]
    # Inductor rounds to bfloat16 at other places, and now and then that changes a token's experts.
    errors = torch.tensor([error(got, want) for got, want in zip(compiled.logits, plain.logits, strict=True)])
    print("relative errors of the compiled logits:", errors)
    assert errors.median() < 0.03


def test_an_offloaded_model_is_pointed_to_loading_with_a_format():
    model = tiny_model("mixtral")
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match=r"layers.1.* meta device.*from_pretrained\(name, format="):
        quantize(model)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"format": "int4", "group_size": 32, "symmetric": False, "linears": True}, ("int8", 32)),
        ({"format": "nvfp4", "linears": True}, ("int8", 64)),
        ({"format": "mxfp8", "linears": True}, ("mxfp8", 32)),
        ({"format": "int4", "group_size": 32, "linears": "int4"}, ("int4", 32)),
        ({"format": "mxfp4", "linears": "int4"}, ("int4", 64)),
        ({"format": "mxfp4", "linears": True, "overrides": {"self_attn": "mxfp4"}}, ("mxfp4", 32)),
    ],
)
def test_the_format_of_linear_layers(options, want):
    weight = quantize(tiny_model("mixtral", num_hidden_layers=1), **options).model.layers[0].self_attn.q_proj.weight
    assert (weight.format, weight.group_size) == want


def test_without_experts_the_feed_forward_blocks_take_the_format():
    for dense_layers, want in ((3, "int4"), (1, "int8")):
        model = quantize(tiny_model("glm4_moe", first_k_dense_replace=dense_layers), "int4", 32, linears=True)
        layer = model.model.layers[0]
        assert (layer.self_attn.o_proj.weight.format, layer.mlp.up_proj.weight.format) == ("int8", want)


def test_both_ways_take_the_same_branch_of_the_models_code(tmp_path):
    """Jamba's code for quantized models adds a bias in 16 bits, and takes it away again."""
    floats = tiny_family("jamba").bfloat16()
    floats.save_pretrained(tmp_path)
    floats = type(floats).from_pretrained(tmp_path)
    assert torch.equal(logits(tm.from_pretrained(tmp_path, progress=False)), logits(floats))
    options = {"format": "int4", "group_size": 32, "progress": False}
    assert torch.equal(logits(tm.from_pretrained(tmp_path, **options)), logits(tm.quantize_model(floats, **options)))
