"""xformers' attention."""

from memkit.common.extensions import Extension
from memkit.integrations import Flops, Library

_MODULES = ("", ".ops", ".ops.fmha", ".ops.fmha.attn_bias", "._cpp_lib")
_EXTENSION = Extension(
    "xformers",
    "xformers",
    "0.0.33",
    {f"xformers{name}": "xformers" for name in _MODULES},
    mentions=r"(?i)xformers",
    kernels_in=("xformers._C", "mslk"),  # since 0.0.35 the second, which PyPI does not have
    optional_modules=r"xformers\.attn_bias",
)
_FLASH = r"xformers_flash3?::flash_\w+"

LIBRARY = Library(
    name="xformers",
    tested="a stand-in",
    extensions=(_EXTENSION,),
    flops={rf"memkit::xformers_\w+|{_FLASH}": Flops.ATTENTION},
    attention={r"memkit::xformers_\d": "xformers (stand-in)", _FLASH: "xformers"},
)
