"""The tables at the end of a benchmark run: one for each set of like cases, then the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from memkit.backends.capabilities import capabilities_of
from memkit.common.sizes import format_bytes
from memkit.records.case import Built, Case, describe_case, describe_input, techniques_of
from memkit.records.measurement import Environment, Measurement
from memkit.report import tradeoffs
from memkit.report.measurement import outcome_text, size_text
from memkit.report.terminal import ABSENT, listed, render_table, wrap
from memkit.report.verdicts import peak_text

_MOST_LISTED = 6


def render_summary(results: Mapping[str, Measurement]) -> str:
    """`results` are by test name."""
    by_backend: defaultdict[str, dict[str, Measurement]] = defaultdict(dict)
    for name, result in results.items():
        by_backend[result.environment.label][name] = result
    return "\n\n".join(map(_render_backend, by_backend.values()))


def render_matrix(results: Sequence[Measurement]) -> str:
    """Cases of one model on one backend: a table for each input, with all dtypes together."""
    cases = [result.case for result in results if result.case]
    jobs = [_job(result) for result in results]
    has_several = len(set(jobs)) > 1
    named, tables = {}, defaultdict[str, dict[str, Measurement]](dict)
    for case, job, result in zip(cases, jobs, results, strict=True):
        name = describe_case(case) + (f", {_input(result)}" if has_several else "")
        named[name] = tables[job][name] = result
    parts = [
        _case_table(
            job, alike, {name: describe_case(r.case) for name, r in alike.items() if r.case}
        )
        for job, alike in tables.items()
    ]
    return "\n\n".join([*parts, wrap("\n".join(_notes(named, results[0].environment)))])


def _input(result: Measurement) -> str:
    assert result.case is not None
    return describe_input(result.case, result.built)


def _job(result: Measurement) -> str:
    case = result.case
    assert case is not None
    ranks = f" on each of {case.world_size} ranks" if case.world_size > 1 else ""
    return f"{case.model}, {_input(result)}{ranks}"


def _render_backend(results: Mapping[str, Measurement]) -> str:
    environment = next(iter(results.values())).environment
    by_subject: defaultdict[str, dict[str, Measurement]] = defaultdict(dict)
    others = {}
    for name, result in results.items():
        if result.case:
            by_subject[_subject(result.case, result.built)][name] = result
        else:
            others[name] = result
    parts = [_case_table(title, alike, _row_names(alike)) for title, alike in by_subject.items()]
    if others:
        parts.append(_workload_table(others, environment))
    return "\n\n".join([*parts, wrap("\n".join(_notes(results, environment)))])


def _subject(case: Case, built: Built | None) -> str:
    """LoRA trains other parameters, so its cases stand apart, with all dtypes together."""
    training = f"LoRA of rank {case.lora_rank}" if case.lora_rank else case.dtype
    return f"{case.model}, {training}, {describe_input(case, built)}"


def _by_peak(results: Mapping[str, Measurement]) -> list[str]:
    def peak(name: str) -> float:
        size = results[name].peak_allocated
        return math.inf if size is None else size

    return sorted(results, key=peak)


def _case_table(subject: str, results: dict[str, Measurement], names: Mapping[str, str]) -> str:
    environment = next(iter(results.values())).environment
    baseline, unbeaten = tradeoffs.baseline_of(results), tradeoffs.unbeaten(results)
    base, rows = results[baseline] if baseline else None, []
    for test in _by_peak(results):
        result, steady = results[test], results[test].steady_peak_allocated
        is_offloaded = result.case is not None and result.case.offload
        sizes = [steady if steady != result.peak_allocated else None]
        sizes += [result.peak_pinned if is_offloaded else None, result.peak_managed or None]
        name = f"{names[test]} {tradeoffs.UNBEATEN_MARK}" if test in unbeaten else names[test]
        rows.append([name, *_figures(result, base), *map(size_text, sizes)])
    header = ["case", *_figure_names(results), "steady", "pinned", "unified"]
    table = render_table(f"{subject} ({environment.label})", header, rows)
    built = next((result.built for result in results.values() if result.built), None)
    below = [f"built: {built}" if built else None, f"base: {names[baseline]}" if baseline else None]
    return "\n".join([table, *(wrap(line) for line in below if line)])


def _row_names(results: Mapping[str, Measurement]) -> dict[str, str]:
    """What the table's title does not say. Tests that measured the same case go by their own."""
    cases = {test: result.case for test, result in results.items() if result.case}
    names = {}
    for test, case in cases.items():
        head = f"{case.optimizer}, {case.dtype}" if case.lora_rank else case.optimizer
        techniques = [name for name in techniques_of(case) if not name.startswith("lora")]
        names[test] = " +".join([head, *techniques])
    counts = Counter(names.values())
    return {test: name if counts[name] == 1 else f"{name} ({test})" for test, name in names.items()}


def _workload_table(results: dict[str, Measurement], environment: Environment) -> str:
    metrics = list(dict.fromkeys(name for result in results.values() for name in result.metrics))
    header = ["test", *_figure_names(results), *(name.replace("_", " ") for name in metrics)]
    rows = []
    for test in _by_peak(results):
        own = [_metric(name, results[test].metrics.get(name)) for name in metrics]
        rows.append([test, *_figures(results[test]), *own])
    return render_table(f"other workloads ({environment.label})", header, rows)


