"""`load_tokenizer`."""

import os
from pathlib import Path
from typing import Any

from .._checkpoints.gguf.paths import is_gguf
from .experts import require_transformers

_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")


def load_tokenizer(name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
    """The checkpoint's own. Without its files, transformers would make up one that has no words."""
    transformers = require_transformers()
    if is_gguf(name_or_folder):
        raise ValueError(
            f"name_or_folder: must hold a tokenizer's files, got the GGUF file {os.fspath(name_or_folder)!r}. "
            "Take the tokenizer of the model that it was made from, for chat with --tokenizer"
        )
    path = Path(name_or_folder).expanduser()
    absent = FileNotFoundError(
        f"name_or_folder: must hold a tokenizer, got {os.fspath(name_or_folder)!r} without its files. "
        "Saving a model does not save one: call the tokenizer's save_pretrained with the same folder"
    )
    folder = path / options.get("subfolder", "")
    if folder.is_dir() and not any(file for pattern in _FILES for file in folder.glob(pattern)):
        raise absent
    tokenizer = transformers.AutoTokenizer.from_pretrained(path if path.is_dir() else name_or_folder, **options)
    if len(tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}) <= 1:
        raise absent
    return tokenizer
