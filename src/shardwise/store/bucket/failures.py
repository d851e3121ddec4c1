"""obstore's exceptions, which say what happened only in their text, as errors of ours."""

import re
from typing import NamedTuple

from shardwise.errors import InvalidArgumentError, StoreError, ThrottledError, TransientError
from shardwise.store import denials
from shardwise.store.contract import ExplainedDenialError
from shardwise.store.remote import changed, missing, refusal

_BAD_CREDENTIALS = {
    "AuthenticationFailed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidAuthenticationInfo",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
}
# The last two come when an upload's completion is resent, or another writer's drops our parts.
_TRANSIENT = ("RequestTimeout", "NoSuchUpload", "InvalidBlockList")
R2_REGION = "InvalidRegionName"
_TRANSCODED = re.compile("Content-Length Header missing|non-partial response")


class Failure(NamedTuple):
    """What an exception of obstore's says. The reply's body may echo secrets, so is left out."""

    status: int | None
    code: str
    """The store's own name for the error, such as NoSuchBucket."""
    detail: str
    kind: str
    """The kind of a failure below HTTP, such as Timeout."""
    explained: bool = False
    """The reply says more than that access is denied."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        summary, _, debug = str(error).partition("\n\nDebug source:")
        summary = re.sub(r"^.*Error performing \S+ \S+ in .*? - |(?<=//)[^/\s]*@", "", summary)
        code, message = denials.field("Code", summary), denials.field("Message", summary)
        message = message.partition("\n")[0]  # Azure goes on with the request's id and time
        if status := _find(r"Status {\n *status: (\d{3}),", debug):
            cause = denials.stated_cause(summary) if status in ("401", "403") else ""
            detail = ": ".join(filter(None, (code, message))) or cause
            return cls(int(status), code, detail, "", bool(cause))
        if "inner: BareRedirect" in debug:
            return cls(301, "", "(the bucket is in another region)", "")
        if code:  # the completion of an upload can fail with status 200
            return cls(500, code, f"{code}: {message}", "")
        if "InvalidCertificate" in debug:
            cause = _find(r"InvalidCertificate\(\s*(?:Other\(\s*OtherError\(\s*)?(\w+)", debug)
            advice = "name its authority in SSL_CERT_FILE, or in client_options as root_certificate"
            detail = f"the server's certificate is not trusted ({cause}); {advice}"
            return cls(None, "", detail, "Certificate")
        cause, kind = _find(r'(?:message: "|error: ")([^"]+)', debug), _find(r"kind: (\w+)", debug)
        detail = f"{summary} ({cause})" if cause else summary
        return cls(None, "", detail, kind if "HttpError" in debug else "")

    @property
    def bad_range(self) -> bool:
        """Servers answer a suffix of an empty object with 416, 200 or a malformed 206."""
        return self.status == 416 or (self.status is None and "range" in self.detail.lower())

    @property
    def wrong_region(self) -> bool:
        codes = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
        return self.status == 301 or (self.status == 400 and self.code in (*codes, R2_REGION))

    @property
    def bad_credentials(self) -> bool:
        return self.status == 401 or self.code in _BAD_CREDENTIALS

    @property
    def not_implemented(self) -> bool:
        return self.status == 501 or self.code == "NotImplemented"


def request_of(error: Exception) -> tuple[str, int]:
    """The method of the request that failed, and how often obstore sent it again."""
    summary = str(error).partition("\n")[0]
    retries = _find(r", after (\d+) retries", summary)
    return _find(r"Error performing (\w+) ", summary), int(retries or 0)


def translate(
    error: Exception,
    name: str,
    *,
    reading: bool,
    pinned: bool,
    forbidden_as_missing: bool,
    advice: str,
) -> Exception:
    """Turns obstore's error into ours. `advice` is added to a refusal of access."""
    if isinstance(error, ValueError | TypeError | BufferError):
        return InvalidArgumentError(f"{name}: {str(error).splitlines()[0]}")
    status, code, detail, kind, explained = Failure.of(error)
    if status is None:
        if kind and kind not in ("Certificate", "Unknown"):
            return TransientError(f"{name}: {kind.lower()} failure: {detail}")
        if _TRANSCODED.search(detail):
            detail += (
                ". The server may be unpacking an object that is stored with "
                "Content-Encoding: gzip; store it without, or read it by its https:// address"
            )
        return StoreError(f"{name}: {detail}")
    if denials.is_throttle(code):  # whatever the status
        return ThrottledError(f"{name}: HTTP {status} {detail}")
    if ours := denials.error_for_code(name, status, code, advice):
        return ours
    if code in _TRANSIENT:
        return TransientError(f"{name}: {detail}")
    if code == "BlobAlreadyExists":
        return changed(name)
    if status == 409 and not pinned:  # another write to the key was under way, and may have failed
        return TransientError(f"{name}: HTTP 409 {detail}")
    if code in _BAD_CREDENTIALS:
        return ExplainedDenialError(f"{name}: the credentials were refused: {detail}")
    # The type tells the object's own status from that of a service that hands out credentials.
    from_object = type(error).__name__ != "GenericError"
    if explained or (status in (401, 403) and not from_object):
        return ExplainedDenialError(f"{name}: HTTP {status} {detail}".rstrip(". ") + advice)
    absent = status == 404 or (status == 403 and reading and forbidden_as_missing)
    if absent and from_object and (reading or pinned):
        return missing(name, pinned)
    return refusal(name, status, detail, reading and from_object, advice)


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
