"""`load_tokenizer`."""

import os
from pathlib import Path
from typing import Any

from .._checkpoints.folder import hub_name
from .._checkpoints.gguf.paths import find_first_part, is_gguf
from .experts import require_transformers

_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def load_tokenizer(name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
    """Loads a checkpoint's own tokenizer, with its special tokens and chat template, as one of transformers'.

    name_or_folder: as in `from_pretrained`. A GGUF file's tokenizer is built from its header, for which the first
        part of a split file is enough. One whose kind or settings are unknown is refused by name.
    options: `revision`, `token`, `cache_dir`, `local_files_only`, `force_download`, and the tokenizer's own, such as
        `padding_side`.

    A folder without a tokenizer's files raises, where transformers would make up one that has no words.
    """
    transformers = require_transformers()
    if is_gguf(name_or_folder):
        return _load_from_gguf(name_or_folder, options)
    path = Path(name_or_folder).expanduser()
    absent = FileNotFoundError(
        f"name_or_folder: must hold a tokenizer, got {os.fspath(name_or_folder)!r} without its files. "
        "Saving a model does not save one: call the tokenizer's save_pretrained with the same folder"
    )
    folder = path / options.get("subfolder", "")
    if folder.is_dir() and not any(file for pattern in _FILES for file in folder.glob(pattern)):
        raise absent
    source = path if path.is_dir() else hub_name(name_or_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    if len(tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}) <= 1:
        raise absent
    return tokenizer


def _load_from_gguf(name_or_file: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    from .gguf.tokenizer import read_tokenizer

    if subfolder := options.pop("subfolder", ""):
        raise ValueError(f"subfolder: must be left out for a GGUF file, got {subfolder!r}")
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    path = find_first_part(name_or_file, **hub_options)
    return read_tokenizer(path, {"name_or_path": os.fspath(name_or_file)} | options)
