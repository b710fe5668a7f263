"""Makes stand-ins importable under their packages' names, and notes which a job has looked for.

Any Python under a command on the null device runs this, so it stays light. Nothing is put on disk
or on a search path, so no other Python can find one.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from memkit.common.extensions import Extension, Interest, Offer
from memkit.common.job_folder import JobFolder

_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "memkit", "pkgutil")


def provide_extensions(folder: JobFolder, offer: Offer) -> None:
    """One that is really installed is left alone."""
    missing = [each for each in offer.extensions if not _is_installed(each)]
    if provided := [each for each in missing if each.name in offer.chosen]:
        sys.meta_path.insert(0, _StandIns(provided))
    absent = [each for each in missing if each not in provided]
    sys.meta_path.append(_Searches(folder, absent, offer.glancing))


def _is_installed(extension: Extension) -> bool:
    def exists(name: str) -> bool:
        package, _, inner = name.partition(".")
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:  # a folder of that name is no package
            return False
        places = spec.submodule_search_locations
        return not inner or importlib.machinery.PathFinder.find_spec(inner, places) is not None

    return any(map(exists, extension.kernels_in or list(extension.modules)[:1]))


class _Searches:
    """Last of Python's finders, so it is asked only for what is not there."""

    def __init__(
        self, folder: JobFolder, missing: Sequence[Extension], glancing: Sequence[str]
    ) -> None:
        self._folder, self._glancing = folder, glancing
        self._names = {name: each for each in missing for name in (*each.modules, *each.kernels_in)}

    def find_spec(self, name: str, *_: object) -> None:
        if (extension := self._names.get(name)) is None:
            return
        *through, asker = self._packages_up_to_the_asker()
        # The module that has its kernels may be of use to other packages too.
        if name in extension.modules or not extension.modules.keys().isdisjoint(through):
            interest = Interest.GLANCED if asker in self._glancing else Interest.SOUGHT
            self._folder.note_extension(extension.name, interest)

    def _packages_up_to_the_asker(self) -> Iterator[str]:
        """That is the one that wants to know, past Python's code and any that checks for others."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            package, is_importing = module.partition(".")[0], frame.f_code.co_name == "<module>"
            checks_for_others = module.endswith(".import_utils") and not is_importing
            yield package
            # A package that lacks its kernels looks for them on behalf of its importer.
            if not (checks_for_others or package in (*_MACHINERY, *self._names)):
                return
            frame = frame.f_back


class _StandIns:
    def __init__(self, provided: Sequence[Extension]) -> None:
        self._provided = provided

    def _owner(self, name: str) -> Extension | None:
        package = name.partition(".")[0]
        return next((each for each in self._provided if package in each.modules), None)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (extension := self._owner(name)) is None:
            return None
        if name not in extension.modules and re.match(extension.optional_modules, name):
            return None
        origin = f"memkit's stand-in for {extension.name}"
        spec = ModuleSpec(name, self, origin=origin, is_package=True)  # type: ignore[arg-type]
        spec.has_location = True  # so that an ImportError names it
        return spec

    def create_module(self, _: ModuleSpec) -> None:
        """Python's default."""

    def exec_module(self, module: ModuleType) -> None:
        extension = self._owner(module.__name__)
        assert extension is not None
        if module.__name__ not in extension.modules:
            vars(module)["__getattr__"] = functools.partial(_lacking, extension, module.__name__)
            return
        source = importlib.import_module(f"memkit.stand_ins.{extension.modules[module.__name__]}")
        contents = {name: value for name, value in vars(source).items() if name[:2] != "__"}
        vars(module).update(contents, __version__=extension.version)
        for name in extension.modules:  # callers count on its inner modules being imported
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)

    def find_distributions(self, context: Any = None) -> Iterator[object]:
        from memkit.stand_ins.metadata import Metadata

        wanted = re.sub(r"[-.]", "_", getattr(context, "name", None) or "").lower()
        return (Metadata(each) for each in self._provided if wanted in ("", each.distribution))


def _lacking(extension: Extension, module: str, name: str) -> type:
    """Programs import more than they use. What is used ends the run: its sizes are not known."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_: object, **__: object) -> None:
        from memkit.common.errors import UnsupportedError
        from memkit.compat import patching

        message = (
            f"the job calls {module}.{name}, which memkit's stand-in for {extension.name} lacks; "
            "install a wheel of that package, which needs no GPU"
        )
        patching.stop_the_run(UnsupportedError(message))

    return type(name, (), {"__new__": refuse, "apply": refuse})
