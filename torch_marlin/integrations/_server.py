"""Starts transformers' server with a loader of ours. All else is the server's own."""

from typing import Any, ClassVar

import torch
import typer
from transformers import GenerationConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.utils.import_utils import is_serve_available

from .._checkpoints.gguf.paths import is_gguf
from .._commands.options import drafter_for
from .._generation.drafters import set_default_drafter
from .._hf.load import from_pretrained
from .._hf.source_config import config_and_weight_files
from .._hf.tokenizer import load_tokenizer

# The class that loads models, which the server looks up when it starts. Older releases have the second alone.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Theirs: Any = getattr(model_manager, _LOADER)


def _gguf_tokenizer(model_id: str) -> Any:
    """None for any other checkpoint, whose processor the server loads itself."""
    name, _, revision = model_id.partition("@")
    if not is_gguf(name):
        return None
    return load_tokenizer(name, revision=revision or None)


class Loader(_Theirs):
    """The server may send it to another process."""

    given_options: ClassVar[dict[str, Any]] = {}
    given_drafter: ClassVar[str | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("quantization") is not None:
            raise ValueError(f"--quantization: must be left out in favour of --format, got {kwargs['quantization']!r}")
        self._options = dict(self.given_options)
        self._drafter = self.given_drafter
        super().__init__(*args, **kwargs)

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        name, _, revision = model_id.partition("@")
        if not is_gguf(name):
            return super().load_config(model_id)
        config, _ = config_and_weight_files(name, revision or None)
        return config, GenerationConfig.from_model_config(config)

    def load_processor(self, model_id: str) -> Any:
        return _gguf_tokenizer(model_id) or super().load_processor(model_id)

    def _load_processor(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        """Older releases call this one."""
        return _gguf_tokenizer(model_id) or super()._load_processor(model_id, *args, **kwargs)

    def _load_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        name, _, revision = model_id.partition("@")
        device = self.device
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        model = from_pretrained(
            name,
            device,
            self.dtype,
            attn_implementation=self.attn_implementation,
            revision=revision or None,
            **self._options,
        )
        if self._drafter is not None:
            set_default_drafter(model, drafter_for(model, self._drafter))
        return model


def serve(arguments: list[str], options: dict[str, Any], drafter: str | None = None) -> None:
    """arguments: those of `transformers serve`. options: those of `from_pretrained`."""
    if not is_serve_available():
        raise ImportError("serve needs the server's libraries: pip install '.[serve]' in a clone")
    Loader.given_options = options
    Loader.given_drafter = drafter
    setattr(model_manager, _LOADER, Loader)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(Serve)
    app(arguments, prog_name="python -m torch_marlin serve")
