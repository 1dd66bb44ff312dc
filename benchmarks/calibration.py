"""The time and GPU memory of calibrating a model with random weights, and both scaled up to all its layers.

    python benchmarks/calibration.py --layers 8

The floats start in host memory and go to the GPU one module at a time, as they do while a checkpoint loads. Two layers
are calibrated beforehand, which builds the kernels.
"""

import argparse
import gc
import time
from typing import Any

import torch
from models import MODELS, Model
from transformers import AutoModelForCausalLM

import torch_marlin as tm


def floats(kind: Model, layers: int, device: str) -> Any:
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(kind.config(layers), dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_(std=30)  # tokens then stay distinct, and routing even
    return model.eval().cpu()


def packed_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen3-30b")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--format", help="by default the model's")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    kind = MODELS[args.model]
    on_cuda = torch.device(args.device).type == "cuda"
    ids = torch.randint(kind.sizes["vocab_size"], (args.tokens // args.window, args.window))
    options = {"format": args.format or kind.format, "linears": kind.linears, "device": args.device, "progress": False}
    options["group_size"] = None if args.format else kind.group_size

    if on_cuda:
        tm.quantize_model(floats(kind, 2, args.device), calibration=ids[:2], **options)
    model = floats(kind, args.layers, args.device)
    if on_cuda:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    tm.quantize_model(model, calibration=ids, **options)
    if on_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    total = kind.sizes["num_hidden_layers"]
    print(f"{args.layers} layers on {ids.numel():,} tokens: {seconds:.1f} s")
    print(f"scaled to {total} layers: {seconds * total / args.layers / 60:.1f} minutes")
    if on_cuda:
        others = (total - args.layers) * packed_bytes(model.model.layers[0])
        for name, peak in (
            ("allocated", torch.cuda.max_memory_allocated()),
            ("reserved", torch.cuda.max_memory_reserved()),
        ):
            print(f"peak {name}: {peak / 1e9:.1f} GB, and {(peak + others) / 1e9:.1f} GB with {total} packed layers")


if __name__ == "__main__":
    main()
