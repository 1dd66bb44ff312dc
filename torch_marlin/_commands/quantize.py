"""`python -m torch_marlin quantize`."""

import argparse
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from .._checkpoints.folder import CONFIG_FILE, find_folder
from .._checkpoints.gguf.paths import is_gguf
from .._checkpoints.replacing import is_empty, replacing
from .._hf.compare import Comparison, compare
from .._hf.experts import require_transformers
from .._hf.load import from_pretrained
from .._hf.rotation import position_limit
from .._hf.save import save_pretrained
from .._hf.tokenizer import load_tokenizer
from .._offload import gigabytes
from .options import add_linears

_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
_CHARACTERS_A_TOKEN = 16  # far more than text has
_HELD_OUT_SHARE = 0.2  # at most
# What sets each argument of `from_pretrained`, by the name that its errors give.
_OPTIONS = {
    "calibration": "--calibration",
    "device": "--device",
    "embeddings": "--embeddings",
    "format": "--format",
    "group_size": "--group-size",
    "linears": "--linears-format",
    "search_clipping": "--search-clipping",
    "symmetric": "--zero-points",
}


def _token_count(text: str) -> int:
    """One token has no next one to predict."""
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number from 2 up, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_quantize)
    parser.add_argument("model", help="the folder or Hub name of a checkpoint in floats or in FP8, or a GGUF file")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--format", default="int4", help="of the experts: int4 (the default), int8, nvfp4, ...")
    parser.add_argument("--group-size", type=int, help="the weights that share a scale, or -1 for a row")
    parser.add_argument("--zero-points", action="store_true", help="for the integer formats")
    add_linears(parser)
    parser.add_argument("--embeddings", metavar="FORMAT", help="also packs the embedding table and the LM head")
    parser.add_argument("--search-clipping", action="store_true", help="more accurate where there is no calibration")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="UTF-8 text like what the model will see")
    parser.add_argument("--calibration-tokens", type=_token_count, default=65536, metavar="N", help="at most; 65536")
    parser.add_argument(
        "--check",
        type=Path,
        metavar="FILE",
        help="text for the comparison; by default the end of the calibration file, or else Python's documentation",
    )
    parser.add_argument("--check-tokens", type=_token_count, default=4096, metavar="N", help="at most; 4096")
    parser.add_argument("--no-check", action="store_true", help="skips the comparison, which loads the original whole")
    parser.add_argument("--window", type=_token_count, default=1024, metavar="N", help="the tokens of one text; 1024")
    parser.add_argument("--device", help="by default the GPU, if there is one")


def _read(option: str, path: Path) -> str:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{option}: must be a file of UTF-8 text, got {os.fspath(path)!r} ({error})") from None
    if "\0" in text:
        raise ValueError(f"{option}: must be a file of UTF-8 text, got {os.fspath(path)!r} with NULs, as UTF-16 has")
    if not text.strip():
        raise ValueError(f"{option}: must hold text, got the empty {os.fspath(path)!r}")
    return text


def _texts(args: argparse.Namespace) -> tuple[str | None, str]:
    """For calibration, and for the comparison. They do not overlap."""
    calibration = None if args.calibration is None else _read("--calibration", args.calibration)
    if args.check is not None:
        check = _read("--check", args.check)
        if calibration is not None and (check.strip() in calibration or calibration.strip() in check):
            raise ValueError(
                f"--check: must be other text than that of --calibration, got {os.fspath(args.check)!r}, which repeats "
                "it. Without --check, the end of the calibration file is held back"
            )
        return calibration, check
    if calibration is None or args.no_check:
        return calibration, "\n".join(topics.values())
    held_out = max(1, min(int(_HELD_OUT_SHARE * len(calibration)), _CHARACTERS_A_TOKEN * args.check_tokens))
    return calibration[:-held_out], calibration[-held_out:]


