"""Schemas and error messages, pinned so that a change shows in review. EXPECTTEST_ACCEPT=1 rewrites them."""

import pytest
import torch
from reference import Layer

import torch_marlin as tm

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline


def messages(*calls):
    lines = []
    for call in calls:
        with pytest.raises((ValueError, TypeError)) as caught:
            call()
        lines.append(str(caught.value))
    return "\n".join(lines)


def test_schemas():
    assert_expected_inline(
        "\n".join(str(getattr(torch.ops.marlin, name).default._schema) for name in tm.ops.__all__),
        """\
marlin::attend_latents(Tensor q, Tensor q_rotated, Tensor pages, Tensor page_table, Tensor requests, Tensor positions, float scale) -> Tensor
marlin::attend_pages(Tensor q, Tensor pages, Tensor page_table, Tensor requests, Tensor positions, Tensor? page_scales=None, Tensor? sinks=None, int? window=None, float? scale=None, Tensor? distance_bias=None) -> Tensor
marlin::capture_hidden(Tensor(a!) buffer, int slot, Tensor hidden, Tensor? residual=None) -> ()
marlin::causal_conv(Tensor x, Tensor weight, Tensor(a!) inputs, Tensor slots, Tensor positions, Tensor ends, Tensor? bias=None, bool silu=False, bool settled=False) -> Tensor
marlin::checksum(Tensor x) -> Tensor
marlin::commit_tokens(Tensor(a!) anchors, Tensor(b!) positions, Tensor(c!) report, Tensor tokens, Tensor scores, Tensor? active=None) -> ()
marlin::decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor positions, Tensor? cos=None, Tensor? sin=None, Tensor? q_norm=None, Tensor? k_norm=None, float eps=9.9999999999999995e-07, Tensor? sinks=None, int? window=None, float? scale=None, bool causal=True, bool settled=False) -> Tensor
marlin::decode_layers(Tensor x, Tensor[] q, Tensor[] k, Tensor[] v, Tensor[] out, Tensor[] gate_up, Tensor[] down, str? q_layout, str? k_layout, str? v_layout, str? out_layout, str gate_up_layout, str down_layout, Tensor[] attention_norm, Tensor[] experts_norm, Tensor[] router, Tensor[] q_norm, Tensor[] k_norm, Tensor[] q_bias, Tensor[] k_bias, Tensor[] v_bias, Tensor[] out_bias, Tensor[] router_bias, Tensor[] gate_up_bias, Tensor[] down_bias, Tensor[] sinks, int top_k, Tensor(a!) pages, Tensor page_table, Tensor positions, Tensor? cos=None, Tensor? sin=None, Tensor(b!)? page_scales=None, float eps=9.9999999999999995e-07, int? window=None, float? scale=None, str activation="silu", float? alpha=None, float? limit=None, float branch_scale=1., int[] global_layers=[], Tensor(c!)? global_pages=None, Tensor? global_table=None, Tensor(d!)? global_scales=None) -> Tensor
marlin::fused_gate_up(Tensor x, Tensor? gate, str? gate_layout, Tensor up, str? up_layout, Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, str activation="silu", float? alpha=None, float? limit=None, Tensor? weigher=None, bool settled=False, Tensor? gate_a=None, Tensor? gate_b=None, Tensor? up_a=None, Tensor? up_b=None) -> Tensor
marlin::fused_linear(Tensor x, Tensor weight, str? layout, Tensor? bias=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, Tensor? residual=None, float scale=1., bool settled=False, Tensor? a=None, Tensor? b=None) -> Tensor
marlin::fused_moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, str gate_up_layout, Tensor down, str down_layout, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? expert_map=None, str activation="silu", float? alpha=None, float? limit=None, bool batch_invariant=False, str? activation_format=None, Tensor? x_scales=None, ScalarType? out_dtype=None, bool apply_router_weight_on_input=False, Tensor? residual=None) -> Tensor
marlin::fused_qkv(Tensor x, Tensor q, str? q_layout, Tensor k, str? k_layout, Tensor? v, str? v_layout, Tensor? q_bias=None, Tensor? k_bias=None, Tensor? v_bias=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, bool settled=False, Tensor? q_a=None, Tensor? q_b=None, Tensor? k_a=None, Tensor? k_b=None, Tensor? v_a=None, Tensor? v_b=None) -> (Tensor, Tensor, Tensor)
marlin::fused_router(Tensor x, Tensor weight, int top_k, Tensor? bias=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, str scoring="softmax", bool renormalize=True, Tensor? correction_bias=None, int groups=1, int? kept_groups=None, float scale=1., bool float32_logits=False, ScalarType? ids_dtype=None, bool settled=False, Tensor? expert_scales=None) -> (Tensor, Tensor, Tensor, Tensor)
marlin::gated_norm(Tensor x, Tensor gate, Tensor? weight=None, float eps=9.9999999999999995e-07, str activation="silu", bool gate_first=False) -> Tensor
marlin::gated_recurrence(Tensor q, Tensor k, Tensor v, Tensor dt, Tensor a_log, Tensor dt_bias, Tensor(a!) states, Tensor(b!) log, Tensor(c!) folded, Tensor slots, Tensor positions, Tensor ends, Tensor? beta=None, Tensor? skip=None, bool settled=False) -> Tensor
marlin::lookup_drafts(Tensor text, Tensor positions, int count, int longest=16) -> (Tensor, Tensor)
marlin::low_rank_moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, str gate_up_layout, Tensor down, str down_layout, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? expert_map=None, str activation="silu", float? alpha=None, float? limit=None, bool batch_invariant=False, str? activation_format=None, Tensor? x_scales=None, ScalarType? out_dtype=None, bool apply_router_weight_on_input=False, Tensor? residual=None, Tensor? gate_up_a=None, Tensor? gate_up_b=None, Tensor? down_a=None, Tensor? down_b=None) -> Tensor
marlin::markov_walk(Tensor base_logits, Tensor anchor_ids, Tensor w1, Tensor w2, Tensor uniforms, Tensor temperatures, Tensor greedy_mask, int? valid_vocab=None, bool return_q=True) -> (Tensor, Tensor)
marlin::marlin_gemm(Tensor x, Tensor weight, str layout, Tensor? bias=None, bool batch_invariant=False, str? activation_format=None) -> Tensor
marlin::moe_align_block_size(Tensor topk_ids, int block_size, int experts, Tensor? expert_map=None) -> (Tensor, Tensor, Tensor)
marlin::moe_wna16_marlin_gemm(Tensor x, Tensor weight, str layout, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_padded, int block_size, int top_k=1, Tensor? bias=None, Tensor? topk_weights=None) -> Tensor
marlin::paged_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) pages, Tensor page_table, Tensor positions, Tensor? cos=None, Tensor? sin=None, Tensor(b!)? page_scales=None, Tensor? q_norm=None, Tensor? k_norm=None, float eps=9.9999999999999995e-07, Tensor? sinks=None, int? window=None, float? scale=None, bool causal=True, bool settled=False) -> Tensor
marlin::per_token_group_quant(Tensor x, int group_size=128, ScalarType? dtype=None, str scale_layout="row", bool ue8m0=False, float eps=1e-10, bool silu_mul=False, Tensor? masked_m=None) -> (Tensor, Tensor)
marlin::prepare_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor positions, Tensor? cos=None, Tensor? sin=None, Tensor? q_norm=None, Tensor? k_norm=None, float eps=9.9999999999999995e-07, Tensor? lengths=None, Tensor? cache_rows=None) -> (Tensor, Tensor)
marlin::rms_norm(Tensor x, Tensor weight, float eps=9.9999999999999995e-07, Tensor? residual=None, Tensor? scale=None) -> Tensor
marlin::schedule_verify_lens(Tensor confidence, Tensor budget, float survival_eps=9.9999999999999995e-07) -> Tensor
marlin::screened_linear(Tensor x, Tensor weight, Tensor sketch, str sketch_layout, Tensor errors, int top_k=1, int? valid_rows=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, float? cap=None, bool settled=False) -> Tensor
marlin::selector_walk(Tensor candidate_ids, Tensor scores, Tensor uniforms, Tensor temperatures, Tensor greedy_mask) -> (Tensor, Tensor)
marlin::shared_moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, str gate_up_layout, Tensor down, str down_layout, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? expert_map=None, str activation="silu", float? alpha=None, float? limit=None, bool batch_invariant=False, str? activation_format=None, Tensor? x_scales=None, ScalarType? out_dtype=None, bool apply_router_weight_on_input=False, Tensor? residual=None, Tensor? shared_gate=None, Tensor? shared_up=None, Tensor? shared_down=None, Tensor? shared_weigher=None, float shared_scale=1.) -> Tensor
marlin::store_latents(Tensor q, Tensor kv, Tensor(a!) pages, Tensor page_table, Tensor requests, Tensor positions, Tensor norm_weight, Tensor? cos=None, Tensor? sin=None, float eps=9.9999999999999995e-07, bool interleaved=False) -> Tensor
marlin::store_pages(Tensor q, Tensor k, Tensor v, Tensor(a!) pages, Tensor page_table, Tensor requests, Tensor positions, Tensor? cos=None, Tensor? sin=None, Tensor(b!)? page_scales=None, Tensor? q_norm=None, Tensor? k_norm=None, float eps=9.9999999999999995e-07) -> (Tensor, Tensor)
marlin::topk_lse(Tensor logits, int k, int? valid_vocab=None) -> (Tensor, Tensor, Tensor)
marlin::topk_route(Tensor logits, int top_k, str scoring="softmax", bool renormalize=True, Tensor? correction_bias=None, int groups=1, int? kept_groups=None, float scale=1.) -> (Tensor, Tensor)
marlin::verify_greedy(Tensor draft_tokens, Tensor target_logits, Tensor? verify_lens=None, int? valid_vocab=None) -> (Tensor, Tensor, Tensor)
marlin::verify_sampling(Tensor draft_tokens, Tensor target_probs, Tensor uniforms, Tensor bonus_uniforms, Tensor? draft_probs=None, Tensor? draft_ids=None, Tensor? verify_lens=None) -> (Tensor, Tensor, Tensor)""",
    )


