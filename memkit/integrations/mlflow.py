"""MLflow. In the sandbox its server is read, and each write gets the answer that it would give."""

import json
import re
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from memkit.integrations import PASS_ON, Library, Reply, Request

_API = re.compile(r"/api/[23]\.0/mlflow(?:-artifacts)?/(.*)")
_NEW_EXPERIMENT = "9" * 18


class _Server:
    def __init__(self, folder: Path) -> None:
        self._artifacts = folder / "mlflow"
        self._made: dict[str, Any] = {}  # what a read gives, by its id or its name

    def __call__(self, request: Request) -> Reply | None:
        if not (found := _API.search(request.path)):
            return None
        if request.method == "GET":
            asked = parse_qs(urlsplit(request.target).query).values()
            keys = [found[1].rpartition("/")[2], *(value for values in asked for value in values)]
            made = next((self._made[key] for key in keys if key in self._made), None)
            return Reply(made, is_for_a_read=True) if made else None
        if found[1].endswith("/search"):
            return PASS_ON
        key = uuid.uuid4().hex
        place = {"artifact_uri": (self._artifacts / key).as_uri()}
        if found[1] == "experiments/create":
            name = json.loads(request.body())["name"]
            experiment = {
                "experiment_id": _NEW_EXPERIMENT,
                "name": name,
                "lifecycle_stage": "active",
            }
            self._made[name] = self._made[_NEW_EXPERIMENT] = {"experiment": experiment}
            return Reply(experiment)
        if found[1] == "runs/create":
            about = {"run_id": key, "status": "RUNNING", "lifecycle_stage": "active", **place}
            self._made[key] = {"run": {"info": json.loads(request.body()) | about}}
        elif found[1] == "logged-models":
            about = {"model_id": key, "status": "LOGGED_MODEL_PENDING", **place}
            self._made[key] = {"model": {"info": json.loads(request.body()) | about}}
        return Reply(self._made.get(key) or self._made.get(found[1].rpartition("/")[2], {}))


LIBRARY = Library(
    name="mlflow",
    tested="3.19",
    service=_Server,
    offline=lambda *_: {"MLFLOW_DISABLE_TELEMETRY": "true"},
)