def _figure_names(results: Mapping[str, Measurement]) -> list[str]:
    can = capabilities_of(next(iter(results.values())).environment.backend)
    peak = "peak VRAM" if can.measures_vram else "peak RAM"
    host = "peak RSS" if can.runs_kernels else "host"
    step = "est. step" if any(map(tradeoffs.is_estimated, results.values())) else "step"
    return [peak, "vs base", "reserved", host, "bus", step, "vs base"]


def _figures(result: Measurement, base: Measurement | None = None) -> list[str]:
    peak, memory_ratio = peak_text(result), None
    if result.needed_allocated:
        peak += f" (needs {format_bytes(result.needed_allocated)})"
    if base and base.peak_allocated and result.peak_allocated is not None:
        memory_ratio = f"{result.peak_allocated / base.peak_allocated:.2f}x"
    figures = [
        peak,
        memory_ratio,
        size_text(result.peak_reserved),
        size_text(tradeoffs.host_bytes(result)),
        size_text(result.work.transfer_bytes if result.work else None),
        tradeoffs.time_text(result),
        tradeoffs.time_ratio_text(result, base) if base else None,
    ]
    return [figure or ABSENT for figure in figures]


def _metric(name: str, value: float | None) -> str:
    if value is None:
        return ABSENT
    return format_bytes(int(value)) if name.endswith("bytes") else f"{value:.4g}"


def _notes(results: Mapping[str, Measurement], environment: Environment) -> list[str]:
    notes = [f"torch {environment.torch}, {environment.label} ({environment.backend_reason})."]
    if capabilities_of(environment.backend).runs_kernels:
        notes.append("step: the median of the measured steps.")
    else:
        notes += [
            f"The card has {size_text(environment.gpu_memory)}, of which "
            f"{size_text(environment.context_allowance)} is allowed for the CUDA context.",
            "host: the CPU tensors that a real run would hold.",
        ]
    if any(result.work for result in results.values()):
        notes.append("bus: bytes between host and card in one step, counted.")
    if any(map(tradeoffs.is_estimated, results.values())):
        notes.append(
            "~: an estimate from the counted work and measured kernels, since no kernel ran. "
            "Trust the ratios more than the times."
        )
    cases = [result for result in results.values() if result.case]
    if len(tradeoffs.costs_of(results)) > 1 and cases:
        notes.append(
            f"{tradeoffs.UNBEATEN_MARK}: no row of its table beats it on both memory and time."
        )
    if cases:
        if not all(result.built and result.built.sample for result in cases):
            notes.append("tokens: batch x sequence.")
        notes.append("+ckpt: checkpointing. +offload: its fraction.")
    if any(r.steady_peak_allocated not in (None, r.peak_allocated) for r in cases):
        notes.append("steady: the peak after warm-up, where that is lower.")
    if any(result.case and result.case.offload for result in cases):
        notes.append("pinned: page-locked host RAM.")
    if any(result.peak_managed for result in cases):
        notes.append(
            "unified: paged state, on top of the peak; it moves to the host when VRAM is short."
        )
    notes += _attention_notes(results)
    outcomes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, result in results.items():
        if result.status != "ok":
            outcomes[result.status, _outcome(result)].append(name)
    notes += [f"{status}: {'; '.join(names)}: {text}" for (status, text), names in outcomes.items()]
    notes += [
        f"leak: {name}: {format_bytes(line.bytes)} more with each step, from {line.place}"
        for name, result in results.items()
        for line in (result.attribution.leaks[:3] if result.attribution else ())
    ]
    return notes + _caveat_notes(results)


def _attention_notes(results: Mapping[str, Measurement]) -> list[str]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for name, result in results.items():
        if result.observed and result.observed.attention:
            names[" and ".join(result.observed.attention)].append(name)
    if len(names) == 1:
        return [f"attention: {kernels}." for kernels in names]
    *rarer, usual = sorted(names, key=lambda kernels: len(names[kernels])) or [""]
    exceptions = (f"{kernels} in {listed(names[kernels], _MOST_LISTED)}" for kernels in rarer)
    return [f"attention: {usual}, but {'; '.join(exceptions)}."] if names else []


def _outcome(result: Measurement) -> str:
    if result.smallest_gpu:
        return f"the smallest card that it fits on is {result.smallest_gpu}"
    return outcome_text(result)


def _caveat_notes(results: Mapping[str, Measurement]) -> list[str]:
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    sources: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for name, result in results.items():
        for caveat in result.caveats:
            names[caveat.message][name] = None
            if caveat.place:
                sources[caveat.message][caveat.place] = None
    notes = []
    for message, affected in names.items():
        everywhere = len(affected) == len(results) > 1
        where = "every row" if everywhere else listed(list(affected), _MOST_LISTED)
        notes += [f"caveat: {message}", f"  in {where}"]
        if sources[message]:
            notes.append(f"  at {listed(list(sources[message]), _MOST_LISTED)}")
    return notes
