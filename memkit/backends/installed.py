"""What is installed and how it is set, learned without the seconds that importing it takes."""

import functools
import importlib.metadata
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from memkit.common.errors import BackendUnavailableError

_OPTIONAL = ("bitsandbytes", "peft", "prodigyopt", "torchao", "transformers", "triton")
# These change what torch allocates.
_ALLOCATOR_VARIABLES = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
    "TORCH_CUBLAS_WORKSPACE_CACHE",
)


@dataclass(frozen=True)
class InstalledTorch:
    version: str
    cuda: str | None
    folder: Path

    @property
    def cuda_major(self) -> int:
        return int(self.cuda.partition(".")[0]) if self.cuda else 0


@functools.cache
def installed_torch() -> InstalledTorch:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BackendUnavailableError("torch is not installed: `pip install torch`")
    folder = Path(spec.origin).parent
    facts = runpy.run_path(str(folder / "version.py"))
    return InstalledTorch(facts["__version__"], facts["cuda"], folder)


@functools.cache
def library_versions() -> Mapping[str, str | None]:
    """The optional packages that a figure can depend on; None for one that is absent."""
    return {name: installed_version(name) for name in _OPTIONAL}


def imported_versions(holding_memory: Iterable[str]) -> dict[str, str]:
    """Of those packages and the optional ones, as far as this process has imported them."""
    found = {}
    for name in dict.fromkeys([*_OPTIONAL, *holding_memory]):
        if name in sys.modules and name not in ("torch", "memkit"):
            version = getattr(sys.modules[name], "__version__", None) or installed_version(name)
            if isinstance(version, str):
                found[name] = version
    return found


def allocator_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ}


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
