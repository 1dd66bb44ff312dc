"""What the tests of `generate` share."""

import dataclasses

import torch
from models import tiny_model

import torch_marlin as tm
from torch_marlin._engine.drafters import Draft
from torch_marlin._engine.drafters.block import BlockDrafter
from torch_marlin._engine.drafters.costs import DrafterCost
from torch_marlin._hf.wrappers import decoder_layers

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [20, 21, 22]]
EXPERTS = 12


def described_as(kind, drafter):
    """A subclass of `BlockDrafter` over the same blocks."""
    return kind(**{field.name: getattr(drafter, field.name) for field in dataclasses.fields(drafter)})


class Oracle(tm.Drafter):
    """Knows the right continuations for nothing, but spoils each token whose position is a multiple of `every`."""

    def __init__(self, config, sequences, every=10**6):
        super().__init__(config)
        known = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, sequences), torch.zeros(2048).long()], True)[:-1]
        self.register_buffer("texts", known)
        self.register_buffer("known", torch.where(torch.arange(2048) % every == 0, (known + 1) % 100, known))

    def _describe(self, pairing):
        texts, known = self.texts, self.known

        class Knowing(BlockDrafter):
            def propose(self, cache, anchors, count, sampling):
                positions = anchors.positions.clamp(min=0)
                text = (texts[:, positions] == anchors.ids).int().argmax(0)  # a request may be in any row
                ahead = positions[:, None] + 1 + torch.arange(count, device=positions.device)
                return Draft(known[text[:, None], ahead])

        described = described_as(Knowing, super()._describe(pairing))
        return dataclasses.replace(described, cost=DrafterCost(), has_confidence=False)


def theirs(model, prompts, count, **options):
    """transformers' greedy tokens from the model's own code, a prompt at a time."""
    options |= {"max_new_tokens": count, "do_sample": False, "disable_compile": True}
    inputs = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    return [model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0].tolist() for ids in inputs]


def whole_blocks(drafter=None):
    """Or a random block drafter would soon draft nothing."""
    return {"draft_tokens": drafter.slots} if isinstance(drafter, tm.Drafter) else {}


def ours_with_stats(model, prompts, count, *args, **options):
    options = {"compile": False, "pad_token_id": -7, "return_stats": True} | whole_blocks(*args) | options
    tokens, stats = tm.generate(model, prompts, count, *args, **options)
    return [[token for token in row if token != -7] for row in tokens.tolist()], stats


def ours(*args, **options):
    return ours_with_stats(*args, **options)[0]


def on_own_code(model):
    """Gives its layers and their attention a part that no description knows."""
    layers = decoder_layers(model)
    for module in (*layers, *(each for each in layers.modules() if hasattr(each, "k_proj"))):
        module.unknown = torch.nn.Module()
    return model


def _tiny(family, **overrides):
    """DeepSeek-V3 stands for the models that run their own code."""
    model = tiny_model(family, **overrides)
    return on_own_code(model) if family == "deepseek_v3" else model


def target(family, device, **overrides):
    """float32, with a way through the experts that a CUDA graph can hold."""
    model = _tiny(family, **overrides).to(device)
    model.set_experts_implementation("batched_mm")
    return model


@torch.no_grad()
def keep_routing_columns(model):
    """No layer or adapter writes the first columns of the residual stream."""
    for name, parameter in model.named_parameters():
        if name.endswith("experts.down_proj"):
            (parameter.mT if model.config.model_type == "gpt_oss" else parameter)[:, :EXPERTS] = 0
        elif name.endswith("experts.down_proj_bias"):
            parameter[:, :EXPERTS] = 0
        elif ("o_proj" in name or "down_proj" in name or "experts.lora_B" in name) and "lora_A" not in name:
            parameter[:EXPERTS] = 0


@torch.no_grad()
def route_clearly(model):
    """Each token ranks the experts in each layer's own way, by margins that no rounding closes."""
    keep_routing_columns(model)
    table = model.get_input_embeddings().weight
    table[:, :EXPERTS] = (torch.rand(len(table), EXPERTS).argsort() - EXPERTS / 2) / 40
    for name, parameter in model.named_parameters():
        if name.endswith(("mlp.gate.weight", "router.weight")):
            parameter.copy_(torch.eye(EXPERTS, table.shape[1])[torch.randperm(EXPERTS)])
        elif name.endswith("router.bias"):
            parameter.zero_()
        elif name.endswith("post_attention_layernorm.weight"):
            parameter[:EXPERTS] = 1


def packed(family, device, dtype=torch.bfloat16, linears=True, **overrides):
    """As users run it. A token takes 3 of 12 experts, and no near-tie sets two ways of computing apart."""
    groups = {"topk_group": 4} if family in ("glm4_moe", "deepseek_v3") else {}
    model = _tiny(family, **groups | {"num_key_value_heads": 2} | overrides)
    for name, parameter in model.named_parameters():
        if "norm" in name or "sinks" in name:
            parameter.data.uniform_(0.5, 1.5)
    route_clearly(model)
    buffers = {name: buffer for name, buffer in model.named_buffers() if "inv_freq" in name}
    model.to(dtype)
    for name, buffer in buffers.items():  # as loading leaves them
        setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)
    return tm.quantize_model(model, "int4", 32, linears=linears, progress=False).to(device)


def with_lora(model, rank=4, **options):
    """On attention and on the experts, and far from zero."""
    import peft

    settings = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "init_lora_weights": False}
    settings |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, **settings | options)).eval()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.1 / rank**0.25)
    keep_routing_columns(model)
    return model


@torch.no_grad()
def logit_errors(model, prompt, new_tokens, logprobs, row):
    """For each new token, how far its best logits are from those of the model's own pass over the whole text."""
    count = len(new_tokens)
    text = torch.tensor([prompt + new_tokens[:-1].tolist()], device=model.device)
    logits = model(input_ids=text, use_cache=False).logits[0, -count:].float().to(new_tokens.device)
    want = logits.gather(1, logprobs.top_ids[row, :count])
    got = logprobs.top[row, :count] + logits.logsumexp(-1, keepdim=True)
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


def assert_follows_the_model(model, prompts, count, *args, tolerance=0.03, exact=None, **options):
    """The logits behind each new token are those of the model's own pass over the whole text. Returns the stats.

    exact: a float32 copy of the model for that pass, which in 16 bits rounds as much as ours does.
    """
    options = (
        {"compile": False, "stop_tokens": [], "logprobs": 64, "return_stats": True} | whole_blocks(*args) | options
    )
    tokens, logprobs, stats = tm.generate(model, prompts, count, *args, **options)
    start = max(map(len, prompts))
    for row, prompt in enumerate(prompts):
        own = count[row] if isinstance(count, list) else count
        errors = logit_errors(exact or model, prompt, tokens[row, start : start + own], logprobs, row)
        assert errors.max() < tolerance, (row, errors)
    return stats
