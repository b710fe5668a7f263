"""Adds up half-precision gradients over several backward passes without losing small ones."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from memkit.compat.autograd import call_after_backward
from memkit.optim.rounding import round_into


class HalfAccumulator:
    """Replaces autograd's addition for one parameter by a stochastically rounded one.

    The sum stays in `.grad`, where clipping and `zero_grad` find it. It is set aside only for the
    moment in which autograd would add to it.
    """

    def __init__(self, parameter: Tensor, generator: Callable[[int], torch.Generator]) -> None:
        self._parameter, self._generator = parameter, generator
        self._earlier: Tensor | None = None
        self._additions = 0
        self.handles: list[RemovableHandle] = [
            parameter.register_hook(self._set_aside),
            parameter.register_post_accumulate_grad_hook(self._add),
        ]

    def _set_aside(self, incoming: Tensor) -> None:
        earlier = self._parameter.grad
        if earlier is not None and not (
            torch.is_grad_enabled() or incoming.is_sparse or earlier.is_sparse
        ):
            self._earlier, self._parameter.grad = earlier, None
            # torch.autograd.grad runs this hook but not the next.
            call_after_backward(self._put_back)

    def _add(self, parameter: Tensor) -> None:
        if self._earlier is not None and parameter.grad is not None:
            self._additions += 1
            total = self._earlier.float().add_(parameter.grad)
            round_into(self._earlier, total, self._generator(self._additions))
        self._put_back()

    def restart(self) -> None:
        """Called at each update, so that a resumed run draws the same noise."""
        self._additions = 0

    def _put_back(self) -> None:
        if self._earlier is not None:
            self._parameter.grad, self._earlier = self._earlier, None
