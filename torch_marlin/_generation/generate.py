"""`generate`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import sessions
from .drafter import Drafter
from .drive import Drive
from .loop import LoopKind
from .options import Options, Unset, check, from_generation_config, plain
from .prompts import Prompts
from .targets import decoder_layers, has_dynamic_rope, unwrap

Numbers = float | Sequence[float] | None  # one for all prompts, or one for each
_GREEDY, _ALL = Unset(0.0), Unset(1.0)


@dataclass(frozen=True)
class GenerationStats:
    steps: int  # passes of the target after the prompt's, summed over the requests that were still running
    acceptance_length: float  # the mean of a step's accepted drafts plus one; NaN if there was no step
    path: str | None = None  # "fused", or the model's own code on a "static" or a "growing" cache
    cuda_graph: bool = False  # whether the steps were replayed as one
    reason: str | None = None  # why the step is not fused, or on CUDA not a graph
    reused_tokens: int = 0  # of the prompts, that the last call's cache held


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before penalties, temperature and filters. Past a request's end they are 0."""

    chosen: Tensor  # float32 [B, new tokens]
    top: Tensor  # float32 [B, new tokens, n], of the likeliest tokens, the best first
    top_ids: Tensor  # int64 [B, new tokens, n]


class _Result(NamedTuple):
    new: Tensor
    logprobs: Tensor  # the chosen token's, then the best
    logprob_ids: Tensor
    stats: GenerationStats


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Sequence[int]] | Mapping[str, Any],
    max_new_tokens: int | Sequence[int],
    drafter: Drafter | None = None,
    *,
    attention_mask: Tensor | None = None,
    temperature: Numbers = _GREEDY,
    top_k: int | Sequence[int] | None = None,
    top_p: Numbers = _ALL,
    min_p: Numbers = None,
    repetition_penalty: Numbers = None,
    presence_penalty: Numbers = None,
    frequency_penalty: Numbers = None,
    seed: int | Sequence[int] | None = None,
    use_generation_config: bool = False,
    stop_tokens: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
    stop_strings: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
    tokenizer: Any = None,
    pad_token_id: int | None = None,
    valid_vocab: int | None = None,
    streamer: Any = None,
    reuse_cache: bool = False,
    compile: bool = True,
    logprobs: int | None = None,
    return_stats: bool = False,
) -> Any:
    """Continues prompts with a transformers model. Returns int64 [B, prompt + new tokens] on the model's device.

    From `max_new_tokens` to `stop_strings`, a number or a list of stops may be given once, or once for each prompt.

    input_ids: [B, T] with an `attention_mask` of 0 at padding; a tokenizer's output; or lists of ids, which are
        padded on the left. In a tensor without a mask, the padding token is padding unless it is a stop token.
    drafter: makes the steps speculative. The output's distribution stays the model's own.
    temperature: 0 is greedy. Otherwise `top_k`, `top_p` and `min_p` filter the tokens, and `seed` fixes the draws.
    repetition_penalty: as in transformers, for the tokens of the prompt and the new ones.
    presence_penalty, frequency_penalty: taken from a new token's logit once, and for each time that it came.
    use_generation_config: takes the sampling options that are not given from the model's generation config.
    stop_tokens: a request ends after one. The default is the generation config's; [] never stops.
    stop_strings: a request ends after the token that completes one. They need the `tokenizer`.
    pad_token_id: fills the rows that end early. The default is the generation config's, or a stop token.
    valid_vocab: the number of real tokens, if the LM head has more rows. No other id is emitted.
    streamer: gets `put` with the prompt and then each few new columns, and `end`, as in transformers.
    reuse_cache: skips the start of a prompt that the last such call has run, as in a conversation's next turn.
    compile: where the model's own code runs in a CUDA graph, False leaves out torch.compile before the capture.
    logprobs: also return `Logprobs`, with so many of the likeliest tokens, from 0 to 64.
    return_stats: also return `GenerationStats`, last.

    Caches and graphs are kept for later calls. Calls on one model take turns.
    """
    model = unwrap(model)
    config, defaults = model.config.get_text_config(), model.generation_config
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
        "logprobs": logprobs,
        "valid_vocab": _real_vocab(config) if valid_vocab is None else valid_vocab,
    }
    if use_generation_config:
        given = from_generation_config(given, defaults)
    pad, masks_pad = _padding(pad_token_id, defaults, given["stop_tokens"])
    prompts = Prompts.read(input_ids, attention_mask, pad, masks_pad, len(model.get_input_embeddings().weight))
    options = Options.read(given, len(prompts.rows), config.vocab_size)
    _check_call(model, drafter, prompts, options, tokenizer)

    if streamer is not None:
        streamer.put(prompts.given)
    try:
        drive = partial(Drive, rows=prompts.rows, options=options, pad=pad, tokenizer=tokenizer, streamer=streamer)
        result = _run(model, drafter, prompts, options, drive, reuse_cache, compile)
    finally:
        if streamer is not None:
            streamer.end()
    outputs: list[Any] = [torch.cat((prompts.given, result.new), 1).to(model.device)]
    if logprobs is not None:
        values, ids = result.logprobs.to(model.device), result.logprob_ids.to(model.device)
        outputs.append(Logprobs(values[..., 0], values[..., 1:], ids[..., 1:]))
    if return_stats:
        outputs.append(result.stats)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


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


