"""A checkpoint's config and files, without loading its model."""

from pathlib import Path
from typing import Any

from .._checkpoints.folder import CONFIG_FILE, find_folder
from .._checkpoints.gguf.paths import find_parts, is_gguf
from .._checkpoints.settings import take_settings
from .config import read_config


def config_and_weight_files(name: str, revision: str | None = None) -> tuple[Any, list[Path]]:
    """name: as `from_pretrained` takes it."""
    if is_gguf(name):
        from .._checkpoints.gguf.container import read_parts
        from .gguf.configs import config_of

        files = find_parts(name, revision=revision)
        settings, weights = read_parts(files)
        config, _ = read_config(config_of(settings, weights, files[0]), files[0], {})
        return config, files
    folder = find_folder(name, revision=revision)
    raw = folder.json(CONFIG_FILE)
    take_settings(folder, raw)
    config, _ = read_config(raw, folder.path / CONFIG_FILE, {})
    return config, folder.weight_files()
