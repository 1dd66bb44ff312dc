"""`generate`."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.request import Request
from .._engine.stop_strings import StopStrings
from .._hf.drafter import checked_drafter
from .._hf.families.parts import Unfit
from .._hf.images import embed_prompts
from .._hf.own_code.passes import keywords
from .._hf.rotation import Rotation, position_limit
from .._hf.trial import Fused
from .._hf.vocabulary import table_like
from .._hf.wrappers import is_from_transformers, unwrap
from .config import config_processors, with_generation_config
from .fused import fusing, run_fused
from .head_start import run_with_head_start
from .job import Job, Outcome
from .kept import using
from .options import Options, Unset, check, plain
from .outputs import Columns, logprobs_of, new_tokens
from .own_code import run_own_code
from .processors import Processing, Processor, is_known
from .prompts import Prompts

Numbers = float | Sequence[float] | None  # one for all prompts, or one for each
_GREEDY = Unset(0.0)
_ALL = Unset(1.0)


@dataclass(frozen=True)
class GenerationStats:
    """What a call did.

    steps: passes of the target after the prompt's, summed over the requests that were still running.
    acceptance_length: the mean of a step's accepted drafts plus one; NaN if there was no step.
    path: "fused", or the model's own code on a "static" or a "growing" cache.
    cuda_graph: whether the steps were replayed as one.
    reason: why the step is not fused, or on CUDA not a graph.
    reused_tokens: those of the prompts that another request or an earlier call had run.
    drafts: those that were proposed, summed over the steps.
    """

    steps: int
    acceptance_length: float
    path: str | None = None
    cuda_graph: bool = False
    reason: str | None = None
    reused_tokens: int = 0
    drafts: int = 0


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before penalties, temperature and filters. Past a request's end they are 0.

    chosen: float32 [B, new tokens].
    top, top_ids: float32 and int64 [B, new tokens, n], of the likeliest tokens, the best first.
    """

    chosen: Tensor
    top: Tensor
    top_ids: Tensor


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Sequence[int]] | Mapping[str, Any],
    max_new_tokens: int | Sequence[int],
    drafter: torch.nn.Module | str | None = None,
    *,
    draft_tokens: int | None = None,
    attention_mask: Tensor | None = None,
    temperature: Numbers = _GREEDY,
    top_k: int | Sequence[int] | None = None,
    top_p: Numbers = _ALL,
    min_p: Numbers = None,
    repetition_penalty: Numbers = None,
    presence_penalty: Numbers = None,
    frequency_penalty: Numbers = None,
    seed: int | Sequence[int] | None = None,
    num_return_sequences: int | None = None,
    logits_processor: Processor | Sequence[Processor] | Sequence[Sequence[Processor]] | None = None,
    use_generation_config: bool = False,
    stop_tokens: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
    stop_strings: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
    tokenizer: Any = None,
    pad_token_id: int | None = None,
    valid_vocab: int | None = None,
    streamer: Any = None,
    max_concurrent: int | None = None,
    cache_memory: float | None = None,
    cache_dtype: str | None = None,
    reuse_cache: bool = False,
    compile: bool = True,
    logprobs: int | None = None,
    return_stats: bool = False,
) -> Any:
    """Continues prompts with a transformers model. Returns int64 [B, prompt + new tokens] on the model's device.

    From `max_new_tokens` to `stop_strings`, a number or a list of stops may be given once, or once for each prompt.

    input_ids: [B, T] with an `attention_mask` of 0 at padding; a tokenizer's output, or a processor's with
        images; or lists of ids, which are padded on the left. In a tensor without a mask, the padding token is padding
        unless it is a stop token.
    drafter: makes the steps speculative: "lookup", "mtp", what `load_drafter` gives, or a smaller model with the same
        tokenizer. The output's distribution stays the model's own.
    draft_tokens: fixes the drafts of each step. By default their number follows what is accepted, down to none.
    temperature: 0 is greedy. Otherwise `top_k`, `top_p` and `min_p` filter the tokens, and `seed` fixes the draws.
    repetition_penalty: as in transformers, for the tokens of the prompt and the new ones.
    presence_penalty, frequency_penalty: taken from a new token's logit once, and for each time that it came.
    num_return_sequences: the samples of each prompt, in neighbouring rows. They share the prompt's keys.
    logits_processor: a list of functions (ids, scores) -> scores, which see all rows at each step as in transformers;
        or such a list for each row of the result, which sees that row alone and unpadded.
    use_generation_config: applies the model's generation config where the call says nothing, or refuses it by name.
    stop_tokens: a request ends after one. The default is the generation config's; [] never stops.
    stop_strings: a request ends after the token that completes one. They need the `tokenizer`.
    pad_token_id: fills the rows that end early. The default is the generation config's, or a stop token.
    valid_vocab: the number of real tokens, if the LM head has more rows. No other id is emitted.
    streamer: gets `put` with the prompt and then each few new columns, and `end`, as in transformers.
    max_concurrent: the most requests that run at once. The others wait for a place.
    cache_memory: the most bytes for keys and values. By default it is what the call needs, as far as that is free.
    cache_dtype: "fp8" holds about twice as many tokens, and rounds their keys and values to 8 bits.
    reuse_cache: skips the start of a prompt that the last such call has run, as in a conversation's next turn.
    compile: where the model's own code runs in a CUDA graph, False leaves out torch.compile before the capture.
    logprobs: also return `Logprobs`, with so many of the likeliest tokens, from 0 to 64.
    return_stats: also return `GenerationStats`, last.

    Caches and graphs are kept for later calls, until `free_caches`. Calls on one model take turns.
    """
    model = unwrap(model)
    config = model.config.get_text_config()
    defaults = model.generation_config
    given = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop_tokens": defaults.eos_token_id if stop_tokens is None else stop_tokens,
        "stop_strings": stop_strings,
        "num_return_sequences": num_return_sequences,
        "max_concurrent": max_concurrent,
        "cache_memory": cache_memory,
        "cache_dtype": cache_dtype,
        "logprobs": logprobs,
        "draft_tokens": draft_tokens,
        "valid_vocab": _real_vocab(config) if valid_vocab is None else valid_vocab,
    }
    if use_generation_config:
        given = with_generation_config(given, defaults)
    pad, masks_pad = _padding(pad_token_id, defaults, given["stop_tokens"])
    prompts = Prompts.read(input_ids, attention_mask, pad, masks_pad, len(table_like(model)))
    options = Options.read(given, len(prompts.given), config.vocab_size)
    requests = _requests(prompts, options, tokenizer)
    _check_call(model, prompts, requests)
    drafter = checked_drafter(drafter, model, options.valid_vocab, options.draft_tokens)
    if options.draft_tokens == 0:
        drafter = None
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise ValueError(f"streamer: must have the methods put and end, got {streamer!r:.80}")
    shared, own = _processors(logits_processor, len(requests))
    is_foreign = not all(map(is_known, (*shared, *(processor for each in own for processor in each))))
    first: list[list[Processor]] = []
    if use_generation_config:
        for_all, first = config_processors(model, requests)
        shared = for_all + shared
    processing = Processing(requests, pad, shared, own, first) if shared or own or first else None
    if processing is not None and options.max_concurrent is not None and options.max_concurrent < len(requests):
        processing.go_by_request()
    job = Job(
        model,
        drafter if processing is None else None,  # a processor cannot take a rejected draft back
        requests,
        options.valid_vocab,
        options.logprobs,
        processing,
        observer=None if streamer is None else Columns(requests, pad, lambda columns: _put(streamer, columns)),
        has_foreign_code=is_foreign or not (streamer is None or is_from_transformers(streamer)),
        max_concurrent=options.max_concurrent,
        cache_memory=options.cache_memory,
        fp8_cache=options.fp8_cache,
        reuses_cache=reuse_cache,
        compiles=compile,
        draft_tokens=options.draft_tokens,
    )

    rows = prompts.given.repeat_interleave(options.samples, 0)
    if streamer is not None:
        streamer.put(rows)
    try:
        outcome = _run(job, prompts, options.samples) if job.unfinished else None
    finally:
        if streamer is not None:
            streamer.end()
    outputs: list[Any] = [torch.cat((rows, new_tokens(requests, pad)), 1).to(model.device)]
    if options.logprobs is not None:
        outputs.append(Logprobs(*(each.to(model.device) for each in logprobs_of(requests, options.logprobs))))
    if return_stats:
        outputs.append(_stats(requests, outcome, drafter is not None and processing is not None))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _put(streamer: Any, columns: Tensor) -> None:
    streamer.put(columns)


