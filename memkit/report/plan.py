"""A Plan as rows and as text."""

import textwrap

from memkit.catalog.gpus import find_gpu
from memkit.common.sizes import format_bytes
from memkit.common.words import printable
from memkit.records.case import describe_case
from memkit.records.measurement import Measurement
from memkit.records.plan import SEQ_STEP, Fit, Plan, describe_cards
from memkit.report.measurement import duration_text
from memkit.report.terminal import render_table, wrap
from memkit.report.verdicts import peak_text

PLAN_HEADER = ("#", "configuration", "largest", "speed", "peak VRAM", "headroom", "runs")
_ORDER = "checkpointing, dtype, optimizer, LoRA, quantized weights, offload"


def configuration(result: Measurement) -> str:
    return describe_case(result.case) if result.case else "your workload"


def plan_title(plan: Plan) -> str:
    result = plan[0].measurement if plan else plan.nearest_miss
    subject = ""
    if result and (case := result.case):
        size = f"batch {case.batch}" if plan.largest == "seq" else f"{case.seq} tokens"
        if result.built and result.built.sample and plan.largest != "seq":
            size = result.built.sample
        subject = f": {case.model}, {size}"
    if plan and plan.compares_hardware:
        return printable(f"Where it fits{subject}")
    verdict = "What fits" if plan else "Nothing fits" if result else "Nothing found yet for"
    return printable(f"{verdict} {plan.gpu}{subject}")


def plan_header(plan: Plan) -> list[str]:
    largest = "longest seq" if plan.largest == "seq" else "largest batch"
    names = {"largest": largest, "speed": f"{_unit(plan)}/s"}
    return [*(names.get(name, name) for name in PLAN_HEADER), *["job time"] * _has_hours(plan)]


def _has_hours(plan: Plan) -> bool:
    return any(fit.case is None and fit.measurement.estimated_job_seconds for fit in plan)


def _hours(fit: Fit) -> str:
    seconds = fit.measurement.estimated_job_seconds
    return duration_text(seconds) if seconds else "-"


def plan_rows(plan: Plan) -> list[list[str]]:
    return [
        [
            str(place),
            _label(plan, fit),
            f"{fit.max_seq or fit.max_batch:,}" + ("" if fit.beyond else " or more"),
            _speed(plan, fit),
            peak_text(fit.measurement),
            format_bytes(fit.headroom),
            str(fit.runs),
            *[_hours(fit)] * _has_hours(plan),
        ]
        for place, fit in enumerate(plan, start=1)
    ]


def _label(plan: Plan, fit: Fit) -> str:
    if not plan.compares_hardware:
        return configuration(fit.measurement)
    cards = describe_cards(fit.gpu, fit.measurement.environment.world_size)
    return f"{cards}: {describe_case(fit.case)}" if fit.case else cards


def _unit(plan: Plan) -> str:
    return "tokens" if any(fit.estimated_tokens_per_second for fit in plan) else "samples"


def _speed(plan: Plan, fit: Fit) -> str:
    """Two digits, which is more than an estimate knows."""
    by_tokens = _unit(plan) == "tokens"
    speed = fit.estimated_tokens_per_second if by_tokens else fit.estimated_samples_per_second
    return f"~{float(f'{speed:.2g}'):,.10g}" if speed else "-"


def _notes_on_answers(plan: Plan) -> list[str]:
    edge = "largest batch, and not at one more"
    if plan.largest == "seq":
        edge = f"longest sequence, and not at the next multiple of {SEQ_STEP}"
    notes = []
    if any(fit.beyond for fit in plan):
        unless = ", unless a note says otherwise" if plan.notes else ""
        notes.append(f"Each ran at its {edge}, on its card's null device{unless}.")
    notes.append("Headroom is the card's memory less its context and peak reserved memory.")
    if any(fit.estimated_samples_per_second for fit in plan):
        notes.append("A speed (~) is an estimate from the step's work and measured kernels.")
    if _has_hours(plan):
        notes.append(
            "A job's time (~) is an estimate from its work, without start-up or loading data."
        )
    if any(fit.case and fit.case.world_size > 1 for fit in plan):
        notes.append("A batch is one card's (under tp, all share it). A speed is theirs together.")
    if len(plan) > 1 and plan.is_by_speed:
        notes.append("The fastest of these first.")
    elif len(plan) > 1 and plan.compares_hardware:
        notes.append("The fewest cards first, and then the smallest.")
    elif len(plan) > 1:
        notes.append(f"Least invasive first; changes rank in this order: {_ORDER}.")
    return notes


def plan_notes(plan: Plan) -> list[str]:
    notes = _notes_on_answers(plan) if plan else []
    if plan.script:
        notes.insert(0, f"Wrote {plan.script} for answer 1. Its figures are those of that file.")
    results = [*(fit.measurement for fit in plan), *filter(None, [plan.nearest_miss])]
    if any(result.is_lower_bound for result in results):
        notes.append("A lower bound (>=) counts as fitting only with room for its allowance.")
    if nccl := max((max(r.environment.nccl_allowance or [0]) for r in results), default=0):
        notes.append(f"With several ranks, {format_bytes(nccl)} is set aside for NCCL too.")
    if miss := plan.nearest_miss:
        card = find_gpu(plan.gpu)
        notes += [
            f"Nearest miss: {configuration(miss)} allocates {peak_text(miss)} and reserves "
            f"{format_bytes(miss.peak_reserved or 0)} (null backend, no limit); {plan.gpu} has "
            f"{format_bytes(card.memory - card.context)} after its context.",
            f"The smallest card that runs it is {plan.smallest_gpu}."
            if plan.smallest_gpu
            else "No card that memkit lists runs it; try more of them, with --world-size.",
        ]
    caveats = dict.fromkeys(f"caveat: {caveat}" for result in results for caveat in result.caveats)
    return [*notes, *plan.notes, *caveats]


def render_plan(plan: Plan) -> str:
    title = plan_title(plan)
    parts = [
        render_table(title, plan_header(plan), plan_rows(plan), left=(0, 1)) if plan else title
    ]
    parts.append(wrap("\n".join(map(printable, plan_notes(plan)))))
    parts += [
        f"{place}. {_label(plan, fit)}, for a `model` on the CPU:\n\n"
        + textwrap.indent(fit.code, "    ")
        for place, fit in enumerate(plan, start=1)
        if fit.code and not plan.script
    ]
    return "\n\n".join(parts)
