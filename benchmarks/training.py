"""Training on Qwen3-30B in int4: one expert layer's two passes, also beside PyTorch's, or a whole step with LoRA."""

import argparse
import gc
from collections.abc import Callable
from typing import Any

import peft
import torch
from models import MODELS, build
from timing import wall_us
from torch import Tensor

import torch_marlin as tm
import torch_marlin.integrations.peft

EXPERTS, TOP_K, HIDDEN, WIDTH, RANK = 128, 8, 2048, 768, 16
TOKENS = (512, 4096, 16384)
PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]


class Block(torch.nn.Module):
    def __init__(self, experts: tm.nn.Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor, ids: Tensor, gains: Tensor) -> Tensor:
        return self.experts(x, ids, gains)


class FloatExperts(torch.nn.Module):
    """The same frozen weights in bf16, through PyTorch's grouped product."""

    def __init__(self, experts: tm.nn.Experts) -> None:
        super().__init__()
        self.gate_up, self.down = experts.dequantize(torch.bfloat16)

    def forward(self, x: Tensor, ids: Tensor, gains: Tensor) -> Tensor:
        owners, order = ids.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // TOP_K], self.gate_up.mT, ends).chunk(2, -1)
        routes = torch._grouped_mm(torch.nn.functional.silu(gate) * up, self.down.mT, ends)[order.argsort()]
        return (routes.view(-1, TOP_K, HIDDEN) * gains[..., None].to(x.dtype)).sum(1)


def random_batch(tokens: int, skew: float) -> tuple[Tensor, ...]:
    """The layer's three inputs, and the gradient of its result."""
    logits = torch.randn(tokens, EXPERTS, device="cuda") + skew * torch.randn(EXPERTS, device="cuda")
    gains, ids = logits.topk(TOP_K)
    x, of_y = torch.randn(2, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    return x.requires_grad_(), ids, gains.softmax(-1).requires_grad_(), of_y


def both_passes(layer: torch.nn.Module, x: Tensor, ids: Tensor, gains: Tensor, of_y: Tensor) -> Callable[[], Any]:
    inputs = [x, gains, *(each for each in layer.parameters() if each.requires_grad)]
    return lambda: torch.autograd.grad(layer(x, ids, gains), inputs, of_y)


def random_experts() -> tm.nn.Experts:
    sizes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    floats = (torch.randn(EXPERTS, rows, columns, device="cuda").bfloat16() / columns**0.5 for rows, columns in sizes)
    return tm.nn.Experts.from_float(*floats)


def three_layers() -> tuple[torch.nn.Module, ...]:
    """On the same weights: in training mode, in eval mode, and with LoRA."""
    plain = random_experts()
    config = peft.LoraConfig(r=RANK, target_modules=[], target_parameters=PARAMETERS, init_lora_weights=False)
    in_eval, base = (tm.nn.Experts(plain.gate_up, plain.down) for _ in range(2))
    return plain, in_eval.eval(), peft.get_peft_model(Block(base), config)


def time_layer(skew: float) -> None:
    layers = three_layers()
    for tokens in TOKENS:
        batch = random_batch(tokens, skew)
        plain, in_eval, adapted = (wall_us(both_passes(layer, *batch), 20) for layer in layers)
        added = adapted / plain - 1
        print(f"{tokens} tokens: {plain:.0f} us, {in_eval:.0f} in eval mode, {adapted:.0f} with LoRA ({added:+.0%})")


def time_beside_pytorch(skew: float) -> None:
    packed = random_experts()
    floats = FloatExperts(packed)
    for tokens in TOKENS:
        batch = random_batch(tokens, skew)
        ours = both_passes(packed, *batch)
        theirs = both_passes(floats, *batch)
        error = max(float((got - want).norm() / want.norm()) for got, want in zip(ours(), theirs(), strict=True))
        our_us = wall_us(ours, 5)
        their_us = wall_us(theirs, 5)
        times = f"{our_us:.0f} us, {their_us:.0f} in PyTorch ({their_us / our_us:.2f}x)"
        print(f"{tokens} tokens: {times}, the gradients differ by {error:.3g}")


def step_seconds(model: Any, ids: Tensor) -> float:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return wall_us(step, 3) / 1e6


def time_step(packed: bool, tokens: int = 4096) -> None:
    """On as many layers as fit."""
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=attention, target_parameters=PARAMETERS)
    model = peft.get_peft_model(build(MODELS["qwen3-30b"], packed), config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layers, ids = model.get_decoder().layers, torch.randint(100000, (1, tokens), device="cuda")
    while True:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            rate = tokens / step_seconds(model, ids)
            break
        except torch.OutOfMemoryError:
            del layers[-2:]
            model.zero_grad()
    print(f"{len(layers)} layers: {rate:.0f} tokens/s, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["layer", "beside-pytorch", "step"])
    parser.add_argument("--bf16", action="store_true", help="the step without torch_marlin")
    parser.add_argument("--skew", type=float, default=0.0, help="the spread of the experts' popularity in the layer")
    args = parser.parse_args()
    if args.what == "layer":
        time_layer(args.skew)
    elif args.what == "beside-pytorch":
        time_beside_pytorch(args.skew)
    else:
        time_step(not args.bf16)


if __name__ == "__main__":
    main()
