"""nanotron's formula as it was published, flaws included: the first pipeline stage."""

from fractions import Fraction

from memkit.formula.training import Training
from memkit.records.prediction import Components


def published_stages(t: Training) -> tuple[Components, ...]:
    model = t.model
    if model.experts or not model.gated_mlp:
        raise ValueError(
            "nanotron's formula describes only dense decoders with a gated MLP; use the default one"
        )
    h, f, zero = model.hidden_size, model.intermediate_size, t.zero_stage
    heads = model.num_attention_heads
    kv_share = Fraction(model.num_key_value_heads, heads)
    cost = h * (4 * heads * (h // heads) + 3 * f)
    layers = len(t.layers_by_stage([cost] * model.num_layers)[0])
    embeddings = model.vocab_size * h * (1 if model.tie_word_embeddings or t.pp > 1 else 2)
    weights = 2 * (embeddings + layers * (h * h * (2 + 2 * kv_share) + 3 * h * f)) / t.tp
    sharded = weights / t.dp

    tokens = Fraction(t.seq_len * t.mbs, t.tp)
    activations = layers * 2 * tokens * (4 * f + h * (8 + 2 * kv_share))
    if t.pp > 1:
        activations *= min(t.pp, t.batch_accum)
    else:
        activations += 8 * tokens * model.vocab_size
        if zero == 3 and t.full_checkpointing:
            activations /= t.dp
    stage = Components(
        model_bf16=round(sharded if zero == 3 else weights),
        fp32_parameters=round(2 * (sharded if zero else weights)),
        fp32_gradients=round(2 * (sharded if zero == 3 else weights)),
        optimizer_states=round(4 * (sharded if zero else weights)),
        ddp_gradient_buffers=round(weights) if zero == 0 and t.dp > 1 else 0,
        zero3_buffers=round(2 * sharded) if zero == 3 else 0,
        overhead=t.overhead,
        activations=round(activations),
    )
    return (stage,)
