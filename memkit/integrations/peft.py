"""peft."""

import sys
from typing import Any

from memkit.integrations import Library

LIBRARY = Library(name="peft", tested="0.22")


def let_peft_remove_its_update(parametrizations: Any) -> None:
    """peft 0.22 adds one of two classes for a forward, and beside another removes only the first.

    What it leaves would be added again at each step. So this puts the first in the other's place.
    """
    layer = sys.modules.get("peft.tuners.lora.layer")
    left_behind = getattr(layer, "_LoraFactorsProxy", ())
    for place, each in enumerate(parametrizations):
        if layer is not None and isinstance(each, left_behind):
            parametrizations[place] = layer._LoraParameterProxy(0)
