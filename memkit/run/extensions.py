"""Decides whether a command gets a stand-in for an extension that is not installed here.

Only the user knows what the GPU machine has. A job that fails without one must have it there. A job
that goes on without it is measured as it is, and tried with it too.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from memkit.common.extensions import Extension, Interest
from memkit.common.sizes import format_bytes
from memkit.integrations import extensions
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import headline
from memkit.run.reruns import run_again
from memkit.run.skipping import Execute
from memkit.worker.protocol import Job, Result


def with_extensions(job: Job, names: Iterable[str]) -> Job:
    command = job.script.command
    command = replace(command, extensions=(*command.extensions, *names))
    return replace(job, workload=replace(job.script, command=command))


def with_needed_extensions(job: Job, result: Result, execute: Execute) -> tuple[Job, Result]:
    """The job as it can run, and its first result."""
    while result.status == "error" and (name := _lacked(result)):
        second = execute(trial := with_extensions(job, [name]))
        if second.status == "error" and headline(second.message) == headline(result.message):
            return job, replace(result, held_back=second.held_back)
        job, result = trial, second
    return job, result


def _lacked(result: Result) -> str | None:
    """One that it has looked for, and that its last error names. A launcher's names none."""
    missing = dict.fromkeys(name for name, _ in result.extensions)
    text = result.message or ""
    errors = "\n".join(
        line for line in text.splitlines() if not line.startswith(("  File", "    "))
    )
    named = (name for name in missing if re.search(extensions()[name].mentions, errors))
    # A program that prints its error and exits leaves no more than its status.
    sought = (name for name in _sought(result) if "\n" not in text)
    return next(named, None) or next(sought, None)


def _sought(result: Result) -> list[str]:
    return [name for name, interest in result.extensions if interest is Interest.SOUGHT]


def caveats_on_stand_ins(job: Job, asked_for: Iterable[str]) -> Iterator[Caveat]:
    for name in sorted(set(job.script.command.extensions) - set(asked_for)):
        message = (
            f"the job fails without {name}, so memkit stood in for it; the GPU machine needs that "
            f"package. --with {name} saves the first try"
        )
        yield Caveat(CaveatKind.STAND_IN, message)


def caveats_on_absent_extensions(job: Job, result: Result, execute: Execute) -> Iterator[Caveat]:
    """What those that the job has looked for would change, if it then calls one."""
    kernels = _kernels(result)
    if result.status not in ("ok", "oom") or result.was_cut_short or kernels == ():
        return
    if not _sought(result) or any(name.startswith("flash-attn") for name in kernels or ()):
        return
    quiet = replace(job, has_terminal=False, attribute=False, snapshot=False, explain_oom=False)
    short = replace(quiet, workload=replace(job.script, steps=1, warmup=0))
    tried = execute(with_extensions(short, _sought(result)))
    names = [name for name in _sought(result) if _calls(tried, extensions()[name])]
    if tried.status == "ok" and not names:
        return
    names = names or _sought(result)
    if tried.status == "ok":
        tried = run_again(with_extensions(quiet, names), execute)
    if change := _change(result, tried):
        message = (
            f"the job looked for {' and '.join(names)} and went on without, as it is not installed "
            f"here. If the GPU machine has it, pass --with {','.join(names)}: {change}"
        )
        yield Caveat(CaveatKind.WITHOUT_EXTENSION, message)


def _kernels(result: Result) -> tuple[str, ...] | None:
    return result.observed.attention if result.observed else None


def _calls(result: Result, extension: Extension) -> bool:
    """It may, if its kernels are not known."""
    kernels = _kernels(result)
    return kernels is None or any(re.match(extension.mentions, name) for name in kernels)


def _change(result: Result, tried: Result) -> str | None:
    if tried.status == "oom":
        return None if result.status == "oom" else "it then runs out of memory"
    if tried.memory is None:
        return f"it then fails here, with {headline(tried.message)}"
    before = result.memory or result.need
    text = f"it then peaks at {format_bytes(tried.memory.peak_allocated)}"
    return f"{text}, not {format_bytes(before.peak_allocated)}" if before else text
