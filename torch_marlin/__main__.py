"""Quantizes a model, chats with it, serves it, builds kernels ahead of time, and shows where those come from."""

import argparse
import contextlib
import subprocess

import torch

from . import __version__
from ._commands import build, chat, quantize, serve
from ._runtime import cache, compiler, driver
from ._runtime.target import target_of


def _info(args: argparse.Namespace) -> None:
    tool, folder = compiler.find_compiler(), cache.directory()
    print(f"torch_marlin {__version__}, torch {torch.__version__}")
    print(f"compiler: {tool.version if tool else 'none'}{compiler.search_faults()}")
    print(f"cache: {folder} ({len(list(folder.glob('*.bin')))} kernels)")
    print(f"prebuilt for: {', '.join(sorted(cache.prebuilt_architectures())) or 'nothing'}")
    print(f"driver: CUDA {driver.driver_version()}" if torch.cuda.is_available() else "no CUDA device")
    for index in range(torch.cuda.device_count()):
        arch = "unsupported"
        with contextlib.suppress(RuntimeError):
            arch = target_of(index).arch
        origin = "prebuilt" if arch in cache.prebuilt_architectures() else "compiled on first use"
        print(f"cuda:{index}: {torch.cuda.get_device_name(index)}, kernels {arch}, {origin}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m torch_marlin", description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("info", help="show the devices, the compiler and the cache").set_defaults(run=_info)
    quantize.add_arguments(commands.add_parser("quantize", help="save a quantized copy of a model, and show its cost"))
    chat.add_arguments(commands.add_parser("chat", help="talk to a model; an empty input or Ctrl-D ends it"))
    serve.add_arguments(
        commands.add_parser("serve", help="start transformers' OpenAI-compatible server on a model", allow_abbrev=False)
    )
    build.add_arguments(commands.add_parser("build", help="compile every kernel that a model needs; takes no GPU"))
    args, others = parser.parse_known_args(arguments)
    if "server_options" in args:
        args.server_options = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        args.run(args)
    except (ValueError, OSError, RuntimeError, ImportError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")


if __name__ == "__main__":
    main()
