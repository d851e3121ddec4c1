"""Selections and sizes as people type them. Text is parsed, never evaluated."""

import re
from typing import Any

from shardwise.errors import InvalidArgumentError

LONGEST_SELECTION = 8192  # characters

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_ITEM = re.compile(r",((?:\[[^\[\]]*\]|[^,])*)")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def parse_selection(text: str) -> tuple[Any, ...]:
    """Parse the text between the brackets in `a[10:20, ::2, [1, 5], ...]`. Empty means all."""
    if len(text) > LONGEST_SELECTION:
        raise InvalidArgumentError(f"a selection is limited to {LONGEST_SELECTION} characters")
    inner = text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{HORIZONTAL ELLIPSIS}", "...")
    # Brackets around it all are dropped, unless they may be a list of integers.
    if re.fullmatch(r"\(.*\)|\[(?=.*[:.Nn\[])(?:[^\[\]]|\[[^\[\]]*\])*\]", inner, re.DOTALL):
        inner = inner[1:-1].strip()
    if not inner:
        return (...,)
    items = _ITEM.findall("," + inner.removesuffix(","))
    return tuple(_parse_item(item.strip(), text) for item in items)


def _parse_item(item: str, text: str) -> Any:
    def integer(word: str) -> int:
        if not _INTEGER.fullmatch(word.strip()):
            raise InvalidArgumentError(
                f"cannot read {item!r:.40} in the selection {text!r:.80}: expected integers, "
                "slices, lists or '...', as in '10:20,:,5'"
            )
        return int(word)

    if item.lower() in ("...", "none"):
        return ... if item == "..." else None
    if item.startswith("[") and item.endswith("]"):
        words = item[1:-1].strip().removesuffix(",")
        return [integer(word) for word in words.split(",")] if words else []
    if not 1 <= item.count(":") <= 2:
        return integer(item)
    found = slice(*(integer(word) if word.strip() else None for word in item.split(":")))
    if found.step == 0:
        raise InvalidArgumentError(f"the step in {item!r} cannot be zero")
    return found


def parse_size(size: int | str, what: str) -> int:
    """A number of bytes, or text such as "512MiB" or "1.5 gb"."""
    found = _SIZE.fullmatch(str(size).strip().lower())
    if not found:
        raise InvalidArgumentError(f"{what} must be a size such as 512MiB, not {size!r:.80}")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
