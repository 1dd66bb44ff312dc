"""What the choice of kernels needs to know about a GPU."""

import functools
import os
import re
from dataclasses import dataclass

import torch

from . import cache
from .compiler import find_compiler

SETTING = "TORCH_MARLIN_ARCH"
PORTABLE_SHARED_BYTES = 99 << 10  # what every supported GPU has, and so all that PTX may count on
PORTABLE_CLUSTER = 8  # blocks
FULL_HOPPER_SMS = 132  # of an H100 SXM or an H200


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_86" for native code, "compute_80" for PTX that the driver finishes
    sm_count: int
    shared_bytes: int  # the most that a block may take
    device_capability: int = 0  # where PTX runs on a GPU that is newer than it

    @functools.cached_property
    def capability(self) -> int:
        return int(re.sub(r"\D", "", self.arch))

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90

    @property
    def max_cluster(self) -> int:
        """Blocks. Only Hopper and the Blackwell of data centres allow more than eight."""
        if not self.has_clusters:
            return 1
        return 16 if self.capability < 110 else PORTABLE_CLUSTER

    def require_fp8(self, argument: str) -> None:
        if max(self.capability, self.device_capability) < 89:
            raise RuntimeError(f"{argument}: FP8 needs compute capability 8.9 or later, got {self.arch}")


def choose_arch(name: str, major: int, minor: int) -> str:
    capability = 10 * major + minor
    if capability < 80:
        raise RuntimeError(f"device: torch_marlin needs compute capability 8.0 or later, got {major}.{minor} ({name})")
    if forced := os.environ.get(SETTING):
        match = re.fullmatch(r"(?:sm|compute)_(\d+)a?", forced)
        if not match or not 80 <= int(match[1]) <= capability:
            raise ValueError(f"{SETTING}: must be like sm_90 or compute_80, from 80 to {capability}, got {forced!r}")
        return forced
    native, prebuilt = "sm_90a" if capability == 90 else f"sm_{capability}", cache.prebuilt_architectures()
    if native in prebuilt:
        return native
    compiler = find_compiler()
    portable = "compute_80" in prebuilt or (compiler is not None and capability not in compiler.architectures())
    return "compute_80" if portable else native


@functools.cache
def target_of(device_index: int) -> Target:
    if torch.version.hip:
        raise RuntimeError(f"device: torch_marlin needs an NVIDIA GPU, got a ROCm {torch.version.hip} build of torch")
    device = torch.cuda.get_device_properties(device_index)
    arch = choose_arch(device.name, device.major, device.minor)
    shared_bytes = device.shared_memory_per_block_optin  # type: ignore[attr-defined]
    if arch.startswith("compute_"):
        return Target(arch, device.multi_processor_count, PORTABLE_SHARED_BYTES, 10 * device.major + device.minor)
    return Target(arch, device.multi_processor_count, shared_bytes)
