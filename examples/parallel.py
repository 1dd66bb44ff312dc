"""One MoE layer over several processes: torchrun --nproc-per-node 2 examples/parallel.py [expert|tensor]"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import torch_marlin as tm

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)  # every rank builds the same layer; tm.from_pretrained(..., mesh=mesh) loads only its share
experts = tm.nn.Experts.from_float(torch.randn(6, 1024, 256) / 16, torch.randn(6, 256, 512) / 22)
moe = tm.nn.MoE(tm.nn.Router(torch.randn(6, 256), top_k=2), experts).to(device)
x = torch.randn(5, 256, dtype=torch.bfloat16).to(device)

whole = moe(x)
split = tm.shard(moe, mesh, sys.argv[1] if len(sys.argv) > 1 else "expert")(x)
if dist.get_rank() == 0:
    print(f"{moe.experts}\nrelative difference: {(split - whole).norm() / whole.norm():.4f}")
dist.destroy_process_group()
