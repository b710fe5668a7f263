"""Comet. In the sandbox it logs offline, into a folder that is held back."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from memkit.integrations import Allows, Library


def _offline(variables: Mapping[str, str], allows: Allows) -> dict[str, str]:
    server = urlsplit(variables.get("COMET_URL_OVERRIDE") or "https://www.comet.com")
    if allows(server.hostname or "", server.port or 443):
        return {}
    return {"COMET_START_ONLINE": "0", "COMET_ERROR_TRACKING_ENABLE": "false"}


LIBRARY = Library(name="comet_ml", tested="3.59", offline=_offline)