def _check_call(model: Any, drafter: Any, prompts: Prompts, options: Options, tokenizer: Any) -> None:
    config = model.config.get_text_config()
    limit = None if has_dynamic_rope(config) else getattr(config, "max_position_embeddings", None)
    for length, count in zip(prompts.lengths, options.max_new_tokens, strict=True):
        if limit is not None and 0 < limit < length + count:
            raise ValueError(
                f"input_ids: the prompt and max_new_tokens must fit the model's {limit} positions, "
                f"got {length} + {count}"
            )
    if any(options.stop_strings) and not hasattr(tokenizer, "decode"):
        raise ValueError(f"tokenizer: stop_strings need the model's, got {tokenizer!r:.80}")
    if drafter is not None:
        if not isinstance(drafter, Drafter):
            raise ValueError(f"drafter: must be a Drafter or None, got {type(drafter).__name__}")
        drafter._check_fits(model, len(decoder_layers(model)), options.valid_vocab)


def _run(
    model: Any,
    drafter: Drafter | None,
    prompts: Prompts,
    options: Options,
    new_drive: Any,
    reuses: bool,
    compiles: bool,
) -> _Result:
    rows, none = prompts.rows, prompts.given[:, :0]
    no_logprobs = none[..., None].expand(-1, -1, 1 + (options.logprobs or 0))
    if not any(options.max_new_tokens):
        return _Result(none, no_logprobs.float(), no_logprobs, GenerationStats(0, math.nan))
    total = max(map(sum, zip(prompts.lengths, options.max_new_tokens, strict=True)))
    reach = max(prompts.lengths) + max(options.max_new_tokens)  # of a cache whose requests are in lockstep
    with sessions.using(model, drafter) as (kept, surveys):
        setup, kind = sessions.setup_of(model, drafter, surveys, len(rows), total, compiles), LoopKind.of(options)
        if not kept.can_draft(model, setup):
            drafter, setup = None, replace(setup, slots=0, drafter=None)
        versions = [each for survey in surveys for each in survey.versions()] if reuses and not setup.hooked else None
        session = kept.take(model, drafter, setup, kind, rows, reach, versions)
        with sessions.running(kept, session, model, drafter):
            loop, reused = session.loop(kind), session.take_prefixes(rows, versions)
            loop.prefill(model, drafter, prompts, reused, options)
            drive = new_drive(loop)
            drive.run(partial(session.step, loop, model, drafter))
            if versions is not None:
                computed = zip(rows, drive.new(loop.tokens, 0, drive.computed), drive.computed, strict=True)
                session.hold([torch.cat((row, new[:count]))[:-1] for row, new, count in computed], versions)
        steps, accepted = loop.tally.tolist() if drafter else (int((drive.counts - 1).clamp(min=0).sum()), 0)
        reasons = dict.fromkeys(filter(None, (session.reason, session.graphs.obstacle(kind))))
        stats = GenerationStats(
            steps,
            acceptance_length=1 + accepted / steps if steps else math.nan,
            path=session.target.path,
            cuda_graph=session.graphs.has(kind),
            reason="; ".join(reasons) or None,
            reused_tokens=sum(reused),
        )
        if options.logprobs is None:
            return _Result(drive.tokens(), no_logprobs, no_logprobs, stats)
        return _Result(drive.tokens(), drive.new(loop.logprobs, 0), drive.new(loop.logprob_ids, 0), stats)
