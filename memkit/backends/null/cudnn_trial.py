"""Tries cuDNN without a device in a child process, since some releases crash on some cards."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from memkit.backends.null.card import card_variables
from memkit.backends.null.runtime import FOLDER_VARIABLE
from memkit.catalog.gpus import GpuProfile
from memkit.common.sizes import GIB
from memkit.records.caveats import Caveat, CaveatKind

_PASSED = "passed"
_TIMEOUT = 120
_ROOM = 8 * GIB
_COMMAND = (sys.executable, "-P", "-m", __name__)
# These come from outside, and say nothing about cuDNN.
_INTERRUPTIONS = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL, -signal.SIGHUP)


class CudnnTrial:
    """Make it once the card is chosen, and before the workload can change the environment."""

    def __init__(self, gpu: GpuProfile) -> None:
        self._card = f"sm{gpu.sm}x{gpu.multiprocessors}"  # its size makes no difference
        # The outcome is kept for all runs, so no setting of this one may decide it. With no job to
        # join, the child is not measured.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MEMKIT_", "TORCH_", "PYTORCH_"))
        }
        self._environment |= card_variables(replace(gpu, memory=gpu.context + _ROOM))
        self._environment["CUDA_VISIBLE_DEVICES"] = "0"
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        self._failure: str | None = None

    def passes(self, version: int) -> bool:
        """The outcome is kept beside the null device's library, for each release and card."""
        file = self._folder / f"cudnn-{version}-{self._card}.txt"
        try:
            outcome = _read(file) or self._try_once(file)
        except (OSError, subprocess.TimeoutExpired) as error:
            self._failure = f"its trial did not finish ({error})"
        else:
            if outcome != _PASSED:
                self._failure = f"its trial {outcome}; delete {file} to try again"
        return self._failure is None

    def caveats(self) -> list[Caveat]:
        if self._failure is None:
            return []
        message = f"this cuDNN cannot size workspaces for this card without a GPU: {self._failure}"
        return [Caveat(CaveatKind.CUDNN_TRIAL, message)]

    def _try_once(self, file: Path) -> str:
        if not os.access(self._folder, os.W_OK):
            return self._try()
        with FileLock(f"{file}.lock"):
            if outcome := _read(file):  # another worker was first
                return outcome
            outcome = self._try()
            with suppress(OSError):
                file.write_text(f"{outcome}\n", "utf-8")
            return outcome

    def _try(self) -> str:
        done = subprocess.run(
            _COMMAND,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
        if done.returncode in _INTERRUPTIONS:
            raise InterruptedError(signal.strsignal(-done.returncode))
        if done.returncode < 0:
            return f"crashed ({signal.strsignal(-done.returncode)})"
        if done.returncode > 0:
            last_line = done.stderr.strip().rpartition("\n")[2]
            return f"failed ({last_line})"
        return _PASSED


def _read(file: Path) -> str | None:
    """None also for a file whose line is not whole yet."""
    text = file.read_text("utf-8", "replace") if file.exists() else ""
    return text.strip() if text.endswith("\n") else None


def _use_cudnn() -> None:
    """What the child does: convolutions and attention, forward and backward."""
    for dtype in (torch.float32, torch.float16):
        images = torch.empty(8, 32, 32, 32, device="cuda", dtype=dtype, requires_grad=True)
        for groups in (1, 32):
            layer = torch.nn.Conv2d(32, 32, 3, groups=groups, device="cuda", dtype=dtype)
            layer(images).sum().backward()
    heads = torch.empty(2, 4, 128, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    call = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.0, False, False)
    if torch.backends.cuda.can_use_cudnn_attention(call):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()
    if not ctypes.CDLL(None).memkit_null_has_real_engines():
        sys.exit("cuDNN refused the description of the card")


if __name__ == "__main__":
    _use_cudnn()
    os._exit(0)  # autograd's thread can abort a Python that ends right after a backward pass
