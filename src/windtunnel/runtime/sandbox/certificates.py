"""What lets the gateway read HTTPS: an authority that only the job trusts, and the user's own trust for real hosts."""

import contextlib
import functools
import os
import ssl
import threading
from pathlib import Path

import certifi
import trustme

# Python's `ssl` is told directly. These are for native code and other programs.
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE"),
)


class Certificates:
    """The authority is made for one run, and its key is never stored."""

    def __init__(self, folder: Path) -> None:
        self._authority = trustme.CA(organization_name="Windtunnel sandbox")
        self.authority_pem = self._authority.cert_pem.bytes().decode()
        self._roots = {ssl.get_default_verify_paths().cafile, certifi.where(), *map(os.environ.get, _BUNDLE_VARIABLES)}
        self._loaded: set[str | None] = set()
        self._unverified: set[str] = set()
        self._lock = threading.Lock()
        self._server_contexts: dict[str, ssl.SSLContext] = {}
        bundle, wgetrc = folder / "ca-bundle.pem", folder / "wgetrc"
        # The real roots too, for the hosts that the user allows.
        bundle.write_bytes(b"\n".join([self.authority_pem.encode(), *map(_read, self._roots)]))
        settings = _read(os.environ.get("SYSTEM_WGETRC", "/etc/wgetrc"))
        wgetrc.write_bytes(b"%s\nca_certificate = %s\n" % (settings, os.fsencode(bundle)))
        self.environment = dict.fromkeys(_BUNDLE_VARIABLES, str(bundle)) | {"SYSTEM_WGETRC": str(wgetrc)}
        self._loaded.add(str(bundle))

    def trust(self, file: str | None, unverified_host: str | None) -> None:
        """Check real hosts as the script asked to: against a file of its own, or not at all."""
        with self._lock:
            self._roots.add(file)
            if unverified_host:
                self._unverified.add(unverified_host)

    def server_context(self, host: str) -> ssl.SSLContext:
        if host not in self._server_contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._authority.issue_cert(host).configure_cert(context)
            context.set_alpn_protocols(["http/1.1"])
            self._server_contexts[host] = context
        return self._server_contexts[host]

    def client_context(self, host: str) -> ssl.SSLContext:
        with self._lock:
            if host in self._unverified:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                return context
            for file in filter(None, self._roots - self._loaded):
                with contextlib.suppress(OSError):
                    self._verifying.load_verify_locations(**{"capath" if os.path.isdir(file) else "cafile": file})
            self._loaded |= self._roots
            return self._verifying

    @functools.cached_property
    def _verifying(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
        return context


def _read(file: str | None) -> bytes:
    with contextlib.suppress(OSError):
        return Path(file).read_bytes() if file else b""
    return b""
