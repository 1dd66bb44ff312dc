"""`torch.ops.marlin.*` called directly, as from an engine that keeps its weights as plain tensors and strings."""

import torch

import torch_marlin as tm  # registers the ops

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
tokens, experts, top_k, hidden, intermediate = 5, 8, 2, 512, 256

# Once, at load time. tm.pack and tm.read_weight take weights that are quantized already.
first = tm.quantize(torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5, gated=True)
second = tm.quantize(torch.randn(experts, hidden, intermediate) / intermediate**0.5)
gate_up, gate_up_layout = first.packed, first.layout  # uint8 [experts, bytes], and a string
down, down_layout = second.packed, second.layout

x, logits = torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.randn(tokens, experts)
ids, weights = torch.ops.marlin.topk_route(logits, top_k)
y = torch.ops.marlin.fused_moe(x, ids, weights, gate_up, gate_up_layout, down, down_layout, activation="silu")

codes, scales = torch.ops.marlin.per_token_group_quant(y, 128, torch.int8, scale_layout="col_tma")
print(f"codes {list(codes.shape)}, scales {list(scales.shape)} with strides {scales.stride()}")

gate, up = torch.einsum("tsnk,tk->tsn", first.dequantize()[ids], x.float()).chunk(2, -1)
want = torch.einsum("tshn,tsn,ts->th", second.dequantize()[ids], gate * gate.sigmoid() * up, weights)
print(f"relative difference: {(y - want).norm() / want.norm():.4f}")
