"""A GGUF file as one more checkpoint: a transformers config, and tensors under that model's names.

The facts of each family are those of llama.cpp's converter.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._checkpoints.files import Tensors
from ..layer_options import CONFIG_KEY, PACKED_EMBEDDINGS

try:
    from ..._checkpoints.gguf.container import read_parts
except ImportError as error:
    raise ImportError("GGUF files need the gguf package: pip install 'gguf>=0.19'") from error
from .configs import config_of
from .tensors import tensors_of


def read_gguf(paths: Sequence[Path], packs_vocabulary: bool) -> tuple[dict[str, Any], Tensors]:
    """packs_vocabulary: whether the embedding table and the LM head stay packed."""
    settings, weights = read_parts(paths)
    config = config_of(settings, weights, paths[0])
    tensors = tensors_of(weights, config, paths[0], packs_vocabulary)
    return config | {CONFIG_KEY: {PACKED_EMBEDDINGS: packs_vocabulary}}, tensors
