"""A quantized MoE layer in your own model."""

import torch
from torch import Tensor

import torch_marlin as tm

device = "cuda" if torch.cuda.is_available() else "cpu"
experts, hidden, intermediate = 8, 512, 256


class Block(torch.nn.Module):
    def __init__(self, router: Tensor, gate_up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.norm = torch.nn.RMSNorm(hidden)
        self.moe = tm.nn.MoE(tm.nn.Router(router, top_k=2), tm.nn.Experts.from_float(gate_up, down, format="int4"))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.moe(self.norm(x))


block = Block(
    router=torch.randn(experts, hidden) / hidden**0.5,
    gate_up=torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5,  # the gate's rows, then the up's
    down=torch.randn(experts, hidden, intermediate) / intermediate**0.5,
).to(device, torch.bfloat16)
tm.warm_up(block)  # optional: the first call would compile the kernels too

with torch.inference_mode():
    y = block(torch.randn(2, 5, hidden, device=device, dtype=torch.bfloat16))
print(block, y.shape, sep="\n")