def test_layer_errors():
    layer = Layer("cpu")
    experts, (x, ids, weights) = layer.module, layer.inputs(3)
    gate_up, down = experts.gate_up, experts.down
    text = messages(
        lambda: experts(x[:, :200], ids, weights),
        lambda: experts(x[None], ids, weights),
        lambda: experts(x.double(), ids, weights),
        lambda: experts(x, ids[:2], weights),
        lambda: experts(x, ids.float(), weights),
        lambda: experts(x, ids, weights[:, :1]),
        lambda: tm.ops.fused_moe(x, ids, weights, gate_up.with_gating(False), down),
        lambda: tm.ops.fused_moe(x, ids, weights, layer.gate_up, down),
        lambda: tm.nn.Experts(layer.gate_up, down),
        lambda: tm.nn.Experts(down, down),
        lambda: tm.nn.Experts(gate_up, down, "mish"),
        lambda: tm.nn.Experts(gate_up, down, "swiglu_clamp"),
        lambda: tm.nn.Experts(gate_up, down, limit=7.0),
        lambda: tm.nn.Experts(gate_up, down, "swiglu_clamp", limit="7"),
        lambda: tm.nn.Experts(gate_up, down, "swiglu_oai", alpha="1"),
        lambda: tm.nn.Experts(gate_up, down, down_bias=torch.ones(0)),
        lambda: tm.nn.Experts(gate_up, down, expert_map=torch.ones(4)),
        lambda: tm.nn.MoE(tm.nn.Router(torch.ones(5, 256), 2), experts),
        lambda: tm.ops.marlin_gemm(x, down),
    )
    assert_expected_inline(
        text,
        """\
x: shape must be [tokens, 256], got [3, 200]
x: shape must be [tokens, 256], got [1, 3, 256]
x: dtype must be torch.bfloat16 or torch.float16 or torch.float32 on cpu, got torch.float64
topk_ids: shape must be [3, top_k], got [2, 2]
topk_ids: dtype must be torch.int32 or torch.int64 on cpu, got torch.float32
topk_weights: shape must be [3, 2], got [3, 1]
gate_up: must be packed with gated=True here, got gated=False; convert it once with .with_gating(True)
gate_up: must be a QuantizedWeight from quantize or pack, got Tensor
gate_up: must be a QuantizedWeight (from_float takes floats), got Tensor
down: matrices must be [256, 128] to follow gate_up's [256, 256] and 'silu', got [256, 256]
activation: must be one of ['silu', 'gelu', 'gelu_tanh', 'swiglu_clamp', 'swiglu_oai', 'swiglu_step', 'relu2'], got 'mish'
limit: 'swiglu_clamp' needs a positive one, got None
limit: only the 'swiglu_' activations take one, got 7.0 with 'silu'
limit: 'swiglu_clamp' needs a positive one, got '7'
alpha: must be finite, got '1'
down_bias: shape must be [4, 256], got [0]
expert_map: dtype must be torch.int32 or torch.int64 on cpu, got torch.float32
router: its weight must be [4, 256] for these experts, got [5, 256]
weight: shape must be [1, 37888], got [4, 37888]""",
    )


