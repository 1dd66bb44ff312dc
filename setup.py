"""A pure-Python wheel that carries the kernels' sources.

`torch_marlin/meta` and `torch_marlin/csrc` are links to the top-level folders, so that the wheel has
one top-level name while editable installs and mypy see the same tree.
"""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["torch_marlin", "torch_marlin.*"]), "torch_marlin.csrc"],
    package_data={"torch_marlin": ["py.typed"], "torch_marlin.csrc": ["*.cu", "*.cuh"]},
)
