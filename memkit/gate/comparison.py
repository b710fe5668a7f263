"""Decides whether a result passes against its baseline."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from memkit.common.sizes import format_bytes
from memkit.gate.baseline import Contents, Entry, look_up, without_folders
from memkit.gate.growth import Growth, explain
from memkit.gate.likeness import differences, why_unlike
from memkit.gate.policy import LEAK, WORK, Policy
from memkit.records.attribution import Line
from memkit.records.results_file import SCRIPT_NAME

Ruling = Literal[
    "regressed", "refused", "unchecked", "missing", "exempt", "improved", "same", "skipped"
]
FAILING = ("regressed", "refused", "unchecked", "missing")
COMPARED = ("regressed", "improved", "same")
_FALLBACK_REMARK = (
    "a convolution's workspace no longer fits, and torch took an engine that needs less; a lower "
    "peak is then no improvement"
)
_UNCOUNTED_REMARK = (
    "the baseline is a lower bound from an earlier memkit, which counted no library workspaces; "
    "this run has one of {}. Record it again with --memkit-update, on code that you trust"
)
_NOT_IN_EVERY_BASELINE = (
    *("peak_host_tensors", "evaluation_peak", "generation_peak"),
    *("second_order_peak", "saving_peak"),
    *("peak_managed", "workspace_allowance", LEAK, "needed_allocated", "wanted_at_oom"),
)


@dataclass(frozen=True)
class Change:
    figure: str
    old: int
    new: int
    allowed: int

    @property
    def difference(self) -> int:
        return self.new - self.old


@dataclass(frozen=True)
class Judgement:
    """`changes` has every gated figure, the one that decided first."""

    name: str
    ruling: Ruling
    reason: str = ""
    remark: str = ""  # what moved the figures, other than the code
    changes: tuple[Change, ...] = ()
    growth: tuple[Growth, ...] = ()
    versions: tuple[str, ...] = ()
    leaks: tuple[Line, ...] = ()
    lower_bounds: tuple[bool, bool] = (False, False)  # whether the old and the new peaks are
    is_old_entry: bool = False  # written before its workload and its other figures were


@dataclass(frozen=True)
class Comparison:
    """`stale` are the baseline's ids that have no result, and that the run did not select."""

    verdicts: tuple[Judgement, ...]
    stale: tuple[str, ...]
    policy: Policy

    def count(self, *rulings: str) -> int:
        return sum(verdict.ruling in rulings for verdict in self.verdicts)

    @property
    def is_empty(self) -> bool:
        """Nothing was compared, and no exemption accounts for that."""
        return not self.count(*COMPARED, "exempt")


