"""What is planned for: a Case, its script, or a workload of the user's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from memkit.plan import scripts
from memkit.plan.batches import BatchSearch, Scouts
from memkit.plan.candidates import candidates, least_memory
from memkit.plan.facts import ModelFacts, learn_facts
from memkit.plan.hardware import Hardware
from memkit.plan.scales import Scale, command_at
from memkit.plan.searcher import Say, Search
from memkit.plan.snippets import code_for
from memkit.records.case import Case
from memkit.records.command import Command
from memkit.run.runs import STEPS, WARMUP, Workload

SCRIPT_STEPS = WARMUP + STEPS


@dataclass
class Subject:
    """`may_fit` is in the order of preference. `frugal` is for the most hardware, leanest first."""

    may_fit: list[Search]
    frugal: list[Search]
    facts: ModelFacts | None = None
    code: Callable[[Case], str] = lambda case: ""
    notes: list[str] = field(default_factory=list)


def own_workload(
    target: Command | Callable[[int], Workload], hardware: Sequence[Hardware], scale: Scale
) -> Subject:
    def search(each: Hardware) -> Search:
        if not isinstance(target, Command):
            batches = BatchSearch(scale.first, scale.last)
            return Search(None, each, scale, lambda point: target(scale.value(point)), batches)
        # Rounding can hide the growth from one tiny batch to another.
        grows_from = 64 if scale.largest == "batch" else 1
        batches = BatchSearch(scale.first, scale.last, grows_from, Scouts.FIRST_STEPS)
        return Search(None, each, scale, partial(command_at, target, each, scale), batches)

    searches = list(map(search, hardware))
    return Subject(searches, searches[-1:])


def of_a_case(
    case: Case,
    hardware: Sequence[Hardware],
    scale: Scale,
    choices: Mapping[str, Any],
    script_folder: Path | None,
    timeout: float | None,
    say: Say,
) -> Subject:
    """With `script_folder`, each run is that of a script, which is kept there."""
    objection = scripts.why_no_script if script_folder else lambda case: None
    _candidates(case, hardware, choices, objection, has_experts=False)  # bad choices fail at once
    say(f"counting the parameters of {case.model}")
    facts = learn_facts(case, hardware[0].backend, timeout)
    if scale.largest == "seq" and not facts.takes_tokens:
        raise ValueError(f"{case.model} takes images; search for its largest batch")
    if script_folder:
        scripts.check_task(case, facts)
    case, scale = replace(case, seq=facts.seq), replace(scale, seq=facts.seq, context=facts.context)
    cases, notes = _candidates(case, hardware, choices, objection, bool(facts.in_experts))

    def need(search: Search) -> int:
        assert search.case is not None
        return least_memory(search.case, facts, scripts.ADAPTER_WIDTH if script_folder else None)

    def search(each: Hardware, found: Case) -> Search:
        at = partial(_case_at, found, scale)
        if script_folder is None:
            return Search(found, each, scale, at, BatchSearch(scale.first, scale.last))
        batches = BatchSearch(scale.first, scale.last, scouts=Scouts.LIKE_CASE)
        return Search(
            found, each, scale, partial(_script_at, script_folder, facts, at), batches, at
        )

    searches = [search(each, found) for each in cases for found in cases[each]]
    may_fit = [s for s in searches if need(s) <= s.hardware.card.memory - s.hardware.card.context]
    say(
        f"{facts.built}; {len(searches) - len(may_fit)} of {len(searches)} "
        "configurations exceed the card with weights, gradients and optimizer state alone"
    )
    most = searches[-1].hardware
    frugal = [s for s in reversed(searches) if s.hardware.card == most.card]
    frugal.sort(key=lambda s: (not (s.case and s.case.checkpointing), need(s)))
    code = scripts.script_for if script_folder else code_for
    return Subject(may_fit, frugal, facts, lambda found: code(found, facts), notes)


def _candidates(
    case: Case,
    hardware: Sequence[Hardware],
    choices: Mapping[str, Any],
    objection: Callable[[Case], str | None],
    has_experts: bool,
) -> tuple[dict[Hardware, list[Case]], list[str]]:
    """And why some hardware has none. If none has any, that is an error."""
    found, refusals = {}, {}
    for each in hardware:
        on_it = replace(case, world_size=each.world_size, parallelism=each.parallelism or "ddp")
        try:
            found[each] = candidates(on_it, each.card, choices, has_experts, objection)
        except ValueError as error:
            refusals[f"{on_it.parallelism} on {each.world_size} cards"] = error
    if not found:
        raise next(iter(refusals.values()))
    return found, [f"Not tried with {how}: {error}" for how, error in refusals.items()]


def _case_at(case: Case, scale: Scale, point: int) -> Any:
    batch, seq = scale.size(point)
    return replace(case, batch=batch, seq=seq)


def _script_at(folder: Path, facts: ModelFacts, at: Callable[[int], Case], point: int) -> Any:
    case = at(point)
    file = folder / f"train_{hash(case) % 2**64:x}.py"
    if not file.exists():
        file.write_bytes(scripts.script_for(case, facts).encode())
    return scripts.command_for(
        file, case, "--steps", SCRIPT_STEPS, "--output", file.with_suffix("")
    )
