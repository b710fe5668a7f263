"""The default formula: nanotron's for every stage, with the corrections of docs/predictor.md."""

from collections.abc import Sequence
from fractions import Fraction

from memkit.formula.decoder import Layer
from memkit.formula.training import Training
from memkit.records.prediction import Components


def corrected_stages(t: Training) -> tuple[Components, ...]:
    layers = [t.model.layer(index) for index in range(t.model.num_layers)]
    stages = t.layers_by_stage([layer.cost for layer in layers])
    return tuple(_stage(t, index, [layers[i] for i in own]) for index, own in enumerate(stages))


def _stage(t: Training, index: int, layers: Sequence[Layer]) -> Components:
    model, zero, is_last = t.model, t.zero_stage, index == t.pp - 1
    table = Fraction(model.vocab_size * model.hidden_size, t.tp)
    parts = [Fraction(layer.matrices, t.tp) + layer.replicated for layer in layers]
    if index == 0:
        parts.append(table + model.learned_positions * model.hidden_size)
    # Tied embeddings are one table only while one GPU has both ends of the model.
    if is_last and (t.pp > 1 or not model.tie_word_embeddings):
        parts.append(table)
    final_norm = model.hidden_size if is_last else 0
    weights = 2 * (sum(parts) + Fraction(final_norm))
    sharded = weights / t.dp
    # The part in use and the one that is being fetched are both whole.
    fetched = 2 * sum(sorted(parts)[-2:])
    # After its update, nanotron's `all_gather_coalesced` flattens this rank's share of the weights
    # and every rank's, and NCCL's `all_gather` into a list adds one flat buffer of them all.
    gathered = sharded + 2 * weights
    return Components(
        model_bf16=round(sharded if zero == 3 else weights),
        fp32_parameters=round(2 * (sharded if zero else weights)),
        fp32_gradients=round(2 * (sharded if zero >= 2 else weights)),
        optimizer_states=round(4 * (sharded if zero else weights)),
        ddp_gradient_buffers=round(weights) if zero == 0 and t.dp > 1 else 0,
        zero3_buffers=round(fetched) if zero == 3 and t.dp > 1 else 0,
        overhead=t.overhead,
        activations=round(_activations(t, index, layers)),
        all_gather_buffers=round(gathered) if zero in (1, 2) and t.dp > 1 else 0,
    )


def _activations(t: Training, index: int, layers: Sequence[Layer]) -> Fraction:
    tokens = t.seq_len * t.mbs
    kept = [Fraction(2 * tokens * layer.kept_per_token, t.tp) for layer in layers]
    logits = Fraction(8 * tokens * t.model.vocab_size if index == t.pp - 1 else 0, t.tp)
    in_flight = min(t.pp - index, t.batch_accum)  # micro-batches, under the 1F1B schedule
    if t.full_checkpointing:
        inputs = len(layers) * 2 * tokens * t.model.hidden_size
        return in_flight * inputs + max(kept, default=0) + logits
    return in_flight * sum(kept) + logits
