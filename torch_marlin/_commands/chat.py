"""`python -m torch_marlin chat`."""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._generation.drafters import check_drafter
from .._generation.generate import generate
from .._hf.experts import require_transformers
from .._hf.load import from_pretrained
from .._hf.rotation import position_limit
from .._hf.tokenizer import load_tokenizer
from .options import add_drafter, add_linears, drafter_for

_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_chat)
    parser.add_argument("model", help="a checkpoint's folder or Hub name, or a GGUF file")
    parser.add_argument("--tokenizer", help="the folder, Hub name or GGUF file of another than the model's")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--format", help="quantizes a float checkpoint while it loads: int4, int8, fp8, ...")
    parser.add_argument("--group-size", type=int, help="with --format: the weights that share a scale, or -1 for a row")
    add_linears(parser)
    add_drafter(parser)
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--max-new-tokens", type=int, default=2048, help="of one answer")
    parser.add_argument("--seed", type=int)
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="by default the generation config's")


def _line_reader() -> Callable[[], str]:
    """A terminal gets line editing and a history, and a paste is one message however many lines it has."""
    if not sys.stdin.isatty():
        return input
    try:
        from prompt_toolkit import PromptSession
    except ImportError as error:
        raise ImportError("chat needs prompt_toolkit: pip install prompt_toolkit") from error
    return PromptSession("> ").prompt


def _questions(read: Callable[[], str]) -> Iterator[str]:
    try:
        while question := read().strip():
            yield question
    except (EOFError, KeyboardInterrupt):
        return


def _stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """A config's token often ends a document, and the tokenizer's a turn."""
    own = model.generation_config.eos_token_id
    tokens = [*own, tokenizer.eos_token_id] if isinstance(own, list) else [own, tokenizer.eos_token_id]
    return [token for token in tokens if token is not None]


def _chat(args: argparse.Namespace) -> None:
    transformers = require_transformers()
    read = _line_reader()
    tokenizer = load_tokenizer(args.tokenizer or args.model)
    if not tokenizer.chat_template:
        raise ValueError(f"model: its tokenizer must have a chat template, and that of {args.model} has none")
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    model: Any = from_pretrained(
        args.model, device, format=args.format, group_size=args.group_size, linears=args.linears
    )
    drafter = drafter_for(model, args.drafter)
    check_drafter(model, drafter)
    positions = position_limit(model.config.get_text_config()) or sys.maxsize
    options = {name: getattr(args, name) for name in (*_SAMPLING, "seed") if getattr(args, name) is not None}
    options |= {"use_generation_config": True, "reuse_cache": True, "tokenizer": tokenizer}
    options |= {"stop_tokens": _stop_tokens(model, tokenizer), "num_return_sequences": 1}
    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    messages = [{"role": "system", "content": args.system}] if args.system else []
    for question in _questions(read):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if len(prompt) >= positions:
            error = f"the conversation must be shorter than the model's {positions} positions, got {len(prompt)} tokens"
            if not sys.stdin.isatty():
                raise ValueError(error)
            print(f"That message was dropped: {error}", file=sys.stderr)
            messages.pop()
            continue
        count = max(1, min(args.max_new_tokens, positions - len(prompt)))
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, **decoding)
        try:
            answer = generate(model, [prompt], count, drafter, streamer=streamer, **options)[0, len(prompt) :]
        except KeyboardInterrupt:  # drops the question
            messages.pop()
        else:
            messages.append({"role": "assistant", "content": tokenizer.decode(answer, **decoding)})
