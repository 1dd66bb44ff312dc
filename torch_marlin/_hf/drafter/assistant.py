"""transformers' `Gemma4AssistantForCausalLM` as a drafter."""

from typing import Any

import torch

from ..._decoder.cache import KeyShape
from ..._decoder.decoder import Layer
from ..._decoder.wiring import Normed
from ..._engine.drafters import Carried, DrafterLayout
from ..._engine.drafters.assistant import Assistant, BorrowedAttention
from ..._engine.drafters.costs import DrafterCost, Weights
from ..._engine.drafters.heads import ClusteredHead, Scorer
from ..families.parts import Parts
from ..rotation import Rotation, Rotations, rotary_of, rotations_of
from ..trial import Fused
from ..vocabulary import table_like
from .pairing import USUAL_DRAFTS, Pairing, check_rules, same_place
from .weights import weights_of

MODEL_TYPE = "gemma4_assistant"
_LAYER_LAUNCHES = 2  # as those of so many usual layers


def is_assistant(drafter: Any) -> bool:
    return drafter.config.model_type == MODEL_TYPE


def check_fits(drafter: Any, model: Any) -> None:
    config = model.config.get_text_config()
    own = drafter.config.get_text_config()
    rows, width = table_like(model).shape
    backbone = drafter.config.backbone_hidden_size
    check_rules((config.model_type == "gemma4_text", "Gemma-4's assistant needs a Gemma-4", config.model_type))
    check_rules(
        (backbone == width, f"backbone_hidden_size must be the target's {width}", backbone),
        (own.vocab_size == rows, f"vocab_size must be the target's {rows}", own.vocab_size),
        (set(own.layer_types) <= set(config.layer_types), "layer_types must be the target's", own.layer_types),
        same_place(drafter.model.norm.weight, model),
    )


def _layer(module: Any, kind: str, parts: Parts, fused: Fused, kinds: list[str]) -> Layer:
    """It reads the keys of the target's last layer of its kind."""
    index = max(index for index, each in enumerate(kinds) if each == kind)
    keys = fused.states[index]
    assert isinstance(keys, KeyShape)
    own = module.self_attn
    heads = own.q_proj.out_features // own.head_dim
    check_rules(
        (own.head_dim == keys.width, f"its {kind} heads must be {keys.width} wide like the target's", own.head_dim),
        (heads % keys.key_heads == 0, f"its heads must be a multiple of the target's {keys.key_heads} keys", heads),
    )
    attention = BorrowedAttention(
        index=index,
        keys=keys,
        norm=parts.norm(module.input_layernorm),
        q=parts.projection(own.q_proj),
        q_norm=parts.norm(own.q_norm),
        out=parts.projection(own.o_proj),
        score_scale=own.scaling,
        angles=parts.angles(),
    )
    mlp = parts.mlp(module.mlp, module.pre_feedforward_layernorm)
    return Layer(
        Normed(attention, parts.norm(module.post_attention_layernorm)),
        Normed(mlp, parts.norm(module.post_feedforward_layernorm), module.layer_scalar),
    )


def _head(drafter: Any, pairing: Pairing, parts: Parts) -> tuple[Scorer, Weights]:
    if (clusters := drafter.masked_embedding) is None:
        return pairing.head(drafter.lm_head)
    members = pairing.token_ids("token_ordering", lambda: clusters.token_ordering.view(clusters.num_centroids, -1))
    centroids = parts.projection(clusters.centroids)
    head = ClusteredHead(centroids, clusters.centroid_intermediate_top_k, members, drafter.lm_head.weight)
    return head, weights_of([clusters], 1)


def _rotations(drafter: Any) -> Rotations:
    """From a new module, since `build` has the drafter on the meta device."""
    with torch.device("cpu"):
        rotary = type(rotary_of(drafter))(drafter.config.get_text_config())
        return rotations_of(drafter, torch.arange(8), rotary)


def describe_assistant(drafter: Any, pairing: Pairing) -> Assistant:
    fused = pairing.fused("Gemma-4's assistant")
    config = drafter.config.get_text_config()
    rotations = pairing.store.once("rotations", lambda: _rotations(drafter))
    parts = pairing.parts(rotations=rotations)
    kinds = pairing.model.config.get_text_config().layer_types
    layers = []
    for index, (module, kind) in enumerate(zip(drafter.model.layers, config.layer_types, strict=True)):
        parts.begin_layer(index, kind, config)
        layers.append(_layer(module, kind, parts, fused, kinds))
    head, head_weights = _head(drafter, pairing, parts)
    modules = [drafter.model.layers, drafter.pre_projection, drafter.post_projection]
    ends = pairing.model_ends()
    return Assistant(
        draft_tokens=pairing.draft_tokens or USUAL_DRAFTS,
        layout=DrafterLayout((), sum(rotations.values()), Carried(pairing.table.dtype, pairing.table.shape[1])),
        cost=DrafterCost(weights_of(modules, _LAYER_LAUNCHES * len(layers)), head_weights),
        taps=(len(kinds) - 1,),
        fill_angles=Rotation(drafter, rotations).fill_all,
        embed=ends.embed,
        model_norm=ends.norm,
        narrow=parts.projection(drafter.pre_projection),
        layers=layers,
        norm=parts.norm(drafter.model.norm),
        widen=parts.projection(drafter.post_projection),
        head=head,
    )
