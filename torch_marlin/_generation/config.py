"""What `use_generation_config` takes from a model's generation config. Each setting is applied, or refused."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._engine.request import Request
from .._hf.experts import require_transformers
from .options import Unset
from .processors import Processor

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_OPTIONS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "stop_strings", "num_return_sequences")
# transformers' own processors apply these.
_PROCESSED = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "remove_invalid_values",
    "sequence_bias",
    "suppress_tokens",
)
# Of those, these would count the padding, or take one request's limit for all.
_SEE_THE_LENGTH = ("forced_bos_token_id", "forced_eos_token_id", "min_length", "no_repeat_ngram_size")
# The call gives these itself, or they change no token.
_WITHOUT_EFFECT = (
    "assistant_",
    "bos_token_id",
    "cache_",
    "compile_config",
    "continuous_batching_config",
    "decoder_start_token_id",
    "disable_compile",
    "do_sample",
    "early_stopping",
    "eos_token_id",
    "length_penalty",
    "low_memory",
    "max_cache_len",
    "max_length",
    "max_matching_ngram_size",
    "max_new_tokens",
    "num_assistant_tokens",
    "output_",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "renormalize_logits",
    "return_dict_in_generate",
    "speculation_type",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
    "use_mtp",
    "_",
)
_ONLY_IN_SAMPLING = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def with_generation_config(given: dict[str, Any], config: Any) -> dict[str, Any]:
    """Fills in the options that the call left out, with transformers' defaults where the config has none."""
    defaults = config._get_default_generation_params()
    samples = bool(config.do_sample) if isinstance(given["temperature"], Unset) else given["temperature"] != 0
    applied = (*_SAMPLING, *_OPTIONS, *_PROCESSED, *(() if samples else _ONLY_IN_SAMPLING))
    for name in vars(require_transformers().GenerationConfig()):
        value = getattr(config, name, None)
        is_neutral = (
            value is None or value is False or value == defaults.get(name) or (name, value) == ("guidance_scale", 1)
        )
        if not (is_neutral or name in applied or name.startswith(_WITHOUT_EFFECT)):
            raise ValueError(f"use_generation_config: cannot apply the generation config's {name}, got {value!r:.80}")
    filled = dict(given)
    for name in (*_OPTIONS, *(_SAMPLING if samples else ())):
        if given[name] is None or isinstance(given[name], Unset):
            value = getattr(config, name, None)
            filled[name] = defaults.get(name) if value is None else value
    return filled


class _Terms(NamedTuple):
    """What the config's processors must know of a request."""

    prompt_length: int
    max_new_tokens: int
    stop_tokens: frozenset[int]
    repetition_penalty: float = 1.0


def _processors(model: Any, terms: _Terms) -> list[Processor]:
    settings = {name: copy.deepcopy(getattr(model.generation_config, name, None)) for name in _PROCESSED}
    if settings["min_new_tokens"] is not None:  # it takes precedence in transformers
        settings["min_length"] = None
    vocab = model.config.get_text_config().vocab_size
    stop_tokens = sorted(token for token in terms.stop_tokens if 0 <= token < vocab)
    if stop_tokens:
        settings |= {"eos_token_id": stop_tokens, "pad_token_id": stop_tokens[0]}
    else:
        settings["exponential_decay_length_penalty"] = None
    config = require_transformers().GenerationConfig(
        **settings,
        max_length=terms.prompt_length + terms.max_new_tokens,
        repetition_penalty=float(terms.repetition_penalty),
    )
    model._prepare_special_tokens(config, True, device=model.device)
    return list(model._get_logits_processor(config, input_ids_seq_length=terms.prompt_length, device=model.device))


def config_processors(model: Any, requests: Sequence[Request]) -> tuple[list[Processor], list[list[Processor]]]:
    """Processors that give each request what transformers gives it alone: shared ones, or else a list for each.

    A `sequence_bias` comes before the repetition penalty, so beside one they take that over from the requests.
    """
    given = {name for name in _PROCESSED if getattr(model.generation_config, name, None) is not None}
    if not given:
        return [], []
    terms = []
    for request in requests:
        penalty = 1.0
        if "sequence_bias" in given:
            penalty = request.sampling.repetition_penalty
            request.sampling = request.sampling._replace(repetition_penalty=1.0)
        terms.append(_Terms(request.prompt_length, request.max_new_tokens, request.stop_tokens, penalty))
    padded = _Terms(len(requests[0].given), requests[0].max_new_tokens, requests[0].stop_tokens)
    if given.isdisjoint(_SEE_THE_LENGTH):
        can_share = all(each.stop_tokens == padded.stop_tokens and each.repetition_penalty == 1 for each in terms)
    else:
        can_share = all(each == padded for each in terms)
    if can_share:
        return _processors(model, padded), []
    made = {each: _processors(model, each) for each in set(terms)}
    return [], [made[each] for each in terms] if any(made.values()) else []
