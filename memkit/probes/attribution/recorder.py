"""Follows a run step by step, and replays the history of the steps that matter."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from memkit.common.collector import collector_paused
from memkit.common.sizes import MIB
from memkit.compat import allocator, patches
from memkit.compat.autograd import is_in_backward
from memkit.compat.compiler import compiled_anything, watch_fallbacks
from memkit.compat.modules import own_children
from memkit.compat.tensors import nested_leaves
from memkit.probes.attribution import kinds, totals
from memkit.probes.attribution.attention import watch_attention
from memkit.probes.attribution.garbage import CollectionWatch
from memkit.probes.attribution.origins import OriginLabeller, for_viewer
from memkit.probes.attribution.owners import Claim, Owners
from memkit.probes.attribution.replay import (
    Block,
    BlockSizes,
    Boundary,
    BrokenHistoryError,
    ModelCall,
    Segment,
    Segments,
    StepHistory,
    allocated_blocks,
    apply_claims,
    live_blocks,
    replay,
)
from memkit.probes.attribution.settings import Settings, read_settings
from memkit.probes.attribution.shapes import Shapes
from memkit.probes.attribution.surveys import Surveys
from memkit.probes.attribution.totals import LeakWatch
from memkit.probes.callers import Site, running_site
from memkit.probes.events import (
    BackwardStarted,
    Events,
    ModelCalled,
    SizeMadeUp,
    UpdateStarted,
    WorkSkipped,
)
from memkit.probes.findings.evidence import Evidence, Typical, total
from memkit.probes.findings.rules import find_causes
from memkit.probes.ledger import Ledger
from memkit.records.attribution import Alive, Attribution, Finding
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import INFERENCE_PHASES, TRAINING_PHASES, PhasePeaks

# Python's copy of the history takes about 600 bytes an entry.
_MOST_ENTRIES = 750_000
_MOST_INPUTS_CLAIMED = 100  # for a step that calls a model over and over
_MOST_CALLS_NOTED = 5000
_STEPS_READ_ALWAYS = 16
_MOST_EVENTS_UNREAD = 50_000
# Why a step's history is kept.
_SET_UP, _FIRST_STEP, _PEAK, _STEADY_PEAK = "set-up", "first step", "peak", "steady peak"
_TRAINING_PEAK = "peak of training"
_MOST_LENGTHS_NOTED = 16
_SHARE_WORTH_A_SURVEY = 0.05  # of the peak, that a forward has left behind


def _never_fails_the_run(method: Callable[..., Any]) -> Callable[..., Any]:
    """Attribution pokes at any object of the user's. If that fails, the run and its peaks stand."""

    @functools.wraps(method)
    def guarded(self: AttributionRecorder, *args: Any) -> Any:
        try:
            return None if self.caveat else method(self, *args)
        except BrokenHistoryError:
            self._give_up(
                "the allocator's history does not add up (a step with more than "
                f"{_MOST_ENTRIES // 3:,} allocations, or statistics that were reset)"
            )
        except Exception as error:
            self._give_up(f"it failed with {error!r}")

    return guarded


