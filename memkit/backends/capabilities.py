"""What each backend can do. Code outside this package asks for this, and never for a name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    measures_vram: bool
    runs_kernels: bool  # so step times and RSS are real
    has_history: bool  # of allocations, which attribution and snapshots need
    plays_cards: bool  # any listed card, in any size

    @property
    def makes_values_up(self) -> bool:
        """So nothing that a job writes may be kept, and one rank can play for many."""
        return not self.runs_kernels


# In the order in which `auto` tries them.
CAPABILITIES = {
    "cuda": Capabilities(
        measures_vram=True, runs_kernels=True, has_history=True, plays_cards=False
    ),
    "null": Capabilities(
        measures_vram=True, runs_kernels=False, has_history=True, plays_cards=True
    ),
    "cpu": Capabilities(
        measures_vram=False, runs_kernels=True, has_history=False, plays_cards=False
    ),
}
AUTO = "auto"
BACKENDS = (AUTO, *CAPABILITIES)


def capabilities_of(name: str) -> Capabilities:
    """A file may name a backend that this release lacks. Its figures are shown as a GPU's."""
    return CAPABILITIES.get(name, CAPABILITIES["cuda"])


def takes_a_gpu_name(name: str) -> bool:
    """Whether a card can be named together with this choice of backend."""
    return name == AUTO or capabilities_of(name).plays_cards
