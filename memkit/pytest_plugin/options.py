"""The plugin's options, from the command line or from pytest's configuration file."""

from pathlib import Path
from typing import Any

import pytest

from memkit.backends.capabilities import AUTO, takes_a_gpu_name
from memkit.common.writing import why_not_writable

_OPTIONS = {
    "backend": ("BACKEND", "auto, cuda, null or cpu (default: the first of them that works)"),
    "gpu": ("GPU", "the card that the null backend plays, such as rtx4090; see `memkit gpus`"),
    "baseline": ("FILE", "fail each test whose peak has grown since this baseline"),
    "tolerance": ("TOLERANCE", "a percentage, a size or both, or 0 (default: 1 percent, 2 MiB)"),
    "gate": ("NAME,...", "gate these too: phases, one phase, reserved, host, flops, transfers"),
}
# The options that write to the baseline.
UPDATE, KEEP_IMPROVEMENTS, PRUNE = "--memkit-update", "--memkit-keep-improvements", "--memkit-prune"
WRITING_OPTIONS = {
    UPDATE: "write what this run measures to the baseline, and keep its other entries",
    KEEP_IMPROVEMENTS: "gate as usual, and write only the improvements to the baseline",
    PRUNE: "remove the entries of tests that no longer exist from the baseline",
}
DEFAULT_FILE = Path("benchmark.json")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("memkit")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--memkit-{name}", metavar=metavar, help=text)
        parser.addini(f"memkit_{name}", text, default=None)
    for option, text in WRITING_OPTIONS.items():
        group.addoption(option, action="store_true", help=text)
    group.addoption(
        "--memkit-matrix",
        choices=("default", "full"),
        default="default",
        help="full: every combination of each `matrix`, not only its `default` ones",
    )
    group.addoption(
        "--memkit-model",
        metavar="MODEL",
        help="run each `matrix` on this: hf:NAME, package.module:build or a preset",
    )


def writing_options(config: pytest.Config) -> list[str]:
    return [option for option in WRITING_OPTIONS if config.getoption(option)]


def setting(config: pytest.Config, name: str) -> str | None:
    given = config.getoption(f"memkit_{name}")
    value = config.getini(f"memkit_{name}") if given is None else given
    return None if value is None else str(value)


def backend_and_gpu(config: pytest.Config) -> tuple[str, str | None]:
    """Either one on the command line overrules the other in the file, if they conflict."""
    backend, gpu = setting(config, "backend") or AUTO, setting(config, "gpu")
    if config.option.memkit_backend and not takes_a_gpu_name(config.option.memkit_backend):
        gpu = config.option.memkit_gpu
    elif config.option.memkit_gpu and not config.option.memkit_backend:
        backend = AUTO
    return backend, gpu


def baseline_path(config: pytest.Config) -> Path | None:
    """A path in the configuration file is relative to that file. An empty one means no gate."""
    if not (name := setting(config, "baseline")):
        return None
    in_file = config.option.memkit_baseline is None and config.inipath
    return (
        config.inipath.parent if in_file and config.inipath else config.invocation_params.dir
    ) / name


def make_json_path_optional(parser: pytest.Parser, plugins: pytest.PytestPluginManager) -> None:
    plugins.register(_OptionAmender(parser), "memkit-json-option")


class _OptionAmender:
    """pytest-benchmark may load before or after us, so this looks again after each plugin."""

    def __init__(self, parser: pytest.Parser) -> None:
        self._parser = parser

    def pytest_plugin_registered(self) -> None:
        option: Any
        for option in self._parser.getgroup("benchmark").options:
            if "--benchmark-json" in option.names():
                # There is no public way to amend an option; the private one differs by release.
                settings = vars(option._action) if hasattr(option, "_action") else option._attrs
                settings.update(nargs="?", const=DEFAULT_FILE)


def check_json_path(config: pytest.Config) -> None:
    """pytest-benchmark opens the file only after the run, and overwrites whatever is there."""
    path: Path | None = config.getoption("benchmark_json", None)
    if path is not None and (problem := _problem_with(path)):
        raise pytest.UsageError(
            f"--benchmark-json cannot write to {path}: {problem}. Name a .json file, or put "
            f"--benchmark-json last to write {DEFAULT_FILE}"
        )


def _problem_with(path: Path) -> str | None:
    if "::" in path.name or path.suffix == ".py":
        return "it looks like a test, not like a result file"
    # Any file that is named .json may be replaced, as pytest-benchmark itself would.
    return why_not_writable(path, start=b"" if path.suffix.lower() == ".json" else b"{")
