"""Lets vLLM's CUDA wheel decode greedily on a CPU, by standing in for the native functions that it lacks there.

Discovery, loading, sharding, scheduling and the models stay vLLM's own.
"""

from itertools import pairwise

import torch
from engine_stand_ins import absent, convolution_step, delta_step, mamba_step
from torch.nn.functional import softplus


def requests(idx_mapping, query_start_loc):
    """Each request's place in the batch, its place in the engine's state, and the span of its tokens."""
    spans = zip(idx_mapping.tolist(), pairwise(query_start_loc.tolist()), strict=False)
    return [(row, state, start, end) for row, (state, (start, end)) in enumerate(spans) if state >= 0]


def prepare_prefill_inputs_cpu(input_ids, _, idx_mapping, query_start_loc, all_ids, prefill_len, computed):
    for _, state, start, end in requests(idx_mapping, query_start_loc):
        if computed[state] < prefill_len[state]:
            input_ids[start:end] = all_ids[state, computed[state] :][: end - start]


def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, state, start, end in requests(idx_mapping, query_start_loc):
        positions[start:end] = computed[state] + torch.arange(end - start)
        seq_lens[row] = computed[state] + end - start


def combine_sampled_and_draft_tokens_cpu(input_ids, idx_mapping, last, query_start_loc, seq_lens, prefill_len, *_):
    for row, state, _, end in requests(idx_mapping, query_start_loc):
        if seq_lens[row] > prefill_len[state]:
            input_ids[end - 1] = last[state]
    return query_start_loc[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(idx_mapping, computed, last, _, sampled, sampled_count, rejected, query_start_loc, all_ids, total):
    for row, state, start, end in requests(idx_mapping, query_start_loc):
        computed[state] += end - start
        if sampled_count[row]:
            last[state] = all_ids[state, total[state]] = sampled[row, 0]
            total[state] += 1


def gather_block_table_cpu(block_table, output, idx_mapping, *_):
    output[: len(idx_mapping)] = block_table[idx_mapping.long()]


def compute_slot_mapping_cpu(block_table, slots, idx_mapping, query_start_loc, positions, block_size, _, pad):
    slots.fill_(pad)
    for _, state, start, end in requests(idx_mapping, query_start_loc):
        own = positions[start:end]
        slots[start:end] = block_table[state, own // block_size] * block_size + own % block_size


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    kept = (slots >= 0).nonzero()[:, 0]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[kept] // cache.shape[2], :, slots[kept] % cache.shape[2]] = new[kept]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **more):
    window, sinks = more["sliding_window"], more["s_aux"]
    for row, _, start, end in requests(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        blocks = more["block_table"][row, : -(-length // key_cache.shape[2])].long()
        held = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (key_cache, value_cache))
        keys, values = (each.repeat_interleave(query.shape[1] // len(each), 0) for each in held)
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * scale
        scores.masked_fill_((behind < 0) | (behind >= (window if window > 0 else length)), -torch.inf)
        share = 1 if sinks is None else (scores.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
        output[start:end] = (scores.softmax(-1) @ values * share).transpose(0, 1)


def prepare_mrope_positions_cpu(positions, _, __, idx_mapping, query_start_loc, ___, computed):
    for _, state, start, end in requests(idx_mapping, query_start_loc):
        positions[:, start:end] = computed[state] + torch.arange(end - start)


def mla_decode_kvcache_cpu(output, query, cache, scale, block_table, seq_lens):
    for row, length in enumerate(seq_lens.tolist()):
        latents = cache[block_table[row].long()].flatten(0, -2)[:length]
        output[row] = (query[row] @ latents.T * scale).softmax(-1) @ latents[:, : output.shape[-1]]


def causal_conv1d_update_cpu_vec(x, windows, weight, bias, _, slots, *__):
    pairs = zip(slots.flatten().tolist(), x, strict=True)
    return torch.stack([convolution_step(windows[slot], token, weight, bias) for slot, token in pairs])


def mamba_chunk_scan_fwd_cpu(output, states, x, dt, A, B, C, D, _, query_start_loc, by_chunk=None, ends=None):
    for row, _, start, end in requests(torch.arange(len(states)), query_start_loc):
        for token in range(start, end):
            output[token] = mamba_step(states[row], x[token], dt[token], A, B[token], C[token], D)
            if by_chunk is not None:
                by_chunk[ends[1:] == token + 1] = states[row]


def selective_state_update_cpu(states, x, dt, A, B, C, D, _, dt_bias, __, slots, ___, ____, output, *_____):
    for row, slot in enumerate(slots.flatten().tolist()):
        step = softplus(dt[row, :, 0] + dt_bias[:, 0])
        output[row] = mamba_step(states[slot], x[row], step, A[:, 0, 0], B[row], C[row], D[:, 0])


def gated_delta_net(qkv, b, a, output, layer_name):
    """The convolution and the delta rule, token by token. vLLM's own for the CPU takes only bfloat16."""
    from vllm.forward_context import get_forward_context
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    weight = layer.conv1d.weight.flatten(1)
    windows = layer.kv_cache[0].view(-1, len(weight), weight.shape[1] - 1)
    states = layer.kv_cache[1]
    for row, slot, start, end in requests(batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc):
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            windows[slot] = 0
            states[slot] = 0
        for token in range(start, end):
            mixed = convolution_step(windows[slot], qkv[token], weight, None)
            output[token] = delta_step(layer, states[slot], mixed, a[token], b[token])


def allow_experts_without_a_gate():
    """vLLM refuses them on a CPU because its own kernels lack them."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    check = FusedMoEConfig.__post_init__

    def check_the_rest(config):
        try:
            check(config)
        except NotImplementedError as error:
            if "is_act_and_mul" not in str(error):
                raise

    FusedMoEConfig.__post_init__ = check_the_rest


def register():
    absent("torchvision")
    from vllm import _cpu_ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.platforms import CpuArchEnum, Platform

    Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)  # whose runner needs no Triton
    CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
    torch.library.custom_op("_C::init_cpu_memory_env", lambda _: None, mutates_args=(), schema="(int[] nodes) -> ()")
    _cpu_ops.cpu_attn_get_scheduler_metadata = _cpu_ops.apply_logit_bias_cpu = lambda *_, **__: None
    for name, function in globals().items():
        if hasattr(_cpu_ops, name) and "cpu" in name:
            setattr(_cpu_ops, name, function)

    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = gated_delta_net
    allow_experts_without_a_gate()
