"""The rows and names that every display of a Measurement shares, and its display as text."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import NamedTuple

from memkit.common.sizes import MIB, format_bytes
from memkit.common.words import printable
from memkit.records.attribution import Alive, Attribution, Finding, LargeTensors, Line, kind_name
from memkit.records.case import Built, Case, describe_input, techniques_of
from memkit.records.caveats import CaveatKind
from memkit.records.measurement import Measurement, short_message
from memkit.records.work import format_flops
from memkit.report.notes import ADVICE_HEADER, advice_notes, advice_rows, grouped_caveats
from memkit.report.terminal import ABSENT, render_fields, render_table, wrap
from memkit.report.tradeoffs import is_estimated, time_text
from memkit.report.verdicts import peak_text, steps_text, verdict_line

_MOST_ROWS, _MOST_ROWS_VERBOSE = 5, 15
_KINDS_HEADER = "kind", "bytes", "share"
_LEAST_SHARE = 0.02  # of the peak, for a row of the short report


class Table(NamedTuple):
    """`left` are the columns that hold text rather than figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int]


def size_text(size: int | None) -> str:
    return ABSENT if size is None else format_bytes(size)


def outcome_text(result: Measurement) -> str:
    return short_message(result.message)


def figure_rows(result: Measurement) -> list[tuple[str, str]]:
    if result.status != "ok":
        return [(result.status, outcome_text(result)), *_oom_rows(result)]
    rows = [("peak allocated", peak_text(result))]
    sizes = {
        "peak reserved": result.peak_reserved,
        "steady peak": result.steady_peak_allocated,
        "pinned host memory": _if_large(result.peak_pinned),
        "unified memory": result.peak_managed or None,
        "peak host RSS": result.peak_rss,
        "host tensors": _if_large(result.peak_host_tensors),
    }
    rows += [(name, format_bytes(size)) for name, size in sizes.items() if size is not None]
    if result.card_peaks:
        each = (f"{card} {format_bytes(size)}" for card, size in result.card_peaks.items())
        rows.append(("each card", ", ".join(each)))
    if result.attribution and (made_up := result.attribution.peak.made_up):
        remark = "of the peak are tensors whose size is made up; on a card they can be any size"
        rows.insert(1, ("made up", f"{format_bytes(made_up)} {remark}"))
    if result.message:  # a timeout's, with its likely cause
        rows.append(("cut short", outcome_text(result)))
    phases = asdict(result.phase_peaks).items() if result.phase_peaks else ()
    by_phase = [
        f"{kind_name(name)} {format_bytes(size)}" for name, size in phases if size is not None
    ]
    if by_phase:
        rows.append(("phase peaks", ", ".join(by_phase)))
    if result.headroom is not None:
        rows.append(("headroom", _headroom_text(result, result.headroom)))
    rows += _cost_rows(result)
    return [*rows, *_observed_rows(result)]


def _observed_rows(result: Measurement) -> list[tuple[str, str]]:
    if result.observed is None:
        return []
    rows = (
        [("built", str(result.built))]
        if result.built
        else []
        if result.case
        else [("observed", _observed_text(result))]
    )
    if kernels := result.observed.attention:
        rows.append(("attention", ", ".join(kernels)))
    return rows


def _cost_rows(result: Measurement) -> list[tuple[str, str]]:
    rows = []
    if (work := result.work) is not None:
        parts = [f"{format_flops(count)} in {dtype}" for dtype, count in work.flops.items()]
        parts.append(f"{format_bytes(work.device_bytes)} read and written")
        if transferred := _if_large(work.transfer_bytes):
            parts.append(f"{format_bytes(transferred)} to and from the host")
        kernels = "1 kernel" if work.kernel_launches == 1 else f"{work.kernel_launches:,} kernels"
        rows.append(("work of a step", ", ".join([*parts, kernels])))
    if time := time_text(result):
        rows.append(
            ("step time", time + _about_the_estimate(result) if is_estimated(result) else time)
        )
    if (seconds := result.estimated_job_seconds) is not None:
        cost = ""
        if (dollars := result.estimated_job_dollars) is not None:
            cards = result.environment.world_size
            cost = (f", ${dollars:,.2f}" if dollars >= 0.01 else ", under a cent") + (
                f" for {cards} cards" if cards > 1 else ""
            )
        remark = "an estimate without start-up, compiling, loading data and writing files"
        rows.append(
            ("job time", f"{duration_text(seconds)}{_span(result, seconds)}{cost}; {remark}")
        )
    return rows


def _about_the_estimate(result: Measurement) -> str:
    text = _span(result, result.estimated_step_seconds or 0)
    text += f", bound by {result.step_bound}" if result.step_bound else ""
    kernels = f" and the {card}'s kernels" if (card := result.kernels_measured_on) else ""
    return f"{text}, a rough estimate from that work{kernels}; nothing was timed"


