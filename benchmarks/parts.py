"""Times what surrounds the expert layer: formats, the dense product, packing, and the small ops. Microseconds."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from timing import Ceilings, replay_us, wall_us
from torch import Tensor

import torch_marlin as tm

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768  # Qwen3-30B-A3B
VOCAB = 151936
QUANTIZED_TOKENS = (1, 64, 1024, 16384)
WALKS = (1, 7, 16), (64, 7, 16), (1, 15, 16), (64, 15, 32)  # requests, slots, candidates
SHAPES = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)


def bf16(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def routed(tokens: int) -> tuple[Tensor, ...]:
    return bf16(tokens, HIDDEN), *tm.ops.topk_route(torch.randn(tokens, EXPERTS), TOP_K)


def with_activation_order(shape: tuple[int, int, int]) -> tm.QuantizedWeight:
    scales = (bf16(*shape[:2], shape[2] // 128).abs() + 1) / 300
    g_idx = torch.rand(shape[0], shape[2]).argsort() // 128
    return tm.pack(torch.randint(16, shape, dtype=torch.uint8), scales, "int4", g_idx=g_idx)


def formats(ceilings: Ceilings) -> None:
    floats = [bf16(*shape) / shape[2] ** 0.5 for shape in SHAPES]
    names = ("int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8", "int2", "int3", "int5", "int6", "affine4")
    names += ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs")
    layers = {name: tm.nn.Experts.from_float(*floats, name) for name in names}
    layers |= {
        f"{name} with zeros": tm.nn.Experts.from_float(*floats, name, symmetric=False) for name in ("int4", "int8")
    }
    layers["int4 with order"] = tm.nn.Experts(*map(with_activation_order, SHAPES))
    layers["int4, batch invariant"] = tm.nn.Experts.from_float(*floats, batch_invariant=True)
    tm.warm_up(torch.nn.ModuleDict(layers), torch.bfloat16, progress=False)
    batches = {tokens: [routed(tokens) for _ in range(24 if tokens < 128 else 6)] for tokens in (1, 64, 4096)}
    for name, layer in layers.items():
        copies, cells = [layer, copy.deepcopy(layer), copy.deepcopy(layer)], []
        for tokens, batch in batches.items():
            used = sum(len(ids.unique()) for _, ids, _ in batch) / len(batch) / EXPERTS
            moved = used * (layer.gate_up.nbytes + layer.down.nbytes) + 4 * tokens * HIDDEN
            us = replay_us([partial(copies[index % 3], *inputs) for index, inputs in enumerate(batch)])
            floor = ceilings.floor_us(moved, 6 * tokens * TOP_K * HIDDEN * INNER)
            cells.append(f"{tokens} tokens {us:.1f} ({us / floor:.2f}x floor)")
        print(name, *cells, sep=" | ")

    layer = layers["int4"]
    inputs = routed(1)
    with torch._C.DisableTorchFunction():  # the default-device context costs host time of its own
        print(f"one token without a graph: {wall_us(partial(layer, *inputs)):.1f}")
    for tokens in (4096, 16384, 40960):
        call = partial(layer, *routed(tokens))
        torch.cuda.reset_peak_memory_stats()
        out_bytes = call().nbytes
        scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() - out_bytes
        print(f"{tokens} tokens: {replay_us([call] * 2):.0f}, scratch {scratch / 1e6:.1f} MB")


def dense(ceilings: Ceilings) -> None:
    floats = bf16(8192, 8192)
    weights = [tm.quantize(floats) for _ in range(6)]
    for tokens in (1, 4, 8, 16, 32, 64, 128, 512, 4096):
        x, repeats = bf16(tokens, 8192), 4 if tokens <= 128 else 1
        us = replay_us([partial(tm.ops.marlin_gemm, x, weight) for weight in weights] * repeats)
        cublas = replay_us([partial(torch.nn.functional.linear, x, floats)] * 6)
        share = (weights[0].nbytes + 2 * x.nbytes) / ceilings.bytes_per_us / us
        print(f"dense, {tokens} tokens: {us:.1f}, {share:.0%} of the bandwidth, {cublas / us:.2f}x bf16 cuBLAS")


def head(ceilings: Ceilings) -> None:
    """Random weights spread the logits less than trained ones do, so the screen rules out fewer rows."""
    weight, norm = bf16(VOCAB, HIDDEN) / 50, torch.ones(HIDDEN, dtype=torch.bfloat16)
    sketches = {name: tm.sketch(weight, name) for name in ("int8", "int6")}
    for tokens in (1, 2, 4, 8):
        inputs = bf16(6, tokens, HIDDEN)
        whole = replay_us([partial(tm.ops.fused_linear, x, weight, norm_weight=norm) for x in inputs])
        cells = [f"whole {whole:.1f} ({whole * ceilings.bytes_per_us / weight.nbytes:.2f}x floor)"]
        for (name, sketch), top_k in product(sketches.items(), (1, 64)):
            calls = [partial(tm.ops.screened_linear, x, weight, sketch, top_k, norm_weight=norm) for x in inputs]
            cells.append(f"{name}, best {top_k}: {replay_us(calls):.1f}")
        print(f"LM head, {tokens} tokens", *cells, sep=" | ")


def shared(ceilings: Ceilings) -> None:
    """Experts, top_k, hidden, their width and the shared expert's, as in Qwen3.5-35B and GLM-4.7-Flash."""
    for experts, top_k, hidden, inner, width in ((256, 8, 2048, 512, 512), (64, 4, 2048, 1536, 1536)):
        first = tm.nn.Experts.from_float(bf16(experts, 2 * inner, hidden) / 45, bf16(experts, hidden, inner) / 45)
        layers = [copy.deepcopy(first) for _ in range(16)]  # so that no shared expert stays in the L2 cache
        weights = [(bf16(width, hidden) / 45, bf16(width, hidden) / 45, bf16(hidden, width) / 45) for _ in layers]
        joined = [tm.nn.SharedExperts(layer, *own) for layer, own in zip(layers, weights, strict=True)]
        mlps = [tm.nn.FusedMlp(*own) for own in weights]

        def one_by_one(layer: tm.nn.Experts, mlp: tm.nn.FusedMlp, x: Tensor, *routes: Tensor) -> None:
            layer(x, *routes, residual=mlp(x))

        for tokens in (1, 2, 4, 8):
            inputs = (bf16(tokens, hidden), *tm.ops.topk_route(torch.randn(tokens, experts), top_k))
            inside = replay_us([partial(each, *inputs) for each in joined])
            before = replay_us([partial(one_by_one, *pair, *inputs) for pair in zip(layers, mlps, strict=True)])
            print(f"a shared expert of {width}, {tokens} tokens: {inside:.1f} inside, {before:.1f} before the others")


