"""A GGUF file's tensors under the names, and in the order, that transformers' model has them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checkpoints.files import CPU, Entry, Tensors
from ..._checkpoints.gguf.weights import Weight
from ..._checkpoints.matrix import Matrix

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PROJECTIONS = ("gate", "up", "down")
# In a layer. A name with a suffix goes before one without.
_USUAL = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
    "experts": "mlp.experts",
}
_QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
}
_BY_FAMILY = {
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35,
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router", "experts": "block_sparse_moe.experts"},
    "gemma4_text": {
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
        "experts": "experts",
    },
}
_INTERLEAVING = ("llama", "mixtral", "granite", "granitemoe")  # llama.cpp turns neighbouring columns of their heads
IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_EXPERTS = re.compile(r"ffn_(gate_up|gate|up|down)_exps\.(weight|bias)")


class _Floats(NamedTuple):
    """A tensor that is computed from the file's."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def _regrouped(*sizes: int) -> Tensor:
    """The order that swaps the second and third of four dimensions."""
    return torch.arange(torch.Size(sizes).numel(), device=CPU).view(sizes).transpose(1, 2).flatten()


def _reordered(weight: Weight, order: Tensor, by_column: bool = False) -> Weight:
    if (size := weight.shape[-1 if by_column else 0]) != len(order):
        raise ValueError(f"{weight.name}: must have {len(order)} {'columns' if by_column else 'rows'}, got {size}")
    return replace(weight, column_order=order) if by_column else replace(weight, row_order=order)


