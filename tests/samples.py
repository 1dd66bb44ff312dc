"""One call of each op, by token count, for the checks that all ops share."""

import torch
from layer_stacks import Stack
from reference import Layer, random_weight

import torch_marlin as tm


def _fused_moe(device):
    layer = Layer(device, 8, hidden=2880, inner=64, bias=torch.bfloat16, expert_map=torch.arange(9, device=device))
    module = layer.module
    options = {name: getattr(module, name) for name in ("gate_up_bias", "down_bias", "expert_map")}
    return lambda *inputs: tm.ops.fused_moe(*inputs, module.gate_up, module.down, **options), layer.inputs


def _low_rank_moe(device):
    layer = Layer(device, 8, hidden=192, inner=64)
    module = layer.module
    factors = [(_floats(device, 8, 3, k) / 9, _floats(device, 8, 3, n) / 9) for k, n in ((192, 128), (64, 192))]
    return lambda *inputs: tm.ops.low_rank_moe(*inputs, module.gate_up, module.down, *factors), layer.inputs


def _topk_route(device):
    bias = torch.randn(16, device=device)
    options = {"scoring": "sigmoid", "correction_bias": bias, "groups": 4, "kept_groups": 2, "scale": 2.5}
    return lambda logits: tm.ops.topk_route(logits, 3, **options), lambda n: (torch.randn(n, 16, device=device),)


def _moe_align_block_size(device):
    return lambda ids: tm.ops.moe_align_block_size(ids, 16, 8), lambda n: (torch.randint(8, (n, 2), device=device),)


def _moe_wna16_marlin_gemm(device):
    layer = Layer(device)

    def inputs(tokens):
        x, ids, weights = layer.inputs(tokens)
        return x, weights, *tm.ops.moe_align_block_size(ids, 16, 4)

    def call(x, weights, *tables):
        return tm.ops.moe_wna16_marlin_gemm(x, layer.module.down, *tables, 16, top_k=2, topk_weights=weights)

    return call, inputs


def _marlin_gemm(device):
    weight, bias = random_weight((72, 96), device=device)[0], torch.randn(72, device=device)
    return lambda x: tm.ops.marlin_gemm(x, weight, bias), lambda n: (torch.randn(n, 96, device=device).bfloat16(),)


def _per_token_group_quant(device):
    def call(x):
        codes, scales = tm.ops.per_token_group_quant(x, scale_layout="col", ue8m0=True)
        return codes.view(torch.uint8), scales

    return call, lambda n: (torch.randn(n, 640, device=device).bfloat16(),)


def _draws(requests, slots, device):
    with torch.device(device):
        return torch.rand(requests, slots), torch.rand(requests) + 0.5, torch.rand(requests) < 0.5


def _selector_walk(device):
    def inputs(n):
        return (
            torch.randint(99, (n, 3, 5), device=device),
            torch.randn(n, 3, 5, 5, device=device),
            *_draws(n, 3, device),
        )

    return tm.ops.selector_walk, inputs


def _topk_lse(device):
    return lambda logits: tm.ops.topk_lse(logits, 5, 90), lambda n: (torch.randn(n, 3, 99, device=device),)


def _markov_walk(device):
    w1, w2 = torch.randn(2, 99, 32, device=device, dtype=torch.bfloat16)

    def inputs(n):
        return torch.randn(n, 3, 99, device=device), torch.randint(99, (n,), device=device), *_draws(n, 3, device)

    return lambda logits, anchors, *draws: tm.ops.markov_walk(logits, anchors, w1, w2, *draws), inputs


def _lookup_drafts(device):
    return lambda text, positions: tm.ops.lookup_drafts(text, positions, 3), lambda n: (
        torch.randint(3, (n, 20), device=device),
        torch.randint(20, (n,), device=device),
    )


def _schedule_verify_lens(device):
    return lambda confidence: tm.ops.schedule_verify_lens(confidence, 9), lambda n: (torch.rand(n, 3, device=device),)


def _verify_greedy(device):
    return tm.ops.verify_greedy, lambda n: (
        torch.randint(2, (n, 3), device=device),
        torch.randn(n, 4, 2, device=device),
    )


