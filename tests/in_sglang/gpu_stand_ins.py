"""Lets SGLang run on a GPU without sglang-kernel's compiled code and FlashInfer, which need the torch that it pins.

Norms then run in PyTorch, and attention in Triton. Its own experts sort and add up with SGLang's other kernels for
that, which are compiled on the spot like most of its kernels. Of sglang-kernel only `scalar_type.py` must be there.
"""

import importlib
import importlib.util
import os
import runpy
from pathlib import Path

from engine_stand_ins import absent

ENGINE = {"attention_backend": "triton", "sampling_backend": "pytorch"}


def sort_routes(*arguments):
    return importlib.import_module("sglang.kernels.ops.moe.moe_align").moe_align_block_size(*arguments)


def add_routes(*arguments):
    return importlib.import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels").moe_sum_reduce_triton(*arguments)


def register():
    os.environ.update(SGLANG_IS_FLASHINFER_AVAILABLE="0", SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1")
    (folder,) = importlib.util.find_spec("sgl_kernel").submodule_search_locations
    types = runpy.run_path(Path(folder) / "scalar_type.py")
    absent("sgl_kernel", "flashinfer")
    for name in ("ScalarType", "scalar_types"):
        setattr(importlib.import_module("sgl_kernel.scalar_type"), name, types[name])
    importlib.import_module("sgl_kernel.utils").is_arch_support_pdl = lambda: False
    kernels = importlib.import_module("sgl_kernel")
    kernels.moe_align_block_size = sort_routes
    kernels.moe_sum_reduce = add_routes
    kernels.weak_ref_tensor = lambda tensor: tensor  # it only saves memory
    from sglang.srt.layers.layernorm import RMSNorm

    RMSNorm.forward_cuda = RMSNorm.forward_native
