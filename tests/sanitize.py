"""Runs every kernel family once, for compute-sanitizer. docs/architecture.md has the command.

The arguments name the groups to run. Without any, all run.
"""

import sys

import test_recurrent
import torch
from layer_stacks import LIKE_GPT_OSS, Stack
from reference import MORE_SCHEMES, Layer, Scheme, random_weight
from samples import SAMPLES
from test_gradients import adapted, awkward_layer, gradients, random_factors, token_counts

import torch_marlin as tm

DEVICE = "cuda"
TRAINED = (Scheme(), Scheme("int8", 32, zeros=True, orders=2), Scheme("q2_k", 16), Scheme("affine5"))


def floats(*shape):
    return torch.randn(*shape, device=DEVICE).bfloat16()


def samples():
    for sample in SAMPLES.values():
        call, inputs = sample(DEVICE)
        call(*inputs(5))


def _each_tile(scheme, **options):
    width = 384 if options or scheme.group_size > 32 else 352  # off the tile grid where the groups allow
    layer = Layer(DEVICE, 8, width, width, scheme, **options)
    for tokens in (1, 2, 20, 100, 250, 600):
        x, ids, weights = layer.inputs(tokens)
        ids[-1, 0] = 2**31 - 1
        layer.module(x, ids, weights)


def experts():
    _each_tile(Scheme())
    _each_tile(Scheme("int8", 32, zeros=True, orders=1))
    _each_tile(Scheme("int4", 128), activation_format="fp8")
    _each_tile(Scheme("mxfp4"), activation_format="fp8_token")
    layer = Layer(DEVICE, 8, 384, 384, Scheme("int4", 128), activation="relu2", activation_format="fp8")
    layer.module(*layer.inputs(520))  # the widest FP8 tile

    layer = Layer(DEVICE, 8)
    layers = tm.offload_experts(torch.nn.ModuleList([layer.module, Layer(DEVICE, 8).module]), 1.5e6, DEVICE)
    layers[0](*layer.inputs(2))


def formats():
    for scheme in MORE_SCHEMES:
        _each_tile(scheme)


def long_batches():
    layer = Layer(DEVICE, 128, 2048, 32)
    layer.module(*layer.inputs(4096))  # so many items that the teams claim them, and the sum takes sections
    layer = Layer(DEVICE, 8, 128, 128)
    layer.module(*layer.inputs(9000))  # so many routes that they are counted beforehand


def backward():
    for scheme in TRAINED:
        layer = awkward_layer(DEVICE, scheme)
        for tokens in token_counts("cuda"):
            gradients(layer.module, *layer.inputs(tokens))


def low_rank():
    for scheme in TRAINED:
        layer = awkward_layer(DEVICE, scheme)
        for tokens in token_counts("cuda"):
            gradients(adapted(layer)[0], *layer.inputs(tokens), *random_factors(layer, (3, 17)))
    gradients(adapted(layer)[0], *layer.inputs(2500), *random_factors(layer, (3, 17)))  # several runs an expert

    layer = Layer(DEVICE, 8, 352, 352)
    up = (floats(8, 17, 352), floats(8, 17, 704))
    down = (floats(8, 3, 352), floats(8, 3, 352))
    packed, _ = random_weight((704, 352), device=DEVICE)
    for tokens in (1, 3, 100):
        x, ids, weights = layer.inputs(tokens)
        ids[-1, 0] = -1
        tm.nn.LowRankExperts(layer.module, up, down)(x, ids, weights)
        weight = floats(704, 352) if tokens < 100 else packed  # under racecheck, cuBLAS fails by itself
        tm.ops.fused_linear(x, weight, norm_weight=x[0], low_rank=(up[0][0], up[1][0]))


def dense():
    weight, _ = random_weight((208, 352), device=DEVICE)
    for tokens in (1, 7, 500, 1001, 3000):
        tm.ops.marlin_gemm(floats(tokens, 352), weight)

    weight, _ = random_weight((2048, 1152), device=DEVICE)
    for tokens in (7, 30, 60, 128, 250, 380, 700):  # the tiles for small matrices
        tm.ops.fused_linear(floats(tokens, 1152), weight, norm_weight=floats(1152), settled=True)

    weight, _ = random_weight((2184, 8224), device=DEVICE)
    tm.ops.marlin_gemm(floats(70, 8224), weight)  # K is split


