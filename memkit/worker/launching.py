"""All that a known launcher gets. A Session would cost it seconds and a few hundred MiB."""

from __future__ import annotations

from pathlib import Path

from memkit.backends.null.card import play_card
from memkit.distributed.launchers import adapt_launchers
from memkit.worker.protocol import read_job


def prepare_launcher(folder: str) -> None:
    if played := read_job(Path(folder)).backend.profile:
        play_card(played)
        adapt_launchers()
