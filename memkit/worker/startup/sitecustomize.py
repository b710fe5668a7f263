"""Python runs this first in every process under memkit, which puts this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _import_this_memkit() -> None:
    """The caller's own copy, whichever other one the path would lead to."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
    spec = importlib.machinery.PathFinder.find_spec("memkit", [home])
    assert spec is not None and spec.loader is not None
    sys.modules["memkit"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["memkit"])


def _run_the_hidden_sitecustomize() -> None:
    """Python runs only the first on the path, and a system or a user may have one too."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _find_the_callers_packages() -> None:
    """Last, and only in the caller's own Python."""
    from memkit.common.job_folder import PATH_VARIABLE

    python, *folders = os.environ.get(PATH_VARIABLE, "").split(os.pathsep)
    if python == sys.executable:
        sys.path += [folder for folder in folders if folder not in sys.path]


_import_this_memkit()
_find_the_callers_packages()
try:
    _run_the_hidden_sitecustomize()
finally:
    from memkit.common.job_folder import JOB_VARIABLE

    if JOB_VARIABLE in os.environ:
        from memkit.worker.bootstrap import join_job

        join_job()
