"""What the code and the message in a host's error reply say, beyond its status."""

import re

from shardwise.errors import StoreError
from shardwise.store.contract import ExplainedDenialError

NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
# Azure's denials that come as 404 or 409.
_DENIALS = (
    "BlobArchived",
    "BlobImmutableDueToPolicy",
    "PublicAccessNotPermitted",
    "ResourceNotFound",
)
# Azure's states of a blob that forbid a change. They come as 409 or 412, and no retry ends them.
_FORBIDDING = re.compile("Lease|Snapshot|Immutable|Rehydrated|InvalidBlobType|Directory.*NotEmpty")
_THROTTLE = re.compile("Throttl|SlowDown|TooManyRequests|(Request|Bandwidth|Rate)LimitExceeded")
_BARE_CODES = ("", "accessdenied", "forbidden", "403")
# The last two are how S3 and GCS word it when the caller may not know whether the key exists.
_BARE_MESSAGE = re.compile(
    r"^\W*(403\W*)?(access\W*denied|forbidden)?\W*$|s3:ListBucket|may not exist", re.IGNORECASE
)
_CAUSE = re.compile(
    r"\b(expired|kms|archived|disabled|requester.pays|billing|quota|rate.limit|signature)",
    re.IGNORECASE,
)


def field(name: str, body: str) -> str:
    """The value of a field of an error document in XML or JSON, or "" if it has none."""
    match = re.search(rf'<{name}>([^<]*)<|"{name}"\s*:\s*"([^"]*)"', body, re.IGNORECASE)
    return (match[1] or match[2] or "").strip() if match else ""


def stated_cause(body: str) -> str:
    """A few words that hold no secret, or "" if the body says no more than "forbidden"."""
    code, message = field("Code", body), field("Message", body)
    known = _CAUSE.search(message or body)
    if code.lower() not in _BARE_CODES:
        return code if re.fullmatch(r"[A-Za-z._]{1,60}", code) else "with an error code"
    if _BARE_MESSAGE.search(message):
        # Such a message names a user and a bucket, which may be called anything.
        return known[1] if known and not (code or message) else ""
    return f"{code} ({known[1] if known else 'with a reason'})".lstrip()


def is_throttle(code: str) -> bool:
    return bool(_THROTTLE.search(code))


def error_for_code(name: str, status: int, code: str, advice: str = "") -> StoreError | None:
    """The error for a code that says more than its status does."""
    if code in NO_BUCKET:
        return StoreError(f"{name}: the bucket does not exist")
    if code in _DENIALS:
        return ExplainedDenialError(f"{name}: HTTP {status} {code}{advice}")
    if _FORBIDDING.search(code):
        return StoreError(f"{name}: HTTP {status} {code}")
    return None
