"""The service's own certificate."""

import ssl

from shardwise.errors import InvalidArgumentError


def server_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    """Reads the PEM files. Without `key`, the key is in the certificate's file."""
    if certificate is None:
        if key is not None:
            raise InvalidArgumentError("--tls-key needs --tls-cert")
        return None

    def refuse_password() -> str:
        raise InvalidArgumentError(f"--tls-key {key or certificate}: must not be encrypted")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    named = f"--tls-cert {certificate}" + (f" and --tls-key {key}" if key else "")
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        cause = "the key is not the certificate's" if is_mismatch else "expected both in PEM"
        raise InvalidArgumentError(f"{named}: {cause} ({error.reason or 'unreadable'})") from None
    except OSError as error:
        raise InvalidArgumentError(f"{named}: cannot be read: {error.strerror}") from None
    return context
