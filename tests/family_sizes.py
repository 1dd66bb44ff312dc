"""The fields that make a family of transformers tiny. TEXT and TOWER go to every config that has them."""

TEXT = dict(
    vocab_size=128, hidden_size=128, intermediate_size=128, num_hidden_layers=2, initializer_range=0.08,
    num_attention_heads=4, num_key_value_heads=4, head_dim=32, max_position_embeddings=256,
    pad_token_id=0, bos_token_id=1, eos_token_id=2,
    num_experts=4, num_local_experts=4, n_routed_experts=4, moe_num_experts=4, n_group=1, topk_group=1,
    num_experts_per_tok=2, num_experts_per_token=2, moe_topk=2, moe_k=2, top_k_experts=2, n_shared_experts=1,
    moe_intermediate_size=128, shared_expert_intermediate_size=128, shared_intermediate_size=128,
    dense_intermediate_size=128, first_k_dense_replace=1, num_dense_layers=1,
    q_lora_rank=64, kv_lora_rank=64, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=32,
    index_topk=8, index_head_dim=32, index_n_heads=8,
    linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=8,
    linear_head_dim=32, linear_num_heads=8, mamba_n_heads=8, mamba_d_head=32, mamba_d_state=16, mamba_chunk_size=16,
)  # fmt: skip
TOWER = dict(
    depth=1, num_hidden_layers=1, encoder_layers=1, hidden_size=32, intermediate_size=32, out_hidden_size=128,
    num_heads=2, num_attention_heads=2, num_key_value_heads=2, deepstack_visual_indexes=[0], d_model=32,
    encoder_attention_heads=2, encoder_ffn_dim=32, output_dim=128, downsample_hidden_size=16,
    projection_intermediate_size=32, position_embedding_size=16, mlp_dim=32,
    text_hidden_size=128, audio_hidden_size=32, adapter_in_dim=32, adapter_input_size=32, adapter_out_dim=128,
    projection_hidden_dim=32, projector_hidden_size=32, vision_hidden_size=32, vision_output_dim=32,
    projector_input_dim=32, projector_output_dim=32,
)  # fmt: skip


def mrope(*section, **more):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=list(section), **more))


