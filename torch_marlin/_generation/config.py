"""What `use_generation_config` takes from a model's generation config. Each setting is applied, or refused."""

import copy
from typing import Any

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


def config_processors(model: Any, width: int, most_new_tokens: int) -> list[Processor]:
    """width: of the padded prompts."""
    config = model.generation_config
    settings = {
        name: copy.deepcopy(getattr(config, name, None)) for name in (*_PROCESSED, "eos_token_id", "pad_token_id")
    }
    own = require_transformers().GenerationConfig(**settings, max_length=width + most_new_tokens)
    model._prepare_special_tokens(own, True, device=model.device)
    return list(model._get_logits_processor(own, input_ids_seq_length=width, device=model.device))
