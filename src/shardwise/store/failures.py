"""obstore's exceptions, which say what happened only in their text, as errors of ours."""

import re
from typing import NamedTuple

from shardwise.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    StoreError,
    TransientError,
)
from shardwise.store.remote import missing, refusal

_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
}


class Failure(NamedTuple):
    """What an exception of obstore's says. The reply's body may echo secrets, so is left out."""

    status: int | None
    code: str
    """The store's own name for the error, such as NoSuchBucket."""
    detail: str
    kind: str
    """Of a failure below HTTP, such as Timeout."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        summary, _, debug = str(error).partition("\n\nDebug source:")
        summary = re.sub(r"^.*Error performing \S+ \S+ in .*? - |(?<=//)[^/\s]*@", "", summary)
        code, message = (_find(f"<{tag}>([^<]*)<", summary) for tag in ("Code", "Message"))
        if status := _find(r"Status {\n *status: (\d{3}),", debug):
            return cls(int(status), code, ": ".join(filter(None, (code, message))), "")
        if "inner: BareRedirect" in debug:
            return cls(301, "", "(the bucket is in another region)", "")
        if code:  # the completion of an upload can fail with status 200
            return cls(500, code, f"{code}: {message}", "")
        cause = _find(r'(?:message: "|error: ")([^"]+)', debug) or _find(
            r"InvalidCertificate\(\s*(\w+)", debug
        )
        kind = "Certificate" if "InvalidCertificate" in debug else _find(r"kind: (\w+)", debug)
        return cls(None, "", summary + (cause and f" ({cause})"), kind * ("HttpError" in debug))

    @property
    def bad_range(self) -> bool:
        """Servers answer a suffix of an empty object with 416, 200 or a malformed 206."""
        return self.status == 416 or (self.status is None and "range" in self.detail.lower())

    @property
    def wrong_region(self) -> bool:
        codes = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
        return self.status == 301 or (self.status == 400 and self.code in codes)


def translate(
    error: Exception,
    name: str,
    *,
    reading: bool,
    pinned: bool,
    forbidden_as_missing: bool,
    advice: str,
) -> Exception:
    """`advice` is added to a refusal of access."""
    if isinstance(error, ValueError | TypeError | BufferError):
        return InvalidArgumentError(f"{name}: {str(error).splitlines()[0]}")
    status, code, detail, kind = Failure.of(error)
    if status is None:
        if kind and kind not in ("Certificate", "Unknown"):
            return TransientError(f"{name}: {kind.lower()} failure: {detail}")
        return StoreError(f"{name}: {detail}")
    if code == "NoSuchBucket":
        return StoreError(f"{name}: the bucket does not exist")
    if code in ("RequestTimeout", "NoSuchUpload"):  # the latter when a completion is sent again
        return TransientError(f"{name}: {detail}")
    if status == 409 and not pinned:  # another write to the key was under way, and may have failed
        return TransientError(f"{name}: HTTP 409 {detail}")
    if code in _BAD_CREDENTIALS:
        return AccessDeniedError(f"{name}: the credentials were refused: {detail}")
    # The type tells the object's own status from that of a service that hands out credentials.
    from_object = type(error).__name__ != "GenericError"
    absent = status == 404 or (status == 403 and reading and forbidden_as_missing)
    if absent and from_object and (reading or pinned):
        return missing(name, pinned)
    return refusal(name, status, detail, reading and from_object, advice)


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