def _real_vocab(config: Any) -> int:
    return getattr(config, "unpadded_vocab_size", None) or config.vocab_size


def _flat(tokens: Any) -> list[Any]:
    tokens = plain(tokens)
    return [token for each in tokens for token in _flat(each)] if isinstance(tokens, list) else [tokens]


def _padding(pad_token_id: Any, defaults: Any, stop_tokens: Any) -> tuple[int, bool]:
    """The padding token, and whether it can be nothing else in a prompt."""
    stops = [token for token in _flat(stop_tokens) if isinstance(token, int)]
    pad = defaults.pad_token_id if pad_token_id is None else pad_token_id
    if pad is None:
        return next(iter(stops), 0), False
    pad = check("pad_token_id", pad, "an integer", lambda token: isinstance(token, int))
    return pad, pad not in (*stops, *_flat(defaults.eos_token_id))


def _requests(prompts: Prompts, options: Options, tokenizer: Any) -> list[Request]:
    if any(options.stop_strings) and not hasattr(tokenizer, "decode"):
        raise ValueError(f"tokenizer: stop_strings need the model's, got {tokenizer!r:.80}")
    requests: list[Request] = []
    for prompt, (tokens, given) in enumerate(zip(prompts.rows, prompts.given, strict=True)):
        strings = options.stop_strings[prompt]
        for sample in range(options.samples):
            request = Request(
                index=len(requests),
                tokens=array("q", tokens),
                given=given,
                max_new_tokens=options.max_new_tokens[prompt],
                sampling=options.samplings[prompt],
                seed=f"{options.seeds[prompt]} {sample}",
                stop_tokens=frozenset(options.stop_tokens[prompt]),
                stop_strings=StopStrings(strings, tokenizer) if strings else None,
            )
            requests.append(request)
    return requests


