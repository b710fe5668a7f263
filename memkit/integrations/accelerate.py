"""accelerate."""

import sys

from memkit.integrations import Launcher, Library


def has_autocast() -> bool:
    """It turns that on inside the model's forward. Its public state would start up if asked."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return state is not None and state._shared_state.get("_mixed_precision", "no") != "no"


_MODULES = "accelerate.commands.launch", "accelerate.commands.accelerate_cli"
LIBRARY = Library(
    name="accelerate",
    tested="1.16",
    launcher=Launcher(("accelerate", "accelerate-launch", *_MODULES)),
)