def test_routing_errors():
    logits, ids = torch.zeros(3, 8), torch.zeros(3, 2, dtype=torch.int32)
    text = messages(
        lambda: tm.ops.topk_route(logits, 9),
        lambda: tm.ops.topk_route(logits, 2, scoring="tanh"),
        lambda: tm.ops.topk_route(logits, 2, groups=2),
        lambda: tm.ops.topk_route(logits, 2, scoring="sigmoid", groups=3),
        lambda: tm.ops.topk_route(logits, 3, scoring="sigmoid", groups=4, kept_groups=1),
        lambda: tm.ops.moe_align_block_size(ids, 0, 8),
        lambda: tm.ops.moe_align_block_size(ids, 16, 5000),
    )
    assert_expected_inline(
        text,
        """\
top_k: must lie in 1..8, got 9
scoring: must be 'softmax' or 'sigmoid', got 'tanh'
scoring: correction_bias and groups need 'sigmoid', got 'softmax'
groups: must divide the 8 experts, got 3
top_k: must lie in 1..2, got 3
block_size: must lie in 1..256, got 0
experts: the number of experts must lie in 0..4096, got 5000""",
    )


def test_repr():
    assert_expected_inline(
        repr(tm.nn.MoE(tm.nn.Router(torch.ones(4, 256), 2), Layer("cpu").module)),
        """\
MoE(
  (router): Router(experts=4, hidden=256, top_k=2, scoring=softmax, renormalize=True, scale=1.0)
  (experts): Experts(
    experts=4, hidden=256, intermediate=256, activation=silu
    (gate_up): QuantizedWeight([4, 512, 256], format=int4, group_size=32)
    (down): QuantizedWeight([4, 256, 256], format=int4, group_size=32)
  )
)""",
    )
