"""Random shapes, formats and routing. TORCH_MARLIN_TEST_CASES=2000 runs the long set."""

import os
import random

import pytest
import torch
from reference import SCHEMES, Layer

CASES = int(os.environ.get("TORCH_MARLIN_TEST_CASES", 32))


@pytest.mark.parametrize("seed", range(CASES))
def test_random_layer(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    scheme, experts = SCHEMES[seed % len(SCHEMES)], draw.choice([1, 2, 5, 16, 70])
    hidden, inner = (max(32, scheme.group_size) * draw.randint(1, 7) for _ in range(2))
    options = {"bias": draw.choice([None, torch.bfloat16, torch.float32]), "batch_invariant": draw.random() < 0.2}
    if draw.random() < 0.3:
        options["expert_map"] = torch.randint(-1, experts + 1, (2 * experts,), device=device)
    layer = Layer(device, experts, hidden, inner, scheme, **options)
    tokens, top_k = int(2 ** draw.uniform(0, 10)), draw.randint(1, min(experts, 8))
    x, ids, weights = layer.inputs(
        tokens, top_k, draw.choice([torch.bfloat16, torch.float16]), skew=draw.choice([0, 1, 5])
    )
    if draw.random() < 0.3:  # repeated and stale ids
        ids = torch.randint_like(ids, -2, experts + 2, dtype=torch.int64)
    layer.check(x, ids, weights)
