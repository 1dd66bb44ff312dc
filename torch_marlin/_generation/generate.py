"""`generate`: checks its arguments, keeps the compiled step, and drives the loop."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._warm_up import warm_up
from .drafter import Drafter
from .loop import Loop, Shape
from .target import check_target, decoder_layers, prepared

_STEPS_BETWEEN_SYNCS = 8


@dataclass(frozen=True)
class GenerationStats:
    steps: int  # passes of the target after the prompt's, summed over the requests that were still running
    acceptance_length: float  # the mean of a step's accepted drafts plus one; NaN if there was no step


@dataclass
class _Compiled:
    key: tuple[Any, ...]
    loop: Loop
    graph: torch.cuda.CUDAGraph | None = None


# A model's last loop. It holds no reference to the model, so it goes when the model does.
_kept: weakref.WeakKeyDictionary[torch.nn.Module, _Compiled] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Sequence[int]],
    max_new_tokens: int,
    drafter: Drafter | None = None,
    *,
    attention_mask: Tensor | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    valid_vocab: int | None = None,
    streamer: Any = None,
    compile: bool = True,
    return_stats: bool = False,
) -> Any:
    """Continues prompts with a transformers model. Returns int64 [B, prompt + new tokens] on the model's device.

    input_ids: [B, T], with an `attention_mask` of 0 at padding; or lists of ids, which are padded on the left.
    drafter: makes the steps speculative. The output's distribution stays the model's own.
    temperature: 0 is greedy. Otherwise `top_k` and then `top_p` filter the tokens, and `seed` fixes the draws.
    stop_tokens: a request ends after one. The default is the generation config's; [] never stops.
    pad_token_id: fills the rows that end early. The default is the generation config's, or a stop token.
    valid_vocab: the number of real tokens, if the LM head has more rows. No other id is emitted.
    streamer: gets `put` with the prompt and then each few new columns, and `end`, as in transformers.
    compile: on a CUDA device the step is one CUDA graph; False leaves out torch.compile before its capture.
    return_stats: return (tokens, GenerationStats).

    The cache and the graph are kept for the next call, so one model serves one call at a time.
    """
    check_target(model)
    config, defaults, device = model.config.get_text_config(), model.generation_config, model.device
    stop_tokens = defaults.eos_token_id if stop_tokens is None else stop_tokens
    stops = [stop_tokens] if isinstance(stop_tokens, int) else list(stop_tokens or ())
    pad = next(token for token in (pad_token_id, defaults.pad_token_id, *stops, 0) if token is not None)
    vocab = getattr(config, "unpadded_vocab_size", None) or config.vocab_size if valid_vocab is None else valid_vocab
    rules = (
        (
            "max_new_tokens",
            max_new_tokens,
            "an integer from 0 up",
            isinstance(max_new_tokens, int) and max_new_tokens >= 0,
        ),
        ("temperature", temperature, "finite and not negative", 0 <= temperature < math.inf),
        ("top_k", top_k, "None or at least 1", top_k is None or top_k >= 1),
        ("top_p", top_p, "above 0 and at most 1", 0 < top_p <= 1),
        ("valid_vocab", vocab, f"in 1..{config.vocab_size}", 1 <= vocab <= config.vocab_size),
        ("drafter", type(drafter).__name__, "a Drafter or None", drafter is None or isinstance(drafter, Drafter)),
    )
    for name, value, rule, holds in rules:
        if not holds:
            raise ValueError(f"{name}: must be {rule}, got {value}")
    prompts, compact, lengths = _read_prompts(input_ids, attention_mask, pad, len(model.get_input_embeddings().weight))
    total, limit = compact.shape[1] + max_new_tokens, getattr(config, "max_position_embeddings", math.inf)
    if total > limit:
        raise ValueError(
            f"input_ids: the prompt and max_new_tokens must fit the model's {limit} positions, "
            f"got {compact.shape[1]} + {max_new_tokens}"
        )
    if drafter is not None:
        drafter._check_fits(model, len(decoder_layers(model)), vocab)
    if streamer is not None:
        streamer.put(prompts)

    new, steps, accepted = prompts[:, :0], 0, 0
    if max_new_tokens and len(prompts):
        sampled = temperature >= 2.0**-126
        shape = Shape(
            len(prompts),
            vocab,
            len(stops),
            sampled,
            min(top_k, vocab) if sampled and top_k else None,
            sampled and top_p < 1,
        )
        with torch.inference_mode(False), torch.no_grad(), prepared(model), ExitStack() as hooks:
            kept = _find_loop(model, drafter, shape, total, compile)
            loop = kept.loop
            if loop.taps is not None:
                hooks.enter_context(loop.taps.attached(decoder_layers(model)))
            loop.stop_tokens.copy_(torch.tensor(stops))
            loop.temperatures.fill_(temperature * sampled)
            loop.top_p.fill_(top_p)
            if sampled:
                loop.uniforms.copy_(_uniforms(loop, total, seed))

            def prefill() -> None:
                loop.prefill(model, drafter, compact.to(device), lengths.to(device), max_new_tokens)

            if device.type == "cuda" and kept.graph is None:
                kept.graph = _capture(model, drafter, loop, prefill, compile)
            prefill()
            step = kept.graph.replay if kept.graph else lambda: loop.step(model, drafter)
            new = _drive(loop, step, lengths, pad, streamer, polls=bool(stops) or streamer is not None)
            steps, accepted = loop.tally.tolist()
    if streamer is not None:
        streamer.end()
    tokens = torch.cat((prompts, new), 1).to(device)
    return (tokens, GenerationStats(steps, 1 + accepted / steps if steps else math.nan)) if return_stats else tokens


def _read_prompts(input_ids: Any, mask: Tensor | None, pad: int, table_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """On the CPU: the prompts as they are returned, their real tokens moved to the right, and their lengths."""
    if isinstance(input_ids, Tensor):
        if input_ids.dim() != 2 or input_ids.is_floating_point():
            raise ValueError(
                f"input_ids: must be integers [batch, tokens], got {input_ids.dtype} {list(input_ids.shape)}"
            )
        if mask is not None and mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask: shape must be {list(input_ids.shape)}, got {list(mask.shape)}")
        prompts = input_ids.cpu().long()
        rows = (
            list(prompts) if mask is None else [row[real != 0] for row, real in zip(prompts, mask.cpu(), strict=True)]
        )
    else:
        rows = [torch.as_tensor(row, device="cpu") for row in input_ids]
        if (
            mask is not None
            or not rows
            or any(row.dim() != 1 or (row.numel() and row.is_floating_point()) for row in rows)
        ):
            raise ValueError(
                f"input_ids: must be a tensor, or lists of ids without an attention_mask, got {input_ids!r:.80}"
            )
        prompts = pad_sequence(rows := [row.long() for row in rows], True, pad, "left")
    for index, row in enumerate(rows):
        if not len(row) or row.min() < 0 or row.max() >= table_rows:
            raise ValueError(
                f"input_ids: prompt {index} must have tokens, all in 0..{table_rows - 1}, got {row.tolist()!r:.80}"
            )
    compact = pad_sequence(rows, True, 0, "left") if rows else prompts
    return prompts, compact, torch.tensor([len(row) for row in rows], device="cpu")


def _find_loop(model: Any, drafter: Drafter | None, shape: Shape, total: int, compile: bool) -> _Compiled:
    """The last loop if it still fits: a graph holds the addresses of the weights and the layers' settings."""
    modules = [module for root in (model, drafter) if root is not None for module in root.modules()]
    tensors = chain.from_iterable(chain(module._parameters.values(), module._buffers.values()) for module in modules)
    addresses = [(tensor.data_ptr(), tensor.dtype) for tensor in tensors if tensor is not None]
    layers = [
        (id(module), vars(module).get("activation_format"), vars(module).get("batch_invariant")) for module in modules
    ]
    key = (shape, compile, addresses, layers)
    # A finished request goes on writing its drafts past its end, and the last row is the padding's.
    needed = total + (0 if drafter is None else drafter.slots) + 2
    kept = _kept.pop(model, None)
    if kept is None or kept.key != key or not needed <= kept.loop.capacity <= max(1024, 4 * needed):
        kept = None  # frees the old cache before the new one is allocated
        step = max(256, (1 << needed.bit_length()) // 8)
        kept = _Compiled(key, Loop(model, drafter, shape, -(-needed // step) * step))
    _kept[model] = kept
    return kept


def _uniforms(loop: Loop, total: int, seed: int | None) -> Tensor:
    """Drawn on the CPU and by position, so a seed gives the same numbers on any device and with any cache."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    batch, capacity, width = loop.uniforms.shape
    drawn = torch.rand(total, batch, width, generator=generator, dtype=torch.float32, device="cpu")
    return torch.nn.functional.pad(drawn.transpose(0, 1), (0, 0, 0, capacity - total))


def _capture(
    model: Any, drafter: Drafter | None, loop: Loop, prefill: Callable[[], None], compile: bool
) -> torch.cuda.CUDAGraph:
    if model.dtype != torch.float32:
        warm_up(model, progress=False)
    step = torch.compile(Loop.step, fullgraph=True, dynamic=False) if compile else Loop.step
    graph = torch.cuda.CUDAGraph()
    # Every loop compiles the one function, which is no sign of the runaway recompiling that the limit is for.
    with (
        torch.cuda.device(model.device),
        torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16),
    ):
        prefill()
        for _ in range(2):
            step(loop, model, drafter)
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            step(loop, model, drafter)
    return graph


def _drive(loop: Loop, step: Callable[[], None], lengths: Tensor, pad: int, streamer: Any, polls: bool) -> Tensor:
    """Steps until every request has ended, asking the device only now and then. Returns the new tokens."""
    streamed = 0
    while True:
        anchor, end = torch.stack((loop.anchor, loop.end)).cpu()
        left, counts = int((end - anchor).max()), anchor + 1 - lengths
        if streamer is not None or not left:
            columns = torch.arange(int(counts[anchor < end].min() if left else counts.max()), device="cpu")
            new = (
                loop.tokens.cpu()
                .gather(1, (lengths[:, None] + columns).clamp(max=loop.capacity - 1))
                .masked_fill(columns >= counts[:, None], pad)
            )
            if streamer is not None and len(columns) > streamed:
                streamer.put(new[:, streamed:])
                streamed = len(columns)
            if not left:
                return new
        needed = math.ceil(left / (loop.slots + 1))  # even if every draft is accepted
        for _ in range(min(needed, _STEPS_BETWEEN_SYNCS if loop.anchor.is_cuda else 1) if polls else needed):
            step()