def _of_qwen35(name: str, weight: Weight, config: Mapping[str, Any]) -> Weight | _Floats:
    """The file has the value heads by their place under a key head, a decay's factor, and 1 + weight in its norms."""
    key_heads = config["linear_num_key_heads"]
    by_head = _regrouped(1, config["linear_num_value_heads"] // key_heads, key_heads, 1)
    by_value = _regrouped(1, len(by_head) // key_heads, key_heads, config["linear_value_head_dim"])
    keys = 2 * key_heads * config["linear_key_head_dim"]
    by_channel = torch.cat((torch.arange(keys, device=CPU), keys + by_value))
    part = name.removesuffix(".weight").rpartition(".")[2]
    if part == "A_log":
        return _Floats(weight.shape, lambda: (-_reordered(weight, by_head).floats()).log())
    if part == "conv1d":
        return _Floats((weight.shape[0], 1, weight.shape[-1]), lambda: _reordered(weight, by_channel).floats()[:, None])
    if part == "shared_expert_gate":
        return _Floats((1, weight.shape[-1]), lambda: weight.floats().view(1, -1))
    if part.endswith("norm") and "linear_attn" not in name:
        return _Floats(weight.shape, lambda: weight.floats() - 1)
    if part == "out_proj":
        return _reordered(weight, by_value, by_column=True)
    orders = {"in_proj_qkv": by_channel, "in_proj_z": by_value} | dict.fromkeys(
        ("in_proj_a", "in_proj_b", "dt_bias"), by_head
    )
    return _reordered(weight, orders[part]) if part in orders else weight


def _as_in_transformers(name: str, weight: Weight, config: Mapping[str, Any]) -> Weight | _Floats:
    if config["model_type"].startswith("qwen3_5"):
        return _of_qwen35(name, weight, config)
    if config["model_type"] in _INTERLEAVING and (match := re.search(r"\.([qk])_proj\.", name)):
        heads = config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"]
        return _reordered(weight, _regrouped(heads, config["head_dim"] // 2, 2, 1))
    return weight


def _expansion(keys: Weight, values: Weight) -> _Floats:
    """Latent attention's kv_b_proj, which the file has by head, and its keys' part transposed."""
    heads, rank, key_width = keys.shape
    shape = (heads * (key_width + values.shape[1]), rank)
    return _Floats(shape, lambda: torch.cat((keys.floats().mT, values.floats()), 1).flatten(0, 1))


def _each_expert(prefix: str, projection: str, suffix: str, stack: Weight) -> Iterator[tuple[str, Weight]]:
    for expert in range(stack.shape[0]):
        own = stack[expert]
        if projection == "gate_up":
            rows = own.shape[0] // 2
            yield f"{prefix}.{expert}.gate_proj.{suffix}", own[:rows]
            yield f"{prefix}.{expert}.up_proj.{suffix}", own[rows:]
        else:
            yield f"{prefix}.{expert}.{projection}_proj.{suffix}", own


def _renamed(name: str, names: Mapping[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    return names.get(name) or (f"{names[stem]}.{suffix}" if stem in names and suffix in ("weight", "bias") else None)


def _apart(weights: Mapping[str, Weight], config: Mapping[str, Any]) -> Iterator[tuple[str, Weight]]:
    """Newer files of Qwen3.5 join two pairs of projections."""
    heads = config.get("linear_num_value_heads", 0)
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", heads * config.get("linear_value_head_dim", 0)),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
    }
    for name, weight in weights.items():
        if heads and (part := name.removesuffix(".weight").rpartition(".")[2]) in joined:
            first, second, second_rows = joined[part]
            yield name.replace(part, first), weight[:-second_rows]
            yield name.replace(part, second), weight[-second_rows:]
        else:
            yield name, weight


def _named(weights: Mapping[str, Weight], config: Mapping[str, Any]) -> Iterator[tuple[str, Weight | _Floats]]:
    """A tensor that has no place keeps its name, and is refused by that."""
    names = _USUAL | _BY_FAMILY.get(config["model_type"], {})
    for name, weight in _apart(weights, config):
        if not (match := IN_LAYER.fullmatch(name)):
            if not (name == "rope_freqs.weight" and config["model_type"] == "gemma4_text"):
                own = _renamed(name, _OUTSIDE) or name
                yield own, _as_in_transformers(own, weight, config)
            continue
        prefix = f"model.layers.{match[1]}."
        if int(match[1]) >= config["num_hidden_layers"] or match[2] == "attn_v_b.weight":
            continue  # a prediction layer, or what goes with attn_k_b
        if experts := _EXPERTS.fullmatch(match[2]):
            yield from _each_expert(prefix + names["experts"], experts[1], experts[2], weight)
        elif match[2] == "attn_k_b.weight" and (values := weights.get(name.replace("k_b", "v_b"))) is not None:
            yield f"{prefix}self_attn.kv_b_proj.weight", _expansion(weight, values)
        elif renamed := _renamed(match[2], names):
            yield prefix + renamed, _as_in_transformers(prefix + renamed, weight, config)
        else:
            yield name, weight


def _claimed(matrices: Mapping[str, Matrix], tensors: Tensors, name: str, rows: int, columns: int) -> Matrix | None:
    if name in matrices:
        tensors.claim(f"{name}.weight_packed", ("GGUF",), (rows, columns))
    return matrices.get(name)


def tensors_of(weights: Mapping[str, Weight], config: Mapping[str, Any], path: Path, packs_vocabulary: bool) -> Tensors:
    for weight in weights.values():
        weight.check_readable()
    entries: dict[str, Entry] = {}
    matrices: dict[str, Matrix] = {}
    for name, value in _named(weights, config):
        matrix = None
        if isinstance(value, Weight):
            stays_packed = name.endswith(".weight") and (packs_vocabulary or name.startswith("model.layers."))
            matrix = value.matrix() if stays_packed else None
            value = _Floats(value.shape, value.floats)
        if name in entries or f"{name}_packed" in entries:
            raise ValueError(f"{path}: must hold one tensor for {name}, got two")
        if matrix is not None:
            matrices[name.removesuffix(".weight")] = matrix
            name += "_packed"
        entries[name] = Entry(name, partial(_read, value), "F32" if matrix is None else "GGUF", value.shape)
    tensors = Tensors(entries, entries.__getitem__, str(path))
    tensors.not_for_transformers = set(entries)
    tensors.reader = partial(_claimed, matrices)
    return tensors


def _read(value: _Floats, name: str) -> Tensor:
    return value.read()
