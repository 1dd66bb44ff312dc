"""A checkpoint's multi-token-prediction layer as a drafter. `prediction_module.py` or `inkling.py` loads it."""

from typing import Any

from ..._decoder.cache import RECURRENT, with_step_tokens
from ..._engine.drafters import Carried, DrafterLayout
from ..._engine.drafters.chain import PredictionLayer
from ..._engine.drafters.costs import DrafterCost
from ..families import describe_layer, layer_kinds
from ..families.parts import Unfit
from ..prediction_layers import PredictionLayers, prediction_layers_of
from ..rotation import Rotation
from ..vocabulary import lookup_of
from . import inkling
from .pairing import USUAL_DRAFTS, Pairing
from .prediction_module import PredictionModule, naming_of
from .weights import weights_of

_UPKEEP = 0.5


def check_fits(model: Any) -> None:
    if (kept := prediction_layers_of(model)) is None:
        raise ValueError(
            f"drafter: 'mtp' needs a multi-token-prediction layer, got a model without one from "
            f"{model.name_or_path!r}. They are kept by from_pretrained and quantize_model, unless split over ranks"
        )
    if inkling.prefix_of(kept) is None:
        naming_of(model, kept)


def _describe_inklings(pairing: Pairing, kept: PredictionLayers, prefix: str) -> PredictionLayer:
    model = pairing.model
    module = pairing.store.once("module", lambda: inkling.InklingPrediction(model, kept, prefix))
    config = module.config
    parts = pairing.parts()
    layer = describe_layer(module.transformer_block, 0, config.layer_types[0], config, parts)
    assert layer.mixer is not None
    count = pairing.draft_tokens or USUAL_DRAFTS
    states = with_step_tokens((layer.mixer.state, *layer.more_states), count + 1)
    head, head_weights = pairing.head()
    return PredictionLayer(
        draft_tokens=count,
        layout=DrafterLayout(states, 0, Carried(pairing.table.dtype, pairing.table.shape[1])),
        cost=DrafterCost(weights_of([module], 1.5, config), head_weights, upkeep=1.0),
        taps=(len(layer_kinds(model)) - 1,),
        embed=lookup_of(model),
        embedding_norm=parts.norm(module.embed_norm),
        hidden_norm=parts.norm(module.hidden_norm),
        join=parts.projection(module.input_proj),
        joins_state_first=config.mtp_hidden_states_first,
        mixer=layer.mixer,
        feed_forward=None,
        norm=None if module.chain_norm is None else parts.norm(module.chain_norm),
        passes_normed_state=True,
        head=head,
        model_norm=pairing.model_ends().norm,
    )


def describe_prediction_layer(pairing: Pairing) -> PredictionLayer:
    fused = pairing.fused("'mtp'")
    model = pairing.model
    if (kept := prediction_layers_of(model)) is not None and (prefix := inkling.prefix_of(kept)) is not None:
        return _describe_inklings(pairing, kept, prefix)
    config = model.config.get_text_config()
    kinds = layer_kinds(model)
    module = pairing.store.once("module", lambda: PredictionModule(model))
    parts = pairing.parts(fused.called_layers, fused.rotations)
    try:
        layers = [
            describe_layer(each, index, kinds[index], config, parts)
            for each, index in zip(module.layers, module.likes, strict=True)
        ]
    except Unfit as reason:
        raise ValueError(f"drafter: 'mtp' needs a layer for the fused path, but {reason}") from None
    mixer = layers[0].mixer
    feed_forward = layers[-1].feed_forward
    blocks = sum(block is not None for layer in layers for block in (layer.mixer, layer.feed_forward))
    if mixer is None or feed_forward is None or blocks != 2 or mixer.state.window == RECURRENT:
        raise ValueError("drafter: 'mtp' needs a layer of attention and then a feed-forward block, got another kind")
    head, head_weights = pairing.head()
    ends = pairing.model_ends()
    head.divisor *= ends.logits_divisor
    head.cap = ends.logits_cap
    return PredictionLayer(
        draft_tokens=pairing.draft_tokens or USUAL_DRAFTS,
        layout=DrafterLayout((mixer.state,), fused.angles, Carried(pairing.table.dtype, pairing.table.shape[1])),
        cost=DrafterCost(weights_of([module], 1.5, config), head_weights, upkeep=_UPKEEP),
        taps=(len(kinds) - 1,),
        fill_angles=Rotation(model, fused.rotations).fill_all,
        embed=lookup_of(model),
        embedding_norm=parts.norm(module.embedding_norm),
        hidden_norm=parts.norm(module.hidden_norm),
        join=parts.projection(module.join),
        mixer=mixer,
        feed_forward=feed_forward,
        norm=parts.norm(module.norm),
        passes_normed_state=True,
        head=head,
        model_norm=ends.norm,
    )