def _processors(given: Any, rows: int) -> tuple[list[Processor], list[list[Processor]]]:
    """The shared ones, and those of each row."""
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if items and all(isinstance(each, list | tuple) for each in items):
        if len(items) != rows:
            raise ValueError(f"logits_processor: must have a list for each of the {rows} rows, got {len(items)} lists")
        if all(callable(processor) for each in items for processor in each):
            return [], [list(each) for each in items] if any(items) else []
    elif all(map(callable, items)):
        return items, []
    raise ValueError(
        f"logits_processor: must be functions of (ids, scores), or a list of them for each row, got {given!r:.80}"
    )


def _check_call(model: Any, prompts: Prompts, requests: list[Request]) -> None:
    limit = position_limit(model.config.get_text_config())
    longest = max(requests, key=lambda request: request.max_length)
    if limit is not None and longest.max_length > limit:
        raise ValueError(
            f"input_ids: the prompt and max_new_tokens must fit the model's {limit} positions, "
            f"got {longest.prompt_length} + {longest.max_new_tokens}"
        )
    if prompts.others and (unknown := sorted(prompts.others.keys() - keywords(model))):
        raise ValueError(f"input_ids: must hold only text, or what the model's processor adds to it, got {unknown}")


def _add_images(job: Job, fused: Fused | str, prompts: Prompts, samples: int) -> None:
    try:
        if isinstance(fused, str):
            raise Unfit(fused)
        embedded = embed_prompts(
            job.model, Rotation(job.model, fused.rotations), prompts.given, prompts.mask, prompts.others
        )
    except Unfit as reason:
        raise ValueError(
            f"input_ids: must hold only text for this model, since {reason}; got also {sorted(prompts.others)}. "
            "The model's own generate takes them"
        ) from None
    for request in job.requests:
        request.inputs = embedded[request.index // samples]


def _run(job: Job, prompts: Prompts, samples: int) -> Outcome:
    with using(job.model, job.drafter_module) as use:
        if not prompts.others and (outcome := run_with_head_start(job, use)):
            return outcome
        kept, prints = use.kept, use.prints
        fused = fusing(job.model, job.drafter, kept, prints)
        if prompts.others:
            _add_images(job, fused, prompts, samples)
        if isinstance(fused, str):
            return run_own_code(job, fused, kept, prints)
        return run_fused(job, fused, kept, prints)


def _stats(requests: list[Request], outcome: Outcome | None, dropped_drafter: bool) -> GenerationStats:
    if outcome is None:
        return GenerationStats(0, math.nan)
    steps = sum(request.steps for request in requests)
    accepted = sum(request.accepted_drafts for request in requests)
    reasons = [*outcome.reasons, "logits processors take no drafts" if dropped_drafter else None]
    return GenerationStats(
        steps,
        acceptance_length=1 + accepted / steps if steps else math.nan,
        path=outcome.path,
        cuda_graph=outcome.cuda_graph,
        reason="; ".join(dict.fromkeys(filter(None, reasons))) or None,
        reused_tokens=sum(request.reused_tokens for request in requests),
        drafts=sum(request.drafts for request in requests),
    )
