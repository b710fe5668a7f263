"""A test's id, the same however it is run."""

import re


def id_of(nodeid: str) -> str:
    """Under `--dist loadgroup`, pytest-xdist adds "@group"."""
    return re.sub(r"(::[^\[@]+(\[.*\])?)@[^\]]*$", r"\1", nodeid)
