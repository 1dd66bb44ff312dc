"""Runs every kernel family once, for compute-sanitizer. docs/architecture.md has the command."""

import test_recurrent as recurrent
import torch
from reference import MORE_SCHEMES, Layer, Scheme, random_weight
from samples import SAMPLES
from test_gradients import adapted, awkward_layer, gradients, random_factors, token_counts

import torch_marlin as tm

for sample in SAMPLES.values():
    call, inputs = sample("cuda")
    call(*inputs(5))

for scheme, options in (
    (Scheme(), {}),
    (Scheme("int8", 32, zeros=True, orders=1), {}),
    (Scheme("int4", 128), {"activation_format": "fp8"}),
    (Scheme("mxfp4"), {"activation_format": "fp8_token"}),
    *((scheme, {}) for scheme in MORE_SCHEMES),
):
    width = 384 if options or scheme.group_size > 32 else 352  # off the tile grid where the groups allow
    layer = Layer("cuda", 8, width, width, scheme, **options)
    for tokens in (1, 2, 20, 100, 250, 600):  # each tile in turn
        x, ids, weights = layer.inputs(tokens)
        ids[-1, 0] = 2**31 - 1
        layer.module(x, ids, weights)

for scheme in (Scheme(), Scheme("int8", 32, zeros=True, orders=2), Scheme("q2_k", 16), Scheme("affine5")):
    layer = awkward_layer("cuda", scheme)
    for tokens in token_counts("cuda"):
        gradients(adapted(layer)[0], *layer.inputs(tokens), *random_factors(layer, (3, 17)))
    gradients(layer.module, *layer.inputs(150))
    gradients(adapted(layer)[0], *layer.inputs(2500), *random_factors(layer, (3, 17)))  # several runs an expert

layer = Layer("cuda", 8, 384, 384, Scheme("int4", 128), activation="relu2", activation_format="fp8")
layer.module(*layer.inputs(520))  # the widest FP8 tile

layer = Layer("cuda", 128, 2048, 32)
layer.module(*layer.inputs(4096))  # so many items that the teams claim them, and the sum takes sections
layer = Layer("cuda", 8, 128, 128)
layer.module(*layer.inputs(9000))  # so many routes that they are counted beforehand

weight, _ = random_weight((208, 352), device="cuda")
for tokens in (1, 7, 500, 1001, 3000):
    tm.ops.marlin_gemm(torch.randn(tokens, 352, device="cuda").bfloat16(), weight)

weight, _ = random_weight((2048, 1152), device="cuda")
for tokens in (7, 30, 60, 128, 250, 380, 700):  # the tiles for small matrices
    x = torch.randn(tokens, 1152, device="cuda").bfloat16()
    tm.ops.fused_linear(x, weight, norm_weight=x[0], settled=True)
tm.ops.fused_router(x[:3], x[:128], 8, norm_weight=x[0])

weight, _ = random_weight((2184, 8224), device="cuda")
tm.ops.marlin_gemm(torch.randn(70, 8224, device="cuda").bfloat16(), weight)  # K is split

layer = Layer("cuda", 8)
layers = tm.offload_experts(torch.nn.ModuleList([layer.module, Layer("cuda", 8).module]), 1.5e6)
layers[0](*layer.inputs(2))

for tokens, window in ((1, None), (8, 100)):  # keys split over blocks, and a ring
    attention = tm.nn.CachedAttention(2, 700, 8, 2, 64, window=window, dtype=torch.bfloat16, device="cuda")
    q, k, v = (torch.randn(2, 650, width, device="cuda").bfloat16() for width in (512, 128, 128))
    attention.prefill(q, k, v, lengths := torch.tensor([650, 3], device="cuda"))
    attention(q[:, :tokens], k[:, :tokens], v[:, :tokens], lengths)
for fp8, width in ((False, 128), (True, 48)):
    paged = tm.nn.PagedAttention(50, 32, 6, 2, width, window=600, fp8=fp8, dtype=torch.bfloat16, device="cuda")
    table = torch.randperm(50, device="cuda").int().view(2, 25)
    heads = [torch.randn(700, count * width, device="cuda").bfloat16() for count in (6, 2, 2)]
    positions = torch.arange(700, device="cuda")
    paged.prefill(*heads, table, positions // 650, positions % 650)
    for tokens, starts in ((1, [650, 50]), (12, [795, -1])):  # the second goes past the table
        paged(*(each[: 2 * tokens].view(2, tokens, -1) for each in heads), table, torch.tensor(starts, device="cuda"))

for width, tokens in ((256, 700), (512, 3), (144, 40)):  # blocks of several tokens, and split keys
    paged = tm.nn.PagedAttention(50, 32, 6, 2, width, rotated=64, dtype=torch.bfloat16, device="cuda")
    expansion = torch.randn(20 * 64, 512, device="cuda").bfloat16()
    latent = tm.nn.LatentAttention(50, 32, 20, 32, 64, expansion, expansion[0])
    places = (table, positions[:tokens] // 650, positions[:tokens] % 650, *torch.randn(2, tokens, 32, device="cuda"))
    paged.prefill(*(torch.randn(tokens, count * width, device="cuda").bfloat16() for count in (6, 2, 2)), *places)
    # Not the module: under racecheck, cuBLAS's batched product fails with an illegal address.
    sizes = ((20, 512), (20, 64), (576,))
    plain, turning, kv = (torch.randn(tokens, *size, device="cuda").bfloat16() for size in sizes)
    turned = tm.ops.store_latents(turning, kv, latent.pages, *places[:3], latent.norm_weight, *places[3:])
    tm.ops.attend_latents(plain, turned, latent.pages, *places[:3], latent.scale)

for kind in recurrent.KINDS:
    layer = recurrent.Layer(kind, "cuda", torch.bfloat16, 90, 20, 42)
    recurrent.check_prompts_and_steps(layer.module, layer.inputs, layer.want)

layer = Layer("cuda", 8, 352, 352)
factors = [
    tuple(torch.randn(8, rank, n, device="cuda").bfloat16() for n in sizes)
    for rank, sizes in ((17, (352, 704)), (3, (352, 352)))
]
for tokens in (1, 3, 100):
    x, ids, weights = layer.inputs(tokens)
    ids[-1, 0] = -1
    tm.nn.LowRankExperts(layer.module, *factors)(x, ids, weights)
    tm.ops.fused_linear(x, x.new_ones(704, 352), norm_weight=x[0], low_rank=(factors[0][0][0], factors[0][1][0]))
tm.ops.fused_linear(q[:, :3], k[0, :72].repeat(1, 4), norm_weight=q[0, 0])

head = torch.randn(1043, 512, device="cuda").bfloat16()
for tokens in (1, 8):
    tm.ops.fused_router(q[0, :tokens], head[:250], 8, norm_weight=q[0, 0])  # the largest cluster
    tm.ops.screened_linear(q[0, :tokens], head, tm.sketch(head), 64, valid_rows=1000, norm_weight=q[0, 0])
torch.cuda.synchronize()
print("every kernel family ran")
