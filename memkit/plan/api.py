"""`fit`."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from memkit.backends.selection import on_null
from memkit.catalog.gpus import DEFAULT_GPU, LARGEST_MEMORY
from memkit.common import words
from memkit.common.errors import WorkloadError, check_count
from memkit.plan import scripts, subjects
from memkit.plan.answers import answer_of, case_at, notes_on
from memkit.plan.hardware import Hardware, every_card, is_every_card, list_hardware
from memkit.plan.scales import Scale, scale_of
from memkit.plan.searcher import Say, Search, Searcher
from memkit.plan.subjects import Subject
from memkit.records.case import PARALLELISMS, Case, with_input_size
from memkit.records.command import Command
from memkit.records.measurement import Measurement
from memkit.records.plan import LARGEST, Fit, Largest, Plan
from memkit.run.api import is_interactive
from memkit.run.launch.command import runs_share_files
from memkit.run.results import FilePath
from memkit.run.runs import TIMEOUT, Run, Schedule, Workload

Target = Case | Command | Callable[[int], Workload]
ANSWERS = 3


def fit(
    target: Target,
    gpu: str | Sequence[str] = DEFAULT_GPU,
    *,
    limit: int | None = None,
    min_batch: int | None = None,
    seq: int | None = None,
    largest: Largest | None = None,
    sort: Literal["speed", "hours"] | None = None,
    steps: int | None = None,
    script: FilePath | None = None,
    timeout: float | None = TIMEOUT,
    progress: bool = True,
    **choices: Any,
) -> Plan:
    """The first `limit` (3) ways to train a Case, least invasive first, with their largest batches.

    `choices` constrain optimizer, dtype, weights, lora_rank, checkpointing, offload, world_size and
    parallelism, each to a value or a list. With several cards or world sizes, each has one answer,
    the smallest first. `min_batch` and `seq` default to the case's. `script` names a new file for
    the first answer. Of a Command with {batch} or {seq}, or of `lambda batch: workload`, only that
    number is searched. A Command's answer is confirmed on its whole job, or on `steps` steps. See
    docs/planner.md.
    """
    hardware = _hardware(target, gpu, choices)
    scale, file = _scale(target, largest, min_batch, seq), None if script is None else Path(script)
    if sort not in (None, "speed", "hours"):
        raise ValueError(f"answers can be sorted by 'speed' or by 'hours', not by {sort!r}")
    if (sort == "hours" or steps is not None) and not isinstance(target, Command):
        raise ValueError("only a command has a job, with steps and hours; sort others by 'speed'")
    if limit is None:
        limit = _default_limit(hardware, sort, is_every_card(gpu), file)
    check_count("limit", limit)
    if file is not None:
        if not isinstance(target, Case):
            raise ValueError("a script is written for a Hugging Face model only; name one")
        scripts.check_script(file, target)
    schedule = Schedule(
        timeout=timeout,
        attribute=False,
        explain_oom=False,
        sets_allowances_aside=True,
        keeps_files=False,
        checks_other_ranks=False,
        tries_extensions=False,
    )
    whole = schedule
    if isinstance(target, Command):
        whole = replace(
            schedule,
            warmup=0 if steps else 1,
            steps=steps,
            checks_other_ranks=True,
            tries_extensions=True,
        )
    elif file:
        whole = replace(schedule, warmup=1, steps=None)  # to its end, where it saves
    say = words.say if progress else None
    with tempfile.TemporaryDirectory(prefix="memkit-") as folder:
        if isinstance(target, Case):
            case = replace(target, batch=scale.batch, seq=seq or target.seq)
            subject = subjects.of_a_case(
                case, hardware, scale, choices, file and Path(folder), timeout, say or _keep_quiet
            )
        else:
            subject = subjects.own_workload(target, hardware, scale)
        backend = hardware[0].backend
        is_alone = isinstance(target, Command) and runs_share_files(target, backend)
        searcher = Searcher(whole, schedule, say, 1 if is_alone else backend.parallel_workers())
        planner = _Planner(subject, hardware, limit, sort, whole, searcher, say)
        try:
            plan = planner.plan()
        except KeyboardInterrupt:
            if not is_interactive():
                raise
            plan = planner.so_far()
            return replace(plan, notes=(*plan.notes, "interrupted: the search is not complete"))
    if file and plan:
        scripts.write_script(file, plan[0].code)
        first = _as_if_run_from(file, plan[0], folder)
        return replace(plan, fits=(first, *plan[1:]), script=str(file))
    return plan


def _as_if_run_from(file: Path, answer: Fit, folder: str) -> Fit:
    """Its caveats name lines of the script, which ran from that folder."""
    caveats = tuple(
        replace(each, source=f"{file}:{each.source.rpartition(':')[2]}")
        if each.source and each.source.startswith(folder)
        else each
        for each in answer.measurement.caveats
    )
    return replace(answer, measurement=replace(answer.measurement, caveats=caveats))


def _hardware(target: Target, gpu: str | Sequence[str], choices: dict[str, Any]) -> list[Hardware]:
    """Takes its own out of `choices`."""
    if isinstance(target, Case):
        kinds = PARALLELISMS if "world_size" in choices else target.parallelism
        if target.parallelism != PARALLELISMS[0]:
            kinds = target.parallelism
        counts = choices.pop("world_size", target.world_size)
        return list_hardware(gpu, counts, choices.pop("parallelism", kinds))
    counts = 1
    if isinstance(target, Command):
        counts = choices.pop("world_size", target.world_size or 1)
    if choices or not (isinstance(target, Command) or callable(target)):
        raise TypeError(
            "fit takes a memkit.Case with any choices, a memkit.Command with world_size alone, or "
            "`lambda batch: workload` with none"
        )
    return list_hardware(gpu, counts)


def _scale(target: Target, largest: Largest | None, batch: int | None, seq: int | None) -> Scale:
    if largest not in (None, *LARGEST):
        raise ValueError(f"largest is 'batch' or 'seq', not {largest!r}")
    for name, value in (("min_batch", batch), ("seq", seq)):
        if value is not None:
            check_count(name, value)
    if isinstance(target, Command):
        return scale_of(target, largest, batch, seq)
    if isinstance(target, Case):
        seq = seq or with_input_size(target).seq
        return Scale(largest or "batch", batch or target.batch or 1, seq)
    return Scale(largest or "batch", batch or 1, seq)


def _default_limit(
    hardware: Sequence[Hardware], sort: str | None, is_every_card: bool, file: Path | None
) -> int:
    if sort and len(hardware) > 1 and not is_every_card:
        return len(hardware)  # whoever lists them and asks for the fastest means all of them
    return 1 if file and not sort else ANSWERS


@dataclass
class _Planner:
    subject: Subject
    hardware: Sequence[Hardware]
    limit: int
    sort: str | None
    schedule: Schedule
    searcher: Searcher
    say: Say | None

    def plan(self) -> Plan:
        self.searcher.run(self.subject.may_fit, self.limit, one_each=len(self.hardware) > 1)
        plan = self.so_far()
        return plan if plan else self._with_nearest_miss(plan)

    def so_far(self) -> Plan:
        over = [search for search in self.subject.may_fit if self._is_over(search)]
        found = tuple(answer for _, answer in self._answers())
        notes = [*self.subject.notes, *(note for search in over for note in notes_on(search))]
        return Plan(
            found[0].gpu if found else self.hardware[-1].card.key,
            found,
            notes=tuple(dict.fromkeys([*self._notes_on_hardware(), *notes])),
            largest=self.subject.frugal[0].scale.largest,
            is_by_speed=bool(self.sort),
            compares_hardware=len(self.hardware) > 1,
        )

    def _is_over(self, search: Search) -> bool:
        return search in self.searcher.started and search.is_over

    def _answers(self) -> list[tuple[Search, Fit]]:
        found = []
        for search in self.subject.may_fit:
            if self._is_over(search) and (best := search.batches.best):
                code = self.subject.code(case_at(search.case, search, best)) if search.case else ""
                found.append((search, answer_of(search, self.subject.facts, code)))
        if self.sort:
            found.sort(key=lambda pair: _slowness(pair[1], self.sort))
        return found

    def _notes_on_hardware(self) -> list[str]:
        if len(self.hardware) == 1 or not (answers := self._answers()):
            return []
        answered, searches = [search.hardware for search, _ in answers], self.subject.may_fit
        end = len(self.hardware)
        if len(answers) >= self.limit:
            end = max(map(self.hardware.index, answered)) + 1
        failed = [
            str(each)
            for each in self.hardware[:end]
            if each not in answered
            and all(self._is_over(s) for s in searches if s.hardware == each)
        ]
        notes = [f"Nothing fits {', '.join(failed)}."] if failed else []
        if left := len(self.hardware) - end:
            notes.append(
                f"Raise the limit of {self.limit} to try the {left} that come after these."
            )
        return notes

    def _with_nearest_miss(self, plan: Plan) -> Plan:
        """Skips what has failed for another reason than memory. If all have, that is the error."""
        failure, say = None, self.say or _keep_quiet
        for search in self.subject.frugal:
            least = search.scale.first
            result = search.batches.results.get(least)
            if result is None or result.status in ("ok", "oom"):
                say(f"nothing fits; measuring {search} without its limit")
                unlimited = on_null(search.hardware.backend, LARGEST_MEMORY)
                result = Run(search.at(least), self.schedule).start(unlimited).result(quiet=True)
            if result.status == "ok":
                smallest = self._smallest_gpu(search.at(least), result)
                result = replace(result, case=result.case or search.case)
                return replace(plan, nearest_miss=result, smallest_gpu=smallest)
            failure = failure or result
        assert failure is not None
        kind = ValueError if failure.status == "unsupported" else WorkloadError
        raise kind(f"it cannot be measured at {search.scale.label(least)}: {failure.message}")

    def _smallest_gpu(self, workload: Workload, miss: Measurement) -> str | None:
        need = (miss.peak_allocated or 0) + (miss.workspace_allowance or 0)
        for each in map(Hardware, every_card()):
            if need <= each.card.memory - each.card.context:
                (self.say or _keep_quiet)(f"trying it on {each}")
                if Run(workload, self.schedule).start(each.backend).result(quiet=True).has_fitted:
                    return each.card.key
        return None


def _slowness(answer: Fit, sort: str | None) -> float:
    """A job whose batches vary has no speed, but hours."""
    speed = answer.estimated_tokens_per_second or answer.estimated_samples_per_second
    if speed and sort == "speed":
        return -speed
    return answer.measurement.estimated_job_seconds or math.inf


def _keep_quiet(text: str) -> None:
    pass
