"""The gate, as one pytest run sees it."""

import shlex
from pathlib import Path

import pytest

from memkit.common.sizes import format_bytes, parse_bytes
from memkit.gate.baseline import entry_of, read_contents, read_for_update
from memkit.gate.comparison import FAILING, Judge, Judgement
from memkit.gate.policy import parse_policy
from memkit.pytest_plugin.options import (
    KEEP_IMPROVEMENTS,
    UPDATE,
    WRITING_OPTIONS,
    setting,
    writing_options,
)
from memkit.records.measurement import Measurement, Verdict
from memkit.report.comparison import verdict_text
from memkit.report.measurement import render_measurement
from memkit.report.verdicts import peak_text, verdict_line


class Gate:
    def __init__(self, config: pytest.Config, path: Path) -> None:
        self.path, self.writing = path, writing_options(config)
        self.updating = UPDATE in self.writing
        if self.updating and KEEP_IMPROVEMENTS in self.writing:
            raise ValueError(f"{UPDATE} accepts regressions too; pass it or {KEEP_IMPROVEMENTS}")
        self.policy = parse_policy(setting(config, "tolerance"), setting(config, "gate"))
        self.existed = path.exists()
        read = read_contents if self.existed and not self.writing else read_for_update
        baseline = read(path)
        self.entries, self.judge = baseline.entries, Judge(baseline, self.policy)
        self._config = config

    def command_with(self, option: str) -> str:
        """This run's command, with another way of writing to the baseline."""
        words = [str(word) for word in self._config.invocation_params.args]
        words = [word for word in words if word not in WRITING_OPTIONS]
        end = words.index("--") if "--" in words else len(words)
        return shlex.join(["pytest", *words[:end], option, *words[end:]])

    def verdict(self, name: str, result: Measurement) -> Judgement:
        return self.judge.judge(name, entry_of(result))

    def objection(self, name: str, result: Measurement) -> str | None:
        if self.updating or (verdict := self.verdict(name, result)).ruling not in FAILING:
            return None
        text = verdict_text(verdict) if self.existed else f"the baseline {self.path} does not exist"
        lead = "If this is intended" if verdict.ruling == "regressed" else "To record this run"
        return f"{text}\n{lead}: {self.command_with(UPDATE)}"


def vram_limit(item: pytest.Item) -> int | None:
    if (mark := item.get_closest_marker("vram_limit")) is None:
        return None
    if len(mark.args) != 1 or mark.kwargs:
        raise ValueError("vram_limit takes one size, as in vram_limit('20GiB')")
    size = mark.args[0]
    if str(size).strip().isdigit() and 0 < int(size) < 2**20:
        raise ValueError(f"vram_limit({size!r}) has no unit; write it as in '{size}GiB'")
    return parse_bytes(size)


def limit_objection(limit: int, result: Measurement) -> str | None:
    """A lower bound passes only with its allowance."""
    if result.peak_allocated is None:
        return f"{result.status}, with a VRAM limit of {format_bytes(limit)}: {result.message}"
    if result.verdict is Verdict.DOES_NOT_FIT:
        return f"{verdict_line(result)}; so it cannot be held to {format_bytes(limit)}"
    if result.at_oom and (asked := result.at_oom.wanted) > limit:
        return (
            f"it caught an out-of-memory error, at which it had asked for {format_bytes(asked)} in "
            f"all, over the limit of {format_bytes(limit)}"
        )
    excess = result.peak_allocated + (result.workspace_allowance or 0) - limit
    if excess <= 0:
        return None
    return (
        f"the peak is {peak_text(result)}, which is {format_bytes(excess)} over the limit of "
        f"{format_bytes(limit)}\n\n{render_measurement(result)}"
    )