def _verify_sampling(device):
    def inputs(n):
        with torch.device(device):
            return torch.randint(5, (n, 3)), torch.rand(n, 4, 5), torch.rand(n, 3), torch.rand(n), torch.rand(n, 3, 5)

    return tm.ops.verify_sampling, inputs


def _checksum(device):
    return tm.ops.checksum, lambda n: (torch.randint(256, (n, 7), dtype=torch.uint8, device=device),)


def _commit_tokens(device):
    def call(tokens, scores):
        anchors, positions = tokens.new_zeros(tokens.shape[0]), tokens.new_ones(2, tokens.shape[0])
        report = tokens.new_empty((*tokens.shape, 2), dtype=torch.float64)
        tm.ops.commit_tokens(anchors, positions, report, tokens, scores)
        return anchors, positions, report

    return call, lambda n: (torch.randint(-1, 5, (n, 4), device=device), torch.randn(n, 4, 5, device=device))


def _capture_hidden(device):
    buffer = torch.zeros(5000, 24, device=device)

    def call(hidden, residual):
        tm.ops.capture_hidden(buffer, 1, hidden, residual)
        return buffer[: hidden.shape[0]].clone()

    return call, lambda n: (torch.randn(n, 8, device=device), torch.randn(n, 8, device=device))


def _floats(device, *shape):
    return torch.randn(*shape, device=device).bfloat16()


def _rms_norm(device):
    weight = _floats(device, 96)
    return lambda x: tm.ops.rms_norm(x, weight), lambda n: (_floats(device, n, 96),)


def _fused_linear(device):
    weight, bias, norm = random_weight((72, 96), device=device)[0], torch.randn(72, device=device), _floats(device, 96)

    def call(x, residual):
        return tm.ops.fused_linear(x, weight, bias, norm_weight=norm, residual=residual, scale=0.5)

    return call, lambda n: (_floats(device, n, 96), _floats(device, n, 72))


def _fused_qkv(device):
    weights, norm = [random_weight((rows, 96), device=device)[0] for rows in (64, 32, 32)], _floats(device, 96)
    return lambda x: tm.ops.fused_qkv(x, weights, norm_weight=norm), lambda n: (_floats(device, n, 96),)


def _fused_gate_up(device):
    gate, up, weigher = (_floats(device, rows, 96) / 9 for rows in (40, 40, 1))
    return lambda x: tm.ops.fused_gate_up(x, gate, up, weigher=weigher), lambda n: (_floats(device, n, 96),)


def _screened_linear(device):
    weight, norm = _floats(device, 300, 96) / 9, _floats(device, 96)
    sketch = tm.sketch(weight)
    return lambda x: tm.ops.screened_linear(x, weight, sketch, 3, norm_weight=norm), lambda n: (_floats(device, n, 96),)


def _shared_moe(device):
    layer = Layer(device, 8, hidden=192, inner=64)
    shared = [_floats(device, *shape) / 9 for shape in ((40, 192), (40, 192), (192, 40))]
    return lambda *inputs: tm.ops.shared_moe(*inputs, layer.module.gate_up, layer.module.down, shared), layer.inputs


def _fused_router(device):
    weight, norm = _floats(device, 24, 96), _floats(device, 96)
    return lambda x: tm.ops.fused_router(x, weight, 3, norm_weight=norm), lambda n: (_floats(device, n, 96),)


def _attention(op, device):
    cos, sin = torch.randn(2, 8, 8, device=device)

    def inputs(n):
        heads = [_floats(device, n, 2, count, 16) for count in (2, 1, 1)]
        return *heads, *(_floats(device, n, 1, 8, 16) for _ in "kv"), torch.randint(6, (n,), device=device)

    return lambda *tensors: op(*tensors, cos, sin), inputs


def _decode_attention(device):
    return _attention(tm.ops.decode_attention, device)


def _prepare_attention(device):
    return _attention(tm.ops.prepare_attention, device)


def _paged_attention(device):
    def inputs(n):
        heads = [_floats(device, n, 2, count, 16) for count in (2, 1, 1)]
        table = torch.arange(n, dtype=torch.int32, device=device)[:, None]
        angles = (torch.randn(n, 2, 8, device=device) for _ in "cs")
        return *heads, _floats(device, n + 1, 1, 2, 16, 16), table, torch.randint(6, (n,), device=device), *angles

    return tm.ops.paged_attention, inputs


