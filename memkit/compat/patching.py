"""Stands in front of a function of someone else's, and records it if that is not there."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from memkit.common.errors import UnsupportedError
from memkit.compat.imports import after_import

Call = Callable[..., Any]


class Patch:
    """A purpose, and the functions that are replaced for it, as "module.Class.name".

    A class whose name is not capitalised has a colon before it, as in "numpy:memmap.__new__".
    Of "module.new_name|old_name", the first that is there is taken.

    It is required if a figure or the user's safety rests on it. Then a miss stops the run.
    """

    def __init__(self, purpose: str, *targets: str, is_required: bool = True) -> None:
        self.purpose, self.targets, self.is_required = purpose, targets, is_required

    def apply(
        self, around: Call, everywhere: bool = False, mark: Callable[[Any], None] | None = None
    ) -> ExitStack:
        """Makes each target call `around(original, ...)`. Closing the result undoes that.

        With `everywhere`, so does each name that a module has already imported it under. `mark`
        gets `around`, and each function that takes a target's place, with code of its own.
        """
        undo = ExitStack()
        for target in self.targets:
            self._replace(target, around, everywhere, undo)
            if mark and (found := _find(target)):
                found[2].__code__ = found[2].__code__.replace()
                mark(found[2])
                mark(around)
        return undo

    def apply_on_import(self, around: Call) -> None:
        """For good, and in a library that the program may never import."""
        for target in self.targets:
            module, package = _module_of(target), Miss(self, target).package
            after_import(
                module, functools.partial(self._replace, target, around, True, ExitStack())
            )
            after_import(package, functools.partial(self._look_for_its_module, target))

    @property
    def is_imported(self) -> bool:
        """True if the modules of its targets are, so that `apply` would import nothing."""
        return all(_module_of(target) in sys.modules for target in self.targets)

    def misses(self) -> list[Miss]:
        """Imports the targets, and patches none."""
        return [Miss(self, target) for target in self.targets if _find(target) is None]

    def _look_for_its_module(self, target: str) -> None:
        """One that has moved is never imported, so nothing else would tell of it."""
        package, *names = _module_of(target).split(".")
        folders = getattr(sys.modules[package], "__path__", None)
        for name in names if _module_of(target) not in sys.modules else ():
            if not folders or (spec := PathFinder.find_spec(name, list(folders))) is None:
                return _note(Miss(self, target))
            folders = spec.submodule_search_locations

    def _replace(self, target: str, around: Call, everywhere: bool, undo: ExitStack) -> None:
        if (found := _find(target)) is None:
            return _note(Miss(self, target))
        owner, name, original = found
        replacement: Any
        if isinstance(original, classmethod | staticmethod):
            replacement = type(original)(_standing_in_front(original.__func__, around))
        else:
            replacement = _standing_in_front(original, around)
        owners = [owner]
        if everywhere and not isinstance(owner, type):
            modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
            # Past a module's own attribute lookup, which may be a lazy import.
            owners += [
                m for m in modules if object.__getattribute__(m, "__dict__").get(name) is original
            ]
        for each in owners:
            setattr(each, name, replacement)
            undo.callback(setattr, each, name, original)


@dataclass(frozen=True)
class Miss:
    patch: Patch
    target: str

    @property
    def package(self) -> str:
        return _module_of(self.target).partition(".")[0]

    @property
    def version(self) -> str | None:
        """None for a module of the user's own that only has the library's name."""
        return getattr(sys.modules.get(self.package), "__version__", None)

    def __str__(self) -> str:
        return (
            f"{self.package} {self.version} has no {self.target}, where memkit "
            f"{self.patch.purpose}; install a release that `memkit doctor` lists as tested"
        )


def _raise(error: UnsupportedError) -> None:
    raise error


misses: list[Miss] = []  # in this process
# A Session puts its own here, since a program or a lazy import could catch an exception.
stop_the_run: Callable[[UnsupportedError], None] = _raise


def _note(miss: Miss) -> None:
    if miss.version is not None:
        misses.append(miss)
        if miss.patch.is_required:
            stop_the_run(UnsupportedError(str(miss)))


def _module_of(target: str) -> str:
    if ":" in target:
        return target.partition(":")[0]
    owners = target.split(".")[:-1]
    return ".".join(name for name in owners if not name.lstrip("_")[0].isupper())


def _find(target: str) -> tuple[Any, str, Any] | None:
    """Its owner, its name there, and itself."""
    module = _module_of(target)
    *classes, names = target[len(module) + 1 :].split(".")
    try:
        # A module that is being imported is not yet an attribute of its package.
        found = sys.modules.get(module) or pkgutil.resolve_name(f"{module}:")
        owner = functools.reduce(getattr, classes, found)
        name = next((each for each in names.split("|") if hasattr(owner, each)), names)
        look_up = inspect.getattr_static if isinstance(owner, type) else getattr
        return owner, name, look_up(owner, name)
    except (AttributeError, ImportError):
        return None


def _standing_in_front(original: Any, around: Call) -> Call:
    @functools.wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return wrapper