class AttributionRecorder:
    """Reading the history is slow, so a step that sets no new peak has its history dropped.

    Keeping it is slow too. With `may_pause`, recording pauses once a step has added nothing,
    and resumes for good when a step peaks higher. If that peak never recurs, it is missed.

    Even dropping it takes longer than a skipped step does, so such steps share one history.
    """

    def __init__(
        self,
        events: Events,
        device: torch.device,
        ledger: Ledger,
        collections: CollectionWatch,
        keep_snapshot: bool,
        may_pause: bool,
        may_be_skipped: bool,
    ) -> None:
        self._device, self._ledger, self._keep_snapshot = device, ledger, keep_snapshot
        self._snapshot: dict[str, Any] | None = None
        self.caveat: Caveat | None = None
        self._may_pause, self._is_paused, self._has_paused = may_pause, False, False
        self._highest = {_PEAK: -1, _STEADY_PEAK: -1}
        self._owners = Owners()
        self._step = 0  # set-up is step 0
        self._whole_steps = 0
        self._live: dict[int, Block] = {}
        self._claims: list[Claim] | None = []  # None while `_live` is up to date
        self._boundaries: list[Boundary] = []
        self._kept: dict[str, StepHistory] = {}  # by why it is kept
        self._leak_watch = LeakWatch()
        self._is_setting_history = False
        self._undo = ExitStack()
        self._calls: list[ModelCall] = []  # in this step
        self._open_call: tuple[int, int, bool] | None = None
        self._shapes, self._held_before_step = Shapes(), 0
        self._largest_graph: int | None = None
        self._sharded_over = 1
        self._is_skipping = self.has_skipped_steps = False
        self._collections = collections
        self._surveys, self._settings = Surveys(device.index), Settings()
        self._has_recomputed = False
        self._training_lines: set[Site | None] = set()
        self._fallbacks: dict[Site | None, str] = {}
        self._lengths: list[
            tuple[int, int]
        ] = []  # that were made up in this step, with their times
        self._training_peak, self._highest_in_training = 0, -1  # in this step, and in any
        self._undo.push(watch_fallbacks(lambda why: self._fallbacks.update({running_site(): why})))
        self._labeller = OriginLabeller(self._enter_module, self._leave_module)
        self._undo.push(self._labeller.install(events))
        self._undo.push(watch_attention(self._labeller.noting, self._shapes))
        self._undo.push(
            events.subscribe(
                {
                    UpdateStarted: self._owners.add_optimizer,
                    BackwardStarted: self._before_backward,
                    SizeMadeUp: self._note_length,
                }
            )
        )
        if may_be_skipped:  # hearing of calls puts two frames around each module's
            skipping = dict.fromkeys((ModelCalled, WorkSkipped), self._note_skipping)
            self._undo.push(events.subscribe(skipping))
        self._undo.push(patches.RECORD_HISTORY.apply(self._around_setting_history))
        self._restart_history()
        self._segments = self._take_snapshot()["segments"]
        self._events_before_step = ledger.update().events

    @property
    def has_every_peak(self) -> bool:
        """False if the highest peak so far was in a step that was not recorded."""
        kept_all = all(self._kept_peak(why) >= size for why, size in self._highest.items())
        return kept_all or self.caveat is not None

    @property
    def missed_something(self) -> bool:
        """True if a pause left out a peak, or the stacks of more than a thousandth of one."""
        if self.caveat:
            return False
        peak = self._kept[_PEAK]
        blocks = {*peak.before, *self._kept.get(_STEADY_PEAK, peak).before}
        unrecorded = sum(block.size for block in blocks if not block.has_stack)
        return not self.has_every_peak or (self._has_paused and unrecorded > peak.peak // 1000)

    @_never_fails_the_run
    def end_phase(self, phase: str, events: int, peak: int) -> None:
        if self._is_paused:
            return
        if phase in TRAINING_PHASES:
            self._training_peak = max(self._training_peak, peak)
        claims: list[Claim] = []
        if phase in ("forward", *INFERENCE_PHASES) and not self._is_skipping:
            claims = self._owners.parameters()
        elif phase == "backward" and not self._is_skipping:
            claims = self._owners.gradients()
        stream = torch.cuda.current_stream(self._device).cuda_stream
        self._boundaries.append(Boundary(events - self._events_before_step, claims, phase, stream))

    @_never_fails_the_run
    def end_step(self, peak: int, steady: bool, whole: bool) -> None:
        """Call after the step's last `end_phase`. `whole` is False for a script's tail."""
        reasons = self._reasons_to_keep(peak, steady)
        if whole and not self._may_pause and self._training_peak > self._highest_in_training:
            self._highest_in_training = self._training_peak
            reasons.append(_TRAINING_PEAK)
        now, unread = self._ledger.update(), self._events_before_step
        if self._step > 1 and steady and whole:  # the first makes the optimizer's state
            self._leak_watch.note_step(now.blocks, now.requested, self._segments)
            if self._leak_watch.is_worth_a_look and not self._is_paused:
                self._surveys.take_between_steps()
        else:
            self._leak_watch.note_other(now.blocks, now.requested)
        self.has_skipped_steps = (
            self._is_skipping and not reasons and now.events - unread < _MOST_EVENTS_UNREAD
        )
        if reasons or not (self._is_paused or self.has_skipped_steps):
            with collector_paused():
                self._read_step(peak, reasons, whole)
            if steady and whole:
                self._leak_watch.note_segments(self._segments)
        elif steady and self._is_paused:
            self._leak_watch.rule_out()
        self._step += 1
        self._whole_steps += whole and self._step > 1
        self._calls, self._open_call, self._lengths, self._training_peak = [], None, [], 0
        self._surveys.end_step()
        self._held_before_step = allocator.read_totals(self._device.index)[0]

    def _note_length(self, event: SizeMadeUp) -> None:
        if event.length > 1 and len(self._lengths) < _MOST_LENGTHS_NOTED:
            self._lengths.append((allocator.read_totals(self._device.index)[1], event.length))

    def _note_skipping(self, event: ModelCalled | WorkSkipped) -> None:
        self._is_skipping = isinstance(event, WorkSkipped) and self._step > _STEPS_READ_ALWAYS

    @_never_fails_the_run
    @collector_paused()
    def drop_skipped_steps(self, peak_of_this_step: int) -> None:
        """So that a step that runs has a history of its own."""
        self.has_skipped_steps = False
        if peak_of_this_step <= min(self._highest.values()):
            self._drop_history()
            self._boundaries, self._events_before_step = [], self._ledger.update().events

    def restart(self) -> None:
        """All so far was set-up."""
        self._kept.pop(_STEADY_PEAK, None)
        for history in self._kept.values():
            history.step, history.phases = 0, [(end, "setup") for end, _ in history.phases]
        self._kept = dict.fromkeys((_SET_UP, _PEAK), self._kept[_PEAK]) if self._kept else {}
        self._highest[_STEADY_PEAK], self._leak_watch = -1, LeakWatch()
        self._highest_in_training = -1
        self._step, self._whole_steps = 1, 0

    @_never_fails_the_run
    @collector_paused()
    def finish(
        self,
        phase_peaks: PhasePeaks,
        peak_reserved: int,
        shapes_varied: bool,
        typical: Typical | None,
    ) -> tuple[Attribution, tuple[Finding, ...]] | None:
        """Frees cuBLAS's workspaces, so call it after the last peak has been read."""
        self._collections.collect_the_rest()
        self._label_workspaces()
        self._stop()
        peak, steady = self._kept[_PEAK], self._kept.get(_STEADY_PEAK)
        by_step = {each.step: each for why, each in self._kept.items() if why != _TRAINING_PEAK}
        time, phase, alive = totals.blocks_at_peak(peak)
        leaks = self._leak_watch.leaks(shapes_varied)
        evidence = Evidence(
            history=peak,
            time=time,
            phase=phase,
            alive=[block for block in alive if not block.has_made_up_size],
            made_up_bytes=totals.peak_without(peak, {})
            - totals.peak_without(peak, {b: 0 for b, _ in peak.changes if b.has_made_up_size}),
            steps=self._whole_steps,
            phase_peaks=phase_peaks,
            peak_reserved=peak_reserved,
            leaks=leaks,
            leaking_steps=self._leak_watch.steps,
            shapes=self._shapes,
            collections=self._collections.collections,
            sharded_over=self._sharded_over,
            surveys=self._surveys,
            settings=self._settings,
            # Compiled code runs no hooks, so nothing is known of it.
            has_recomputed=self._has_recomputed or compiled_anything(),
            training_lines=self._training_lines,
            fallbacks=self._fallbacks,
            first_step=self._kept.get(_FIRST_STEP),
            typical=typical,
        )
        findings = find_causes(evidence)  # first, since it tells what a loop has kept
        attribution = Attribution(
            totals.sum_up(alive, peak.peak, peak.step, phase, self._shapes),
            self._alive_at_peak_of(steady) if steady and steady.peak < peak.peak else None,
            tuple(moment for step in sorted(by_step) for moment in totals.timeline(by_step[step])),
            leaks,
            self._alive_in_training() if phase not in TRAINING_PHASES else None,
        )
        return attribution, findings

    @_never_fails_the_run
    def _before_backward(self, event: BackwardStarted) -> None:
        """Walking the graph takes time, so only one that holds more than any before is walked."""
        if self._calls and self._calls[-1].builds_graph:
            self._training_lines.add(self._labeller.latest_call)
        held = allocator.read_totals(self._device.index)[0] - self._held_before_step
        if not self._is_paused and (self._largest_graph is None or held > self._largest_graph):
            self._largest_graph = held
            with collector_paused():
                self._shapes.note_graph(event.roots)

    @_never_fails_the_run
    @collector_paused()
    def alive_now(self, phase: str) -> Alive:
        """In the middle of a step, and without its history."""
        self._owners.search()
        live = live_blocks(allocator.take_segments(self._device.index), {})
        for block in live.values():
            block.kind = kinds.kind_in_mid_step(block)
        apply_claims(live, self._owners.everything())
        allocated = sum(block.size for block in live.values())
        return totals.sum_up(list(live.values()), allocated, self._step, phase, self._shapes)

    def _alive_at_peak_of(self, history: StepHistory) -> Alive:
        _, phase, alive = totals.blocks_at_peak(history)
        return totals.sum_up(alive, history.peak, history.step, phase, self._shapes)

    def _alive_in_training(self) -> Alive | None:
        if (history := self._kept.get(_TRAINING_PEAK)) is None or not self._highest_in_training:
            return None
        _, phase, alive = totals.blocks_at_peak(history, only=TRAINING_PHASES)
        size = max(self._highest_in_training, sum(block.requested for block in alive))
        return totals.sum_up(alive, size, history.step, phase, self._shapes)

    def export_snapshot(self) -> bytes | None:
        """The step with the peak, as pytorch.org/memory_viz opens it."""
        return None if self._snapshot is None else for_viewer(self._snapshot)

    def _reasons_to_keep(self, peak: int, steady: bool) -> list[str]:
        reasons = {0: [_SET_UP], 1: [_FIRST_STEP]}.get(self._step, [])
        for why in (_PEAK, _STEADY_PEAK) if steady else (_PEAK,):
            self._highest[why] = max(self._highest[why], peak)
            if peak == self._highest[why] and peak > self._kept_peak(why):
                reasons.append(why)
        if self._is_paused and _STEADY_PEAK in reasons and peak == self._kept_peak(_PEAK):
            # A warm-up step that was recorded reached the same peak, and stands for this one.
            self._kept[_STEADY_PEAK] = self._kept[_PEAK]
            reasons.remove(_STEADY_PEAK)
        return reasons

    def _read_step(self, peak: int, reasons: list[str], whole: bool) -> None:
        if self._step < 2:
            self._owners.search()
            if torch.distributed.is_initialized() and self._owners.has_sharded_modules():
                self._sharded_over = torch.distributed.get_world_size()
            self._settings = read_settings(self._owners.modules())
        self._owners.allow_search()
        before, events = self._segments, self._ledger.update().events
        # Each block has three entries. A step that has too many matters only if it has the peak.
        is_too_long = 1.5 * (events - self._events_before_step) > _MOST_ENTRIES
        if reasons and not self._is_paused and (_PEAK in reasons or not is_too_long):
            history = self._replay(peak, events, _PEAK in reasons)
            history.is_whole = whole
            self._kept |= dict.fromkeys(reasons, history)
            left = [
                block
                for block in self._live.values()
                if block.kind == "activations" and block.born >= history.start
            ]
            if _PEAK in reasons and total(left) > max(16 * MIB, _SHARE_WORTH_A_SURVEY * peak):
                self._surveys.take()
        else:
            self._drop_history()
        self._boundaries, self._events_before_step = [], events
        if self._is_paused:
            self._set_paused(False)
        elif self._step > 1:  # the first step grows in any case, as it makes the optimizer's state
            may_pause = self._may_pause and not self._has_paused
            if may_pause and _requested(self._segments) <= _requested(before):
                self._set_paused(True)

    def _drop_history(self) -> None:
        self._restart_history()
        self._segments = allocator.take_segments(self._device.index)
        self._claims = self._owners.everything()

    def _set_paused(self, paused: bool) -> None:
        self._is_paused, self._has_paused = paused, True
        self._labeller.set_active(not paused)
        self._restart_history(record=not paused)

    def _replay(self, peak: int, events: int, is_highest: bool) -> StepHistory:
        snapshot = self._take_snapshot()
        self._restart_history()
        if is_highest and self._keep_snapshot:
            self._snapshot = snapshot
        if self._claims is not None:
            self._live = live_blocks(self._segments, self._live)
            apply_claims(self._live, self._claims)
        before = list(self._live.values())
        end = Boundary(events - self._events_before_step, self._owners.everything())
        trace = snapshot["device_traces"][self._device.index]
        start, sizes = self._events_before_step, BlockSizes(snapshot.get("allocator_settings", {}))
        boundaries = [*self._boundaries, end]
        changes, phases = replay(
            self._live, self._segments, trace, boundaries, start, sizes, kinds.classify
        )
        kinds.classify_what_is_held((block for block, came in changes if came), self._calls)
        kinds.mark_made_up_sizes([block for block, came in changes if came], self._lengths)
        self._segments, self._claims = snapshot["segments"], None
        segments = [
            Segment(each["address"], each["total_size"], each["stream"], each["is_expandable"])
            for each in self._segments
        ]
        return StepHistory(
            self._step, before, changes, phases, peak, start, self._calls, segments, sizes
        )

    def _label_workspaces(self) -> None:
        """They are the blocks that go when torch is told to free them.

        They stay at one address from their first use on, so any replay knows them.
        """
        before = self._allocated_addresses()
        allocator.free_cublas_workspaces()
        for address in (before - self._allocated_addresses()) & self._live.keys():
            self._live[address].kind = "library_workspace"

    def _allocated_addresses(self) -> set[int]:
        segments = allocator.take_segments(self._device.index)
        return {block["address"] for block in allocated_blocks(segments)}

    @_never_fails_the_run
    def _enter_module(self, module: nn.Module, args: Any, outermost: bool) -> str:
        name = self._owners.name_of(module)
        # A batch that was made in set-up is an activation all the same.
        is_first_call_of_a_model = outermost and self._step == 1 and own_children(module)
        if is_first_call_of_a_model and len(self._boundaries) < _MOST_INPUTS_CLAIMED:
            inputs = [(leaf, "") for leaf in nested_leaves(args) if isinstance(leaf, Tensor)]
            time = self._ledger.update().events - self._events_before_step
            self._boundaries.append(Boundary(time, self._owners.claim("activations", inputs)))
        if outermost and is_in_backward():
            self._has_recomputed = True
        elif outermost and len(self._calls) < _MOST_CALLS_NOTED:
            allocated, time = allocator.read_totals(self._device.index)
            self._open_call = id(module), time, module.training
            self._surveys.note_call(id(module), allocated)
        return name

    @_never_fails_the_run
    def _leave_module(self, name: str, output: Any, outermost: bool) -> None:
        if not torch.is_grad_enabled():  # otherwise the graph has its shape
            self._shapes.note_output(name, output)
        if outermost and self._open_call is not None:
            outputs = (leaf for leaf in nested_leaves(output) if isinstance(leaf, Tensor))
            builds_graph = torch.is_grad_enabled() and any(t.requires_grad for t in outputs)
            end = allocator.read_totals(self._device.index)[1]
            self._calls.append(
                ModelCall(*self._open_call[:2], end, builds_graph, self._open_call[2])
            )
            self._open_call = None

    def _kept_peak(self, why: str) -> int:
        return self._kept[why].peak if why in self._kept else -1

    def _take_snapshot(self) -> dict[str, Any]:
        snapshot = allocator.take_snapshot()
        own = [s for s in snapshot["segments"] if s["device"] == self._device.index]
        return snapshot | {"segments": own}

    def _restart_history(self, record: bool = True) -> None:
        self._is_setting_history = True
        try:
            if record:
                allocator.restart_history(_MOST_ENTRIES)
            else:
                allocator.stop_history()
        finally:
            self._is_setting_history = False

    def _around_setting_history(self, set_history: Callable[..., None], *args: Any) -> None:
        """The allocator has one history. If the workload wants it, the workload gets it."""
        if not self._is_setting_history:
            self._give_up("the workload records the allocator's history itself")
        set_history(*args)

    def _give_up(self, reason: str) -> None:
        self.caveat = Caveat(
            CaveatKind.NO_ATTRIBUTION, f"the peak is right but not attributed: {reason}"
        )
        self._stop()

    def _stop(self) -> None:
        self._undo.close()
        self._restart_history(record=False)


def _requested(segments: Segments) -> int:
    return sum(record["requested_size"] for record in allocated_blocks(segments))
