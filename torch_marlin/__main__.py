"""Chats with a model, builds kernels ahead of time, and shows where a process gets them from."""

import argparse
import contextlib
import os
import subprocess
from pathlib import Path

import torch

from . import Drafter, __version__, from_pretrained, quantize_model
from ._generation import chat
from ._generation.fused.recognize import recognize
from ._generation.kernels import generation_kernels
from ._runtime import cache, compiler, driver, prebuilt
from ._runtime.target import target_of
from ._warm_up import common_kernels, kernels_of
from ._weights.formats import ACTIVATION_FORMATS

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _build(args: argparse.Namespace) -> None:
    targets = prebuilt.parse_targets(args.arch)
    options = {"activation_format": args.activation_format, "progress": False}
    model = from_pretrained(args.model, "meta", **options)
    if args.format:
        quantize_model(model, args.format, args.group_size, not args.zero_points, args.linears, **options)
    dtypes = [_DTYPES[name] for name in args.dtype or ()] or [
        torch.float16 if model.dtype == torch.float16 else torch.bfloat16
    ]
    needed = [
        (spec, target)
        for target in targets
        for dtype in dtypes
        for layer in model.modules()
        for spec in kernels_of(layer, dtype, target, args.training)
    ]
    if not needed:
        raise ValueError(f"model: {args.model} has no quantized layers; give --format to build for quantize_model")
    needed += [(spec, target) for target in targets for spec in common_kernels(dtypes)]
    for dtype in dtypes if model.can_generate() else ():
        drafter = Drafter.from_pretrained(args.drafter, "meta", dtype) if args.drafter else None
        found = recognize(model.to(dtype), on_cuda=True)
        decoder = None if isinstance(found, str) else found
        for target in targets:
            needed += [(spec, target) for spec in generation_kernels(model, decoder, drafter, dtype, target)]
    count = prebuilt.write(needed, args.output, args.nvcc)
    print(f"{count} kernels for {', '.join(target.arch for target in targets)}: set {cache.SETTING}={args.output}")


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
    chat.add_arguments(commands.add_parser("chat", help="talk to a model; an empty input or Ctrl-D ends it"))
    build = commands.add_parser("build", help="compile every kernel that a model needs; takes no GPU")
    build.set_defaults(run=_build)
    build.add_argument("model", help="a checkpoint's folder or Hub name")
    build.add_argument("--output", type=Path, required=True, help="the folder to add the kernels to")
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST")
    build.add_argument(
        "--arch", default=arch_list, required=not arch_list, help="as TORCH_CUDA_ARCH_LIST: '8.0+PTX;9.0a'"
    )
    build.add_argument("--dtype", nargs="+", choices=_DTYPES, help="of the activations; by default the model's")
    build.add_argument("--activation-format", choices=ACTIVATION_FORMATS)
    build.add_argument("--drafter", help="the folder or Hub name of a drafter that generate will get")
    build.add_argument("--training", action="store_true", help="also for backward passes and adapters on experts")
    build.add_argument("--nvcc", action="store_true", help="compile with nvcc and ninja, not NVRTC")
    floats = build.add_argument_group("for a model that quantize_model will quantize")
    floats.add_argument("--format")
    floats.add_argument("--group-size", type=int)
    floats.add_argument("--zero-points", action="store_true")
    floats.add_argument("--linears", action="store_true")
    args = parser.parse_args(arguments)
    try:
        args.run(args)
    except (ValueError, OSError, RuntimeError, ImportError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
