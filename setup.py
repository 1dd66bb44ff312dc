"""A pure-Python wheel that carries the kernels' sources, and their binaries if asked.

`torch_marlin/meta` and `torch_marlin/csrc` are links to the top-level folders, so that the wheel has
one top-level name while editable installs and mypy see the same tree.

TORCH_MARLIN_BUILD holds arguments of `python -m torch_marlin build`. With it set, those kernels go
into the wheel, through nvcc and ninja. That needs torch and transformers, hence --no-build-isolation.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        output = Path(self.build_lib, "torch_marlin", "prebuilt")
        shutil.rmtree(output, ignore_errors=True)
        if arguments := os.environ.get("TORCH_MARLIN_BUILD"):
            command = [sys.executable, "-m", "torch_marlin", "build", *shlex.split(arguments)]
            subprocess.run([*command, "--nvcc", "--output", output], check=True)


setup(
    packages=find_packages(include=["torch_marlin", "torch_marlin.*"]),
    package_data={"torch_marlin": ["py.typed", "csrc/**/*.cu", "csrc/**/*.cuh", "csrc/cpu/*"]},
    include_package_data=False,
    cmdclass={"build_py": BuildWithKernels},
)
