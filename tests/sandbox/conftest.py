import pytest

from memkit.run.launch.command import describe_protection
from tests.sandbox.projects import without


@pytest.fixture(scope="session")
def overlay(null):
    if "an overlay takes" not in describe_protection(null):
        pytest.skip("this kernel allows no overlay")


@pytest.fixture(params=["usual", "seccomp-alone"])
def kernel(request, null):
    """The words to put before memkit."""
    return [] if request.param == "usual" else without("namespaces")


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "my project"
    (top / "out/checkpoint-1").mkdir(parents=True)
    (top / "out/checkpoint-1/model.pt").write_bytes(b"\0real")
    (top / "out/best.pt").write_bytes(b"\0best")
    (top / "out/config.json").write_text("{}")
    (top / "out/last.pt").symlink_to("best.pt")
    (tmp_path / "temporary").mkdir()
    return top
