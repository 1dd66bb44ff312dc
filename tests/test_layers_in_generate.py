"""Which models `generate` takes through `decode_layers`, and that it changes none of their bits."""

import pytest
import torch
from generating import packed

import torch_marlin as tm
from torch_marlin._decoder.decoder import Decoder
from torch_marlin._decoder.stack import Stack as DecoderStack
from torch_marlin._hf.families import describe
from torch_marlin._hf.families.parts import Parts


def stack_of(model):
    layers = describe(model, Parts(torch.bfloat16)).layers
    return DecoderStack.of([(layer.mixer, layer.feed_forward) for layer in layers], torch.bfloat16)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "mixtral", "gpt_oss"])
def test_a_model_s_stack_computes_what_its_blocks_do(family):
    model = packed(family, "cpu", torch.bfloat16, linears=True)
    stack = stack_of(model)
    assert stack.kind.branch_scale == getattr(model.config, "residual_multiplier", 1.0)
    assert len(stack.layers) == model.config.num_hidden_layers
    assert stack_of(packed(family, "cpu", torch.bfloat16, linears=False)).kind.layouts[:4] == (None,) * 4
    experts = next(module for module in model.modules() if isinstance(module, tm.nn.Experts))
    for name, value in (("batch_invariant", True), ("activation_format", "fp8"), ("activation", "gelu")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(experts, name, value)
            assert stack_of(model) is None


@pytest.mark.parametrize("family", ["olmoe", "qwen2_moe", "glm4_moe"])
def test_a_model_with_more_to_its_layers_has_no_stack(family):
    assert stack_of(packed(family, "cpu", torch.bfloat16, linears=True)) is None


@pytest.mark.parametrize("cache_dtype", [None, "fp8"])
def test_a_model_s_stack_finds_each_layer_s_pages(cache_dtype, monkeypatch):
    """On the CPU, where `generate` would not use it. The window has passed the first pages."""
    model = packed("gpt_oss", "cpu", torch.bfloat16, linears=False, num_hidden_layers=4, sliding_window=20)
    prompt = [torch.randint(1, 100, (90,)).tolist()]
    results = []

    def run_at_once(decoder, x, tokens):
        if tokens.chunks is None:
            results.append(decoder._stack(x.dtype).run(x, tokens))
            return results[-1]

    def generate():
        tm.free_caches(model)
        return tm.generate(model, prompt, 12, stop_tokens=[], logprobs=3, cache_dtype=cache_dtype)

    want = generate()
    monkeypatch.setattr(Decoder, "_run_at_once", run_at_once)
    monkeypatch.setattr("torch_marlin._decoder.stack.target_of", lambda index: None)
    monkeypatch.setattr("torch_marlin._decoder.stack.layers_kernels", lambda target, shape: True)
    got = generate()
    assert results and all(each is not None for each in results)  # later steps replay the first
    assert torch.equal(got[0], want[0]) and all(map(torch.equal, got[1], want[1]))


@pytest.mark.gpu
@pytest.mark.parametrize("one_launch", ["cuda"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss"])
@pytest.mark.parametrize(("linears", "cache_dtype"), [(True, None), (True, "fp8"), (False, None)])
def test_generate_gives_the_same_bits_either_way(one_launch, family, linears, cache_dtype, monkeypatch):
    """The keys are split from 512 positions on."""
    sizes = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 1024}
    model = packed(family, "cuda", torch.bfloat16, linears=linears, **sizes)
    prompt = [torch.randint(1, 100, (490,)).tolist()]

    def generate():
        tm.free_caches(model)
        return tm.generate(model, prompt, 60, stop_tokens=[], logprobs=3, cache_dtype=cache_dtype)

    got = generate()
    monkeypatch.setattr(DecoderStack, "run", lambda *arguments: None)
    want = generate()
    assert torch.equal(got[0], want[0])
    assert all(map(torch.equal, got[1], want[1]))
