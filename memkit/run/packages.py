"""The installed packages that a result's lines are in."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath

from memkit.records.attribution import package_of
from memkit.records.measurement import Measurement

_RECORDED_ELSEWHERE = ("torch", "memkit")


def with_package_versions(result: Measurement) -> Measurement:
    """Adds each package that holds memory to `libraries`. For the process that has measured."""
    if result.attribution is None:
        return result
    peaks = filter(None, (result.attribution.peak, result.attribution.steady))
    libraries = dict(result.environment.libraries)
    for file in sorted({line.file for alive in peaks for line in alive.library_lines}):
        package = package_of(file)
        is_new = package not in libraries and package not in _RECORDED_ELSEWHERE
        if is_new and package.isidentifier() and (version := _version(package, file)):
            libraries[package] = version
    return replace(result, environment=replace(result.environment, libraries=libraries))


@functools.cache
def _version(package: str, file: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pass  # its distribution has another name, or several share the package
    for name in _distributions().get(package, ()):
        distribution = importlib.metadata.distribution(name)
        if distribution.files is None or PurePath(file) in distribution.files:
            return distribution.version
    return None


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    """Takes about a second, since it reads every distribution's list of files."""
    return importlib.metadata.packages_distributions()
