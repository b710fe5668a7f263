"""What holds for every library."""

import pytest

import memkit
from memkit.cli import doctor
from memkit.compat.patching import Patch
from memkit.integrations import Library, libraries

PATCHED = [library for library in libraries() if library.patches]


@pytest.mark.slow
@pytest.mark.parametrize("library", PATCHED, ids=lambda library: library.name)
def test_each_patch_finds_its_target_in_the_installed_release(library):
    pytest.importorskip(library.name)
    wanted = [patch for patch in library.patches if patch.is_required or library.name != "torch"]
    assert [miss.target for patch in wanted for miss in patch.misses()] == []


def test_they_import_neither_torch_nor_their_libraries(python):
    code = "import sys, memkit.integrations as all; all.libraries(); print(*sys.modules)"
    names = {library.name.replace("-", "_") for library in libraries()}
    assert names.isdisjoint(python("-c", code).stdout.split())


def test_doctor_shows_a_patch_that_finds_no_target():
    moved = Library(name="pytest", tested="1", patches=(Patch("saves files", "pytest.moved"),))
    assert doctor.describe_patches(moved) == (
        "\n  missing: pytest.moved, where memkit saves files; a run that needs it stops"
    )


CATCHING = """
try:
    import diffusers
except Exception:
    pass
import torch
torch.ones(1, device="cuda")
print("went on")
"""


@pytest.mark.slow
def test_a_run_stops_at_a_release_that_has_moved_a_required_target(
    null, run, tmp_path, monkeypatch
):
    (tmp_path / "diffusers.py").write_text("import torch\n__version__ = '99.0'")
    done, result = run(CATCHING, "--gpu=t4")
    assert (done.returncode, done.stdout, result["status"]) == (1, "", "unsupported")
    assert result["message"].startswith("diffusers 99.0 has no diffusers.models.modeling_utils")
    monkeypatch.syspath_prepend(tmp_path)
    function = memkit.measure(lambda device: exec(CATCHING) or (lambda: None), gpu="t4")
    assert (function.status, function.message) == (result["status"], result["message"])
