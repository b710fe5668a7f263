"""Decides whether two entries measured the same work, so that their figures can be compared."""

from collections.abc import Iterable, Mapping

from memkit.gate.baseline import INCOMPLETE, Entry
from memkit.records.caveats import CaveatKind

_PHASES_OF_WORK = ("forward", "backward", "optimizer", "evaluation", "generation")


def why_unlike(old: Entry, new: Entry) -> list[str]:
    """Empty if they can be compared. What only one of the two has recorded is no difference."""
    both_ok = old.status == new.status == "ok"
    conditions = {*old.conditions, *new.conditions}
    if not both_ok:  # a script that fails has made fewer steps, and that is not the news
        conditions -= {"warmup", "steps"}
    reasons = differences(old.conditions, new.conditions, conditions)
    if old.workload is not None and new.workload is not None:
        shared = (old.workload.keys() & new.workload.keys()) - {INCOMPLETE}
        reasons += differences(old.workload, new.workload, shared)
        if new.status == "ok":
            reasons += _partial_runs(old.workload, new.workload)
    if both_ok:
        reasons += _work_left_out(old.sizes, new.sizes)
    return reasons


def differences(old: Mapping[str, str], new: Mapping[str, str], names: Iterable[str]) -> list[str]:
    return [
        f"{name} was {old.get(name, 'not set')} and is {new.get(name, 'not set')}"
        for name in sorted(names)
        if old.get(name) != new.get(name)
    ]


def _partial_runs(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    before, now = (facts.get(INCOMPLETE, "").split(", ") for facts in (old, new))
    return [
        f"only {'this run' if kind in now else 'the baseline'} had {kind.left_out}"
        for kind in CaveatKind
        if (kind in before) != (kind in now)
    ]


def _work_left_out(old: Mapping[str, int], new: Mapping[str, int]) -> list[str]:
    if old["peak_allocated"] and not new["peak_allocated"]:
        return ["it no longer allocates anything on the device"]
    return [
        f"it no longer has the {phase} phase"
        for phase in _PHASES_OF_WORK
        if f"{phase}_peak" in old and f"{phase}_peak" not in new
    ]
