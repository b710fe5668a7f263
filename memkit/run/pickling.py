"""Sends a workload to its worker, also one that the worker could not import."""

import importlib
import io
import marshal
import os
import sys
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle drops the file name of code, which tracebacks and caveats need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It knows only plain modules, and `torch.backends.cudnn` is of a class of its own.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            name = value.__name__
            if sys.modules.get(name) is value:
                return importlib.import_module, (name,)
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def pickle_workload(workload: object) -> bytes:
    """Lambdas and what a notebook or script defines go by value; importable code goes by name."""
    target = workload.func if isinstance(workload, partial) else workload
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    by_value = (
        module is not None
        and not _is_importable(module)
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    )
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = _dumps(workload)
    except Exception as error:
        raise TypeError(
            f"the workload cannot be sent to its own process ({error}); create open files, locks, "
            "generators and the like inside it, rather than capturing them"
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return pickled


def _is_importable(module: ModuleType) -> bool:
    """False for a file loaded by path, as pytest's importlib mode loads tests."""
    file = getattr(module, "__file__", None)
    if file is None or module.__name__.partition(".")[0] in ("__main__", "memkit"):
        return True
    stem = os.path.splitext(os.path.abspath(file))[0].removesuffix(f"{os.sep}__init__")
    parts = module.__name__.split(".")
    return any(os.path.join(os.path.abspath(entry), *parts) == stem for entry in sys.path)
