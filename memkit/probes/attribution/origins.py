"""Labels each allocation with the module, and in backward the forward line, that it is for."""

import functools
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import nn

from memkit.compat import patches
from memkit.compat.allocator import label_allocations
from memkit.compat.autograd import running_node_traceback
from memkit.compat.compiler import hide_from_compiler
from memkit.compat.cuda import was_started_before_fork
from memkit.probes.callers import (
    TRAINER,
    Site,
    authorship,
    is_memkit_machinery,
    running_site,
    running_sites,
)
from memkit.probes.events import (
    Events,
    ModuleEntered,
    ModuleLeft,
)

_TAG = "memkit origin "
AUTOCAST_CACHE = "autocast's cache"  # the note of the frees that emptying it causes


class Origin(NamedTuple):
    """`call` is the user's line that called the outermost module."""

    module: str = ""
    call: Site | None = None
    site: Site | None = None
    library_site: Site | None = None  # the innermost line, if that is a library's
    note: str = ""


_NOWHERE = Origin()
_origins: dict[str, Origin] = {}
_graph_sites: set[Site | None] = set()


def origin_of(texts: Sequence[str] | None) -> Origin:
    """Reads the tag that ends an autograd node's stored traceback, or an allocation's metadata."""
    return _origins.get(texts[-1], _NOWHERE) if texts else _NOWHERE


def forward_origin() -> Origin:
    """During backward: where forward made the node that is running."""
    return origin_of(running_node_traceback())


def makes_graph_nodes(site: Site | None) -> bool:
    """Whether autograd has recorded an operator on this line."""
    return site is not None and site in _graph_sites


@functools.cache
def _tag(*fields: Any) -> str:
    _origins[tag := f"{_TAG}{len(_origins)}"] = Origin(*fields)
    return tag


class _Calls(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []
        self.line: Site | None = None
        self.note = ""


class OriginLabeller:
    """Module names go into the allocator's per-thread metadata.

    Forward lines go where anomaly mode keeps a node's traceback, which the allocator's history
    copies. So that mode is on, without its checks for NaN, and stores a short tag instead.
    """

    def __init__(
        self,
        name_of: Callable[[nn.Module, Any, bool], str],
        on_return: Callable[[str, Any, bool], None],
    ) -> None:
        """Each is told last whether the module is the outermost."""
        self._name_of, self._on_return = name_of, on_return
        self._calls = _Calls()
        self._active = True

    def install(self, events: Events) -> ExitStack:
        hide_from_compiler(self._clear_autocast_cache)
        undo = events.subscribe({ModuleEntered: self._push, ModuleLeft: self._pop})
        users_own = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        undo.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=users_own))
        undo.enter_context(patches.SET_ANOMALY_MODE.apply(self._set_anomaly_mode))
        undo.enter_context(patches.NODE_TRACEBACK.apply(self._describe_node))
        undo.enter_context(patches.CLEAR_AUTOCAST.apply(self._clear_autocast_cache))
        undo.enter_context(patches.SUBMIT.apply(self._submit))
        # When backward raises, anomaly mode prints the stored traceback, which is only our tag.
        warnings.filterwarnings("ignore", message=f"(?s)Error detected in [^\n]*\n{_TAG}")
        return undo

    @property
    def latest_call(self) -> Site | None:
        """The user's line that has last called a model on this thread."""
        return self._calls.line

    def set_active(self, active: bool) -> None:
        """Between steps only. It stays subscribed, since compiled code would be compiled again."""
        self._active = active
        torch.set_anomaly_enabled(True, torch.is_anomaly_check_nan_enabled())

    def _set_anomaly_mode(
        self, set_mode: Callable[..., None], on: bool, check_nan: bool = True
    ) -> None:
        """Lightning, for one, turns the mode off for the length of a fit."""
        set_mode(self._active or (on and check_nan), on and check_nan)

    def _push(self, call: ModuleEntered) -> None:
        if not self._active:
            return
        names = self._calls.names
        if not names:
            site = forward_origin().call or running_site()
            self._calls.line = site if site and authorship(site.file) >= TRAINER else None
        names.append(self._name_of(call.module, call.args, not names))
        self._label()

    def _pop(self, call: ModuleLeft) -> None:
        if names := self._calls.names:  # there is none if recording began inside this forward
            self._on_return(names.pop(), call.output, not names)
            self._label()

    def _label(self) -> None:
        calls = self._calls
        module, line = (calls.names[-1], calls.line) if calls.names else ("", None)
        label_allocations(
            _tag(module, line, None, None, calls.note) if module or calls.note else ""
        )

    @contextmanager
    def noting(self, note: str) -> Iterator[None]:
        """For what this thread allocates and frees meanwhile, and for the backward of that."""
        before, self._calls.note = self._calls.note, note
        self._label()
        try:
            yield
        finally:
            self._calls.note = before
            self._label()

    def _clear_autocast_cache(self, clear: Callable[[], None]) -> None:
        if torch.compiler.is_compiling() or was_started_before_fork():
            return clear()
        with self.noting(AUTOCAST_CACHE):
            return clear()

    def _submit(self, submit: Any, pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A loader's threads have no line of the user's on their stacks."""
        if was_started_before_fork():
            return submit(pool, work, *args, **kwargs)
        tag = _tag("", None, running_site())

        def labelled() -> Any:
            label_allocations(tag)
            return work(*args, **kwargs)

        return submit(pool, labelled)

    def _describe_node(self, format_stack: Callable[[], list[str]]) -> list[str]:
        if torch.fx.traceback.has_preserved_node_meta():  # the compiler is tracing
            return format_stack()
        names = self._calls.names
        module, call = (names[-1], self._calls.line) if names else ("", None)
        site, library_site = running_sites()
        _graph_sites.add(site)
        tag = _tag(module, call, site, library_site, self._calls.note)
        if torch.is_anomaly_check_nan_enabled():  # the workload's own use of anomaly mode
            return [*format_stack(), tag]
        return [tag]


def for_viewer(snapshot: dict[str, Any]) -> bytes:
    """Drops memkit's own frames, and gives what backward allocated the line of its forward."""
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    entries = [entry for trace in snapshot["device_traces"] for entry in trace]
    for record in [*snapshot["segments"], *blocks, *entries]:
        frames = [f for f in record.get("frames", ()) if not is_memkit_machinery(f["filename"])]
        if label := record.get("user_metadata"):
            record["user_metadata"] = origin_of([label]).module or label
        if site := origin_of(record.pop("forward_frames", None)).site:
            name = f"backward of {site.function}"
            frames.append({"filename": site.file, "line": site.number, "name": name})
        record["frames"] = frames
    return pickle.dumps(snapshot, protocol=4)
