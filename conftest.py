"""Options of the benchmark suite. They stand here because pytest reads no deeper file in time."""

import pytest

from memkit.pytest_plugin.options import check_json_path


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("memkit")
    group.addoption(
        "--memkit-size",
        choices=("full", "small"),
        help="the size of the suite's models (default: small on the cpu backend, otherwise full)",
    )
    group.addoption(
        "--memkit-optimizer",
        metavar="KEY,...",
        action="append",
        help="run these optimizers only: keys in any letter case, or package.module:Class",
    )


def pytest_configure(config: pytest.Config) -> None:
    # In `pytest --benchmark-json benchmarks/` the folder is taken for the file, and no benchmark is
    # collected that would make the plugin check.
    check_json_path(config)
