"""Qwen3-30B in int4 with experts in host memory: a layer by its misses, the model in 8 GB, or at set hit rates."""

import argparse
import copy
import gc
import tempfile
from functools import partial
from unittest import mock

import torch
from layers import SHAPES
from models import MODELS, build, measure
from moe import make_inputs
from timing import replay_us
from torch import Tensor

import torch_marlin as tm

SHAPE = SHAPES["qwen3-30b"]
LAYERS = 8  # so that the experts in use do not stay in the L2 cache
MISSES = (0, 1, 2, 4, 8)


def layer_bytes(layer: tm.nn.Experts) -> int:
    return layer.gate_up.nbytes + layer.down.nbytes


def resident_layers() -> torch.nn.ModuleList:
    sizes = (2 * SHAPE.intermediate, SHAPE.hidden), (SHAPE.hidden, SHAPE.intermediate)
    floats = [torch.randn(SHAPE.experts, *size, device="cuda", dtype=SHAPE.dtype) / size[1] ** 0.5 for size in sizes]
    return torch.nn.ModuleList(tm.nn.Experts.from_float(*floats) for _ in range(LAYERS))


def with_a_quarter_held(layers: torch.nn.ModuleList) -> torch.nn.ModuleList:
    return tm.offload_experts(copy.deepcopy(layers), gpu_memory=(LAYERS / 4 + 1) * layer_bytes(layers[0]))


def scripted_routes(misses: int) -> list[Tensor]:
    """Some experts serve every token. The others take turns, and have lost their slots before they come again."""
    steady = torch.arange(SHAPE.top_k - misses)
    others = torch.arange(len(steady), SHAPE.experts)
    turns = others[: len(others) // misses * misses].view(-1, misses) if misses else [others[:0]] * 16
    return [torch.cat((steady, turn))[None].int().cuda() for turn in turns]


def one_token_us(layers: torch.nn.ModuleList, misses: int) -> float:
    x, _, weights = make_inputs(SHAPE, 1, skew=0)
    return replay_us([partial(layer, x, ids, weights) for ids in scripted_routes(misses) for layer in layers], 3)


def added_us() -> dict[int, float]:
    """By the misses of a token, what a layer with a cache takes beyond a resident one."""
    layers = resident_layers()
    return {each: one_token_us(with_a_quarter_held(layers), each) - one_token_us(layers, each) for each in MISSES}


def time_layer() -> None:
    source = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    link = source.nbytes / replay_us([partial(target.copy_, source, non_blocking=True)], 3)
    print(f"the link: {link / 1e3:.1f} GB/s")
    layers = with_a_quarter_held(resident_layers())
    expert_bytes = layer_bytes(layers[0]) / SHAPE.experts
    for misses, time in added_us().items():
        print(f"1 token, {misses} misses: {time:.1f} us more, {misses * expert_bytes / time / 1e3:.1f} GB/s")
    for tokens in (64, 4096):
        x, ids, weights = make_inputs(SHAPE, tokens, skew=0)
        moved = expert_bytes * (len(ids.unique()) - SHAPE.experts // 4)
        time = replay_us([partial(layer, x, ids, weights) for layer in layers], 3)
        print(f"{tokens} tokens: {time:.0f} us, {moved / time / 1e3:.1f} GB/s")


def time_hit_rates() -> None:
    """Random weights route without locality, so this adds the layers' times on scripted routes to a resident step."""
    added = added_us()
    model = build(MODELS["qwen3-30b"])
    with mock.patch("torch_marlin._decoder.stack.Stack.of", return_value=None):  # cached layers run one by one
        step_ms = measure(partial(tm.generate, model), "1x128")["step_ms"]
    for misses, time in added.items():
        rate = 1e3 / (step_ms + model.config.num_hidden_layers * time / 1e3)
        print(f"at a set hit rate of {1 - misses / SHAPE.top_k:.1%}: {rate:.1f} tokens/s")


def time_model(limit: float = 8e9, context: float = 0.8e9, weights: float = 6.5e9) -> None:
    """context: what CUDA takes outside torch's allocator."""
    with tempfile.TemporaryDirectory() as folder:
        tm.save_pretrained(build(MODELS["qwen3-30b"]), folder, progress=False)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction((limit - context) / torch.cuda.mem_get_info()[1])
        model = tm.from_pretrained(folder, gpu_memory=weights, progress=False)
    print(f"loading took at most {torch.cuda.max_memory_reserved() / 1e9:.2f} GB of a budget of {weights / 1e9}")
    times = measure(partial(tm.generate, model), "1x128")
    free, total = torch.cuda.mem_get_info()
    print(f"{1e3 / times['step_ms']:.1f} tokens/s after {times['prefill_ms']:.0f} ms, in {(total - free) / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = {"layer": time_layer, "model": time_model, "rates": time_hit_rates}
    parser.add_argument("what", choices=commands)
    with torch.no_grad():
        commands[parser.parse_args().what]()
