"""flash-attn."""

from memkit.integrations import Hint, Library

_MISSING = Hint(
    (r"(?i)flash[-_ ]?att(n|ention)", r"ImportError|ModuleNotFoundError"),
    "flash-attn is missing. Install a wheel of it, which needs no GPU, or use "
    'attn_implementation="sdpa", whose flash kernel keeps the same tensors; with a padding '
    "mask, sdpa takes more",
)
LIBRARY = Library(name="flash-attn", tested="none", hints=(_MISSING,))
