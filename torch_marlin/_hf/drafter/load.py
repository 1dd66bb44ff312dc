"""`load_drafter`."""

import os
from typing import Any

import torch

from ..._checkpoints.folder import CONFIG_FILE, find_folder
from ..._checkpoints.gguf.paths import is_gguf
from ..experts import require_transformers
from ..load import from_pretrained
from . import assistant
from .config import is_block_drafter
from .eagle import Eagle3Drafter, is_eagle3
from .module import Drafter


def load_drafter(
    name_or_folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    *,
    revision: str | None = None,
) -> torch.nn.Module:
    """Loads a drafter of any kind for `generate`, from a folder or a name on the Hugging Face Hub.

    It is a `Drafter`, an `Eagle3Drafter`, Gemma-4's assistant, or else a model as `from_pretrained` gives it.
    Its device and dtype must be its target's. `dtype` is the checkpoint's unless given.
    """
    if is_gguf(name_or_folder):
        return from_pretrained(name_or_folder, device, dtype, revision=revision, progress=False)
    folder = find_folder(name_or_folder, revision=revision)
    raw = folder.json(CONFIG_FILE)
    if is_eagle3(raw):
        return Eagle3Drafter.from_pretrained(name_or_folder, device, dtype, revision=revision)
    if is_block_drafter(raw):
        return Drafter.from_pretrained(name_or_folder, device, dtype, revision=revision)
    if raw.get("model_type") != assistant.MODEL_TYPE:
        return from_pretrained(name_or_folder, device, dtype, revision=revision, progress=False)
    kind: Any = require_transformers().Gemma4AssistantForCausalLM
    return kind.from_pretrained(folder.path, dtype=dtype or "auto").to(torch.empty(0, device=device).device)
