"""Lets the proxy read a job's HTTPS, with an authority that is made for one run.

Its key never leaves the supervisor's memory, and only the job is told to trust it.
"""

import functools
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import certifi
import trustme

# Where OpenSSL, requests, curl, boto3, git, pip, httplib2, gRPC and Node find their authorities.
_TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("PIP_CERT", "HTTPLIB2_CA_CERTS", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NODE_EXTRA_CA_CERTS"),
)


class Certificates:
    def __init__(self, folder: Path, inherited: Mapping[str, str]) -> None:
        self._authority = trustme.CA(organization_name="memkit, for one run")
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._usual, bundle = folder / "authorities.pem", folder / "authorities-and-memkit.pem"
        system = ssl.get_default_verify_paths().openssl_cafile, "/etc/ssl/certs/ca-certificates.crt"
        named = [inherited.get(name) for name in _TRUST_VARIABLES]
        files = {
            os.path.realpath(f)
            for f in (*named, *system, certifi.where())
            if f and os.path.isfile(f)
        }
        usual = b"\n".join(Path(file).read_bytes() for file in sorted(files))
        self._usual.write_bytes(usual)
        bundle.write_bytes(self._authority.cert_pem.bytes() + usual)
        own_settings = Path(inherited.get("WGETRC") or os.path.expanduser("~/.wgetrc"))
        settings = own_settings.read_bytes() if own_settings.is_file() else b""
        (folder / "wgetrc").write_bytes(
            settings + b"\nca_certificate = " + os.fsencode(bundle) + b"\n"
        )
        self.variables = dict.fromkeys(_TRUST_VARIABLES, str(bundle)) | {
            "WGETRC": str(folder / "wgetrc")
        }

    @functools.cached_property
    def towards_servers(self) -> ssl.SSLContext:
        """It checks them as the job would have, by the authorities that the job had."""
        return ssl.create_default_context(cafile=self._usual, capath=os.environ.get("SSL_CERT_DIR"))

    def as_server(self, name: str) -> ssl.SSLContext:
        if name not in self._contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._authority.issue_cert(name).configure_cert(context)
            self._contexts[name] = context
        return self._contexts[name]


def name_asked_for(hello: bytes) -> str | None:
    """The host in the first message of a TLS client."""
    names: list[str | None] = [None]
    context, incoming = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda _, name, __: names.append(name)  # type: ignore[assignment]
    incoming.write(hello)
    with suppress(ssl.SSLError):  # it has no certificate to go on with
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[-1]
