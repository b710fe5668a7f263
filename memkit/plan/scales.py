"""What a search makes larger: the batch, or the sequence."""

from dataclasses import dataclass, replace

from memkit.plan.batches import LARGEST_BATCH
from memkit.plan.hardware import Hardware
from memkit.records.command import Command
from memkit.records.plan import LARGEST, SEQ_STEP, Largest


@dataclass(frozen=True)
class Scale:
    """A search counts in points: a sample, or SEQ_STEP tokens. `batch` and `seq` are the least."""

    largest: Largest
    batch: int
    seq: int | None = None
    context: int | None = None

    @property
    def first(self) -> int:
        return self.batch if self.largest == "batch" else self._point(self.seq or SEQ_STEP)

    @property
    def last(self) -> int:
        if self.largest == "batch":
            return max(LARGEST_BATCH, self.first)
        return max(self._point(self.context or LARGEST_BATCH), self.first)

    def size(self, point: int) -> tuple[int, int | None]:
        """The batch and the sequence."""
        if self.largest == "batch":
            return point, self.seq
        return self.batch, max((point - self._point(0)) * SEQ_STEP, self.seq or 0)

    def value(self, point: int) -> int:
        return self.size(point)[self.largest == "seq"] or 0

    def label(self, point: int) -> str:
        return f"{self.largest} {self.value(point)}"

    def _point(self, tokens: int) -> int:
        """A least sequence of less than a step has a point of its own."""
        return tokens // SEQ_STEP + int((self.seq or SEQ_STEP) < SEQ_STEP)


def scale_of(
    command: Command, largest: Largest | None, batch: int | None, seq: int | None
) -> Scale:
    """With both placeholders the batch is searched, unless `largest` says otherwise."""
    present = [name for name in LARGEST if any(f"{{{name}}}" in str(w) for w in command.words)]
    largest = largest or (present[0] if present else "batch")
    given = {"batch": batch, "seq": seq}
    for name in LARGEST:
        if name not in present and (name == largest or given[name] is not None):
            option = "--batch-size" if name == "batch" else "--max-length"
            raise ValueError(
                f"the command has no {{{name}}}; put it where the number goes, as in "
                f"`train.py {option} {{{name}}}`"
            )
    if largest == "batch" and "seq" in present and seq is None:
        raise ValueError("give {seq} a value with --seq, or search for it with --largest seq")
    return Scale(largest, batch or 1, seq)


def command_at(command: Command, hardware: Hardware, scale: Scale, point: int) -> Command:
    """Other braces stay as they are, such as those of JSON."""
    batch, seq = map(str, scale.size(point))
    words = [str(word).replace("{batch}", batch).replace("{seq}", seq) for word in command.words]
    ranks = hardware.world_size if hardware.world_size > 1 else None
    return replace(command, words=words, world_size=ranks)
