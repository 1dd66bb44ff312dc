"""Ahead-of-time builds: kernels for a list of architectures, in a folder that a process only reads."""

import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from . import cache, compiler
from .spec import Spec
from .target import FULL_HOPPER_SMS, PORTABLE_SHARED_BYTES, Target

# The most shared memory that a block may take, where it is more than every GPU has.
_SHARED_BYTES = {80: 166912, 87: 166912, 90: 232448, 100: 232448, 103: 232448, 110: 232448}


def parse_targets(arch_list: str) -> list[Target]:
    """From the spelling of TORCH_CUDA_ARCH_LIST. Any +PTX adds the one PTX that every supported GPU can run."""
    targets = {}
    for entry in re.split(r"[;,\s]+", arch_list.strip("; \t\n")):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", entry.lower())
        if not match or int(match[1]) < 8:
            raise ValueError(f"arch: entries must be like 8.0+PTX or 9.0a, from 8.0 up, got {entry!r}")
        capability = 10 * int(match[1]) + int(match[2])
        arch = "sm_90a" if capability == 90 else f"sm_{capability}"
        # Only one kernel is built for a number of SMs, and only for these cards.
        targets[arch] = Target(arch, FULL_HOPPER_SMS, _SHARED_BYTES.get(capability, PORTABLE_SHARED_BYTES))
        if match[3]:
            targets["compute_80"] = Target("compute_80", 1, PORTABLE_SHARED_BYTES, device_capability=89)
    return list(targets.values())


def _through_ninja(jobs: list[tuple[Spec, str]]) -> list[bytes]:
    if not shutil.which("ninja"):
        raise RuntimeError("building with nvcc needs ninja: pip install ninja")
    nvcc = compiler.Nvcc()
    with tempfile.TemporaryDirectory() as folder:
        lines = ["rule nvcc", "  command = $arguments", "  description = $what"]
        for number, (spec, arch) in enumerate(jobs):
            command = shlex.join(nvcc.prepare(spec, arch, Path(folder, str(number))))
            lines += [
                f"build {number}/kernel: nvcc",
                f"  arguments = {command.replace('$', '$$')}",
                f"  what = {spec.name} {arch}",
            ]
        Path(folder, "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run(["ninja", "-C", folder], check=True)
        return [nvcc.read(Path(folder, str(number)), arch) for number, (_, arch) in enumerate(jobs)]


def write(needed: Iterable[tuple[Spec, Target]], folder: Path, with_nvcc: bool) -> int:
    """Builds the kernels into `folder`, and returns their number."""
    jobs = list(dict.fromkeys((spec, compiler.arch_for(spec, target.arch)) for spec, target in needed))
    folder.mkdir(parents=True, exist_ok=True)
    if with_nvcc:
        binaries = dict(zip(jobs, _through_ninja(jobs), strict=True))
    else:
        binaries = {}
        for arch in dict.fromkeys(arch for _, arch in jobs):
            built = compiler.build([spec for spec, own in jobs if own == arch], arch, progress=True)
            binaries |= {(spec, arch): binary for spec, binary in built.items()}
    for (spec, arch), binary in binaries.items():
        cache.publish(folder, compiler.key(spec, arch), cache.prebuilt_tag(), binary)
    return len(binaries)
