"""Runs the CUDA kernels' own source on the CPU, as an A100 would. It checks their indexing without a GPU.

It has no dependent launch, clusters, `wgmma` or FP8, and is a million times slower than a GPU.
"""

import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from stand_in import standing_in

from torch_marlin._runtime import cache, sources

_HEADER = Path(__file__).with_name("device.h")
_GCC = re.match(r"\d*", subprocess.getoutput("g++ -dumpversion"))[0]
IS_AVAILABLE = sys.platform == "linux" and int(_GCC or 0) >= 12
_MACROS = {
    "__CUDA_ARCH__": "800",
    "__device__": "",
    "__host__": "",
    "__global__": "",
    "__constant__": "",
    "__grid_constant__": "",
    "__forceinline__": "inline",
    "__launch_bounds__(...)": "",
    "__maxnreg__(...)": "",
    "__align__(bytes)": "alignas(bytes)",
}
_BARRIER = "device::at<device::PhaseBarrier>(%0)"
# The C++ for each PTX instruction, found by the first pattern that its text holds. HALF is true for bfloat16.
_INSTRUCTIONS = {
    r"^$|^prefetch|^discard|^createpolicy": "",
    r"lop3": "%0 = %0 & %1 | %2",
    r"prmt.b32 %0, %0": "%0 = device::permute(%0, 0, 0xba98)",
    r"prmt.b32 %0, %1, %2": "%0 = device::permute(%1, %2, %3)",
    r"prmt": "%0 = device::permute(%1, 0, %2)",
    r"shl": "%0 = %1 << %2",
    r"{l, l}": "%0 = (%1 & 0xffff) * 0x10001",
    r"{h, h}": "%0 = (%1 >> 16) * 0x10001",
    r"^fma.rn.b?f16x2": "%0 = device::fma<HALF>(%1, %2, %3)",
    r"^mul.rn": "%0 = device::fma<HALF>(%1, %2, 0x80008000u)",
    r"^add.rn": "%0 = device::fma<HALF>(%1, HALF ? 0x3f803f80u : 0x3c003c00u, %2)",
    r"^cvt.rn.b?f16x2.f32": "%0 = device::narrow<HALF>(%1) << 16 | device::narrow<HALF>(%2)",
    r"^cvt.rn.b?f16.f32": "%0 = device::narrow<HALF>(%1)",
    r"^cvt.f32.f16": "%0 = device::widen<false>(%1)",
    r"^mul.f32": "%0 *= %1",
    r"^rcp": "%0 = 1.0f / %0",
    r"^ex2": "%0 = exp2f(%0)",
    r"^max.NaN": "%0 = %0 != %0 || %0 > %1 ? %0 : %1",
    r"m16n8k16": "device::mma<HALF>({&%0, &%1, &%2, &%3}, {{%4, %5, %6, %7}, {%8, %9}})",
    r"m16n8k8.*tf32": "device::mma_tf32({&%0, &%1, &%2, &%3}, {{%4, %5, %6, %7}, {%8, %9}})",
    r"^ldmatrix.*trans": "device::load_matrices({&%0, &%1, &%2, &%3}, %4, true)",
    r"^ldmatrix": "device::load_matrices({&%0, &%1, &%2, &%3}, %4, false)",
    r"^movmatrix": "%0 = device::transpose(%0)",
    r"^ld.global.*v4": "const uint4 v = device::load((const uint4*)%4); %0 = v.x; %1 = v.y; %2 = v.z; %3 = v.w",
    r"^ld.relaxed.*v4": "device::pause(); const uint4 v = device::load(%4); %0 = v.x; %1 = v.y; %2 = v.z; %3 = v.w",
    r"^ld.relaxed": "device::pause(); %0 = device::load(%1)",
    r"^st.relaxed": "*%0 = %1; ++device::progress",
    r"^ld.acquire": "%0 = *%1",
    r"^red.release": "*%0 += %1",
    r"cp.async.* 16, p;": "device::copy_later(%0, %1, 16, %2 ? 0 : 16)",
    r"cp.async.* 16, %2": "device::copy_later(%0, %1, 16, %2)",
    r"cp.async.* 16;": "device::copy_later(%0, %1, 16, 16)",
    r"cp.async.* 4;": "device::copy_later(%0, %1, 4, 4)",
    r"commit_group": "++device::thread().groups",
    r"wait_group": "device::land_copies(%0)",
    r"^bar.sync": "device::pass(device::barriers[%0], %1)",
    r"^bar.arrive": "device::pass(device::barriers[%0], %1, false, false)",
    r"^mbarrier.init": f"*{_BARRIER} = {{short(%1), short(%1), 0}}",
    r"^mbarrier.arrive": f"{_BARRIER}->arrive()",
    r"^cp.async.mbarrier": f"device::land_copies(-1); {_BARRIER}->arrive()",
    r"test_wait": f"{_BARRIER}->wait(%1)",
    r"": 'device::fail("an instruction that is not emulated")',
}
_ASM = re.compile(r'\basm(?: volatile)?\(\s*((?:"[^"]*"\s*)+)([^;]*)\);')


def _operands(text):
    for constraint in re.finditer(r'"[=+]?[a-z]"\s*\(', text):
        end, depth = constraint.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        yield text[constraint.end() - 1 : end]


def _translate(statement):
    ptx = "".join(re.findall(r'"([^"]*)"', statement[1]))
    code = next(code for pattern, code in _INSTRUCTIONS.items() if re.search(pattern, ptx))
    operands = list(_operands(statement[2]))
    code = re.sub(r"%(\d)", lambda number: operands[int(number[1])], code)
    return f"{{ {code.replace('HALF', str('bf16' in ptx).lower())}; }}"


def _compile(spec, library):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.cuh").write_bytes(spec.generated_files()["settings.cuh"])
        defines = [f"-D{name}={value}" for name, value in _MACROS.items()]
        command = ["g++", "-E", "-P", "-xc++", *defines, f"-I{folder}", f"-I{sources.FOLDER}", spec.source]
        code = subprocess.check_output(command, cwd=sources.FOLDER, text=True)
    code = re.sub(r"extern __shared__ (?:alignas\(\d+\) )?([^;]+) (\w+)\[\];", r"auto* \2 = (\1*)device::shared;", code)
    code = _ASM.sub(_translate, re.sub(r"(?:static )?__shared__( alignas\(\d+\))?", r"\1 static", code))
    entry = f"device::launch({spec.name}, sizes, shared_bytes, params);"
    code += f'extern "C" void launch(const Dims* sizes, int shared_bytes, const void* params) {{ {entry} }}'
    flags = ["-std=c++20", "-O1", "-w", "-fpermissive", "-Wno-narrowing", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    flags += ["-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-Bsymbolic", "-fcf-protection=none", f"-include{_HEADER}"]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        subprocess.run(["g++", *flags, "-xc++", "-", "-o", f"{folder}/draft"], input=code, text=True, check=True)
        Path(folder, "draft").replace(library)


@functools.cache
def _library(spec):
    own = {path.name: path.read_bytes() for path in (_HEADER, Path(__file__))}
    library = cache.directory() / "emulated" / f"{spec.name}-{sources.digest(sources.files_of(spec) | own)}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        _compile(spec, library)
    return ctypes.CDLL(library)


def _run(launch, params):
    _library(launch.spec).launch((ctypes.c_uint * 6)(*launch.grid, *launch.block), launch.shared_bytes, params)


@contextmanager
def emulated():
    """Within it, the ops run their CUDA kernels on CPU tensors."""
    with standing_in("A100") as stand_in:
        stand_in.run = _run
        yield stand_in
