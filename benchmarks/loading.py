"""The rates of saving and loading, on layers of Qwen3-30B-A3B's size with random int4 weights, beside the disk's."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_marlin as tm

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "head_dim": 128}


def report(what: str, nbytes: Callable[[], int], action: Callable[[], object]) -> None:
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    print(f"{what}: {nbytes() / 1e9:.1f} GB in {seconds:.1f} s, {nbytes() / seconds / 1e9:.2f} GB/s", flush=True)


def write_plainly(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=parser.parse_args().layers, **SIZES)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tm.quantize_model(model, linears="int4", progress=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch, "model"), b"x" * (1 << 30)

        def size() -> int:
            return sum(file.stat().st_size for file in folder.iterdir())

        report("a plain write", lambda: len(data), lambda: write_plainly(Path(scratch, "plain"), data))
        report("saving", size, lambda: tm.save_pretrained(model, folder, progress=False))
        report("loading from the page cache", size, lambda: tm.from_pretrained(folder, "cuda", progress=False))


if __name__ == "__main__":
    main()
