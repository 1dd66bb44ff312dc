"""Lets SGLang's CUDA wheel run on a CPU, by standing in for the native libraries that it lacks there.

Discovery, loading, sharding, scheduling and the models stay SGLang's own.
"""

import importlib
import multiprocessing
import sys

import absent
import torch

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
    """SGLang's attention in PyTorch has no sinks, and several families refuse it by its name."""
    from sglang.srt.layers.attention import attention_registry
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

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

    attention_registry.ATTENTION_BACKENDS["intel_amx"] = Attention


def register():
    absent.stand_in("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")
    stay_on_the_loopback()
    add_attention()


def import_for_workers():
    """Forked workers start with these. Spawned ones would take half a minute to import them, in each case."""
    importlib.import_module("sglang.srt.entrypoints.engine")
    importlib.import_module("sglang.srt.models.registry")


def fork_workers():
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
