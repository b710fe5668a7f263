"""What the null device does for a command, beyond what it does for a function."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from memkit.backends.null.caveats import CaveatLog
from memkit.backends.null.host_weights import HostWeights
from memkit.backends.null.runtime import Runtime
from memkit.backends.null.weights.loaders import WeightLoaders
from memkit.common.sizes import MIB
from memkit.compat.compiler import hide_from_compiler
from memkit.compat.patches import Patch
from memkit.distributed.launchers import adapt_launchers
from memkit.records.caveats import Caveat, CaveatKind
from memkit.sandbox.record import Moment

_MOST_CHECKSUMMED = 256 * MIB
_UNREAD = Caveat(
    CaveatKind.UNREAD_WEIGHTS,
    "large weights were not downloaded or read, since no size depends on their values; "
    "--real-weights reads them",
)
_ZEROS_ON_THE_HOST = (
    "a module ran on the CPU with a large weight that was left as zeros, so what it computed is "
    "made up; if a size depends on that, pass --real-weights"
)


class CommandSupport:
    def __init__(self, runtime: Runtime, log: CaveatLog, folder: Path, real_weights: bool) -> None:
        self._runtime, self._log, self._folder = runtime, log, folder
        self._moments: set[Moment] = set()
        self._has_skipped_a_file = False
        self._host: HostWeights | None = None
        self._mapped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._watch: Any = None
        log.on_made_up_value = lambda: self._note(Moment.MADE_UP_VALUE)
        log.on_download = self._note_weights
        Patch.ZIP_CHECKSUMS.apply(self._wants_checksums)
        Patch.HUB_UPLOAD.apply_on_import(self._skip_upload)
        adapt_launchers()
        if not real_weights:
            self._host = HostWeights(runtime, self._note_zeros)
            WeightLoaders(folder, self._note_unread_file)

        for loader in (Patch.LOAD_TRANSFORMER, Patch.LOAD_DIFFUSER):
            loader.apply_on_import(self._count_mapped_weights)

    def caveats(self) -> list[Caveat]:
        return [_UNREAD] if self._has_skipped_a_file else []

    def _note(self, moment: Moment) -> None:
        if moment not in self._moments:
            self._moments.add(moment)
            moment.note(self._folder)

    def _note_weights(self) -> None:
        self._note(Moment.MADE_UP_VALUE)
        self._note(Moment.MADE_UP_WEIGHTS)

    def _note_unread_file(self) -> None:
        self._has_skipped_a_file = True
        self._note_zeros()

    def _note_zeros(self) -> None:
        self._log.has_unread_weights = True
        self._note_weights()
        if self._watch is None:
            hide_from_compiler(self._check_module)
            self._watch = register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not torch.compiler.is_compiling():
            self._check_module(module, args)

    def _check_module(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if self._host is not None and self._host.computes_with_zeros(module, args):
            self._log.add(CaveatKind.ZEROS_ON_HOST, _ZEROS_ON_THE_HOST)

    def _count_mapped_weights(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Weights that stay on the host may be views of their file, past torch's allocator."""
        loaded = load(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        # Those that were spilled are kept by accelerate's hooks, and not by the model.
        is_spilled = "cpu" in (getattr(model, "hf_device_map", None) or {}).values()
        for weight in gc.get_objects() if is_spilled else model.parameters():
            if type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and not weight.is_sparse:
                storage = weight.untyped_storage()
                if not storage.resizable() and storage not in self._mapped:
                    self._mapped.add(storage)
                    self._runtime.count_host(storage.nbytes())
                    weakref.finalize(storage, self._runtime.count_host, -storage.nbytes())
        return loaded

    def _skip_upload(self, _: object, api: Any, *args: Any, **kwargs: Any) -> Any:
        """`push_to_hub` would put made-up weights in the place of the user's real ones."""
        import huggingface_hub

        name = kwargs.get("repo_id") or args[0]
        self._log.add(
            CaveatKind.CHECKPOINT, f"values are made up here, so nothing was uploaded to {name}"
        )
        commit = huggingface_hub.CommitInfo(f"{api.endpoint}/{name}/commit/0", "", "", "0")
        if not kwargs.get("run_as_future"):
            return commit
        future: Future[Any] = Future()
        future.set_result(commit)
        return future

    def _wants_checksums(self, wanted: Callable[[], bool]) -> bool:
        """A checksum would read every page of a large model. torch.load never checks it."""
        is_made_up = Moment.MADE_UP_WEIGHTS in self._moments
        return wanted() and not is_made_up and torch.cuda.memory_allocated() < _MOST_CHECKSUMMED
