"""A decoder, and how it is trained."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from memkit.common.errors import check_count
from memkit.common.sizes import MIB
from memkit.formula.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Training:
    model: Decoder
    seq_len: int
    mbs: int
    batch_accum: int
    tp: int
    pp: int
    dp: int
    zero_stage: int
    full_checkpointing: bool

    def __post_init__(self) -> None:
        model = self.model
        for name in ("seq_len", "mbs", "batch_accum", "tp", "pp", "dp"):
            check_count(name, getattr(self, name))
        check_count("zero_stage", self.zero_stage, least=0)
        if not isinstance(self.full_checkpointing, bool):
            raise TypeError(
                f"full_checkpointing must be True or False, not {self.full_checkpointing!r}"
            )
        if self.zero_stage > 3:
            raise ValueError(f"zero_stage is 0, 1, 2 or 3, not {self.zero_stage}")
        if self.pp > model.num_layers:
            raise ValueError(
                f"pp ({self.pp}) must not be more than num_layers ({model.num_layers})"
            )
        if model.longest_sequence and self.seq_len > model.longest_sequence:
            raise ValueError(
                f"seq_len ({self.seq_len}) must not be more than the {model.longest_sequence} "
                "positions that this model has"
            )
        sizes = vars(model) | {"tp": self.tp}
        for whole, part in (
            ("num_attention_heads", "tp"),
            ("num_key_value_heads", "tp"),
            ("num_attention_heads", "num_key_value_heads"),
        ):
            if sizes[whole] % sizes[part]:
                raise ValueError(
                    f"{whole} ({sizes[whole]}) must be divisible by {part} ({sizes[part]})"
                )

    @property
    def overhead(self) -> int:
        return (72 + 32 * self.mbs) * MIB

    def layers_by_stage(self, layer_costs: Sequence[int]) -> list[range]:
        """Stages take layers in order until they reach their share of the cost, with the head's.

        Each leaves enough for every later stage to get a layer or the head.
        """
        layers, taken = len(layer_costs), [0, *accumulate(layer_costs)]
        total = taken[-1] + self.model.vocab_size * self.model.hidden_size
        ends = [0]
        for stage in range(1, self.pp):
            enough = bisect_left(taken, total * stage, key=lambda cost: cost * self.pp)
            ends.append(max(ends[-1] + 1, min(enough, layers + 1 - (self.pp - stage))))
        return [range(start, end) for start, end in pairwise([*ends, layers])]