class Judge:
    def __init__(self, baseline: Contents, policy: Policy) -> None:
        self._baseline, self._exempt, self._policy = baseline.entries, baseline.exempt, policy
        self._by_tail: defaultdict[str, list[str]] = defaultdict(list)
        for name in self._baseline:
            self._by_tail[without_folders(name)].append(name)

    def known_as(self, name: str) -> str:
        """The baseline's id for a test, which differs if pytest took another root folder."""
        if name in self._baseline:
            return name
        others = self._by_tail.get(without_folders(name), ())
        alike = [o for o in others if o.endswith(f"/{name}") or name.endswith(f"/{o}")]
        return alike[0] if len(alike) == 1 and len(others) == 1 else name

    def judge(self, name: str, new: Entry) -> Judgement:
        return self._unless_exempt(self._judge(name, new))

    def conclude(self, verdicts: Iterable[Judgement], unmeasured: Mapping[str, str]) -> Comparison:
        """Adds a verdict for each entry that the run selected, but did not measure."""
        verdicts = list(verdicts)
        seen = {self.known_as(verdict.name) for verdict in verdicts}
        reasons = {self.known_as(name): reason for name, reason in unmeasured.items()}
        stale = []
        for name in [name for name in self._baseline if name not in seen]:
            if reason := look_up(name, reasons):
                verdicts.append(self._unless_exempt(Judgement(name, "unchecked", reason)))
            else:
                stale.append(name)
        return Comparison(tuple(verdicts), tuple(stale), self._policy)

    def _unless_exempt(self, verdict: Judgement) -> Judgement:
        if verdict.ruling in FAILING and (
            why := look_up(self.known_as(verdict.name), self._exempt)
        ):
            return replace(verdict, ruling="exempt", reason=f"{verdict.ruling}, but exempt: {why}")
        return verdict

    def _judge(self, name: str, new: Entry) -> Judgement:
        by_device = self._baseline.get(self.known_as(name)) or {}
        old = by_device.get(new.device) or next(iter(by_device.values()), None)
        if new.status == "unsupported" and (old is None or old.status == "unsupported"):
            return Judgement(name, "skipped", new.message)
        if old is None:
            return Judgement(name, "missing", "the baseline has no entry for it")
        if unlike := why_unlike(old, new):
            return Judgement(name, "refused", f"it cannot be compared: {'; '.join(unlike)}")
        if old.status == new.status == "ok":
            verdict = self._judge_figures(name, old, new, self._policy.figures)
        elif old.status == new.status == "oom":
            # A real GPU cannot tell the whole need, only how far the run had come.
            need = "needed_allocated" if "needed_allocated" in old.sizes else "wanted_at_oom"
            verdict = self._judge_figures(name, old, new, [need])
            if verdict.ruling == "same":
                verdict = replace(verdict, reason="out of memory, as before")
        elif (old.status, new.status) == ("ok", "oom"):
            verdict = _newly_out_of_memory(name, old, new)
        else:
            reason = f"it went from {old.status} to {new.status}"
            if new.message:
                reason += f": {new.message}"
            verdict = Judgement(name, "improved" if new.status == "ok" else "regressed", reason)
        counted_no_workspace = old.lower_bound and "cudnn" not in old.versions
        if verdict.ruling == "regressed" and counted_no_workspace and new.largest_workspace:
            remark = _UNCOUNTED_REMARK.format(format_bytes(new.largest_workspace))
            verdict = replace(verdict, remark=remark)
        elif new.engine_fallback and not old.engine_fallback and old.status == "ok":
            ruling = "same" if verdict.ruling == "improved" else verdict.ruling
            verdict = replace(verdict, ruling=ruling, remark=_FALLBACK_REMARK)
        versions = differences(old.versions, new.versions, old.versions.keys() & new.versions)
        return replace(verdict, versions=tuple(versions), is_old_entry=old.workload is None)

    def _judge_figures(
        self, name: str, old: Entry, new: Entry, figures: Iterable[str]
    ) -> Judgement:
        changes, lacking = [], []
        for figure in figures:
            before, after = old.sizes.get(figure), new.sizes.get(figure)
            if before is not None and after is not None:
                changes.append(
                    Change(figure, before, after, self._policy.allowance(figure, before))
                )
            elif figure in WORK:  # it was asked for, so it must not pass unseen
                lacking.append(figure)
            elif before != after:
                may_predate_it = before is None or new.workload is None
                if not (may_predate_it and figure in _NOT_IN_EVERY_BASELINE):
                    lacking.append(figure)
        grown = [change for change in changes if change.difference > change.allowed]
        shrunk = [change for change in changes if -change.difference > change.allowed]
        if lacking and not grown:
            return Judgement(name, "refused", _why_lacking(lacking[0], new))
        ruling: Ruling = "regressed" if grown else "improved" if shrunk else "same"
        return Judgement(
            name,
            ruling,
            changes=tuple(dict.fromkeys([*grown, *shrunk, *changes])),
            growth=explain(grown[0].figure, old, new) if grown else (),
            leaks=new.leaks,
            lower_bounds=(old.lower_bound, new.lower_bound),
        )


def _newly_out_of_memory(name: str, old: Entry, new: Entry) -> Judgement:
    """Its old peak is set against its need, or where that is not known, against how far it came."""
    verdict = Judgement(name, "regressed", f"it went from ok to oom: {new.message}")
    figure = next(
        (each for each in ("needed_allocated", "wanted_at_oom") if each in new.sizes), None
    )
    if figure is None:
        return verdict
    before = old.sizes["peak_allocated"]
    return replace(
        verdict,
        changes=(Change(figure, before, new.sizes[figure], allowed=0),),
        growth=explain(figure, old, new),
        leaks=new.leaks,
        lower_bounds=(old.lower_bound, False),
    )


def _why_lacking(figure: str, new: Entry) -> str:
    if figure not in WORK:
        return f"only one of the two has a {figure}"
    if figure in new.sizes:
        return f"the baseline has no count of {figure}; record it again"
    return (
        f"the result has no count of {figure}; that takes a C++ compiler (see `memkit doctor`), "
        "and a step after the warm-up that replays no CUDA graph"
    )


def compare(old: Contents, new: Contents, policy: Policy) -> Comparison:
    names = [*old.entries, *new.entries]
    if SCRIPT_NAME in names and len(old.entries) == len(new.entries) == 1:  # a script has no id
        old = replace(old, entries=dict(zip(new.entries, old.entries.values(), strict=True)))
    judge = Judge(old, policy)
    verdicts = [
        judge.judge(name, entry)
        for name, by_device in new.entries.items()
        for entry in by_device.values()
    ]
    return judge.conclude(verdicts, new.unmeasured)