def packing(ceilings: Ceilings) -> None:
    codes, scales = torch.randint(16, (512, 1024, 2048), dtype=torch.uint8), bf16(512, 1024, 16)
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        weight = tm.pack(codes, scales, "int4", gated=True)
        torch.cuda.synchronize()
    print(f"packing: {weight.nbytes / (time.perf_counter() - start) / 1e9:.1f} GB/s of packed bytes")


def quantization(ceilings: Ceilings) -> None:
    for tokens in QUANTIZED_TOKENS:
        for options in ({}, {"scale_layout": "packed"}, {"silu_mul": True}):
            inputs = bf16(12, tokens, 7168 * (1 + options.get("silu_mul", False)))
            us = replay_us([partial(tm.ops.per_token_group_quant, x, **options) for x in inputs] * 2)
            share = (inputs[0].nbytes + tokens * 7168) / ceilings.bytes_per_us / us
            print(f"group quant, {tokens} tokens, {options}: {us:.2f}, {share:.0%} of the bandwidth")


def draws(requests: int, slots: int, greedy: bool) -> tuple[Tensor, ...]:
    return torch.rand(requests, slots), torch.ones(requests), torch.full((requests,), greedy)


def speculative(ceilings: Ceilings) -> None:
    def plain_topk_lse(logits: Tensor, k: int) -> tuple[Tensor, ...]:
        return *logits.float().topk(k), logits.float().logsumexp(-1)

    def plain_verify_greedy(drafts: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        best = logits.argmax(-1)
        accepted = (drafts == best[:, :-1]).cumprod(1).sum(1, keepdim=True)
        rows = torch.arange(best.shape[1], device=best.device)
        return accepted, best.gather(1, accepted), best.masked_fill(rows > accepted, -1)

    logits, drafts, (w1, w2) = bf16(1, 8, VOCAB), torch.randint(VOCAB, (1, 7)), bf16(2, VOCAB, 256) / 16
    for greedy in (True, False):
        for shape in WALKS:
            inputs = torch.randint(VOCAB, shape), torch.randn(*shape, shape[2]), *draws(*shape[:2], greedy)
            print(f"selector_walk {shape}, {greedy=}: {replay_us([partial(tm.ops.selector_walk, *inputs)] * 24):.2f}")
        call = partial(
            tm.ops.markov_walk, logits[:, :7], drafts[:, 0], w1, w2, *draws(1, 7, greedy), return_q=not greedy
        )
        print(f"markov_walk, {greedy=}: {replay_us([call] * 6) / 7:.1f} a slot")
    for plain, inputs in ((plain_topk_lse, (logits[:, :7], 16)), (plain_verify_greedy, (drafts, logits))):
        name = plain.__name__.removeprefix("plain_")
        ours, theirs = (
            replay_us([partial(run, *inputs)] * 24) for run in (getattr(tm.ops, name), torch.compile(plain))
        )
        print(f"{name}: {ours:.1f}, compiled PyTorch {theirs:.1f}")


def sglang(ceilings: Ceilings) -> None:
    """SGLang 1.0.1's group quantization and selector walk, which must be installed."""
    from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant
    from sglang.kernels.ops.speculative.dflash import selector_walk_triton

    def quantize(x: Tensor) -> object:
        scales = x.new_empty(len(x), x.shape[1] // 128, dtype=torch.float32)
        return per_token_group_quant(x, torch.empty_like(x, dtype=torch.float8_e4m3fn), scales, 128, False)

    for tokens in QUANTIZED_TOKENS:
        us = replay_us([partial(quantize, x) for x in bf16(24, tokens, 7168)])
        print(f"SGLang's group quant, {tokens} tokens: {us:.2f}")
    for greedy in (True, False):
        for shape in WALKS:
            uniforms, temperatures, greedy_mask = draws(*shape[:2], greedy)
            call = partial(
                selector_walk_triton,
                candidate_ids=torch.randint(VOCAB, shape),
                scores=torch.randn(*shape, shape[2]),
                uniforms=uniforms,
                temperatures=temperatures,
                greedy_mask=greedy_mask,
            )
            print(f"SGLang's selector walk {shape}, {greedy=}: {replay_us([call] * 24):.2f}")


PARTS: dict[str, Callable[[Ceilings], None]] = {
    part.__name__: part for part in (formats, dense, head, shared, packing, quantization, speculative, sglang)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[name for name in PARTS if name != "sglang"])
    chosen = parser.parse_args().parts
    with torch.inference_mode(), torch.device("cuda"):
        print(measured := Ceilings.measure())
        for part in chosen:
            PARTS[part](measured)
