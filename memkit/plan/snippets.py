"""The lines of code that apply a configuration to a `model` on the CPU."""

from collections.abc import Mapping

from memkit.catalog.optimizers import LEARNING_RATE, find_recipe
from memkit.plan.facts import ModelFacts
from memkit.records.case import COUNTER_WEIGHTS, DTYPES, QUANTIZED_WEIGHTS, Case


def code_for(case: Case, facts: ModelFacts) -> str:
    precision, recipe = DTYPES[case.dtype], find_recipe(case.optimizer)
    module, _, name = recipe.target.partition(":")
    steps = _model_lines(case, facts)
    settings = optimizer_settings({"lr": LEARNING_RATE, **recipe.settings})
    lines = [
        f"import {', '.join(dict.fromkeys(['torch', module.replace('torch.optim', 'torch')]))}"
    ]
    if any("techniques." in line for line in steps):
        lines.append("from memkit import techniques")
    lines += [*steps, "trained = [p for p in model.parameters() if p.requires_grad]"]
    lines.append(f"optimizer = {module}.{name}(trained{settings})")
    if facts.task:
        lines.append("# Keep only the loss, as in model(**batch).loss: the logits take room.")
    if precision.autocast:
        scaler = ", with a GradScaler" if precision.autocast == "float16" else ""
        lines.append(
            f'# Run forward under torch.autocast("cuda", torch.{precision.autocast}){scaler}.'
        )
    if case.world_size > 1:
        lines.append(
            f"# Apply {case.parallelism} over {case.world_size} ranks before the optimizer."
        )
    return "\n".join(lines)


def optimizer_settings(settings: Mapping[str, object]) -> str:
    return "".join(f", {name}={value!r}" for name, value in settings.items())


def _model_lines(case: Case, facts: ModelFacts) -> list[str]:
    from_hub = facts.task is not None
    head = ", ignore=head" if from_hub else ""
    dtype = f"torch.{DTYPES[case.dtype].weights}"
    lines = [f"model.to({dtype})"]
    if from_hub:
        lines = [
            "for p in model.parameters():  # rotary frequencies are buffers, and stay in float32",
            f"    p.data = p.data.to({dtype})",
        ]
        lines.append("model.config.use_cache = False")
        if case.lora_rank or case.weights != "dense":
            lines.append("head = list(filter(None, [model.get_output_embeddings()]))")
        if facts.has_conv1d and (case.lora_rank or case.weights != "dense" or case.offload):
            lines.append("techniques.use_plain_linears(model)")
    if case.weights in QUANTIZED_WEIGHTS:
        lines.append(f'techniques.apply_quantization(model, "{case.weights}", device="cuda"{head})')
    if kind := COUNTER_WEIGHTS.get(case.weights):
        lines.append(f"techniques.apply_counter_layers(model, techniques.{kind}{head})")
    offload = f'techniques.apply_offload(model, "cuda", {case.offload:g})'
    lines.append(offload if case.offload else 'model.to("cuda")')
    if case.lora_rank and facts.adapts_attention_alone:
        lines.append(
            "linear = [pair for pair in model.named_modules() if hasattr(pair[1], 'in_features')]"
        )
        lines.append('others = [layer for name, layer in linear if ".to_" not in name]')
        head = ", ignore=others"
    if case.lora_rank:
        lines.append(f"techniques.apply_lora(model, rank={case.lora_rank}{head})")
    if case.checkpointing:
        own = f'model.{facts.checkpointing_method}({{"use_reentrant": False}})'
        lines.append(own if from_hub else "techniques.apply_checkpointing(model)")
    return [*lines, "model.train()"]
