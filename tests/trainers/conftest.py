import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DRIVERS = Path(__file__).with_name("drivers")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = shutil.copytree(DRIVERS, tmp_path_factory.mktemp("trainers") / "project")
    subprocess.run([sys.executable, "make_model.py", "model"], cwd=folder, check=True)
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text((json.dumps({"text": "w1 w2 " * 100}) + "\n") * 1000)
    return folder