def float_weights():
    tm.ops.fused_linear(floats(2, 650, 512)[:, :3], floats(72, 512), norm_weight=floats(512))
    tm.ops.fused_router(floats(3, 1152), floats(128, 1152), 8, norm_weight=floats(1152))
    head = floats(1043, 512)
    for tokens in (1, 8):
        tm.ops.fused_router(floats(tokens, 512), head[:250], 8, norm_weight=floats(512))  # the largest cluster
        tm.ops.screened_linear(floats(tokens, 512), head, tm.sketch(head), 64, valid_rows=1000, norm_weight=floats(512))


def _places(tokens):
    """A table for two requests, and the rows and positions of their tokens."""
    positions = torch.arange(tokens, device=DEVICE)
    return torch.randperm(50, device=DEVICE).int().view(2, 25), positions // 650, positions % 650


def attention():
    for tokens, window in ((1, None), (8, 100)):  # keys split over blocks, and a ring
        cached = tm.nn.CachedAttention(2, 700, 8, 2, 64, window=window, dtype=torch.bfloat16, device=DEVICE)
        q, k, v = (floats(2, 650, width) for width in (512, 128, 128))
        cached.prefill(q, k, v, lengths := torch.tensor([650, 3], device=DEVICE))
        cached(q[:, :tokens], k[:, :tokens], v[:, :tokens], lengths)
    for fp8, width in ((False, 128), (True, 48)):
        paged = tm.nn.PagedAttention(50, 32, 6, 2, width, window=600, fp8=fp8, dtype=torch.bfloat16, device=DEVICE)
        heads = [floats(700, count * width) for count in (6, 2, 2)]
        table, *places = _places(700)
        paged.prefill(*heads, table, *places)
        for tokens, starts in ((1, [650, 50]), (12, [795, -1])):  # the second goes past the table
            steps = (each[: 2 * tokens].view(2, tokens, -1) for each in heads)
            paged(*steps, table, torch.tensor(starts, device=DEVICE))


def layers():
    for fp8, position, columns in ((False, 300, 16), (True, 700, 40)):  # two passes, and split keys
        for kind in ({"layers": 3, "attention": Scheme("int8", 128)}, LIKE_GPT_OSS | {"hidden": 352}):
            stack = Stack(DEVICE, fp8=fp8, **kind)
            stack.assert_same_bits(*stack.inputs([position], columns))


def wide_attention():
    for width, tokens in ((256, 700), (512, 3), (144, 40)):  # blocks of several tokens, and split keys
        paged = tm.nn.PagedAttention(50, 32, 6, 2, width, rotated=64, dtype=torch.bfloat16, device=DEVICE)
        latent = tm.nn.LatentAttention(50, 32, 20, 32, 64, floats(20 * 64, 512), floats(512))
        places = _places(tokens)
        angles = torch.randn(2, tokens, 32, device=DEVICE)
        paged.prefill(*(floats(tokens, count * width) for count in (6, 2, 2)), *places, *angles)
        # Not the module: under racecheck, cuBLAS's batched product fails with an illegal address.
        turning = floats(tokens, 20, 64)
        turned = tm.ops.store_latents(turning, floats(tokens, 576), latent.pages, *places, latent.norm_weight, *angles)
        tm.ops.attend_latents(floats(tokens, 20, 512), turned, latent.pages, *places, latent.scale)


def recurrent():
    for kind in test_recurrent.KINDS:
        layer = test_recurrent.Layer(kind, DEVICE, torch.bfloat16, 90, 20, 42)
        test_recurrent.check_prompts_and_steps(layer.module, layer.inputs, layer.want)


GROUPS = (
    samples,
    experts,
    formats,
    long_batches,
    backward,
    low_rank,
    dense,
    float_weights,
    attention,
    layers,
    wide_attention,
    recurrent,
)

if __name__ == "__main__":
    by_name = {group.__name__: group for group in GROUPS}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
        torch.cuda.synchronize()
        print(name, "ran", flush=True)
