"""Seconds until a layer's first result. Run it twice with TORCH_MARLIN_CACHE on an empty folder: cold, then cached."""

import time

import torch

import torch_marlin as tm

with torch.device("cuda"):
    layer = tm.nn.Experts.from_float(torch.randn(8, 512, 256).bfloat16(), torch.randn(8, 256, 256).bfloat16())
    inputs = torch.randn(1, 256, dtype=torch.bfloat16), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
torch.cuda.synchronize()
start = time.perf_counter()
layer(*inputs)
torch.cuda.synchronize()
print(f"first call: {time.perf_counter() - start:.3f} s")
