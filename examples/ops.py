"""The ops called directly: the fused layer, then the same layer with your own step between the projections."""

import torch

import torch_marlin as tm

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
tokens, experts, top_k, hidden, intermediate = 5, 8, 2, 512, 256
x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
gate_up = tm.quantize(torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5, gated=True)
down = tm.quantize(torch.randn(experts, hidden, intermediate) / intermediate**0.5)

ids, weights = tm.ops.topk_route(torch.randn(tokens, experts), top_k)
fused = tm.ops.fused_moe(x, ids, weights, gate_up, down)

block_size = 16
tables = tm.ops.moe_align_block_size(ids, block_size, experts)
plain_gate_up = gate_up.with_gating(False)  # a copy: make it once, not for each call
gate, up = tm.ops.moe_wna16_marlin_gemm(x, plain_gate_up, *tables, block_size, top_k=top_k).chunk(2, -1)
routes = tm.ops.moe_wna16_marlin_gemm(gate * gate.sigmoid() * up, down, *tables, block_size, topk_weights=weights)
by_hand = routes.view(tokens, top_k, hidden).sum(1)

print(f"relative difference: {(by_hand - fused).norm() / fused.norm():.4f}")
