"""A quantized model's own forward pass uses our router and joined projections, and stays the model that it was."""

import copy
import pickle

import pytest
import torch
from families import tiny_family
from generating import packed
from models import FAMILIES, tiny_model
from reference import error
from torch.utils._python_dispatch import TorchDispatchMode

import torch_marlin as tm
from torch_marlin._hf.routers import rule_of
from torch_marlin._hf.swaps import original_class

IDS = torch.arange(3, 27).view(2, 12)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        return op(*args, **kwargs or {})


def quantized(family, **overrides):
    return tm.quantize_model(tiny_model(family, **overrides), "int4", 32, linears=True, progress=False)


def unfused(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        module.__class__ = original_class(module)
    return model


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_same_results_names_and_keys(family):
    model = quantized(family)
    plain = unfused(model)
    assert repr(model) == repr(plain) and list(model.state_dict()) == list(plain.state_dict())
    want = plain(IDS, output_router_logits=True)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(quantized(family)))):
        each.load_state_dict(model.state_dict())
        with Calls() as calls:
            got = each(IDS, output_router_logits=True)
        assert calls.names.count("fused_router") == calls.names.count("fused_moe") > 0
        assert calls.names.count("fused_qkv") == (0 if family == "deepseek_v3" else 3)
        assert error(got.logits, want.logits) < 1e-5
        torch.testing.assert_close(got.get("router_logits"), want.get("router_logits"), atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "glm4_moe", "granitemoe"])
def test_in_16_bits_and_compiled(device, family):
    model, ids = packed(family, device, num_hidden_layers=2), IDS.to(device)
    plain = unfused(model)
    x = torch.randn(5, 192, device=device).bfloat16()
    routers = [
        next(each for each in reversed([*own.modules()]) if "Router" in type(each).__name__) for own in (model, plain)
    ]
    assert len({tuple(result.dtype for result in router(x)) for router in routers}) == 1
    backend = "inductor" if device == "cuda" and family == "qwen3_moe" else "aot_eager"
    for call in (model, torch.compile(model, fullgraph=True, backend=backend)):
        assert error(call(ids, use_cache=False).logits, plain(ids).logits) < 0.03


@torch.no_grad()
def test_hooks_and_changed_settings():
    model = quantized("qwen3_moe")
    plain = unfused(model)
    for each in (model, plain):
        layer = each.model.layers[1]
        layer.self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
        layer.self_attn.v_proj.register_forward_hook(lambda _, inputs, y: y + 1)
        layer.mlp.gate.register_forward_hook(lambda _, inputs, results: (results[0], results[1] * 3, results[2]))
        each.model.layers[2].mlp.gate.top_k = 1
    assert error(model(IDS).logits, plain(IDS).logits) < 1e-5


def test_gradients_reach_the_router_and_the_input():
    model = quantized("mixtral")
    plain = unfused(model)
    for each in (model, plain):
        each(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))


def test_a_router_of_another_rule_is_left_alone():
    router = tiny_model("mixtral").model.layers[0].mlp.gate

    class Squared(type(router)):
        def forward(self, x):
            logits, weights, ids = super().forward(x)
            return logits, weights**2, ids

    assert rule_of(router) is not None
    router.__class__ = Squared
    assert rule_of(router) is None
    assert rule_of(tiny_family("phimoe").model.layers[0].mlp.router) is None
