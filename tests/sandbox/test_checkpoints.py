import io
import os
import shutil
import subprocess

import pytest
import torch

import memkit
from tests.conftest import ok


def by_path(state, path):
    torch.save(state, path)


def by_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def from_the_host(state, path):
    torch.save({name: tensor.cpu() for name, tensor in state.items()}, path)


def by_rename(state, path):
    torch.save(state, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


def by_buffer(state, path):
    torch.save(state, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue())


def after_clearing(state, path):
    shutil.rmtree(path.parent)
    if path.exists():
        path.unlink()
    torch.save(state, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "save", [by_path, by_file, from_the_host, by_rename, by_buffer, after_clearing]
)
def test_a_real_checkpoint_survives_and_no_new_one_appears(null, tmp_path, save, capsys):
    torch.save({"weight": torch.arange(3.0)}, real := tmp_path / "best.pt")
    before = real.read_bytes()

    def workload(device):
        for path in (real, tmp_path / "new.pt"):
            save({"weight": torch.randn(5, device=device)}, path)
            assert torch.load(path)["weight"].shape == (5,)
        return lambda: None

    result = ok(memkit.measure(workload, backend="null"))
    assert real.read_bytes() == before
    assert [path for path in tmp_path.iterdir() if path.stat().st_size] == [real]
    assert "checkpoint" in {caveat.kind for caveat in result.caveats}
    assert "best.pt is not written" in capsys.readouterr().err


def test_safetensors_are_redirected_and_real_data_is_written(on_null, tmp_path):
    library = pytest.importorskip("safetensors.torch")

    def run(device):
        torch.save(torch.arange(4), tmp_path / "tokens.pt")
        library.save_file({"w": torch.randn(5, device=device)}, tmp_path / "model.safetensors")
        return library.load_file(tmp_path / "model.safetensors")["w"].shape

    assert on_null(run) == (5,)
    assert os.listdir(tmp_path) == ["tokens.pt"]
    assert torch.load(tmp_path / "tokens.pt").tolist() == [0, 1, 2, 3]


def test_native_code_cannot_replace_a_checkpoint_and_ordinary_writes_are_real(on_null, tmp_path):
    torch.save(torch.arange(3.0), real := tmp_path / "best.pt")
    (log := tmp_path / "log.txt").write_text("old")
    before = real.read_bytes()

    def run(device):
        log.write_text("new")
        real.chmod(0o600)
        with pytest.raises(RuntimeError, match="not permitted"):
            torch.PyTorchFileWriter(str(real))
        return subprocess.run(["mv", log, real]).returncode

    assert on_null(run) == 1
    assert (real.read_bytes(), log.read_text()) == (before, "new")
