"""The folder through which a job's processes and their caller talk, and the names of its files.

Nothing that a workload prints or closes can reach it. Any Python under a command imports this.
"""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

from memkit.common.extensions import Interest

JOB_VARIABLE = "MEMKIT_JOB"  # the folder, for a process that memkit did not start itself
# With a variable's name: what has to stay on that search path. csrc/joining.c reads it too.
KEPT_PREFIX = "MEMKIT_KEEP_ON_"
PATH_VARIABLE = "MEMKIT_PATH"  # the caller's Python, and then the folders that it had added
OWN_SEED = 0  # of a measured process's generators, until the workload seeds them
# For torch in a command. Its generator reads 32 bits, so this is that seed, but no script's own.
UNSEEDED = OWN_SEED + 2**32
_KEPT_OUTPUT = 64 * 1024


class JobFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.job = self.path / "job"
        self.output = self.path / "output"
        self.order = self.path / "order"  # for the supervisor
        self.supervised = self.path / "supervised"  # its pid, once it has started the command
        self.journal = self.path / "journal"  # of a function's sandbox
        self.objects = self.path / "objects"  # that ranks send each other
        self.offer = self.path / "offer"  # of extensions, on the null device
        self.stand_ins = self.path / "weights"

    def write_result(self, result: object) -> None:
        write_pickle(self.path / f"result-{os.getpid()}", result)

    def read_results(self) -> list[Any]:
        """One for each process that had a Session, in the order in which they ended."""
        files = sorted(self.path.glob("result-*"), key=lambda file: file.stat().st_mtime_ns)
        return [read_pickle(file) for file in files]

    def write_progress(self, result: object) -> None:
        """What stands for this process's result, should it be killed."""
        write_pickle(self.path / f"progress-{os.getpid()}", result)

    def read_progress(self) -> list[Any]:
        return [read_pickle(file) for file in self.path.glob("progress-*")]

    def note_world_size(self, size: int) -> None:
        (self.path / f"world-{size}").touch()

    def world_size(self) -> int:
        return max((int(size) for (size,) in self._notes("world")), default=1)

    def ended_processes(self) -> set[int]:
        return {int(pid) for (pid,) in self._notes("result")}

    def note_device_started(self) -> None:
        (self.path / f"started-{os.getpid()}").touch()

    def processes_with_a_device(self) -> set[int]:
        return {int(pid) for (pid,) in self._notes("started")}

    def supervisor_pid(self) -> int | None:
        text = self.supervised.read_text() if self.supervised.exists() else ""
        return int(text) if text else None

    def note_rank(self, rank: int) -> None:
        (self.path / f"rank-{os.getpid()}-{rank}").touch()

    def ranks_by_process(self) -> dict[int, int]:
        return {int(pid): int(rank) for pid, rank in self._notes("rank")}

    def note_service(self, port: int) -> None:
        """What listens there keeps data for others, even if the job has started it itself."""
        (self.path / f"service-{port}").touch()

    def service_ports(self) -> set[int]:
        return {int(port) for (port,) in self._notes("service")}

    def note_extension(self, name: str, interest: Interest) -> None:
        (self.path / f"extension-{interest.name}-{name}").touch()

    def extensions(self) -> list[tuple[str, Interest]]:
        notes = sorted(self._notes("extension"))
        return [("-".join(name), Interest[interest]) for interest, *name in notes]

    def refuse(self, reason: str) -> None:
        """Why the command cannot be measured. It is text, which any Python and csrc/ can write."""
        (self.path / f"refusal-{os.getpid()}").write_bytes(os.fsencode(reason))

    def refusal(self) -> str | None:
        return next((os.fsdecode(file.read_bytes()) for file in self.path.glob("refusal-*")), None)

    def refused_program(self) -> str | None:
        """One that would have reached another host, as csrc/files.c notes it."""
        return next((name for (name,) in self._notes("remote")), None)

    def last_output(self) -> str:
        try:
            with self.output.open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT_OUTPUT))
                return file.read(_KEPT_OUTPUT).decode(errors="replace")
        except OSError:
            return ""

    def _notes(self, kind: str) -> list[list[str]]:
        return [file.name.split("-")[1:] for file in self.path.glob(f"{kind}-*")]


def write_pickle(file: Path, value: object) -> None:
    """Whole or not at all."""
    staged = file.with_name(f"staged-{os.getpid()}-{file.name}")
    staged.write_bytes(pickle.dumps(value))
    staged.replace(file)


def read_pickle(file: Path) -> Any:
    return pickle.loads(file.read_bytes())
