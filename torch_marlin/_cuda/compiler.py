"""Compiles the sources in `csrc`: with NVRTC, or with nvcc where that is missing. Needs no GPU."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from . import cache

SOURCES = Path(__file__).parent.parent / "csrc"


@dataclass(frozen=True)
class Spec:
    """One build of a kernel. `name` is that of its file and of its entry point."""

    name: str
    params: str  # its parameter struct, in the notation of the `struct` module
    defines: tuple[tuple[str, int | str], ...]
    dynamic_shared: bool = False  # may take all the shared memory that the device has

    @property
    def needs_fp8(self) -> bool:
        return self.name == "quantize_tokens" or ("FP8", 1) in self.defines or ("INT8", 0) in self.defines


class Nvrtc:
    def __init__(self) -> None:
        from cuda.bindings import nvrtc

        self._nvrtc = nvrtc
        self.version = "nvrtc-{}.{}".format(*self._call("nvrtcVersion"))

    def _call(self, function: str, *args: Any) -> list[Any]:
        status, *results = getattr(self._nvrtc, function)(*args)
        if status:
            raise RuntimeError(f"{function} failed: {status.name}")
        return results

    def architectures(self) -> list[int]:
        return list(self._call("nvrtcGetSupportedArchs")[0])

    def compile(self, name: str, arch: str, options: list[str]) -> tuple[bytes, str]:
        """The binary, or the PTX for a `compute_` architecture, and the log."""
        headers = {file: text for file, text in _sources().items() if file.endswith(".cuh")}
        names = [file.encode() for file in headers]
        source = _sources()[f"{name}.cu"]
        (program,) = self._call("nvrtcCreateProgram", source, name.encode(), len(names), list(headers.values()), names)

        def fetch(what: str) -> bytes:
            buffer = bytearray(self._call(f"nvrtcGet{what}Size", program)[0])
            self._call(f"nvrtcGet{what}", program, buffer)
            return bytes(buffer)

        try:
            flags = [flag.encode() for flag in (f"--gpu-architecture={arch}", *options)]
            (status,) = self._nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
            if status:
                raise RuntimeError(f"{self.version} could not compile {name} for {arch}:\n{log}")
            return fetch("CUBIN" if arch.startswith("sm_") else "PTX"), log
        finally:
            self._nvrtc.nvrtcDestroyProgram(program)


class Nvcc:
    def __init__(self) -> None:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        path = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
        if not path:
            raise FileNotFoundError("nvcc is neither on the PATH nor in CUDA_HOME")
        self._path = path
        self.version = "nvcc-" + "".join(re.findall(r"V(\d+\.\d+\.\d+)", self._run("--version")))

    def _run(self, *args: str) -> str:
        result = subprocess.run([self._path, *args], capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{self._path} failed. {_INSTALL_ADVICE}\n{result.stdout}{result.stderr}")
        return result.stdout + result.stderr

    def architectures(self) -> list[int]:
        return [int(number) for number in re.findall(r"compute_(\d+)", self._run("--list-gpu-arch"))]

    def compile(self, name: str, arch: str, options: list[str]) -> tuple[bytes, str]:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel")
            log = self._run(*self.command(name, arch, options, str(output))[1:])
            return self.read(output, arch), log

    def command(self, name: str, arch: str, options: list[str], output: str) -> list[str]:
        kind = "-cubin" if arch.startswith("sm_") else "-ptx"
        target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
        return [self._path, kind, target, *options, f"{SOURCES / name}.cu", "-o", output]

    @staticmethod
    def read(output: Path, arch: str) -> bytes:
        return output.read_bytes() + (b"" if arch.startswith("sm_") else b"\0")


_INSTALL_ADVICE = (
    "NVRTC needs no toolkit and no host compiler: a CUDA build of torch brings it, "
    "as does `pip install cuda-bindings nvidia-cuda-nvrtc` in the major version of your driver."
)


@functools.cache
def find_compiler() -> Nvrtc | Nvcc | None:
    for kind in (Nvrtc, Nvcc):
        try:
            return kind()
        except (ImportError, OSError, RuntimeError):
            continue
    return None


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


@functools.cache
def _source_text(file: str) -> bytes:
    """A file and all that it includes."""
    text = _sources()[file]
    return text + b"".join(_source_text(name.decode()) for name in re.findall(rb'#include "(.+)"', text))


def options(spec: Spec) -> list[str]:
    return ["-std=c++17", *(f"-DTM_{name}={value}" for name, value in spec.defines)]


def arch_for(spec: Spec, arch: str) -> str:
    return "compute_89" if spec.needs_fp8 and arch == "compute_80" else arch


def key(spec: Spec, arch: str) -> str:
    digest = hashlib.sha256(_source_text(f"{spec.name}.cu") + " ".join(options(spec)).encode())
    return f"{spec.name}-{arch}-{digest.hexdigest()[:32]}"


def build(specs: Iterable[Spec], arch: str, progress: bool = False) -> dict[Spec, bytes]:
    """The kernels' binaries: from the cache, or else compiled in parallel."""
    compiler = find_compiler()
    cached = {
        spec: cache.read(key(spec, arch_for(spec, arch)), compiler.version if compiler else None) for spec in specs
    }
    binaries = {spec: binary for spec, binary in cached.items() if binary}
    missing = [spec for spec, binary in cached.items() if not binary]
    if not missing:
        return binaries
    if compiler is None:
        raise RuntimeError(
            f"torch_marlin needs to compile {missing[0].name} for {arch}, and found neither NVRTC nor nvcc. "
            + _INSTALL_ADVICE
        )

    def compile_one(spec: Spec) -> None:
        binaries[spec], _ = compiler.compile(spec.name, arch_for(spec, arch), options(spec))
        cache.write(key(spec, arch_for(spec, arch)), compiler.version, binaries[spec])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = as_completed([pool.submit(compile_one, spec) for spec in missing])
        for job in tqdm(jobs, f"Compiling kernels for {arch}", len(missing), disable=not progress):
            job.result()
    return binaries
