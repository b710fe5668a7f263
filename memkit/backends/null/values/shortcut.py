"""Loads csrc/shortcut.cpp. Without it the figures are the same, but come slower."""

import ctypes

from memkit.backends.extensions import EXTENSION


def load_shortcut() -> ctypes.PyDLL | None:
    if (library := EXTENSION.load()) is None:
        return None
    text, bits, count = ctypes.c_char_p, ctypes.c_uint64, ctypes.c_int64
    library.memkit_shortcut_prepare.argtypes = text, text, bits, bits, count, ctypes.c_bool
    library.memkit_shortcut_install.argtypes = count, count
    return library
