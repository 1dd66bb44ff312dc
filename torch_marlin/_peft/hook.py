"""Imports `integrations.peft` once PEFT is imported, which takes seconds and which most programs never do."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import warnings
from typing import Any


def _attach() -> None:
    try:
        importlib.import_module("..integrations.peft", __package__)
    except (ImportError, AttributeError) as error:
        warnings.warn(f"LoRA on packed experts needs peft 0.22 or later: {error}", stacklevel=2)


class _AfterPeft(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "peft" else None
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_attach(module: Any) -> None:
                run(module)
                _attach()

            spec.loader.exec_module = run_and_attach
        return spec


@functools.cache
def attach_to_peft() -> None:
    if "peft" in sys.modules:
        _attach()
    else:
        sys.meta_path.insert(0, _AfterPeft())
