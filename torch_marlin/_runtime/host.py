"""Builds a C++ kernel for this CPU with the system's compiler, into the same cache as the GPU's."""

import contextlib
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
from typing import Any

import torch

from . import cache, sources

_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=fast", "-fno-math-errno")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma")
_INSTRUCTIONS = {"AVX512-VNNI": (*_AVX512, "-mavx512vnni"), "AVX512": _AVX512, "AVX2": ("-mavx2", "-mfma")}
_OPENMP_TRIAL = b"void run(volatile int* out) {\n#pragma omp parallel num_threads(2)\n*out = 1;\n}\n"
_building = threading.Lock()


def instruction_set() -> str:
    """The one that torch uses, which ATEN_CPU_CAPABILITY can lower."""
    name = torch.backends.cpu.get_cpu_capability()
    if name == "AVX512" and torch.cpu._is_vnni_supported():
        return "AVX512-VNNI"
    return name if name in _INSTRUCTIONS else "portable"


def find_compiler() -> list[str] | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    return next((command for command in map(shlex.split, names) if shutil.which(command[0])), None)


@functools.cache
def _files() -> dict[str, bytes]:
    paths = (*(sources.FOLDER / "cpu").iterdir(), sources.FOLDER / "formats" / "codes.cuh")
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _compile(command: tuple[str, ...], files: dict[str, bytes], source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_bytes(text)
        command = (*command, source, "-o", "kernel.so")
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise OSError(f"{shlex.join(command)} failed: {result.stderr[-1000:]}")
        return Path(folder, "kernel.so").read_bytes()


@functools.cache
def _compiler_tag(compiler: tuple[str, ...]) -> str:
    version = subprocess.run([*compiler, "--version"], capture_output=True).stdout
    return "host-" + sources.digest({"command": repr(compiler).encode(), "version": version})


def _openmp_flags() -> tuple[str, ...]:
    if platform.system() != "Darwin":
        return ("-fopenmp",)
    # There -fopenmp links the compiler's own runtime, and a second one aborts the process. These flags link none,
    # and leave its functions to be found in torch's.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libomp.dylib"), ctypes.RTLD_GLOBAL)
    return ("-Xpreprocessor", "-fopenmp", "-Wl,-undefined,dynamic_lookup")


@functools.cache
def _has_openmp(compiler: tuple[str, ...]) -> bool:
    """A failing build of a kernel would take seconds to tell, in every process."""
    try:
        _load(_compile((*compiler, *_FLAGS, *_openmp_flags()), {"trial.cpp": _OPENMP_TRIAL}, "trial.cpp"))
    except OSError:
        return False
    return True


def _check_status(status: int, function: Any, arguments: Any) -> int:
    if status:
        raise MemoryError(f"torch_marlin's CPU kernel {function.__name__!r} could not allocate its scratch memory")
    return status


class _Library(ctypes.CDLL):
    """Its functions return the `Status` of csrc/cpu/parallel.h."""

    def __getitem__(self, name: str) -> Any:
        function: Any = super().__getitem__(name)
        function.__name__ = name
        function.errcheck = _check_status
        return function


def _load(binary: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{sources.digest({'': binary})}.so")).write_bytes(binary)
        return _Library(str(path))


def _binary(source: str, settings: str, instructions: str) -> bytes:
    """With OpenMP if it can be had, and else for one thread. Without a compiler, any compiler's entry serves."""
    files = _files() | {"settings.h": settings.encode()}
    system = (platform.system(), platform.machine(), *platform.libc_ver())
    compiler = tuple(find_compiler() or ())
    for threads in (_openmp_flags(), ()):
        flags = (*_FLAGS, *_INSTRUCTIONS.get(instructions, ()), *threads)
        key = f"{Path(source).stem}-{instructions}-{sources.digest(files | {'': repr((flags, system)).encode()})}"
        if (binary := cache.read(key, _compiler_tag(compiler) if compiler else None)) is not None:
            return binary
        if compiler and (not threads or _has_openmp(compiler)):
            binary = _compile((*compiler, *flags), files, source)
            cache.write(key, _compiler_tag(compiler), binary)
            return binary
    raise OSError("found no C++ compiler; install one, or name it in CXX")


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"torch_marlin runs on the CPU in plain PyTorch, which is many times slower: {reason}", stacklevel=2)


@functools.cache
def library(source: str, settings: str, instructions: str) -> ctypes.CDLL | None:
    """`source` is a file in csrc/cpu, and `settings` its settings.h. None, with a warning, if it cannot be built."""
    try:
        with _building:
            return _load(_binary(source, settings, instructions))
    except OSError as error:
        _warn_once(str(error))
        return None
