"""The keys of each method's settings that we apply, or that cannot change what the stored weights compute.

Any other key that is set is refused, since it may be a rotation or another meaning of the scales. A harmless key
tells how the weights were found, which kernel the writer preferred, how activations or the cache are rounded (ours
stay in 16 bits), or what the tensors tell too.
"""

from .settings import Settings


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ANY_METHOD = _keys("""
    quant_method method provider producer version meta transformers_version quantized_by comment description notes
    name_or_path quantizer uri
    ignore ignored_layers ignored_modules exclude_modules modules_to_not_convert modules_to_convert skip_modules
    modules_in_block_to_quantize block_name_to_quantize lm_head dequantize
    kv_cache_scheme kv_cache_quant_algo kv_cache_dtype kv_cache_type
    packed_modules_mapping total_num_heads total_num_kv_heads
""")  # vLLM adds the last three
_CALIBRATION = _keys("""
    damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse v2 v2_alpha v2_memory_device
    gptaq gptaq_alpha gptaq_memory_device foem hessian fallback failsafe smooth duo_scaling apply_clip
    dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs module_name_preceding_first_block
    model_name_or_path model_file_base_name device pack_impl parallel_packing offload_to_disk offload_to_disk_path
""")
_KERNELS = _keys("""
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse
""")
# AutoRound writes these into the other methods' settings too.
_AUTOROUND = _keys("""
    autoround_version data_type iters lr minmax_lr nsamples n_samples seqlen batch_size train_bs dataset amp seed
    gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input
    enable_full_range enable_alg_ext enable_torch_compile disable_opt_rtn low_gpu_mem_usage model_free scheme
    scale_dtype quant_block_list to_quant_block_names supported_types
    act_bits act_group_size act_sym act_data_type act_dynamic attention_input_activations
    static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
""")
_OF_A_MODULE = _keys("bits group_size sym desc_act pack_dtype") | _CALIBRATION | _AUTOROUND
_INTEGERS = _ANY_METHOD | _OF_A_MODULE | _KERNELS | _keys("format checkpoint_format dynamic extra_config regex_config")
_FP8 = _INTEGERS | _keys("""
    fmt scale_fmt activation_scheme weight_block_size weight_scale_method weight_scale_semantics
    expert_dtype store_dtype is_checkpoint_fp8_serialized activation_scale_ub
""")
# Its side file can lie beside a config that names another method.
_MODELOPT = _keys("quant_algo group_size quantization quantized_layers config_groups")
_COMPRESSED_TENSORS = _keys("""
    format config_groups quantization_status global_compression_ratio sparsity_config transform_config
    run_compressed use_optimized_inference
""")
_BY_METHOD = {
    "gptq": _INTEGERS | {"is_marlin_format", "zero_point"},
    "awq": _INTEGERS | {"w_bit", "q_group_size", "zero_point"},
    "auto-round": _INTEGERS | {"packing_format", "zero_point"},
    "compressed-tensors": _ANY_METHOD | _AUTOROUND | _MODELOPT | _COMPRESSED_TENSORS,
    "modelopt": _ANY_METHOD | _MODELOPT,
    "fp8": _FP8 | _MODELOPT,
    "mxfp8": (_FP8 | _MODELOPT) - {"weight_scale_semantics"},
    "mxfp4": _ANY_METHOD,
}
_OF_A_GROUP = _keys("targets format weights input_activations output_activations")
_OF_WEIGHTS = _keys("""
    num_bits type symmetric strategy group_size block_structure actorder dynamic scale_dtype zp_dtype
    observer observer_kwargs
""")
# The sections that hold settings for each of several modules, and what those may say.
_BY_SECTION = {
    "dynamic": _OF_A_MODULE | {"weight_scale_method"},
    "extra_config": _OF_A_MODULE,
    "regex_config": _OF_A_MODULE,
    "quantized_layers": _keys("quant_algo group_size"),
    "config_groups": _OF_A_GROUP,
}


def check_keys(settings: Settings, method: str) -> None:
    settings.refuse_others(_BY_METHOD[method])
    for name, known in _BY_SECTION.items():
        for key, values in settings.get(name, dict, {}).items():
            part = Settings(f"{settings.where}.{name}.{key}", values or {})
            part.refuse_others(known)
            part.section("weights").refuse_others(_OF_WEIGHTS)
