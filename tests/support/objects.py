"""The objects of the test server, and how S3, GCS and a plain web host would answer for them."""

import itertools
import time
import uuid
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import unquote
from xml.sax.saxutils import escape

S3, GCS, WEB = "s3-bucket", "gcs-bucket", "web"
PAGE = 1000


@dataclass
class Request:
    method: str
    bucket: str
    key: str
    query: dict
    headers: dict = field(repr=False)
    """By lower-case name."""
    received: int = 0
    """Bytes in the request's body."""
    sent: int = 0
    """Bytes in the body of a successful reply."""
    status: int | None = None
    """None while it is in flight, and if the connection was reset before it was performed."""
    target: str = field(default="", repr=False)
    """Path and query, as they were sent."""
    connection: int = 0
    """Connections are numbered in the order of their arrival."""

    @property
    def range(self):
        """None, or `(start, stop)` as in a slice: `(-68, None)` asks for the last 68 bytes."""
        if "range" not in self.headers:
            return None
        first, last = self.headers["range"].removeprefix("bytes=").split("-")
        return (int(first), int(last) + 1 if last else None) if first else (-int(last), None)

    @property
    def signature(self):
        """Its credentials as in an Authorization header, even if they are in a signed URL."""
        in_url = self.query.get("X-Amz-Credential")
        return self.headers.get("authorization", f"Credential={in_url}" if in_url else "")

    @property
    def is_for_chunks(self):
        """False for metadata and for the marker, which every call checks beside its own work."""
        return not self.key.endswith((".json", ".zarray"))

    @property
    def copied(self):
        """The key that the bucket is asked to copy, if any."""
        source = self.headers.get("x-amz-copy-source", self.headers.get("x-goog-copy-source", ""))
        return unquote(source).lstrip("/").partition("/")[2]

    @property
    def if_absent(self):
        generation = self.headers.get("x-goog-if-generation-match")
        return generation == "0" or self.headers.get("if-none-match") == "*"

    @property
    def if_version(self):
        generation = self.headers.get("x-goog-if-generation-match")
        return self.headers.get("if-match", None if generation == "0" else generation)


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class Stored(NamedTuple):
    data: bytes
    etag: str
    generation: str
    written_at: float
    second: int | None = None


def error(status, code=None, extra="", message=None):
    """A denial is bare, as S3's for a key that may be absent, unless given a code or a message."""
    code = code or ("AccessDenied" if status in (401, 403) else "Injected")
    message = message or ("Access Denied" if code == "AccessDenied" else "As scripted.")
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{extra}</Error>"
    return Answer(status, {}, body.encode())


