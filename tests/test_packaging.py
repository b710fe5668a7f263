import zipfile

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow

MEASURE = """
import memkit
print(memkit.__file__, memkit.measure(memkit.Case("transformer-small"), gpu="t4").status)
"""
NET = """
import torch
def build():
    def loss(net, batch, seq, device):
        return net(torch.ones(batch, seq, 8, device=device)).sum()
    return torch.nn.Linear(8, 8), loss
"""


def test_a_wheel_needs_no_compiler_away_from_the_checkout(null, python, tmp_path):
    pytest.importorskip("hatchling")
    python("-m", "memkit.backends.null.build", "prebuilt")
    building = "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT
    python(*building, MEMKIT_PREBUILT=str(tmp_path / "prebuilt"))
    with zipfile.ZipFile(next(tmp_path.glob("torch_memkit-*-manylinux_2_*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    variables = {"PYTHONPATH": str(tmp_path / "site"), "MEMKIT_CACHE_DIR": str(tmp_path / "cache")}
    variables |= {"PATH": "/nowhere", "CUDA_HOME": "/nowhere", "CC": "", "CXX": ""}
    output = python("-c", MEASURE, **variables).stdout
    assert output.split() == [str(tmp_path / "site/memkit/__init__.py"), "ok"]
    for name in ("py.typed", "report/templates/report.js", "backends/null/csrc/shortcut.cpp"):
        assert (tmp_path / "site/memkit" / name).exists()
    (tmp_path / "net.py").write_text(NET)
    table = python("-m", "memkit", "bench", "net:build", "--dtype", "fp32,bf16", **variables)
    assert "adamw, bf16" in table.stdout and "OOM" not in table.stdout
    assert "no C++ compiler was found" in " ".join(table.stdout.split())