def _span(result: Measurement, seconds: float) -> str:
    if not result.estimated_range:
        return ""
    ends = [seconds * end for end in result.estimated_range]
    texts = [
        duration_text(end) if end >= 1 else f"{float(f'{end * 1e3:.2g}'):g} ms" for end in ends
    ]
    return f" ({' to '.join(text.lstrip('~') for text in texts)})"


def duration_text(seconds: float) -> str:
    """Two digits, which is more than an estimate knows."""
    if seconds < 1:
        return "under a second"
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"~{float(f'{seconds / size:.2g}'):,.10g} {unit}"


def _extent_text(result: Measurement) -> str:
    text, done = steps_text(result.environment.warmup + result.environment.steps), result.coverage
    if done is None or not done.skipped_calls:
        return text
    calls = done.run_calls + done.skipped_calls
    return f"{text}, fast-forwarded: {done.run_calls:,} of {calls:,} calls of a model ran"


def _headroom_text(result: Measurement, headroom: int) -> str:
    room = format_bytes(headroom)
    allowed = "the context and workspaces" if result.workspace_allowance else "the context"
    if nccl := result.environment.nccl_allowance:
        least, most = nccl
        room += f" to {format_bytes(headroom + most - least)}"
        allowed += f", and {format_bytes(least)} to {format_bytes(most)} for NCCL"
    return f"{room} of {_card(result)}, after {allowed}"


def _if_large(size: int | None) -> int | None:
    """Every run has a few bytes on the host, such as an optimizer's step counts."""
    return size if size is not None and size >= MIB else None


def _observed_text(result: Measurement) -> str:
    seen, ranks = result.observed, result.environment.world_size
    assert seen is not None
    parts = []
    if seen.inputs:
        parts.append(f"inputs {'up to ' if len(seen.inputs) > 1 else ''}{seen.inputs[0]}")
    if seen.autocast:
        parts.append(f"autocast to {seen.autocast}")
    if seen.parallelism or ranks > 1:
        spread = f"{ranks} ranks" if ranks > 1 else "1 rank"
        parts.append(" on ".join(filter(None, [" and ".join(seen.parallelism), spread])))
    parts.append(" and ".join(seen.optimizers) or "no optimizer")
    if seen.backward_passes > 1:
        parts.append(f"{seen.backward_passes} backward passes a step")
    parts.append("an evaluation" if seen.evaluation else "no evaluation")
    if seen.generation:
        parts.append("generation")
    return "; ".join(parts)


def _oom_rows(result: Measurement) -> list[tuple[str, str]]:
    rows = []
    if (moment := result.at_oom) and moment.source:
        through = f" (in {moment.through})" if moment.through else ""
        rows.append(("asked for by", f"{moment.source}{through}: {moment.code}"))
    if moment and moment.allocated is not None:
        held = f"{format_bytes(moment.allocated)} of {size_text(moment.reserved)} reserved"
        kinds = kind_rows(moment.alive)[:3] if moment.alive else []
        rows.append(("alive then", ", ".join([held, *(f"{k} {size}" for k, size, _ in kinds)])))
    if result.needed_allocated is not None:
        rows.append(("need", str(result.why_out_of_memory)))
        smallest = f"{result.smallest_gpu}, on which it ran" if result.smallest_gpu else None
        if not result.has_caveat(CaveatKind.NO_SMALLEST_CARD):
            rows.append(("smallest card", smallest or "it ran on none that `memkit gpus` lists"))
    return [*rows, *_observed_rows(result)]


def _card(result: Measurement) -> str:
    return format_bytes(result.environment.gpu_memory or 0)


def kind_rows(source: Attribution | Alive) -> list[list[str]]:
    kinds = (source.peak if isinstance(source, Attribution) else source).kinds
    total = sum(kinds.values())
    ranked = sorted(kinds.items(), key=lambda item: -item[1])
    return [[kind_name(k), format_bytes(size), f"{size / total:.1%}"] for k, size in ranked if size]


def line_rows(lines: Iterable[Line]) -> list[list[str]]:
    return [[line.place, format_bytes(line.bytes), line.code] for line in lines]


def moment_text(attribution: Attribution) -> str:
    peak = attribution.peak
    return f"step {peak.step}, {kind_name(peak.phase)}" if peak.step else "set-up"


def finding_text(finding: Finding) -> str:
    place = f" at {finding.source}" if finding.source else ""
    return f"{format_bytes(finding.bytes)}{place}: {finding.message}"


