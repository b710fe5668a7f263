"""Waits for a module to be imported. Any Python under a command runs this, so it stays light."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from memkit.common.collector import collector_paused

_waiting: dict[str, list[Callable[[], object]]] = {}


def after_import(name: str, callback: Callable[[], object]) -> None:
    """Calls back once the module has been executed, or now if it has."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    _waiting.setdefault(name, []).append(callback)
    if getattr(spec, "_initializing", False):  # as a library is, while it imports torch
        spec.__class__ = _SpecInProgress
    elif name in sys.modules:
        _call_back(name)
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _call_back(name: str) -> None:
    for callback in _waiting.pop(name, ()):
        callback()


class _SpecInProgress(ModuleSpec):
    """Python marks the end of an import on the module's spec."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            _call_back(self.name)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)  # the search below comes by this hook again
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        loader: Any = spec.loader if spec else None
        if loader is not None:
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                loader.exec_module = execute
                with collector_paused():  # collections take a quarter of a large import's time
                    execute(module)
                    spec._initializing = False  # type: ignore[union-attr]
                    _call_back(name)

            loader.exec_module = execute_and_call_back
        return spec


_FINDER = _Finder()
