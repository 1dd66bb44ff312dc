"""What the tests of `generate` share."""

import torch
from models import tiny_model

import torch_marlin as tm
from torch_marlin._generation.drafter import Draft

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [20, 21, 22]]


class Oracle(tm.Drafter):
    """Knows the right continuations, but spoils each token whose position is a multiple of `every`."""

    def __init__(self, config, sequences, every=10**6):
        super().__init__(config)
        known = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, sequences), torch.zeros(2048).long()], True)[:-1]
        self.register_buffer("known", torch.where(torch.arange(2048) % every == 0, (known + 1) % 100, known))

    def _propose(self, target, cache, anchor_ids, positions, sampling):
        return Draft(self.known.gather(1, positions[:, None] + 1 + torch.arange(self.slots, device=positions.device)))


def theirs(model, prompts, count, **options):
    """transformers' greedy tokens from the model's own code, a prompt at a time."""
    options |= {"max_new_tokens": count, "do_sample": False, "disable_compile": True}
    inputs = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    return [model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0].tolist() for ids in inputs]


def ours_with_stats(model, prompts, count, *args, **options):
    options = {"compile": False, "pad_token_id": -7, "return_stats": True} | options
    tokens, stats = tm.generate(model, prompts, count, *args, **options)
    return [[token for token in row if token != -7] for row in tokens.tolist()], stats


def ours(*args, **options):
    return ours_with_stats(*args, **options)[0]


def target(family, device, **overrides):
    """float32, with a way through the experts that a CUDA graph can hold."""
    model = tiny_model(family, **overrides).to(device)
    model.set_experts_implementation("batched_mm")
    return model


def packed(family, device, dtype=torch.bfloat16, linears=True, **overrides):
    """As users run it. Every token takes every expert, so that no near-tie sets two ways of computing apart."""
    every = {"num_experts_per_tok": 12} | ({"topk_group": 4} if family in ("glm4_moe", "deepseek_v3") else {})
    model = tiny_model(family, **every | {"num_key_value_heads": 2} | overrides)
    for name, parameter in model.named_parameters():
        if "norm" in name or "sinks" in name:
            parameter.data.uniform_(0.5, 1.5)
    buffers = {name: buffer for name, buffer in model.named_buffers() if "inv_freq" in name}
    model.to(dtype)
    for name, buffer in buffers.items():  # as loading leaves them
        setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)
    return tm.quantize_model(model, "int4", 32, linears=linears, progress=False).to(device)


@torch.no_grad()
def assert_follows_the_model(model, prompts, count, *args, tolerance=0.03, **options):
    """The logits behind each new token are those of the model's own pass over the whole text. Returns the stats."""
    options = {"compile": False, "stop_tokens": [], "logprobs": 64, "return_stats": True} | options
    tokens, logprobs, stats = tm.generate(model, prompts, count, *args, **options)
    for row, prompt in enumerate(prompts):
        text = torch.tensor([prompt + tokens[row, -count:-1].tolist()], device=tokens.device)
        logits = model(input_ids=text, use_cache=False).logits[0, -count:].float()
        want = logits.gather(1, logprobs.top_ids[row])
        got = logprobs.top[row] + logits.logsumexp(-1, keepdim=True)
        errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
        assert errors.max() < tolerance, (row, errors)
    return stats
