"""What card_probe.py found, and why that leaves torch without a GPU: the cause, then the fix."""

import re
import runpy
from collections.abc import Sequence
from dataclasses import dataclass

from memkit.backends.installed import InstalledTorch

# From NVIDIA's "CUDA Compatibility": any driver of the same major version of CUDA will do.
_OLDEST_DRIVER = {12: 525, 13: 580}
_NO_DEVICE = 100
# Values of CUresult, from cuda.h.
_DRIVER_FAULTS = {
    34: "the libcuda that was loaded is the CUDA toolkit's stub, not a driver; take its `stubs` "
    "folder off LD_LIBRARY_PATH",
    46: "the GPU is unavailable, as when another process has it in exclusive mode; see nvidia-smi",
    802: "the system is not ready for CUDA; check that the driver's services run, such as "
    "nvidia-fabricmanager",
    803: "libcuda and the running display driver are of different versions; reboot after a driver "
    "update, or take a `cuda-compat` folder off LD_LIBRARY_PATH",
    804: "this GPU does not support CUDA's forward compatibility; remove the `cuda-compat` "
    "package, and update the driver",
}
_BUILDS = "https://pytorch.org/get-started/locally"


@dataclass(frozen=True)
class CardFacts:
    """For a MIG slice, the name, memory and multiprocessors are the slice's."""

    name: str
    uuid: str
    is_mig_slice: bool
    major: int
    minor: int
    memory: int
    multiprocessors: int
    threads: int
    shared_memory: int
    shared_memory_per_block: int
    l2_cache: int

    @property
    def sm(self) -> int:
        return 10 * self.major + self.minor


@dataclass(frozen=True)
class Survey:
    driver_cuda: int | None = None  # the newest that the driver supports: 12080 is CUDA 12.8
    driver_status: int = 0
    torch_error: str | None = None
    has_mig_mode: bool = False
    kernels: Sequence[str] = ()  # as in "sm_86" and "compute_120"
    cards: Sequence[CardFacts] = ()


def why_not_cuda(torch: InstalledTorch) -> str:
    """For a torch that was built without it."""
    if hip := runpy.run_path(str(torch.folder / "version.py")).get("hip"):
        return (
            f"torch {torch.version} is built for AMD's ROCm (HIP {hip}), which memkit does not "
            "support; use the cpu backend, or torch's CUDA build to play an NVIDIA card"
        )
    return f"torch {torch.version} is not a CUDA build; install one from {_BUILDS}"


def has_kernels(card: CardFacts, kernels: Sequence[str]) -> bool:
    """Machine code runs within its major version, and the driver compiles PTX for any later card.

    A suffix narrows that: "a" to the very architecture, and "f" to its major version.
    """
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(kernels)):
        built = int(number)
        if suffix == "a":
            runs = built == card.sm
        elif kind == "sm" or suffix == "f":
            runs = built <= card.sm and built // 10 == card.major
        else:
            runs = built <= card.sm
        if runs:
            return True
    return False


def why_no_card(survey: Survey, torch: InstalledTorch, visible: str | None) -> str:
    """`visible` is the value of CUDA_VISIBLE_DEVICES."""
    if survey.driver_status in _DRIVER_FAULTS:
        return _DRIVER_FAULTS[survey.driver_status]
    if survey.driver_cuda is None:
        if survey.driver_status:
            return f"the NVIDIA driver fails with error {survey.driver_status}; see nvidia-smi"
        return "no NVIDIA driver is installed"
    if survey.driver_cuda // 1000 < torch.cuda_major:
        return _old_driver(survey.driver_cuda, torch)
    if survey.cards:
        card = survey.cards[0]
        return (
            f"torch {torch.version} has no kernels for the {card.name} (compute capability "
            f"{card.major}.{card.minor}), only for {' '.join(survey.kernels)}; install a build "
            f"that has, from {_BUILDS}"
        )
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU; unset it"
    if survey.driver_status == _NO_DEVICE:
        problem = "the NVIDIA driver finds no GPU"
    else:
        problem = f"torch cannot start CUDA ({survey.torch_error or 'it finds no GPU'})"
    if visible is not None:
        problem += f" with CUDA_VISIBLE_DEVICES={visible!r}"
    if survey.has_mig_mode:
        return (
            f"{problem}; a GPU here is in MIG mode, so set CUDA_VISIBLE_DEVICES to the MIG-... "
            "name of one slice from `nvidia-smi -L`, or have a slice made if it lists none"
        )
    return f"{problem}; see what `nvidia-smi -L` lists"


def _old_driver(driver_cuda: int, torch: InstalledTorch) -> str:
    major, minor = driver_cuda // 1000, driver_cuda % 1000 // 10
    oldest = _OLDEST_DRIVER.get(torch.cuda_major)
    fix = f"update the driver to {oldest} or later" if oldest else "update the driver"
    if major in _OLDEST_DRIVER:
        fix += f", or install a torch built for CUDA {major}"
    return (
        f"the NVIDIA driver is too old: it supports CUDA up to {major}.{minor}, and torch "
        f"{torch.version} is built for CUDA {torch.cuda}; {fix}"
    )
