"""All probes of memory together, from set-up through each step."""

import linecache
from contextlib import ExitStack
from dataclasses import replace

import torch

from memkit.backends.devices import Device
from memkit.common.sizes import format_bytes
from memkit.probes.allocator import ledger_for
from memkit.probes.attribution.garbage import CollectionWatch
from memkit.probes.attribution.origins import forward_origin
from memkit.probes.attribution.recorder import AttributionRecorder
from memkit.probes.callers import TRAINER, authorship, running_sites
from memkit.probes.events import (
    Events,
)
from memkit.probes.findings.evidence import Typical
from memkit.probes.host import HostWatch
from memkit.probes.ledger import Window
from memkit.probes.peak_step import PeakWatch
from memkit.probes.phases import PhaseProbe
from memkit.records.attribution import AtOom
from memkit.records.caveats import Caveat, CaveatKind
from memkit.worker.protocol import Job, MemoryFigures

_COLLECTED_SHARE = 0.02  # of the peak


class Recording:
    def __init__(self, events: Events, device: Device, job: Job) -> None:
        self._device = device
        self._ledger = ledger_for(device.torch_device)
        self._whole_run, self._step = self._ledger.open(), self._ledger.open()
        self._steady_peak: int | None = None
        self._attribution = None
        self._collections = CollectionWatch(device.torch_device.index)
        self._undo = ExitStack()
        if job.backend.capabilities.has_history:
            self._undo.push(self._collections.install())
        if job.attribute and job.backend.capabilities.has_history:
            self._attribution = AttributionRecorder(
                events,
                device.torch_device,
                self._ledger,
                self._collections,
                job.snapshot,
                may_pause=job.skip_unused_work,
                may_be_skipped=job.command is not None,
            )
        is_counted = device.held_on_host() is not None
        self._host = HostWatch(events, lambda: device.held_on_host() or 0) if is_counted else None
        self.peak_watch = PeakWatch(events) if job.command else None
        self._phases = PhaseProbe(events, self._ledger, self._end_phase)

    @property
    def peak_so_far(self) -> int:
        self._ledger.update()
        return self._whole_run.peak_allocated

    @property
    def has_every_peak(self) -> bool:
        """False while attribution waits for a peak to come again that it was paused for."""
        return self._attribution is None or self._attribution.has_every_peak

    @property
    def missed_attribution(self) -> bool:
        return self._attribution is not None and self._attribution.missed_something

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        caveat = self._attribution.caveat if self._attribution else None
        caveats = [caveat] if caveat else []
        freed = self._collections.most_freed_unasked
        if freed > _COLLECTED_SHARE * self._whole_run.peak_allocated:
            message = (
                f"Python's garbage collector freed {format_bytes(freed)} at once, so the peak may "
                "depend on when it runs. memkit's own objects make it run sooner: alone, the "
                "program can peak higher"
            )
            caveats.append(Caveat(CaveatKind.COLLECTOR, message))
        return tuple(caveats)

    def end_set_up(self, has_a_forward: bool) -> None:
        self.end_step(steady=False)
        if has_a_forward:
            self._phases.count_set_up_as_forward()

    def end_step(self, steady: bool, whole: bool = True) -> None:
        """`whole` is False for what follows a script's last step."""
        self._phases.end_step()
        past, self._step = self._step, self._ledger.reopen(self._step)
        if steady:
            self._steady_peak = max(self._steady_peak or 0, past.peak_allocated)
        if self._attribution:
            self._attribution.end_step(past.peak_allocated, steady, whole)
        if self._host and steady and whole:
            self._host.end_step()
        if self.peak_watch:
            self.peak_watch.end_step(steady, whole)

    def _end_phase(self, phase: str, past: Window) -> None:
        if self._attribution:
            self._attribution.end_phase(phase, past.last.events, past.peak_allocated)
        if self.peak_watch:
            self.peak_watch.end_phase(phase, past.peak_allocated)

    def restart(self) -> None:
        """Between two steps: all so far was set-up."""
        self._steady_peak = None
        self._phases.restart()
        if self._attribution:
            self._attribution.restart()
        if self.peak_watch:
            self.peak_watch.restart()

    def before_a_real_call(self) -> None:
        if self._attribution and self._attribution.has_skipped_steps:
            self._ledger.update()
            self._attribution.drop_skipped_steps(self._step.peak_allocated)

    def describe_oom(self, requested: int) -> AtOom:
        """While the allocator waits to raise its error."""
        site, through = running_sites()
        watch = self.peak_watch
        if site is None or authorship(site.file) < TRAINER:  # autograd's thread has no such frames
            forward = forward_origin()
            site, through = forward.site or site, through or forward.library_site
        return AtOom(
            requested=requested,
            source=site and str(site),
            through=str(through) if through not in (None, site) else None,
            code=site and linecache.getline(site.file, site.number).strip(),
            allocated=torch.cuda.memory_allocated(self._device.torch_device),
            reserved=torch.cuda.memory_reserved(self._device.torch_device),
            alive=self._attribution.alive_now(self._phases.present) if self._attribution else None,
            step=watch.step if watch else None,
            phase=self._phases.present if watch else None,
            inputs=watch.inputs if watch else None,
        )

    def enter_inference(self, phase: str | None) -> None:
        self._phases.enter_inference(phase)

    def finish(self, shapes_varied: bool = False) -> MemoryFigures:
        self._phases.close()
        self._ledger.close(self._step)
        self._ledger.close(self._whole_run)
        self._device.check_figures()
        peaks, reserved = self._phases.peaks, self._whole_run.peak_reserved or 0
        explained = (
            self._attribution.finish(peaks, reserved, shapes_varied, self._typical())
            if self._attribution
            else None
        )
        self._undo.close()
        attribution, findings = explained or (None, ())
        findings += tuple(self._host.finish()) if self._host else ()
        snapshot = self._attribution.export_snapshot() if self._attribution else None
        return replace(self.so_far(), attribution=attribution, findings=findings, snapshot=snapshot)

    def _typical(self) -> Typical | None:
        if (watch := self.peak_watch) is None or not (peak := watch.peak_step.typical_peak):
            return None
        elements, inputs = watch.typical_inputs
        ratio = watch.elements_at_peak / max(elements, 1)
        return Typical(peak, inputs, watch.peak_step.inputs, ratio)

    def so_far(self) -> MemoryFigures:
        other = self._device.other_memory()
        return MemoryFigures(
            peak_allocated=self._whole_run.peak_allocated,
            peak_reserved=self._whole_run.peak_reserved,
            steady_peak_allocated=self._steady_peak,
            phase_peaks=self._phases.peaks,
            other=self._host.with_full_queues(other) if self._host else other,
        )
