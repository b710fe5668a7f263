"""Packages that memkit can stand in for. Any Python under a command imports this."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple


class Extension(NamedTuple):
    """A package that the GPU machine may have, and that memkit can stand in for."""

    name: str  # as --with takes it
    distribution: str
    version: str  # that the stand-in follows
    # By their real names, the outermost first: the modules of memkit.stand_ins that they are.
    modules: Mapping[str, str]
    mentions: str  # a pattern of how errors name it
    # If it can be installed without its kernels: a module of which any one has them.
    kernels_in: tuple[str, ...] = ()
    optional_modules: str = "$^"  # a pattern of those that a real one need not have


class Offer(NamedTuple):
    """What a command's processes are told."""

    extensions: tuple[Extension, ...]
    chosen: tuple[str, ...]  # the names of those that get a stand-in
    glancing: tuple[str, ...]  # see `Library.only_glances`


class Interest(Enum):
    """What a job has done about an extension that is not installed."""

    GLANCED = auto()  # a library has looked for it, and would not have used it unasked
    SOUGHT = auto()
