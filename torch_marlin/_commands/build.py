"""`python -m torch_marlin build`."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

from .._checkpoints.folder import find_folder
from .._generation.kernels import adapter_kernels, fused_kernels, own_code_kernels
from .._hf.drafter import checked_drafter, describe_drafter
from .._hf.drafter.pairing import Pairing
from .._hf.families import describe
from .._hf.families.parts import Parts
from .._hf.load import from_pretrained
from .._hf.prediction_layers import keep_from_folder
from .._hf.quantize import quantize_model
from .._hf.trial import try_fusing
from .._runtime import cache, prebuilt
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._warm_up import common_kernels, kernels_of
from .._weights.formats import ACTIVATION_FORMATS
from .options import add_drafter, add_linears, drafter_for

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_build)
    parser.add_argument("model", help="a checkpoint's folder or Hub name")
    parser.add_argument("--output", type=Path, required=True, help="the folder to add the kernels to")
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST")
    parser.add_argument(
        "--arch", default=arch_list, required=not arch_list, help="as TORCH_CUDA_ARCH_LIST: '8.0+PTX;9.0a'"
    )
    parser.add_argument("--dtype", nargs="+", choices=_DTYPES, help="of the activations; by default the model's")
    parser.add_argument("--activation-format", choices=ACTIVATION_FORMATS)
    add_drafter(parser)
    parser.add_argument("--cache-dtype", choices=["fp8"], help="also for generate with this cache_dtype")
    parser.add_argument("--training", action="store_true", help="also for backward passes, and for adapters")
    parser.add_argument("--nvcc", action="store_true", help="compile with nvcc and ninja, not NVRTC")
    floats = parser.add_argument_group("for a model that quantize_model will quantize")
    floats.add_argument("--format")
    floats.add_argument("--group-size", type=int)
    floats.add_argument("--zero-points", action="store_true")
    add_linears(floats)
    floats.add_argument("--embeddings", metavar="FORMAT")


def _generation_kernels(
    model: Any, dtype: torch.dtype, targets: list[Target], args: argparse.Namespace
) -> list[tuple[Spec, Target]]:
    model.to(dtype)
    fused = try_fusing(model, on_cuda=True)
    drafter = None
    if args.drafter:
        given = checked_drafter(drafter_for(model, args.drafter), model, 1, None)
        drafter = describe_drafter(given, Pairing(model, fused))
    if isinstance(fused, str):
        return [(spec, target) for target in targets for spec in own_code_kernels(model, drafter, dtype, target)]
    decoder = describe(model, Parts(dtype, fused.called_layers, rotations=fused.rotations))
    return [
        (spec, target)
        for target in targets
        for fp8_cache in {False, args.cache_dtype is not None}
        for proposer in (None, drafter)
        for spec in fused_kernels(decoder, proposer, fused.angles, dtype, target, fp8_cache)
    ]


def _build(args: argparse.Namespace) -> None:
    targets = prebuilt.parse_targets(args.arch)
    for target in targets if args.cache_dtype else ():
        target.require_fp8("--cache-dtype")
    options = {"activation_format": args.activation_format, "progress": False}
    model = from_pretrained(args.model, "meta", **options)
    if args.format:
        options["embeddings"] = args.embeddings
        quantize_model(model, args.format, args.group_size, not args.zero_points, args.linears, **options)
    if args.drafter == "mtp":  # loading on the meta device leaves those layers out
        keep_from_folder(model, find_folder(args.model))
    own_dtype = torch.float16 if model.dtype == torch.float16 else torch.bfloat16
    dtypes = [_DTYPES[name] for name in args.dtype or ()] or [own_dtype]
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
        needed += _generation_kernels(model, dtype, targets, args)
    if args.training:
        needed += [
            (spec, target) for target in targets for dtype in dtypes for spec in adapter_kernels(model, dtype, target)
        ]
    count = prebuilt.write(needed, args.output, args.nvcc)
    print(f"{count} kernels for {', '.join(target.arch for target in targets)}: set {cache.SETTING}={args.output}")