class Objects:
    """All three buckets hold the same objects. The attributes switch on habits of real hosts."""

    def __init__(self):
        self.objects = {}
        self.uploads = {}
        """Multipart uploads that are open: id -> {part number: bytes}."""
        self.write_interval = 0
        """GCS answers 429 to a second write to an object within this many seconds (really 1)."""
        self.region = None
        """S3 redirects a request that is signed for another region."""
        self.conditions = "honoured"
        """On writes; or "ignored", "unimplemented" (501), or "unquoted" (If-Match's ETag)."""
        self.copies, self.largest_copy = True, 5 << 30
        """One that knows no copies takes the request for a PUT of nothing."""
        self.ignores_range = False
        self.ignores_suffixes = False
        self.suffix_status = None
        """The status with which the web host refuses a suffix range."""
        self.length_on_head = True
        self.chunked = False
        """The web host sends no Content-Length at all."""
        self.etags = "strong"
        """Of the web host: "strong", "weak", "unquoted", "dated" (as nginx makes them) or None."""
        self.second = None
        """If set, the clock: it dates the web host's replies, and the objects put from then on."""
        self.longest_part = 2**62
        """The web host sends no more of a range than this."""
        self._generations = itertools.count(time.time_ns() // 1000)

    def put(self, key, data):
        etag, generation = f'"{uuid.uuid4().hex}"', str(next(self._generations))
        self.objects[key] = Stored(bytes(data), etag, generation, time.monotonic(), self.second)
        return self.objects[key]

    def get(self, key):
        return self.objects[key].data

    def load(self, folder, prefix=""):
        """Copy a folder's files in, below `prefix`."""
        for file in folder.rglob("*"):
            if file.is_file():
                key = f"{prefix}/{file.relative_to(folder).as_posix()}"
                self.put(key.lstrip("/"), file.read_bytes())

    def answer(self, request, body):
        if request.bucket not in (S3, GCS, WEB):
            return error(404, "NoSuchBucket")
        if self.region and f"/{self.region}/s3/" not in request.signature:
            return Answer(301, {"x-amz-bucket-region": self.region})
        if request.method in ("GET", "HEAD"):
            listing = request.bucket != WEB and not request.key
            return self._list(request.query) if listing else self._read(request)
        if request.bucket == WEB:
            return error(405, "MethodNotAllowed")
        if request.query.keys() & {"uploads", "uploadId"}:
            return self._multipart(request, body)
        if request.method == "DELETE":
            found = self.objects.pop(request.key, None)
            return Answer(204, {}) if found or request.bucket == S3 else error(404, "NoSuchKey")
        if source := request.copied:
            if source not in self.objects:
                return error(404, "NoSuchKey")
            if len(self.get(source)) > self.largest_copy:
                return error(400, "InvalidRequest")
            body = self.get(source) if self.copies else b""
        return self._write(request, body)

    def _describe(self, bucket, stored):
        headers = {"ETag": stored.etag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if stored.second is not None:
            headers["Last-Modified"] = formatdate(stored.second, usegmt=True)
        if bucket == GCS:
            headers["x-goog-generation"] = stored.generation
        if bucket == WEB:
            del headers["ETag"], headers["Last-Modified"]
            headers |= {"ETag": etag} if (etag := self._web_etag(stored)) else {}
            if self.second is not None:
                dates = {"Date": self.second, "Last-Modified": stored.second or 0}
                headers |= {name: formatdate(at, usegmt=True) for name, at in dates.items()}
        return headers

    def _web_etag(self, stored):
        etag, dated = stored.etag, f'"{stored.second}-{len(stored.data)}"'
        kinds = {"strong": etag, "weak": f"W/{etag}", "unquoted": etag.strip('"'), "dated": dated}
        return kinds.get(self.etags)

    def _read(self, request):
        if (stored := self.objects.get(request.key)) is None:
            return error(404, "NoSuchKey")
        headers, size = self._describe(request.bucket, stored), len(stored.data)
        if request.if_version not in (None, stored.etag, headers.get("ETag")):
            return error(412, "PreconditionFailed")
        web = request.bucket == WEB
        if request.range is None or (web and self.ignores_range):
            return Answer(200, headers, stored.data)
        if web and self.ignores_suffixes and request.range[0] < 0:
            return Answer(200, headers, stored.data)
        if web and self.suffix_status and request.range[0] < 0:
            return error(self.suffix_status)
        start, stop, _ = slice(*request.range).indices(size)
        if start >= stop:
            return error(416, "InvalidRange")
        stop = min(stop, start + self.longest_part) if web else stop
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return Answer(206, headers, stored.data[start:stop])

    def _write(self, request, body):
        old = self.objects.get(request.key)
        if self.conditions == "unimplemented" and (request.if_absent or request.if_version):
            return error(501, "NotImplemented")
        if self.conditions == "ignored":
            return Answer(200, self._describe(request.bucket, self.put(request.key, body)))
        if request.if_version and not old and request.bucket == S3:
            return error(404, "NoSuchKey")
        version = old and (old.generation if request.bucket == GCS else old.etag)
        if old and self.conditions == "unquoted":
            version = version.strip('"')
        if (old and request.if_absent) or request.if_version not in (None, version):
            return error(412, "PreconditionFailed")
        too_soon = old and time.monotonic() - old.written_at < self.write_interval
        if too_soon and request.bucket == GCS:
            return error(429, "SlowDown")
        return Answer(200, self._describe(request.bucket, self.put(request.key, body)))

    def _multipart(self, request, body):
        if "uploads" in request.query:
            name = uuid.uuid4().hex
            self.uploads[name] = {}
            return Answer(200, {}, f"<Result><UploadId>{name}</UploadId></Result>".encode())
        if (name := request.query["uploadId"]) not in self.uploads:
            return error(404, "NoSuchUpload")
        if request.method == "PUT":
            self.uploads[name][int(request.query["partNumber"])] = body
            return Answer(200, {"ETag": f'"{uuid.uuid4().hex}"'})
        if request.method == "DELETE":
            del self.uploads[name]
            return Answer(204, {})
        parts = [part for _, part in sorted(self.uploads[name].items())]
        if any(len(part) < 5 << 20 for part in parts[:-1]):
            return error(400, "EntityTooSmall")
        if (answer := self._write(request, b"".join(parts))).status != 200:
            return answer
        del self.uploads[name]
        etag = escape(answer.headers["ETag"])
        return answer._replace(body=f"<Result><ETag>{etag}</ETag></Result>".encode())

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "\0")
        names = {
            prefix + "".join(key.removeprefix(prefix).partition(delimiter)[:2])
            for key in [*self.objects]
            if key.startswith(prefix)
        }
        names = sorted(name for name in names if name > query.get("continuation-token", ""))
        rows = [
            f"<Contents><Key>{escape(name)}</Key><Size>{len(self.get(name))}</Size>"
            f"<ETag>{escape(self.objects[name].etag)}</ETag>"
            "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            for name in names[:PAGE]
            if name in self.objects and not (name.endswith(delimiter) and name != prefix)
        ] + [
            f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            for name in names[:PAGE]
            if name.endswith(delimiter) and name != prefix
        ]
        if len(names) > PAGE:
            rows.append(f"<NextContinuationToken>{escape(names[PAGE - 1])}</NextContinuationToken>")
        return Answer(200, {}, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())
