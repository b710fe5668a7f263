"""The `memkit` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from memkit._version import __version__
from memkit.common.cache import journals
from memkit.common.errors import BackendUnavailableError, UnsupportedError, WorkloadError
from memkit.common.words import AssumedWarning, printable, say
from memkit.common.writing import full_disk_advice, says_disk_is_full

COMMANDS = (
    *("run", "bench", "fit", "predict", "compare", "report", "history"),
    *("stand-ins", "gpus", "doctor", "verify"),
)
WORKLOAD_FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="memkit",
        description="Know, gate and shrink the GPU memory of a PyTorch training step.",
    )
    parser.add_argument("--version", action="version", version=f"memkit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Only the chosen one is imported, so that the quick commands start at once.
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        module = importlib.import_module(f"memkit.cli.{name.replace('-', '_')}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.configure(command)
        command.set_defaults(run=module.run, command=name, arguments=arguments)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if any(journals().glob("*.journal")):
        from memkit.sandbox.holding_back import clear_killed_runs

        for sentence in clear_killed_runs():
            say(printable(sentence))
    try:
        with _assumptions_as_plain_lines(options.command):
            status: int = options.run(options)
    except (ValueError, BackendUnavailableError, UnsupportedError) as error:
        lines = f"memkit {options.command}: {error}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return WORKLOAD_FAILED if isinstance(error, WorkloadError) else BAD_INPUT
    except MemoryError:
        print(
            f"memkit {options.command}: its files do not fit in memory; are they the right ones?",
            file=sys.stderr,
        )
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except OSError as error:
        if not says_disk_is_full(error):
            raise
        advice = full_disk_advice(error.filename or "its output")
        print(f"memkit {options.command}: {advice}", file=sys.stderr)
        return BAD_INPUT
    return status


@contextmanager
def _assumptions_as_plain_lines(command: str) -> Iterator[None]:
    said, show_others = set(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if category is not AssumedWarning:
            show_others(message, category, *place)
        elif str(message) not in said:
            said.add(str(message))
            print(f"memkit {command}: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", AssumedWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
