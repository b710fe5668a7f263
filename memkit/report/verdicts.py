"""A report's first line: the verdict, and its reason."""

from memkit.common.sizes import format_bytes
from memkit.records.caveats import CaveatKind
from memkit.records.measurement import INFERENCE_PHASES, Ending, Measurement, Verdict

_ENDINGS = {Ending.TIMEOUT: " before the timeout", Ending.SIGNAL: " before it was interrupted"}
_PHASES = {
    "optimizer": "the optimizer",
    "evaluation": "an evaluation",
    "second_order": "a backward that builds a graph",
    "saving": "a save",
}
_UNUSUAL = 1.02  # times a typical step's peak


def peak_text(result: Measurement) -> str:
    """The peak as every table shows it. A lower bound has its allowance beside it."""
    if result.peak_allocated is None:
        return result.status.upper()
    if not result.is_lower_bound:
        return format_bytes(result.peak_allocated)
    allowance = format_bytes(result.workspace_allowance or 0)
    return f">={format_bytes(result.peak_allocated)} (allow +{allowance})"


def verdict_line(result: Measurement) -> str:
    card = f"{result.environment.gpu} ({format_bytes(result.environment.gpu_memory or 0)})"
    if result.status == "oom":
        return _out_of_memory(result, f" on {card}" if result.environment.gpu else "")
    if result.status != "ok":
        return f"no figure: the run ended as {result.status}"
    peak, where = peak_text(result), _where_it_peaks(result)
    how = (
        f" only by paging {format_bytes(result.paged_out)} to the host" if result.paged_out else ""
    )
    sizes = "".join(f"; {c.message}" for c in result.caveats if c.kind is CaveatKind.OTHER_SIZE)
    why = _reason(result)
    if result.objection and result.objection.kind is CaveatKind.SMALLER_CARD:
        return f"it fits on {card}{how}, but {why}; the peak is {peak}{where}"
    return {
        None: f"the peak is {peak}{where}",
        Verdict.FITS: f"it fits on {card}{how}, with a peak of {peak}{where}{sizes}",
        Verdict.FITS_SO_FAR: (
            f"it fits so far on {card}{how}, with a peak of {peak} in {_how_far(result)}"
            f"{where and ',' + where}{sizes}"
        ),
        Verdict.UNCERTAIN: f"it may not fit on {card}: {why}; the peak is {peak}{where}",
        Verdict.DOES_NOT_FIT: f"it does not fit on {card}: {why}",
    }[result.verdict]


def steps_text(steps: int) -> str:
    return "1 step" if steps == 1 else f"{steps:,} steps"


def _reason(result: Measurement) -> str:
    if (step := result.step_without_room) and result.attribution and result.coverage:
        leaks = result.attribution.leaks
        return (
            f"{leaks[0].place} keeps {format_bytes(sum(line.bytes for line in leaks))} more after "
            f"each step, which fills the card at step {step:,} of {result.coverage.total_steps:,}"
        )
    return str(
        result.objection or f"there is no room for {format_bytes(result.allowances)} of allowances"
    )


def _out_of_memory(result: Measurement, on_card: str) -> str:
    text, death, peak = f"out of memory{on_card}", result.at_oom, result.peak_step
    if death and death.step is not None and death.phase:
        text += _moment(result, death.step, death.phase, death.inputs)
    if not result.needed_allocated:
        return text
    least = "at least " if result.has_caveat(CaveatKind.NO_NEED) else ""
    is_same_step = death is not None and peak is not None and death.step == peak.number
    where = _typical_step(result) if is_same_step else _where_it_peaks(result)
    return f"{text}: it needs {least}{format_bytes(result.needed_allocated)}{where}"


def _how_far(result: Measurement) -> str:
    done = result.coverage
    if done is None:
        return steps_text(result.environment.warmup + result.environment.steps)
    if done.total_steps and done.total_steps > done.steps:
        return f"{done.steps:,} of {steps_text(done.total_steps)}{_ENDINGS.get(done.ended_by, '')}"
    return steps_text(done.steps) + _ENDINGS.get(done.ended_by, "")


def _where_it_peaks(result: Measurement) -> str:
    if (peak := result.peak_step) is None:
        return ""
    return _moment(result, peak.number, peak.phase, peak.inputs) + _typical_step(result)


def _moment(result: Measurement, step: int, phase: str, inputs: str | None) -> str:
    done, details = result.coverage, []
    if not step:
        text = " in set-up"
    elif done and step > done.steps and done.ended_by is Ending.ITSELF and result.status == "ok":
        text = " after the last step" if done.steps else ""
        details += [_PHASES.get(phase, phase)] * (phase in (*INFERENCE_PHASES, "saving"))
    else:
        text = f" at step {step:,}"
        details.append(f"in {_PHASES.get(phase, phase)}")
    if result.environment.world_size > 1 and result.peak_step:
        details.append(f"rank {result.peak_step.rank}")
    if inputs and step:
        details.append("".join(inputs.partition("]")[:2]))  # its first tensor
    return f"{text} ({', '.join(details)})" if details else text


def _typical_step(result: Measurement) -> str:
    typical = result.peak_step.typical_peak if result.peak_step else None
    if not typical:
        return ""
    if (result.peak_allocated or result.needed_allocated or 0) < _UNUSUAL * typical:
        return ", as in a typical step"
    return f"; a typical step takes {format_bytes(typical)}"
