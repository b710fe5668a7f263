"""The errors that memkit defines, and the checks of arguments that several packages share."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class BackendUnavailableError(RuntimeError):
    """The backend cannot run on this machine. The message says what is missing."""


class UnsupportedError(RuntimeError):
    """A case cannot be measured as asked. In a worker it becomes the status `unsupported`."""


class WorkloadError(ValueError):
    """The workload itself failed, so there is nothing to plan with. The input was fine."""


class BadFileError(ValueError):
    """A file cannot be used. The message is one line, and names the file."""


@contextmanager
def missing_package(package: str, needed_by: str) -> Iterator[None]:
    """Turns the failed import of an optional package into advice."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(
            f"{needed_by} needs the package {package}: `pip install {package}` ({error})"
        ) from error


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_fraction(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a fraction from 0 to 1, not {value!r}")


def check_timeout(seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds <= 10**7):
        raise ValueError(f"timeout must be positive seconds, or None for no limit, not {seconds!r}")


def own_failure(error: BaseException) -> str:
    """A message for what is memkit's fault, and not the workload's. Its first line stands alone."""
    summary = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
    trace = "".join(traceback.format_exception(error))
    return f"memkit itself failed, and not your code ({summary}); please report this\n{trace}"
