"""What stands beneath a report's figures: its caveats, and advice as a table and sentences."""

from collections import defaultdict
from collections.abc import Iterable

from memkit.common.sizes import format_bytes
from memkit.records.advice import Advice, Trial
from memkit.records.caveats import Caveat

ADVICE_HEADER = ("change", "saves", "reserved", "time", "numbers", "how")
_NUMBERS = {
    "same": "Training gives the same numbers",
    "rounding": "Training's numbers change by rounding only",
    "changed": "Training's numbers change",
}


def advice_rows(advice: Advice) -> list[list[str]]:
    ran = sorted(
        (t for t in advice.trials if not t.problem), key=lambda t: -(t.saves_allocated or 0)
    )
    return [
        [
            *trial.changes,
            _saving(trial.saves_allocated),
            _saving(trial.saves_reserved),
            _time(trial),
            trial.numbers,
            "; ".join([*trial.edits, *_cut(trial)]),
        ]
        for trial in ran
    ]


def advice_notes(advice: Advice) -> list[str]:
    notes = [f"not applied: {t.changes[0]}: {t.problem}" for t in advice.trials if t.problem]
    if advice.fitting is not None:
        notes += _fitting(advice.fitting)
    return [*notes, advice.problem] if advice.problem else notes


def _fitting(trial: Trial) -> list[str]:
    peak = format_bytes(trial.peak_allocated or 0)
    head = f"It ran on this card, with a peak of {peak}, with {' and '.join(trial.changes)}"
    cost = f", in {_time(trial)} the time" if trial.time_ratio else ""
    effects = "; ".join([_NUMBERS[trial.numbers], *_cut(trial)])
    return [f"{head}{cost}. {effects}:", *(f"  {edit}" for edit in trial.edits)]


def _time(trial: Trial) -> str:
    return f"~{trial.time_ratio:.2f}x" if trial.time_ratio else "-"


def _cut(trial: Trial) -> list[str]:
    return [f"it cuts {trial.cut_share:.1%} of the samples"] if trial.cut_share else []


def _saving(size: int | None) -> str:
    if not size:
        return "nothing"
    return format_bytes(size) if size > 0 else f"costs {format_bytes(-size)}"


def grouped_caveats(caveats: Iterable[Caveat]) -> list[str]:
    groups: dict[tuple[str, str], list[Caveat]] = defaultdict(list)
    for caveat in caveats:
        groups[caveat.kind, caveat.message].append(caveat)
    ranked = sorted(groups.values(), key=lambda group: group[0].kind.effect)
    return [_sentence(group) for group in ranked]


def _sentence(group: list[Caveat]) -> str:
    places = list(dict.fromkeys(caveat.place for caveat in group if caveat.source))
    if len(places) < 2:
        return f"{places[0]}: {group[0].message}" if places else group[0].message
    more = f"{len(places) - 1} more line{'s' if len(places) > 2 else ''}"
    return f"{places[0]} and {more}: {group[0].message}"
