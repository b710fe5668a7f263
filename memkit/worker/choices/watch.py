"""Notes each test of the user's that a made-up value decides, and names those that matter."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from memkit.backends.null.caveats import CaveatLog
from memkit.compat import patches
from memkit.compat.compiler import hide_from_compiler, is_under_compiler
from memkit.probes.callers import USER, Site, authorship, is_memkit_machinery, running_sites
from memkit.records.caveats import Caveat, CaveatKind
from memkit.worker.choices.numbers import MadeUp, as_made_up
from memkit.worker.choices.source import Fork, source_of

_TENSORS_METHODS = inspect.getfile(Tensor)
_BRANCH = "a made-up value chose this branch, and another could take more memory"
_SIZE = "a made-up value chose a size here, and the true one could be larger"


class ChoiceWatch:
    """A test that keeps the best value so far always finds an improvement. That is the costly way,
    since it saves or copies the model, and no patience runs out."""

    def __init__(
        self, log: CaveatLog, follows_numbers: bool, is_in_a_model: Callable[[], bool]
    ) -> None:
        self._is_in_a_model = is_in_a_model
        self._log = log
        self._outcomes: dict[tuple[str, Fork], set[bool]] = defaultdict(set)
        self._reads: dict[str, set[int]] = defaultdict(set)  # lines, by file
        self._sizes: dict[Caveat, None] = {}
        log.on_made_up_read, log.on_made_up_size = self._note_read, self._note_size
        patches.TRUTH.apply(self._truth, mark=hide_from_compiler)
        if follows_numbers:
            MadeUp.on_comparison = self._decide
            patches.ITEM.apply(self._item, mark=hide_from_compiler)

    def caveats(self) -> list[Caveat]:
        outcomes, caveats = dict(self._outcomes), list(self._sizes)
        for file, lines in self._reads.items():
            forks, sizes = source_of(file).reached_from(lines)
            outcomes = {(file, fork): likely for fork, likely in forks} | outcomes
            caveats += [_caveat(_SIZE, file, line) for line in sorted(set(sizes))]
        doubts = sorted(
            {(file, f.line) for (file, f), seen in outcomes.items() if f.is_in_doubt(seen)}
        )
        return [*(_caveat(_BRANCH, *place) for place in doubts), *caveats]

    def _note_read(self) -> None:
        """Not one that a library makes beneath the user's line, as an optimizer's step does."""
        if frame := _users_frame():
            self._reads[frame.f_code.co_filename].add(frame.f_lineno)

    def _note_size(self) -> None:
        """Outside a model, what a library picks is for its books, as where a text has ended."""
        if not (self._is_in_a_model() or _users_frame()):
            return
        site, through = running_sites()
        inner = str(through) if through not in (None, site) else None
        self._sizes[Caveat(CaveatKind.MADE_UP_CHOICE, _SIZE, site and str(site), through=inner)] = (
            None
        )

    def _item(self, item: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        reads, value = self._log.made_up_reads, item(tensor)
        if reads == self._log.made_up_reads or is_under_compiler() or not _users_frame():
            return value
        return self._decide(value) if type(value) is bool else as_made_up(value)

    def _truth(self, truth: Callable[[Tensor], bool], tensor: Tensor) -> bool:
        reads, outcome = self._log.made_up_reads, truth(tensor)
        return outcome if reads == self._log.made_up_reads else self._decide(outcome)

    def _decide(self, outcome: bool) -> bool:
        frame = _users_frame()
        while frame and source_of(frame.f_code.co_filename).returns_at(frame.f_lineno):
            frame = frame.f_back
        if frame is None or authorship(file := frame.f_code.co_filename) != USER:
            return outcome
        for fork in source_of(file).forks_at(frame.f_lineno):
            outcome = outcome if fork.improving is None else fork.improving
            self._outcomes[file, fork].add(outcome)
        return outcome


def _users_frame() -> FrameType | None:
    """That of the caller, if it is the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame and _only_passes_on(frame.f_code.co_filename):
        frame = frame.f_back
    return frame if frame and authorship(frame.f_code.co_filename) == USER else None


def _only_passes_on(file: str) -> bool:
    return is_memkit_machinery(file) or file == _TENSORS_METHODS


def _caveat(message: str, file: str, line: int) -> Caveat:
    return Caveat(CaveatKind.MADE_UP_CHOICE, message, str(Site(file, line, "")))
