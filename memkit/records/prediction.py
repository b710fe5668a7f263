"""What the closed-form predictor says of one GPU. docs/predictor.md has the formula."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Literal

from memkit.common.sizes import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Components:
    """Bytes on one GPU of a pipeline stage."""

    model_bf16: int
    fp32_parameters: int
    fp32_gradients: int
    optimizer_states: int
    ddp_gradient_buffers: int
    zero3_buffers: int
    overhead: int
    activations: int
    all_gather_buffers: int = 0  # in the optimizer step, so never beside the activations

    @property
    def peak(self) -> int:
        return self.after_optimizer_states + max(self.activations, self.all_gather_buffers)

    @property
    def after_optimizer_states(self) -> int:
        return sum(astuple(self)) - self.activations - self.all_gather_buffers

    @property
    def before_optimizer_states(self) -> int:
        return self.after_optimizer_states - self.optimizer_states - self.overhead


@dataclass(frozen=True, repr=False)
class Prediction:
    """The figures are those of the worst of `stages`. nanotron's formula has only the first."""

    formula: str
    stages: tuple[Components, ...]
    notes: tuple[str, ...] = ()

    @property
    def stage(self) -> int:
        return max(range(len(self.stages)), key=lambda index: self.stages[index].peak)

    @property
    def components(self) -> Components:
        return self.stages[self.stage]

    @property
    def peak(self) -> int:
        return self.components.peak

    @property
    def after_optimizer_states(self) -> int:
        return self.components.after_optimizer_states

    @property
    def before_optimizer_states(self) -> int:
        return self.components.before_optimizer_states

    @property
    def timeline(self) -> dict[str, Components]:
        """What is present in each of six phases. Overhead is in none of them."""
        later_pass = replace(self.components, overhead=0, all_gather_buffers=0)
        later_step = replace(self.components, overhead=0, activations=0)
        first_pass = replace(later_pass, optimizer_states=0)
        accumulator = replace(first_pass, activations=0)
        return {
            "model init": replace(accumulator, fp32_parameters=0, fp32_gradients=0),
            "gradient accumulator init": accumulator,
            "first forward/backward peak": first_pass,
            "first optimizer step": replace(later_step, ddp_gradient_buffers=0),
            "second forward/backward peak": later_pass,
            "second optimizer step": later_step,
        }

    def plot(self, kind: Literal["both", "breakdown", "timeline"] = "both") -> Figure:
        from memkit.report.plots import plot_prediction

        return plot_prediction(self, kind)

    def _repr_html_(self) -> str:
        from memkit.report.notebook import prediction_html

        return prediction_html(self)

    def __repr__(self) -> str:
        return (
            f"<Prediction: peak {format_bytes(self.peak)} ({self.formula} formula, not measured)>"
        )
