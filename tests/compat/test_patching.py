"""Patches of a library that is made up here."""

import importlib
import sys

import pytest

from memkit.common.errors import UnsupportedError
from memkit.compat import patching
from memkit.compat.patching import Patch


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "madeup").mkdir()
    (folder / "__init__.py").write_text("__version__ = '7.1'")
    (folder / "files.py").write_text("def save(): return 'saved'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "misses", [])
    yield folder
    for name in ("madeup", "madeup.files"):
        sys.modules.pop(name, None)


def test_it_takes_hold_when_the_library_is_imported(library):
    Patch("shouts", "madeup.files.save").apply_on_import(lambda save: save().upper())
    assert "madeup" not in sys.modules
    assert (importlib.import_module("madeup.files").save(), patching.misses) == ("SAVED", [])


def test_it_waits_for_a_module_that_is_half_imported(library):
    """A Session opens in the middle of whichever import brings torch."""
    (library / "files.py").write_text(
        "from memkit.compat.patching import Patch\n"
        "Patch('shouts', 'madeup.files.save').apply_on_import(lambda save: save().upper())\n"
        "def save(): return 'saved'"
    )
    assert (importlib.import_module("madeup.files").save(), patching.misses) == ("SAVED", [])


@pytest.mark.parametrize(
    "target", ["madeup.files.store", "madeup.disks.save", "madeup.files.Api.save"]
)
def test_a_required_one_that_misses_names_the_library_and_its_version(library, target):
    Patch("keeps weights safe", target).apply_on_import(print)
    with pytest.raises(UnsupportedError, match=f"madeup 7.1 has no {target}, where memkit keeps"):
        importlib.import_module("madeup.files")


def test_any_other_that_misses_is_recorded(library):
    patch = Patch("saves time", "madeup.files.store", is_required=False)
    patch.apply_on_import(print)
    importlib.import_module("madeup.files")
    assert [miss.target for miss in patching.misses] == ["madeup.files.store"]
    assert patch.misses() == patching.misses


def test_a_module_of_the_users_own_with_a_librarys_name_is_no_miss(library):
    (library / "__init__.py").write_text("")
    Patch("keeps weights safe", "madeup.disks.save").apply_on_import(print)
    importlib.import_module("madeup")
    assert patching.misses == []
