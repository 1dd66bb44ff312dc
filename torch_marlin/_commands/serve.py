"""`python -m torch_marlin serve`."""

import argparse

from .._hf.tokenizer import load_tokenizer
from .options import add_drafter, add_linears


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_serve, server_options=[])
    parser.epilog = "Any other option is that of `transformers serve`, such as --device, --dtype or --reasoning."
    parser.add_argument("model", help="a checkpoint's folder or Hub name, or a GGUF file")
    parser.add_argument("--format", help="quantizes a float checkpoint while it loads: int4, int8, fp8, ...")
    parser.add_argument("--group-size", type=int, help="with --format: the weights that share a scale, or -1 for a row")
    add_linears(parser)
    add_drafter(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the server asks for no key, so by default it is loopback")
    parser.add_argument("--port", type=int, default=8000)


def _serve(args: argparse.Namespace) -> None:
    name, _, revision = args.model.partition("@")
    load_tokenizer(name, revision=revision or None)  # for its error, which names the cause
    from ..integrations._server import serve

    options = ["--host", args.host, "--port", str(args.port), *args.server_options]
    serve(
        [args.model, *options],
        {"format": args.format, "group_size": args.group_size, "linears": args.linears},
        args.drafter,
    )
