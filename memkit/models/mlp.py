"""The MLP whose saved activations are known in closed form.

Its shape follows `act_mem` in determined-examples (Determined AI, Apache-2.0).
"""

import torch
from torch import nn


class MLP(nn.Sequential):
    """Linear(d, 4d), the activation, Linear(4d, d), and dropout if its probability is above 0."""

    def __init__(
        self,
        d_model: int,
        act_fn: nn.Module,
        dropout_prob: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            nn.Linear(d_model, 4 * d_model, device=device, dtype=dtype),
            act_fn,
            nn.Linear(4 * d_model, d_model, device=device, dtype=dtype),
        )
        if dropout_prob:
            self.append(nn.Dropout(dropout_prob))
