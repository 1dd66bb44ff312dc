"""Qwen3-30B in int4 with experts in host memory: a layer beside the link's rate, or the model in 8 GB."""

import argparse
import gc
import tempfile
from functools import partial

import torch
from layers import SHAPES
from models import MODELS, build, measure
from moe import make_inputs
from timing import replay_us

import torch_marlin as tm


def time_layer() -> None:
    source, target = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True), torch.empty(1 << 28).byte().cuda()
    link = source.nbytes / replay_us([partial(target.copy_, source, non_blocking=True)], 3)
    shape = SHAPES["qwen3-30b"]
    sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
    floats = [torch.randn(shape.experts, *size, device="cuda", dtype=shape.dtype) / size[1] ** 0.5 for size in sizes]
    layers = torch.nn.ModuleList(tm.nn.Experts.from_float(*floats) for _ in range(2))
    expert_bytes = (layers[0].gate_up.nbytes + layers[0].down.nbytes) / shape.experts
    tm.offload_experts(layers, gpu_memory=1.5 * shape.experts * expert_bytes)
    for tokens in (1, 64, 4096):
        inputs = [make_inputs(shape, tokens, skew=0) for _ in range(16 if tokens == 1 else 2)]
        moved = expert_bytes * sum(len(ids.unique()) for _, ids, _ in inputs) / len(inputs)
        time = replay_us([partial(layers[number % 2], *each) for number, each in enumerate(inputs)], 3)
        print(f"{tokens} tokens: {time:.0f} us, {moved / time / 1e3:.1f} of the link's {link / 1e3:.1f} GB/s")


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
    parser.add_argument("what", choices=["layer", "model"])
    time_layer() if parser.parse_args().what == "layer" else time_model()