def _decode_layers(device):
    stack = Stack(device, hidden=128, heads=2, key_heads=1, width=32, rotated=32, page_tokens=16)
    pages = _floats(device, 2, 5000, 1, 2, 16, 32)

    def inputs(n):
        table = torch.arange(n, dtype=torch.int32, device=device)[:, None]
        angles = (torch.randn(n, 16, device=device) for _ in "cs")
        return _floats(device, n, 128), table, torch.randint(6, (n,), device=device), *angles

    return lambda x, *places: tm.ops.decode_layers(x, stack.weights, 2, pages, *places), inputs


def _places(device, n):
    """Of n tokens of one request."""
    table = torch.arange(n // 16 + 2, dtype=torch.int32, device=device).repeat(2, 1)
    return torch.zeros(n, dtype=torch.int64, device=device), torch.arange(n, device=device), table


def _store_pages(device):
    table = _places(device, 5000)[2]

    def inputs(n):
        heads = [_floats(device, n, count, 16) for count in (2, 1, 1)]
        angles = (torch.randn(n, 8, device=device) for _ in "cs")
        return *heads, _floats(device, n + 1, 1, 2, 16, 16), *_places(device, n)[:2], *angles

    return lambda q, k, v, pages, *others: tm.ops.store_pages(q, k, v, pages, table, *others), inputs


def _attend_pages(device):
    table = _places(device, 5000)[2]
    pages = _floats(device, table.shape[1], 1, 2, 16, 16)
    return (
        lambda q, *places: tm.ops.attend_pages(q, pages, table, *places),
        lambda n: (_floats(device, n, 2, 16), *_places(device, n)[:2]),
    )


def _store_latents(device):
    table, norm = _places(device, 5000)[2], _floats(device, 16)

    def inputs(n):
        angles = (torch.randn(n, 8, device=device) for _ in "cs")
        tokens = (_floats(device, n, 2, 16), _floats(device, n, 32))
        return *tokens, _floats(device, n + 1, 16, 32), *_places(device, n)[:2], *angles

    def call(q, kv, pages, requests, positions, *angles):
        return tm.ops.store_latents(q, kv, pages, table, requests, positions, norm, *angles)

    return call, inputs


def _attend_latents(device):
    table = _places(device, 5000)[2]
    pages = _floats(device, table.shape[1], 16, 32)
    return (
        lambda q, rotated, *places: tm.ops.attend_latents(q, rotated, pages, table, *places, 0.2),
        lambda n: (_floats(device, n, 2, 16), _floats(device, n, 2, 16), *_places(device, n)[:2]),
    )


def _one_run(device, n):
    return [torch.tensor(each, device=device) for each in ([0, 1], [0, -1], [n, n])]


def _causal_conv(device):
    weight, bias, held = _floats(device, 16, 4), _floats(device, 16), _floats(device, 2, 4, 16)
    return (
        lambda x, *runs: tm.ops.causal_conv(x, weight, held, *runs, bias, silu=True),
        lambda n: (_floats(device, n, 16), *_one_run(device, n)),
    )


def _gated_recurrence(device):
    constants = [torch.randn(2, device=device) for _ in range(3)]
    state = [torch.zeros(2, 2, *shape, device=device) for shape in ((8, 16), (4, 25))]
    state.append(torch.zeros(2, 2, 8, dtype=torch.int32, device=device))

    def call(q, k, v, dt, beta, *runs):
        return tm.ops.gated_recurrence(q, k, v, dt, *constants[:2], *state, *runs, beta=beta, skip=constants[2])

    def inputs(n):
        tokens = (_floats(device, n, *shape) for shape in ((1, 16), (1, 16), (2, 8), (2,), (2,)))
        return *tokens, *_one_run(device, n)

    return call, inputs


def _gated_norm(device):
    weight = _floats(device, 16)
    return lambda x, gate: tm.ops.gated_norm(x, gate, weight), lambda n: [_floats(device, n, 2, 16) for _ in "xg"]


# name -> device -> (function of the inputs, the inputs for a token count)
SAMPLES = {name: globals()[f"_{name}"] for name in tm.ops.__all__}
