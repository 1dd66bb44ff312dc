"""Options that several commands take."""

from typing import Any


def add_linears(parser: Any) -> None:
    """Both set `linears`, as `quantize_model` takes it."""
    parser.add_argument(
        "--linears", action="store_true", help="with --format: also the decoder's linear layers, in 8 bits"
    )
    parser.add_argument("--linears-format", dest="linears", metavar="FORMAT", help="the same in another format")
