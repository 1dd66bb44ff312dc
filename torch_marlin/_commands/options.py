"""Options that several commands take."""

from typing import Any

from .._hf.drafter import NAMES
from .._hf.drafter.load import load_drafter


def add_linears(parser: Any) -> None:
    """Both set `linears`, as `quantize_model` takes it."""
    parser.add_argument(
        "--linears", action="store_true", help="with --format: also the decoder's linear layers, in 8 bits"
    )
    parser.add_argument("--linears-format", dest="linears", metavar="FORMAT", help="the same in another format")


def add_drafter(parser: Any) -> None:
    parser.add_argument(
        "--drafter", help=f"{' or '.join(NAMES)}, or the folder or Hub name of a drafter or small model"
    )


def drafter_for(model: Any, name: str | None) -> Any:
    """As `generate` takes it."""
    return name if name is None or name in NAMES else load_drafter(name, model.device, model.dtype)
