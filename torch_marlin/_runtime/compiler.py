"""Compiles the sources in `csrc`: with NVRTC, or with nvcc where that is missing. Needs no GPU."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from . import cache, sources
from .spec import Spec

_STANDARD = "-std=c++17"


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

    def compile(self, spec: Spec, arch: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
        """The binary, or the PTX for a `compute_` architecture, and the log."""
        files = sources.files_of(spec)
        main, names = files.pop(sources.MAIN), [name.encode() for name in files]
        (program,) = self._call("nvrtcCreateProgram", main, spec.name.encode(), len(names), list(files.values()), names)

        def fetch(what: str) -> bytes:
            buffer = bytearray(self._call(f"nvrtcGet{what}Size", program)[0])
            self._call(f"nvrtcGet{what}", program, buffer)
            return bytes(buffer)

        try:
            flags = [flag.encode() for flag in (f"--gpu-architecture={arch}", _STANDARD, *options)]
            (status,) = self._nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
            if status:
                raise RuntimeError(f"{self.version} could not compile {spec.name} for {arch}:\n{log}")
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
            raise RuntimeError(f"{self._path} failed. {install_advice()}\n{result.stdout}{result.stderr}")
        return result.stdout + result.stderr

    def architectures(self) -> list[int]:
        return [int(number) for number in re.findall(r"compute_(\d+)", self._run("--list-gpu-arch"))]

    def compile(self, spec: Spec, arch: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
        with tempfile.TemporaryDirectory() as folder:
            log = self._run(*self.prepare(spec, arch, Path(folder))[1:], *options)
            return self.read(Path(folder), arch), log

    def prepare(self, spec: Spec, arch: str, folder: Path) -> list[str]:
        """Writes the sources into `folder`, and returns the command that compiles them there."""
        for name, text in sources.files_of(spec).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
        kind = "-cubin" if arch.startswith("sm_") else "-ptx"
        target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
        return [self._path, kind, target, _STANDARD, f"-I{folder}", str(folder / sources.MAIN), f"-o={folder}/kernel"]

    @staticmethod
    def read(folder: Path, arch: str) -> bytes:
        return (folder / "kernel").read_bytes() + (b"" if arch.startswith("sm_") else b"\0")


def install_advice() -> str:
    major = (torch.version.cuda or "13").partition(".")[0]
    nvrtc = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"'nvidia-cuda-nvrtc=={major}.*'"
    return f"NVRTC needs no toolkit and no host compiler: pip install 'cuda-bindings=={major}.*' {nvrtc}"


@functools.cache
def _search() -> tuple[Nvrtc | Nvcc | None, str]:
    faults = ""
    for name, kind in (("NVRTC", Nvrtc), ("nvcc", Nvcc)):
        try:
            return kind(), faults
        except (ImportError, OSError, RuntimeError) as error:
            faults += f"\n{name}: {type(error).__name__}: {error}"
    return None, faults


def find_compiler() -> Nvrtc | Nvcc | None:
    return _search()[0]


def search_faults() -> str:
    """A line for each compiler that was tried and did not load."""
    return _search()[1]


def arch_for(spec: Spec, arch: str) -> str:
    """The portable PTX is for the oldest GPU that can run the kernel."""
    return f"compute_{spec.min_capability}" if arch == "compute_80" else arch


def key(spec: Spec, arch: str) -> str:
    return f"{spec.name}-{arch}-{sources.digest(sources.files_of(spec))}"


def build(specs: Iterable[Spec], arch: str, progress: bool = False) -> dict[Spec, bytes]:
    """The kernels' binaries: from the cache, or else compiled in parallel."""
    compiler = find_compiler()
    keys = {spec: key(spec, arch_for(spec, arch)) for spec in specs}
    cached = {spec: cache.read(name, compiler.version if compiler else None) for spec, name in keys.items()}
    binaries = {spec: binary for spec, binary in cached.items() if binary}
    missing = [spec for spec, binary in cached.items() if not binary]
    if not missing:
        return binaries
    if compiler is None:
        raise RuntimeError(
            f"torch_marlin needs to compile {missing[0].name} for {arch}, and found neither NVRTC nor nvcc. "
            f"{install_advice()}{search_faults()}"
        )

    def compile_one(spec: Spec) -> None:
        binaries[spec], _ = compiler.compile(spec, arch_for(spec, arch))
        cache.write(keys[spec], compiler.version, binaries[spec])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = as_completed([pool.submit(compile_one, spec) for spec in missing])
        for job in tqdm(jobs, f"Compiling kernels for {arch}", len(missing), disable=not progress):
            job.result()
    return binaries
