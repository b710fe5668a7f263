"""What memkit knows of a Case before it runs, which lets a null run save time."""

from dataclasses import replace

from memkit.catalog.models import is_a_preset, is_from_hub
from memkit.catalog.optimizers import OPTIMIZERS
from memkit.integrations import libraries
from memkit.records.case import DTYPES, QUANTIZED_WEIGHTS, Case
from memkit.worker.protocol import Loop

_AFTER_DDP_HAS_REBUILT_ITS_BUCKETS = 3


def with_known_traits(loop: Loop, case: Case, assume_steps_alike: bool) -> Loop:
    """Nothing is known of a user's optimizer or model. One from the hub may skip layers."""
    recipe, is_preset = OPTIMIZERS.get(case.optimizer), is_a_preset(case.model)
    if recipe is None:
        return loop
    if recipe.steps_alike_from is not None and (is_preset or is_from_hub(case.model)):
        least = _AFTER_DDP_HAS_REBUILT_ITS_BUCKETS if case.world_size > 1 else 1
        loop = replace(loop, steps_alike_from=max(recipe.steps_alike_from, least))
    used = recipe.package, QUANTIZED_WEIGHTS.get(case.weights), recipe.uses_triton and "triton"
    if not is_preset:
        if is_from_hub(case.model):
            loop = replace(loop, preloads=_preloads_of("transformers", *used))
        return replace(loop, unless_by_chance=not assume_steps_alike)
    has_grad_scaler = DTYPES[case.dtype].autocast == "float16"  # it reads whether to step
    expects_reads = recipe.steps_alike_from is None or has_grad_scaler or case.world_size > 1
    return replace(loop, expects_reads=expects_reads, preloads=_preloads_of(*used))


def _preloads_of(*packages: object) -> tuple[str, ...]:
    used = (library for library in libraries() if library.name in packages)
    return tuple(dict.fromkeys(each for library in used for each in library.preloads))