def render_measurement(result: Measurement, title: str = "memkit", verbose: bool = False) -> str:
    environment = result.environment
    method = (
        "measured on",
        f"{environment.label}, torch {environment.torch}, {_extent_text(result)}",
    )
    parts = [
        wrap(f"{title}: {verdict_line(result)}")
        + "\n"
        + render_fields([*figure_rows(result), method])
    ]
    if result.findings:
        parts.append(
            wrap("\n".join(f"finding: {printable(finding_text(f))}" for f in result.findings))
        )
    parts += [render_table(*table) for table in attribution_tables(result, verbose)]
    in_first_line = result.objection if result.verdict and result.status == "ok" else None
    shown = [caveat for caveat in result.caveats if caveat is not in_first_line]
    if caveats := [*map(str, shown)] if verbose else grouped_caveats(shown):
        parts.append(wrap("\n".join(f"caveat: {printable(caveat)}" for caveat in caveats)))
    if result.advice is not None:
        parts += [render_table(*table) for table in advice_tables(result)]
        parts += filter(None, [wrap("\n".join(advice_notes(result.advice)))])
    return "\n\n".join(parts)


def advice_tables(result: Measurement) -> list[Table]:
    rows = advice_rows(result.advice) if result.advice else []
    return (
        [Table("advice: each change was run alone", ADVICE_HEADER, rows, (0, 4, 5))] if rows else []
    )


def attribution_tables(result: Measurement, verbose: bool = False) -> list[Table]:
    attribution = result.attribution
    if attribution is None or not (total := sum(attribution.peak.kinds.values())):
        return []
    peak, most = attribution.peak, _MOST_ROWS_VERBOSE if verbose else _MOST_ROWS
    least = 0 if verbose else _LEAST_SHARE * total

    def large(lines: Sequence[Line]) -> list[list[str]]:
        return line_rows(line for line in lines[:most] if line.bytes >= least)

    def kinds_of(alive: Alive) -> list[list[str]]:
        return [
            row for row in kind_rows(alive) if verbose or float(row[2][:-1]) >= 100 * _LEAST_SHARE
        ]

    inner = [line for line in peak.library_lines if line not in peak.lines]
    tensors = [_tensor_row(each) for each in peak.tensors[:most] if each.bytes >= least]
    when = "the need, on a card without a limit" if result.status == "oom" else "the peak"
    tables = [
        Table(f"alive at {when} ({moment_text(attribution)})", _KINDS_HEADER, kinds_of(peak), (0,)),
        Table("largest lines", ["line", "bytes", "code"], line_rows(peak.lines[:most]), (0, 2)),
        Table("beneath them, in libraries", ["line", "bytes", "code"], large(inner), (0, 2)),
        Table("largest tensors", ["made at", "bytes", "tensors"], tensors, (0, 2)),
    ]
    if training := attribution.training:
        title = f"alive at the peak of training (step {training.step}, {kind_name(training.phase)})"
        tables += [
            Table(title, _KINDS_HEADER, kinds_of(training), (0,)),
            Table(
                "its largest lines",
                ["line", "bytes", "code"],
                line_rows(training.lines[:most]),
                (0, 2),
            ),
        ]
    if verbose:
        modules = [[name, format_bytes(size)] for name, size in peak.modules.items()]
        leaks = line_rows(attribution.leaks[:most])
        tables += [
            Table("largest modules", ["module", "bytes"], modules[:most], (0,)),
            Table("memory that grows with each step", ["line", "each step", "code"], leaks, (0, 2)),
        ]
    return [table for table in tables if table.rows]


def _tensor_row(tensors: LargeTensors) -> list[str]:
    each = format_bytes(tensors.bytes // tensors.count)
    if tensors.shape is not None:
        each = f"{tensors.dtype}{list(tensors.shape)}"
    what = f"{tensors.count} x {each}, {kind_name(tensors.kind)}"
    return [tensors.through or tensors.source or "no line", format_bytes(tensors.bytes), what]


def title_of(result: Measurement) -> str:
    return f"{names_of([result])[0]} ({result.environment.label})"


def names_of(results: Sequence[Measurement]) -> tuple[str, list[str]]:
    """What all of them share, and a name for each of what is its own."""
    if not all(result.case for result in results):
        names = [
            ", ".join(_facets(r.case, r.built)) if r.case else f"workload {i}"
            for i, r in enumerate(results, 1)
        ]
        return "workloads" if len(results) > 1 else "workload", names
    facets = [_facets(result.case, result.built) for result in results if result.case]
    shared = [facet for facet in facets[0] if all(facet in each for each in facets)]
    own = [", ".join(facet for facet in each if facet not in shared) for each in facets]
    return ", ".join(shared) or "cases", [name or "plain" for name in own]


def _facets(case: Case, built: Built | None) -> list[str]:
    return [
        case.model,
        case.optimizer,
        case.dtype,
        *techniques_of(case),
        describe_input(case, built),
    ]


def usable_memory(result: Measurement) -> int | None:
    card = result.environment
    return card.gpu_memory - (card.context_allowance or 0) if card.gpu_memory else None
