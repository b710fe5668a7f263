import pytest

from memkit.pytest_plugin.ids import id_of


@pytest.mark.parametrize("test", ["a@b/c.py::test", "c.py::Kind::test[x@y]", "c.py::test[a]b@c]"])
def test_an_xdist_group_is_no_part_of_an_id(test):
    assert id_of(test) == id_of(f"{test}@gpu") == test
