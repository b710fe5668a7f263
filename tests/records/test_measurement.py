import json
from pathlib import Path

import pytest

import memkit
from tests.conftest import ok

SAMPLE = Path(__file__).parent.parent / "data" / "measurement-schema-1.json"


def keys(record):
    nested = ("case", "environment", "phase_peaks")
    inner = {f"{name}.{key}" for name in nested for key in record[name]}
    return {*record, *inner, *(f"caveats.{key}" for key in record["caveats"][0])}


@pytest.mark.slow
def test_a_result_still_has_every_key_of_schema_1():
    record = ok(memkit.measure(memkit.Case("transformer-small"), backend="cpu", steps=1)).to_dict()
    assert record["schema"] == 1
    assert keys(record) >= keys(json.loads(SAMPLE.read_text()))


def test_a_sweep_becomes_a_frame_with_exact_sizes_and_gaps_for_failures():
    pandas = pytest.importorskip("pandas")
    results = memkit.sweep([memkit.Case("transformer-small"), lambda device: 1 / 0], backend="cpu")
    frame = results.to_pandas()
    assert list(frame.status) == ["ok", "error"]
    assert frame.peak_allocated[0] == results[0].peak_allocated
    assert frame.peak_allocated[1] is pandas.NA
    assert frame.optimizer[0] == "adamw"
