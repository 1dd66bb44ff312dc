"""Stands in for libraries that an engine imports and that serving text on a CPU never calls."""

import importlib.abc
import importlib.util
import sys
import types

import transformers  # noqa: F401  It must find out that torchvision is absent before that is stood in.


class Absent(types.ModuleType):
    """Anything can be imported from it, and nothing called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} has no stand-in")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self) if f"{name}.".startswith(self.packages) else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def stand_in(*packages):
    sys.meta_path.insert(0, Finder(packages))
