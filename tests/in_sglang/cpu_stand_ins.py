"""Lets SGLang's CUDA wheel run on a CPU, by standing in for the native libraries that it lacks there.

Discovery, loading, sharding, scheduling and the models stay SGLang's own.
"""

import importlib
import multiprocessing
import sys

import torch
from engine_stand_ins import Absent, absent, convolution_step, delta_step, mamba_step
from torch.nn.functional import silu, softplus

LOOPBACK = "127.0.0.1"


def refuse_other_addresses(event, arguments):
    is_internet = event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_internet and arguments[1][0] not in (LOOPBACK, "::1", "localhost"):
        raise RuntimeError(f"{event}: must stay on the loopback, got {arguments[1]}")


def stay_on_the_loopback():
    """SGLang looks for free ports on all interfaces."""
    sys.addaudithook(refuse_other_addresses)
    from sglang.srt.utils import network

    addresses = network._get_addrinfos_for_bind
    network._get_addrinfos_for_bind = lambda host=None, port=0: addresses(host or LOOPBACK, port)
    network._is_port_free_on_both_families = network.is_port_available


def add_attention():
    """SGLang's attention in PyTorch has no sinks. Its latent attention reads the cache only in the absorbed form."""
    from sglang.srt.layers.attention import attention_registry
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models.deepseek_common import attention_backend_handler as latent

    class Attention(TorchNativeAttnBackend):
        def forward_extend(self, q, k, v, layer, batch, save_kv_cache=True, sinks=None):
            output = super().forward_extend(q, k, v, layer, batch, save_kv_cache)
            return self.with_sinks(output, q, layer, batch, batch.extend_seq_lens.tolist(), sinks)

        def forward_decode(self, q, k, v, layer, batch, save_kv_cache=True, sinks=None):
            output = super().forward_decode(q, k, v, layer, batch, save_kv_cache)
            return self.with_sinks(output, q, layer, batch, [1] * len(q), sinks)

        def with_sinks(self, output, q, layer, batch, counts, sinks):
            if sinks is None:
                return output
            cache = self.kv_layers.read(layer.layer_id).key()
            queries = q.reshape(len(q), layer.tp_q_head_num, -1).split(counts)
            shares = []
            for query, request, length in zip(queries, batch.req_pool_indices, batch.seq_lens.tolist(), strict=True):
                keys = cache[self.req_to_token_pool.req_to_token[request, :length]]
                keys = keys.repeat_interleave(query.shape[1] // keys.shape[1], 1)
                scores = torch.einsum("qhd,khd->qhk", query.float(), keys.float()) * layer.scaling
                behind = torch.arange(length - len(query), length)[:, None, None] - torch.arange(length)
                reach = layer.sliding_window_size if layer.sliding_window_size > -1 else length
                scores.masked_fill_((behind < 0) | (behind > reach), -torch.inf)
                shares.append((scores.logsumexp(-1) - sinks).sigmoid())
            heads = output.view(len(q), layer.tp_q_head_num, -1)
            return (heads * torch.cat(shares)[..., None]).to(output.dtype).view_as(output)

    attention_registry.ATTENTION_BACKENDS["torch_native"] = Attention
    latent.AttentionBackendRegistry.register("torch_native", lambda *_: latent.AttnForwardMethod.MLA)


def states_by_token(layer, batch, *shapes):
    """For each token its request's states, which a prompt starts at zero."""
    kept = vars(layer).setdefault("states", {})
    is_step = batch.forward_mode.is_decode()
    for row, request in enumerate(batch.req_pool_indices.tolist()):
        if not is_step and not batch.extend_prefix_lens[row]:
            kept[request] = [torch.zeros(shape) for shape in shapes]
        yield from [kept[request]] * (1 if is_step else int(batch.extend_seq_lens[row]))


def normalized(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def gated_delta_net(layer, hidden_states, forward_batch):
    weight = layer.conv1d.weight.flatten(1)
    qkvz = layer.in_proj_qkvz(hidden_states)[0]
    b, a = layer.in_proj_ba(hidden_states)[0].chunk(2, 1)
    shapes = ((len(weight), weight.shape[1] - 1), (a.shape[1], layer.head_v_dim, layer.head_k_dim))
    outputs = []
    for token, (window, state) in enumerate(states_by_token(layer, forward_batch, *shapes)):
        mixed = convolution_step(window, qkvz[token, : len(weight)], weight, None)
        outputs.append(delta_step(layer, state, mixed, a[token], b[token]))
    y = normalized(torch.stack(outputs), layer.norm.eps) * layer.norm.weight
    return layer.out_proj(y.flatten(1) * silu(qkvz[:, len(weight) :]))[0]


def mamba(block, hidden_states, forward_batch):
    layer = block.mixer
    weight = layer.conv1d.weight.flatten(1)
    heads = len(layer.A)
    width = heads * layer.head_dim
    gate, mixed, dt = layer.in_proj(hidden_states)[0].split([width, len(weight), heads], 1)
    shapes = ((len(weight), weight.shape[1] - 1), (heads, layer.head_dim, layer.ssm_state_size))
    outputs = []
    for token, (window, state) in enumerate(states_by_token(layer, forward_batch, *shapes)):
        x = convolution_step(window, mixed[token], weight, layer.conv1d.bias)
        B, C = x[width:].view(2, -1, layer.ssm_state_size)
        step = softplus(dt[token] + layer.dt_bias)
        outputs.append(mamba_step(state, x[:width].view(heads, -1), step, layer.A, B, C, layer.D).flatten())
    groups = (torch.stack(outputs) * silu(gate)).unflatten(1, (len(B), -1))
    return layer.out_proj(normalized(groups, layer.norm.variance_epsilon).flatten(1) * layer.norm.weight)[0]


def add_gated(x, weight, shared, output):
    output += (x @ weight).sigmoid()[:, None] * shared


def route_as_gemma(router, x):
    """SGLang folds the scale into a norm whose form in PyTorch then ignores it."""
    return router.proj(normalized(x, router.norm.eps) * router.scale * router.root_size)[0]


def complete_the_models():
    """Where a model calls a kernel of Triton's or of SGLang's own, with no way round in PyTorch."""
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.models import gemma4_causal, nemotron_h, qwen2_moe, qwen3_5

    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])  # the last is the device
    qwen2_moe.fused_gate_sigmoid_mul_add = add_gated
    gemma4_causal._is_cpu = False
    gemma4_causal.Gemma4Router.forward = route_as_gemma
    qwen3_5._is_cpu = False
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
    qwen3_5.Qwen3_5GatedDeltaNet.forward = gated_delta_net
    nemotron_h.NemotronHMambaDecoderLayer._forward_mamba = mamba


def compute_in_float32():
    """SGLang insists on bfloat16 for MXFP4, for its own kernels' sake. PyTorch's CPU has no `out_dtype` in `mm`."""
    from sglang.srt.arg_groups.model_override_base import _MODEL_OVERRIDE_FNS
    from sglang.srt.arg_groups.model_overrides import gpt_oss

    _MODEL_OVERRIDE_FNS["GptOssForCausalLM"].remove(gpt_oss._gpt_oss_overrides)
    multiply = torch.mm
    torch.mm = lambda a, b, out_dtype=None, **options: multiply(a, b, **options)


def register():
    absent("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")
    torch.ops.sgl_kernel = Absent("torch.ops.sgl_kernel")
    stay_on_the_loopback()
    add_attention()
    complete_the_models()
    compute_in_float32()


def import_for_workers():
    """Forked workers start with these. Spawned ones would take half a minute to import them, in each case."""
    importlib.import_module("sglang.srt.entrypoints.engine")
    importlib.import_module("sglang.srt.models.registry")


def fork_workers():
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
