"""What the planner learns of a model before it searches, by building it in a worker."""

import functools
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memkit.backends.selection import Backend
from memkit.catalog.models import find_preset, is_a_function, is_a_preset, is_from_hub
from memkit.common.errors import WorkloadError
from memkit.integrations import transformers
from memkit.integrations.transformers import checkpointing_method, weight_initializer
from memkit.records.case import Built, Case
from memkit.records.measurement import headline
from memkit.run.pickling import pickle_workload
from memkit.run.runs import Run, Schedule
from memkit.worker.protocol import Loop


@dataclass(frozen=True)
class ModelFacts:
    """The first four count parameters. `task` is for models of transformers."""

    total: int
    in_layers: int = 0  # those that can be quantized or offloaded
    in_experts: int = 0
    in_experts_lora: int = 0  # at rank 1
    stacks: tuple[str, ...] = ()  # of experts, as "experts.down_proj"
    context: int | None = None  # the longest sequence that it was made for
    task: str | None = None  # as in AutoModelFor...
    has_conv1d: bool = False
    checkpointing_method: str = "gradient_checkpointing_enable"
    built: Built | None = None
    seq: int | None = None  # the Case's, or else the model's default
    takes_tokens: bool = True
    adapts_attention_alone: bool = False


def learn_facts(case: Case, backend: Backend, timeout: float | None) -> ModelFacts:
    preloads = transformers.LIBRARY.preloads if is_from_hub(case.model) else ()
    with tempfile.TemporaryDirectory(prefix="memkit-") as folder:
        file = Path(folder, "facts")
        workload = pickle_workload(functools.partial(_writing_facts, case, file))
        loop = Loop(workload, warmup=0, steps=1, preloads=preloads, builds=case.model)
        schedule = Schedule(timeout=timeout, attribute=False, explain_oom=False)
        result = Run(loop, schedule).start(backend).result(quiet=True)
        if result.status != "ok":
            is_users_fault = is_a_function(case.model) and result.status != "unsupported"
            kind = WorkloadError if is_users_fault else ValueError
            raise kind(headline(result.message) or result.status)
        return pickle.loads(file.read_bytes())


def _writing_facts(case: Case, file: Path, device: object) -> Callable[[], None]:
    import torch  # in a worker

    from memkit.techniques.experts import expert_modules, stacks_of
    from memkit.techniques.lora import stack_rank
    from memkit.workloads.cases import family_of

    family = family_of(case.model)(case, torch.float32)
    model, built = family.model, family.describe()
    layers = [
        m for m in model.modules() if type(m).__name__.endswith(("Linear", "Conv1D", "Conv2d"))
    ]
    paths = {module: path for path, module in model.named_modules()}
    stacks = [
        (f"{paths[experts].rpartition('.')[2]}.{name}", stack)
        for experts in expert_modules(model)
        for name, stack in stacks_of(experts).items()
    ]
    facts = ModelFacts(
        total=sum(parameter.numel() for parameter in model.parameters()),
        in_layers=sum(p.numel() for p in {p for layer in layers for p in layer.parameters()}),
        in_experts=sum(stack.numel() for _, stack in stacks),
        in_experts_lora=sum(stack_rank(n, 1) * len(s) * sum(s.shape[1:]) for n, s in stacks),
        stacks=tuple(dict.fromkeys(name for name, _ in stacks)),
        built=built,
        seq=family.case.seq,
        takes_tokens=not (built.sample or "").endswith("pixels"),
        adapts_attention_alone=family.without_lora() != family.head,
        **_by_family(case, model),
    )
    file.write_bytes(pickle.dumps(facts))
    return lambda: None


def _by_family(case: Case, model: Any) -> dict[str, Any]:
    from memkit.models import hub

    if is_a_preset(case.model):
        preset = find_preset(case.model)
        return {"context": preset.seq if preset.vocabulary else None}
    if not (is_from_hub(case.model) and weight_initializer(model)):
        return {}
    return {
        "context": hub.context_of(model.config),
        "task": hub.task_of(model.config),
        "has_conv1d": any(type(module).__name__ == "Conv1D" for module in model.modules()),
        "checkpointing_method": checkpointing_method(model),
    }
