"""Turns finished searches into what a Plan holds."""

import math
from collections.abc import Iterator
from dataclasses import replace

from memkit.plan.facts import ModelFacts
from memkit.plan.searcher import Search
from memkit.records.case import Case
from memkit.records.command import Command
from memkit.records.measurement import Ending, Measurement, headline
from memkit.records.plan import Fit


def case_at(case: Case, search: Search, point: int) -> Case:
    batch, seq = search.scale.size(point)
    return replace(case, batch=batch, seq=seq)


def answer_of(search: Search, facts: ModelFacts | None, code: str) -> Fit:
    batches, best = search.batches, search.batches.best
    result, (batch, seq) = batches.results[best], search.scale.size(best)
    case = search.case and case_at(search.case, search, best)
    samples: int | None = batch
    tokens = None
    if case and facts:
        samples, tokens = work_of_a_case(case, facts.takes_tokens)
    elif isinstance(search.at(best), Command):
        samples, tokens = work_of_a_command(result)
    seconds = result.estimated_step_seconds
    return Fit(
        case,
        batch,
        result.headroom or 0,
        search.runs,
        replace(result, case=case) if case else result,
        batches.results.get(batches.ceiling) if batches.ceiling <= batches.most else None,
        code,
        max_seq=seq if search.scale.largest == "seq" else None,
        estimated_samples_per_second=samples / seconds if samples and seconds else None,
        estimated_tokens_per_second=tokens / seconds if tokens and seconds else None,
    )


def notes_on(search: Search) -> Iterator[str]:
    """Whatever ended it, other than a lack of memory."""
    scale, batches = search.scale, search.batches
    if stall := batches.stall:
        yield (
            f"{search} took no more memory at {scale.label(stall[1])} than at "
            f"{scale.label(stall[0])}, so the search ended. Check that it uses "
            f"{{{scale.largest}}}, and has enough data for it."
        )
    elif scale.context and scale.largest == "seq" and batches.best == scale.last:
        yield f"No sequence beyond the model's context of {scale.context:,} tokens was tried."
    if batches.best and batches.best + 1 < batches.ceiling <= batches.most:
        yield (
            f"{search} fits at {scale.label(batches.best)}, and not at "
            f"{scale.value(batches.ceiling)}; the search had no runs left for those between."
        )
    done = batches.results[batches.best].coverage if batches.best else None
    if done and done.ended_by is not Ending.ITSELF:
        yield f"{search} was confirmed on its first {done.steps:,} steps only ({done.ended_by})."
    for point, failed in sorted(batches.results.items()):
        where = f"{search} at {scale.label(point)}"
        if failed.status == "ok" and failed.objection and not failed.has_fitted:
            yield f"{where} does not count as fitting: {failed.objection}"
            return
        if failed.status not in ("ok", "oom"):
            yield f"{where}: {failed.status}: {headline(failed.message)}"
            return


def work_of_a_case(case: Case, takes_tokens: bool) -> tuple[int, int | None]:
    """Samples and tokens. Under tensor parallelism all ranks share one batch."""
    samples = (case.batch or 1) * (1 if case.parallelism == "tp" else case.world_size)
    return samples, samples * case.seq if takes_tokens and case.seq else None


def work_of_a_command(result: Measurement) -> tuple[int | None, int | None]:
    """From what its model was seen to get, since {batch} may be that of a rank or of them all."""
    seen = result.observed
    if seen is None or not seen.largest_input or seen.shapes_varied:
        return None, None
    if len(seen.parallelism) > 1 or len(seen.optimizers) > 1:  # which passes share a batch?
        return None, None
    dtype, shape = seen.largest_input[0].dtype, seen.largest_input[0].sizes
    ranks = 1 if "tensor parallelism" in seen.parallelism else result.environment.world_size
    batches = ranks * max(seen.backward_passes, 1)
    are_tokens = dtype in ("int32", "int64") and len(shape) == 2
    return batches * math.prod(shape[:1]), batches * math.prod(shape) if are_tokens else None
