"""flash-attn 2 and 3, also as the Hugging Face Hub serves their kernels."""

from memkit.common.extensions import Extension
from memkit.integrations import Flops, Library

_SECOND = Extension(
    "flash-attn",
    "flash_attn",
    "2.8.3",
    {
        "flash_attn": "flash_attn_2",
        "flash_attn.flash_attn_interface": "flash_attn_2",
        "flash_attn.bert_padding": "padding",
    },
    mentions=r"(?i)flash[-_ ]?att(ention|n)(?![-_ ]?(v?[34]|interface))",
    optional_modules=r"flash_attn\.cute",  # version 4
)
_THIRD = Extension(
    "flash-attn-3",
    "flash_attn_3",
    "3.0.0",
    {
        "flash_attn_interface": "flash_attn_3",
        "flash_attn_3": "flash_attn_3",
        "flash_attn_3.flash_attn_interface": "flash_attn_3",
    },
    mentions=r"(?i)flash[-_ ]?att(ention|n)[-_ ]?(v?3|interface)",
)
_OF_VERSION_2, _OF_VERSION_3 = (
    r"_?(vllm_)?flash_attn2?(_[0-9a-f]{7}\w*|_cuda\w*)?",
    r"\w*flash_attn_?3\w*",
)
_PASSES = r"::\w*(forward|backward|fwd|bwd)\w*"

LIBRARY = Library(
    name="flash-attn",
    tested="stand-ins for 2.8 and 3.0",
    extensions=(_SECOND, _THIRD),
    flops={
        r"memkit::flash_attn_\w+": Flops.ATTENTION,
        f"({_OF_VERSION_2}|{_OF_VERSION_3}){_PASSES}": Flops.ATTENTION,
    },
    attention={
        "memkit::flash_attn_2": "flash-attn 2 (stand-in)",
        "memkit::flash_attn_3": "flash-attn 3 (stand-in)",
        _OF_VERSION_2 + _PASSES: "flash-attn 2",
        _OF_VERSION_3 + _PASSES: "flash-attn 3",
    },
)
