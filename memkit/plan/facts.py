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
from memkit.integrations.transformers import checkpointing_method
from memkit.records.case import Case
from memkit.records.measurement import headline
from memkit.run.pickling import pickle_workload
from memkit.run.runs import Run, Schedule
from memkit.worker.protocol import Loop


@dataclass(frozen=True)
class ModelFacts:
    """The first four count parameters. The last three are for models of transformers."""

    total: int
    in_layers: int = 0  # those that can be quantized or offloaded
    in_experts: int = 0
    in_experts_lora: int = 0  # at rank 1
    stacks: tuple[str, ...] = ()  # of experts, as "experts.down_proj"
    context: int | None = None  # the longest sequence that it was made for
    task: str | None = None  # as in AutoModelFor...
    has_conv1d: bool = False
    checkpointing_method: str = "gradient_checkpointing_enable"

    @property
    def takes_tokens(self) -> bool:
        return self.task != "ImageClassification"


def learn_facts(case: Case, backend: Backend, timeout: float | None) -> ModelFacts:
    preloads = transformers.LIBRARY.preloads if is_from_hub(case.model) else ()
    with tempfile.TemporaryDirectory(prefix="memkit-") as folder:
        file = Path(folder, "facts")
        workload = pickle_workload(functools.partial(_writing_facts, case, file))
        loop = Loop(workload, warmup=0, steps=1, preloads=preloads)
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
    from memkit.workloads.cases import find_family

    model = find_family(case, torch.float32).model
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
        **_by_family(case, model),
    )
    file.write_bytes(pickle.dumps(facts))
    return lambda: None


def _by_family(case: Case, model: Any) -> dict[str, Any]:
    from memkit.models import hub

    if is_a_preset(case.model):
        preset = find_preset(case.model)
        return {"context": preset.seq if preset.vocabulary else None}
    if not is_from_hub(case.model):
        return {}
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return {
        "context": context if context and context > 0 else None,
        "task": hub.task_of(model.config),
        "has_conv1d": any(type(module).__name__ == "Conv1D" for module in model.modules()),
        "checkpointing_method": checkpointing_method(model),
    }
