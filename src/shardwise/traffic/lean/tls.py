"""TLS for lean connections: whom to trust, and what a handshake costs."""

import functools
import os
import ssl

from shardwise.store.direct import Trust

# Where obstore looks for the system's authorities: on Debian and its kin, and on Red Hat's.
_SYSTEM_FOLDER, _SYSTEM_FILE = "/etc/ssl/certs", "/etc/pki/tls/certs/ca-bundle.crt"
_IS_SLOW = (3, 0) <= ssl.OPENSSL_VERSION_INFO[:2] < (3, 2)
# Under those versions a handshake takes 4.5 ms, and loading the authorities 70 ms. A lean request
# saves 0.15 ms. The loading waits until it is a twentieth of the work so far, since any request
# may be the last.
_HANDSHAKE_IN_REQUESTS, _LOADING_IN_REQUESTS = 30, 2000


def requests_to_repay(connections: int) -> int:
    """After how many requests that many connections would have paid for themselves."""
    return _HANDSHAKE_IN_REQUESTS * connections if _IS_SLOW else 0


def repays_loading(requests: int) -> bool:
    """Whether that many requests to an endpoint are worth loading the authorities."""
    return not _IS_SLOW or requests > _LOADING_IN_REQUESTS


@functools.lru_cache(8)
def client_context(trust: Trust) -> ssl.SSLContext:
    """Verifies certificates and host names, against the authorities of the general path."""
    if trust.as_python:
        return ssl.create_default_context()  # as aiohttp's
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    if trust.file or trust.folder:
        context.load_verify_locations(trust.file, trust.folder)
    elif os.path.exists(_SYSTEM_FILE):
        context.load_verify_locations(_SYSTEM_FILE)
    elif os.path.isdir(_SYSTEM_FOLDER):
        context.load_verify_locations(capath=_SYSTEM_FOLDER)
    else:
        context.load_default_certs()
    if trust.more:
        pem = os.fsdecode(trust.more).encode("ascii", "ignore").decode()  # comments may not be
        context.load_verify_locations(cadata=pem)
    return context
