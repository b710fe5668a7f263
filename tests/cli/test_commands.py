import os

import pytest

from memkit.catalog.gpus import gpu_profiles
from memkit.cli import main
from memkit.integrations import libraries
from tests.samples import attributed, write_results


def test_gpus_lists_every_profile_with_its_source(capsys):
    assert main(["gpus"]) == 0
    output = capsys.readouterr().out
    assert all(card.name in output and card.source in output for card in gpu_profiles())
    assert "rtx4090 NVIDIA GeForce RTX 4090 8.9 128 23.64 GiB 640.00 MiB" in " ".join(
        output.split()
    )


def test_doctor_runs_the_null_backend(null, capsys):
    assert main(["doctor"]) == 0
    assert "null works, a100-80gb" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_doctor_names_a_missing_compiler(null, python, tmp_path):
    variables = {
        "PATH": "",
        "CC": "",
        "MEMKIT_CACHE_DIR": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = python("-m", "memkit", "doctor", check=False, **variables)
    assert done.returncode == 1
    assert "no C compiler was found" in done.stdout and "selects cpu" in done.stdout


def test_the_package_the_plugin_and_the_command_load_without_torch(python):
    code = (
        "import sys, memkit.cli, memkit.pytest_plugin; memkit.Case(); print('torch' in sys.modules)"
    )
    assert python("-c", code).stdout == "False\n"


def test_doctor_lists_the_patches(capsys):
    assert main(["doctor", "--patches"]) == 0
    listed = capsys.readouterr().out.split()
    assert all(
        target in listed
        for each in libraries()
        for patch in each.patches
        for target in patch.targets
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_one_line(tmp_path, capsys):
    results = write_results(tmp_path / "results.json", {"test": attributed()})
    assert main(["report", results, "-o", "/dev/full"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "the disk that holds /dev/full is full" in line
