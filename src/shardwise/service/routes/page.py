"""The page at /, with a policy that lets it run its own script and style, and nothing else."""

import base64
import hashlib
import re
from importlib import resources

HTML = resources.files(__package__).joinpath("page.html").read_text("utf-8").encode()

_POLICY = "default-src 'none'; connect-src 'self'; img-src blob: data:; frame-ancestors 'none'"
_INLINE = "".join(
    f"; {tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(text).digest()).decode()}'"
    for tag, text in re.findall(rb"<(script|style)>(.*?)</\1>", HTML, re.DOTALL)
)
HEADERS = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _POLICY + _INLINE}