HYBRID = dict(layer_types=["linear_attention", "full_attention"])
SLIDING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=8)
MLA = dict(head_dim=16)
GEMMA = SLIDING | dict(global_head_dim=32)
GEMMA4 = GEMMA | dict(enable_moe_block=True, vocab_size_per_layer_input=128, hidden_size_per_layer_input=0)
QWEN35 = HYBRID | mrope(2, 1, 1, partial_rotary_factor=0.25)
LLAMA4 = dict(intermediate_size_mlp=128, no_rope_layer_interval=2)
M3 = dict(rotary_dim=16)
SPARSE = dict(mlp_layer_types=["dense", "sparse"])
INKLING = dict(swa_num_attention_heads=4, swa_num_key_value_heads=4, swa_head_dim=32)
INKLING2 = INKLING | dict(
    unpadded_vocab_size=120, layer_types=["hybrid_sliding", "hybrid"], sliding_window_size=8, n_layers_per_attn_res_block=1,
)  # fmt: skip
QWEN4 = mrope(2, 1, 1, partial_rotary_factor=0.25) | dict(
    layer_types=["linear_attention", "qwen_sparse_attention"], hc_lowrank=32, ple_embed_dim=128,
    indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=8, indexer_compress_ratio=4,
)  # fmt: skip
# What a family needs beside those. One that wraps a language model and is not named here takes that model's.
OWN = {
    "afmoe": SLIDING,
    "axk1": MLA,
    "axk2": MLA,
    "bailing_hybrid": HYBRID | MLA | SPARSE | dict(num_expert_group=1),
    "bamba": dict(attn_layer_indices=[1]),
    "beam": SLIDING | SPARSE,
    "cohere2_moe": SLIDING,
    "dbrx": dict(
        d_model=128, n_heads=4, n_layers=2, attn_config=dict(kv_n_heads=4, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(hidden_size=128, ffn_hidden_size=128, moe_num_experts=4, moe_top_k=2),
    ),
    "deepseek_ocr2": SPARSE,
    "deepseek_v2": MLA,
    "deepseek_v3": MLA,
    "deepseek_v32": MLA,
    "deepseek_v4": dict(
        num_key_value_heads=1, o_groups=2, o_lora_rank=64, sliding_window=8, mlp_layer_types=["hash_moe", "moe"],
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
    ),
    "diffusion_gemma": GEMMA,
    "doge": dict(is_moe=True, num_experts=16),
    "dots3_note_text": SPARSE | dict(layer_types=["indexed_attention", "sliding_attention"], sliding_window=8, shared_experts_intermediate_size=128, swa_num_attention_heads=4, swa_num_key_value_heads=4, swa_q_lora_rank=64, swa_kv_lora_rank=64, swa_head_dim=32, swa_qk_nope_head_dim=16, swa_v_head_dim=32),
    "ergo": SLIDING | SPARSE | dict(first_dense_intermediate_size=128),
    "ernie4_5_vl_moe": dict(moe_intermediate_size=[128, 128]) | mrope(6, 6, 4),
    "exaone_moe": SLIDING,
    "falcon_h1": dict(mamba_d_ssm=256),
    "flint": SLIDING | dict(mlp_only_layers=[0]),
    "gemma4_text": GEMMA4,
    "glm4_moe_lite": MLA,
    "glm4v_moe": mrope(4, 2, 2, partial_rotary_factor=0.5),
    "glm5_next": dict(
        qk_rope_head_dim=0, qk_nope_head_dim=32, head_dim=0, index_kpool=4, mlp_layer_types=["dense", "sparse"],
        layer_types=["linear_attention", "deepseek_sparse_attention"],
    ),
    "glm_moe_dsa": MLA,
    "gpt_oss": SLIDING,
    "granitemoe_swa": SLIDING,
    "granitemoehybrid": HYBRID,
    "hy_v4": MLA,
    "hy_v4_vl": MLA | mrope(4, 2, 2),
    "inkling2_loop_text": INKLING2 | dict(loop_layer_index_start=1, loop_layer_index_end=2, loop_num_passes=2),
    "inkling2_text": INKLING2,
    "inkling_text": INKLING,
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False, mamba_dt_rank=32),
    "jetmoe": dict(kv_channels=32, num_key_value_heads=2),
    "kimi_k25": MLA,
    "kimi_linear": HYBRID | MLA,
    "kolibri1": SLIDING,
    "kolibri1_1": dict(layer_types=["sliding_attention", "indexed_attention"], sliding_window=8, index_layers=[1], kv_source_layers=[0, 1], index_pool_size=16, index_compression=2, num_key_value_heads=1, index_num_heads=4, index_num_local_tokens=4, index_num_sink_tokens=2, mlp_only_layers=[0], mlp_only_intermediate_size=128),
    "laguna": dict(num_attention_heads=8),
    "lara_mini": dict(num_hidden_layers=3, layer_types=["linear_attention", "sliding_attention", "full_attention"], sliding_window=8),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "llama4_text": LLAMA4,
    "longcat_flash": MLA | dict(num_layers=1, ffn_hidden_size=128, expert_ffn_hidden_size=128, zero_expert_num=2),
    "mamba2": dict(num_heads=8, n_groups=1, state_size=16, chunk_size=16),
    "mimo_v2_flash": dict(layer_types=["full_attention", "sliding_attention"], sliding_window=8, head_dim=48, num_key_value_heads=2),
    "minimax": dict(block_size=16),
    "minimax_m3_vl_text": M3,
    "mistral_large4": MLA | SPARSE,
    "muse_spark": SLIDING | dict(moe_hidden_size=128),
    "nemotron_h": dict(
        layers_block_type=["linear_attention", "moe", "full_attention"], mamba_num_heads=8, mamba_head_dim=32,
        n_groups=1, ssm_state_size=16, chunk_size=16, moe_shared_expert_intermediate_size=128,
    ),
    "nllb-moe": dict(
        d_model=128, encoder_layers=2, decoder_layers=2, encoder_ffn_dim=128, decoder_ffn_dim=128,
        encoder_sparse_step=2, decoder_sparse_step=2,
    ),
    "qwen3_5_moe_text": QWEN35,
    "qwen3_5_text": QWEN35,
    "qwen3_next": HYBRID,
    "qwen3_omni_moe_thinker": mrope(8, 4, 4),
    "qwen3_vl_moe": mrope(8, 4, 4),
    "qwen4_exp_text": QWEN4,
    "qwen4_moe_text": QWEN4 | dict(layer_types=["linear_attention", "indexed_attention"]),
    "step3p7": dict(share_expert_dim=128, mlp_layer_types=["dense", "sparse"], num_sliding_attention_heads=4, sliding_window=8),
    "switch_transformers": dict(
        d_model=128, d_ff=128, d_kv=32, num_heads=4, num_layers=2, num_decoder_layers=2, num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1, decoder_start_token_id=0,
    ),
    "unlimited_ocr": SPARSE | dict(sliding_window=8),
    "zaya": dict(num_experts_per_tok=1, router_hidden_size=32, num_key_value_heads=2),
}  # fmt: skip
# The same for what surrounds the language model.
OWN_TOWERS = {
    "dots3_note": dict(vision_config=dict(moe_intermediate_size=128, num_local_experts=4, mlp_layer_types=["sparse"])),
    "inkling_mm_model": dict(vision_config=dict(num_hidden_layers=3, patch_size=2, temporal_patch_size=2)),
    "muse_spark": dict(
        audio_config=dict(patch_sizes=[4], hidden_sizes=[32], depths=[1]), out_hidden_size=128, projector_hidden_size=32
    ),
    "nemotron_h_omni": dict(vision_config=dict(video_temporal_patch_size=2)),
}
