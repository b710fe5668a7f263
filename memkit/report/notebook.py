"""Records as HTML tables, in the notebook's own style."""

from collections.abc import Iterable, Sequence
from html import escape

from memkit.records.measurement import Measurement
from memkit.records.plan import Plan
from memkit.records.prediction import Prediction
from memkit.report import measurement, plan, prediction, tradeoffs
from memkit.report.notes import advice_notes, grouped_caveats
from memkit.report.tradeoff_picture import tradeoff_pictures
from memkit.report.verdicts import peak_text

# Dollar signs in a user's text would start a formula without these.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def measurement_html(result: Measurement) -> str:
    parts = [_table(measurement.title_of(result), (), measurement.figure_rows(result), left=(0, 1))]
    parts += [f"<p>finding: {escape(measurement.finding_text(f))}</p>" for f in result.findings]
    parts += [_table(*table) for table in measurement.attribution_tables(result)]
    if result.advice is not None:
        parts += [_table(*table) for table in measurement.advice_tables(result)]
        parts += [f"<p>{escape(note)}</p>" for note in advice_notes(result.advice)]
    if result.status != "ok" and "\n" in (result.message or ""):
        parts.append(_folded("details", result.message or ""))
    return _box(parts, (f"caveat: {caveat}" for caveat in grouped_caveats(result.caveats)))


def sweep_html(results: Sequence[Measurement]) -> str:
    if not results:
        return _box([], ["no results"])
    shared, names = measurement.names_of(results)
    numbered = {str(number): result for number, result in enumerate(results)}
    sets = tradeoffs.comparable_sets(numbered)
    unbeaten = {number for alike in sets for number in tradeoffs.unbeaten(alike)}
    is_estimated = any(map(tradeoffs.is_estimated, results))
    header = ["case", "peak allocated", "steady peak", "reserved", "headroom", "host", "bus"]
    header.append("est. step" if is_estimated else "step")
    rows, notes = [], []
    if unbeaten:
        notes.append(f"{tradeoffs.UNBEATEN_MARK}: no other beats it on both memory and time.")
    if is_estimated:
        notes.append("~: an estimate from the counted work and measured kernels.")
    for name, (number, r) in zip(names, numbered.items(), strict=True):
        sizes = [r.steady_peak_allocated, r.peak_reserved, r.headroom, tradeoffs.host_bytes(r)]
        sizes.append(r.work.transfer_bytes if r.work else None)
        marked = f"{name} {tradeoffs.UNBEATEN_MARK}" if number in unbeaten else name
        figures = map(measurement.size_text, sizes)
        rows.append([marked, peak_text(r), *figures, tradeoffs.time_text(r) or "-"])
        if r.status != "ok":
            notes.append(f"{name}: {measurement.outcome_text(r)}")
        notes += [f"{name}: caveat: {caveat}" for caveat in grouped_caveats(r.caveats)]
    table = _table(f"{shared} ({results[0].environment.label})", header, rows)
    return _box([*tradeoff_pictures(numbered), table], notes)


def prediction_html(predicted: Prediction) -> str:
    title, rows = prediction.prediction_title(predicted), prediction.prediction_rows(predicted)
    return _box(
        [_table(title, ("component", "bytes"), rows)], prediction.prediction_notes(predicted)
    )


def plan_html(found: Plan) -> str:
    header = plan.PLAN_HEADER if found else ()
    parts = [_table(plan.plan_title(found), header, plan.plan_rows(found), left=(0, 1))]
    parts += [
        _folded(f"code for {place}", fit.code, is_open=place == 1)
        for place, fit in enumerate(found, start=1)
        if fit.code
    ]
    return _box(parts, plan.plan_notes(found))


def _table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)
) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if index in left else "right" for index in range(len(cells)))
        pairs = zip(sides, map(escape, cells), strict=True)
        return (
            "<tr>"
            + "".join(
                f'<{tag} style="padding:2px 8px;text-align:{s}">{c}</{tag}>' for s, c in pairs
            )
            + "</tr>"
        )

    head = f"<thead>{row('th', header)}</thead>" if header else ""
    body = "".join(row("td", cells) for cells in rows)
    table = f'<table style="margin-left:0">{head}<tbody>{body}</tbody></table>'
    return f"<p><b>{escape(title)}</b></p>{table}"


def _folded(summary: str, text: str, is_open: bool = False) -> str:
    inside = f"<summary>{summary}</summary><pre>{escape(text)}</pre>"
    return f"<details open>{inside}</details>" if is_open else f"<details>{inside}</details>"


def _box(parts: Iterable[str], notes: Iterable[str]) -> str:
    small = "<br>".join(map(escape, notes))
    return f'<div class="{_NO_MATH}">{"".join(parts)}<p><small>{small}</small></p></div>'