def _spread(size: int, width: int, count: int) -> list[slice]:
    """Up to `count` runs, evenly apart and without overlap."""
    count = min(count, -(-size // width))
    stride = max(width, size // max(1, count))
    return [slice(start, start + width) for start in range(0, count * stride, stride)]


def _windows(option: str, text: str, tokenizer: Any, window: int, tokens: int) -> list[list[int]]:
    """From all over the text. Each starts as the tokenizer starts a text."""
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    window = min(window, tokens)
    count = tokens // window
    sample = "".join(text[run] for run in _spread(len(text), _CHARACTERS_A_TOKEN * window, count))
    if not (ids := tokenizer(sample, add_special_tokens=False, verbose=False)["input_ids"]):
        raise ValueError(f"{option}: must be long enough to give a token, got the text {text!r:.60}")
    return [start + ids[run] for run in _spread(len(ids), max(1, window - len(start)), count)]


def _processor_files(name: str) -> list[Path]:
    """Copying them needs none of the libraries for images and sound that loading a processor does."""
    if is_gguf(name):
        return []
    if not (folder := Path(name).expanduser()).is_dir():
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            folder = Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, *_PROCESSOR_FILES]))
        except LocalEntryNotFoundError:  # an offline cache holds only what someone has needed
            folder = Path(snapshot_download(name, allow_patterns=[CONFIG_FILE]))
    return [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]


def _check_out(out: Path, model: str) -> None:
    if out.exists() and not (out.is_dir() and is_empty(out)):
        raise FileExistsError(f"out: must be a new or empty folder, got {os.fspath(out)!r}")
    if out.resolve() == Path(model).expanduser().resolve():
        raise ValueError(f"out: must differ from the model's name, which such a folder would hide, got {model!r}")
    nearest = next(each for each in (out, *out.resolve().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(f"out: must be writable, got {os.fspath(out)!r}")


def _compare(model: Any, name: str, texts: list[list[int]]) -> Comparison:
    try:
        return compare(model, from_pretrained(name, model.device, model.dtype), texts, progress=True)
    except torch.OutOfMemoryError:
        print("The original does not fit the GPU beside it, so it runs on the CPU.")
    torch.cuda.empty_cache()
    return compare(model, from_pretrained(name, "cpu", model.dtype), texts, progress=True)


def _quantized(args: argparse.Namespace, calibration: list[list[int]] | None) -> Any:
    try:
        return from_pretrained(
            args.model,
            args.device or ("cuda" if torch.cuda.is_available() else "cpu"),
            format=args.format,
            group_size=args.group_size,
            symmetric=not args.zero_points,
            linears=args.linears,
            embeddings=args.embeddings,
            calibration=calibration,
            search_clipping=args.search_clipping,
        )
    except ValueError as error:
        raise ValueError(": ".join(_OPTIONS.get(part, part) for part in str(error).split(": "))) from error


def _quantize(args: argparse.Namespace) -> None:
    require_transformers()
    from .._hf.source_config import config_and_weight_files

    out = args.out.expanduser()
    _check_out(out, args.model)
    calibration_text, check_text = _texts(args)
    tokenizer = load_tokenizer(args.model)
    processor_files = _processor_files(args.model)
    config, source_files = config_and_weight_files(args.model)
    window = min(args.window, position_limit(config.get_text_config()) or args.window)
    checked = _windows("--check", check_text, tokenizer, window, args.check_tokens)
    calibration = None
    if calibration_text is not None:
        calibration = _windows("--calibration", calibration_text, tokenizer, window, args.calibration_tokens)
        print(f"Calibrating on {sum(map(len, calibration)):,} tokens.", flush=True)

    model = _quantized(args, calibration)
    with replacing(out, model.config.model_type, variant=None) as draft:  # so that no model arrives without the rest
        save_pretrained(model, draft)
        tokenizer.save_pretrained(draft)
        for file in processor_files:
            shutil.copyfile(file, draft / file.name)
    size = sum(file.stat().st_size for file in find_folder(out).weight_files())
    before = sum(file.stat().st_size for file in source_files)
    print(f"Saved {gigabytes(size)} of weights to {out}. The original has {gigabytes(before)}.", flush=True)
    if not args.no_check:
        comparison = _compare(model, args.model, checked)
        print(f"On {sum(map(len, checked)):,} tokens that it was not calibrated on: {comparison}")
