"""Builds a C++ kernel for this CPU with the system's compiler, into the same cache as the GPU's."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path

import torch

from . import cache, sources

_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=fast", "-fno-math-errno")
_INSTRUCTIONS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}
_building = threading.Lock()


def instruction_set() -> str:
    """The one that torch uses, which ATEN_CPU_CAPABILITY can lower."""
    name = torch.backends.cpu.get_cpu_capability()
    return name if name in _INSTRUCTIONS else "portable"


def find_compiler() -> list[str] | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    return next((command for command in map(shlex.split, names) if shutil.which(command[0])), None)


@functools.cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (sources.FOLDER / "cpu").iterdir() if path.is_file()}


def _compile(files: dict[str, bytes], source: str, flags: tuple[str, ...]) -> bytes:
    if (compiler := find_compiler()) is None:
        raise OSError("found no C++ compiler; install one, or name it in CXX")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_bytes(text)
        for threads in (["-fopenmp"], []):  # Apple's compiler has no OpenMP, and gets one thread
            command = [*compiler, *flags, *threads, source, "-o", "kernel.so"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if result.returncode == 0:
                return Path(folder, "kernel.so").read_bytes()
    raise OSError(f"{shlex.join(command)} failed: {result.stderr[-1000:]}")


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"torch_marlin runs on the CPU in plain PyTorch, which is many times slower: {reason}", stacklevel=2)


@functools.cache
def library(source: str, settings: str, instructions: str) -> ctypes.CDLL | None:
    """`source` is a file in csrc/cpu, and `settings` its settings.h. None, with a warning, if it cannot be built."""
    files, flags = _files() | {"settings.h": settings.encode()}, (*_FLAGS, *_INSTRUCTIONS.get(instructions, ()))
    system = (platform.system(), platform.machine(), *platform.libc_ver())
    key = f"{Path(source).stem}-{instructions}-{sources.digest(files | {'': repr((flags, system)).encode()})}"
    try:
        with _building, tempfile.TemporaryDirectory() as folder:
            if (binary := cache.read(key, "host")) is None:
                cache.write(key, "host", binary := _compile(files, source, flags))
            (path := Path(folder, f"{key}.so")).write_bytes(binary)
            return ctypes.CDLL(str(path))
    except OSError as error:
        _warn_once(str(error))
        return None
