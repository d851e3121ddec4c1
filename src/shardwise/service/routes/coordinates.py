"""`sel=`: from labels such as `lat=48.1,time=2020-03..2020-05` to indexes, as xarray finds them."""

import math
import re
from typing import Any

import numpy as np

from shardwise.format import dtypes
from shardwise.format.dtypes import Array
from shardwise.format.metadata import ArrayMetadata
from shardwise.plan.text import LONGEST_SELECTION
from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.routes.calendars import UNIX
from shardwise.service.routes.decoding import Decoder
from shardwise.service.routes.meaning import Meaning

_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(?:e[+ -]?[0-9]{1,3})?")


def parse_labels(text: str) -> dict[str, str]:
    """Each axis's label or range, by its name."""
    if len(text) > LONGEST_SELECTION:
        raise HTTPError(400, f"sel is limited to {LONGEST_SELECTION} characters")
    labels: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        name, _, label = map(str.strip, item.partition("="))
        if not (name and label):
            raise HTTPError(400, f"cannot read {item!r:.40}: sel is as in lat=48.1,lon=10..20")
        if name in labels:
            raise HTTPError(400, f"sel names {name!r:.40} twice")
        labels[name] = label
    return labels


def with_picks(index: tuple[Any, ...], picks: dict[int, Any], names: list[Any]) -> tuple[Any, ...]:
    """Puts what `sel` has found in the places of the axes that `select` leaves whole."""
    if any(isinstance(item, list) for item in index):  # NumPy would move its axis
        raise HTTPError(400, "beside sel, select takes no lists")
    spare = len(names) - sum(item is not None and item is not ... for item in index)
    dots = index.index(...) if ... in index else len(index)
    items = [*index[:dots], *[slice(None)] * spare, *index[dots + 1 :]]
    places = [at for at, item in enumerate(items) if item is not None and item is not ...]
    for axis, pick in picks.items():
        if items[places[axis]] != slice(None):
            raise HTTPError(400, f"both sel and select choose along {names[axis]!r:.40}")
        items[places[axis]] = pick
    return tuple(items)


class Coordinate:
    """The values along one axis. Dates are counted in the calendar's ticks."""

    def __init__(self, name: str, metadata: ArrayMetadata, stored: Array) -> None:
        self._name, self._calendar, meaning = f"{name!r:.40}", None, Meaning(metadata)
        self._is_text = stored.dtype.kind in "SUT"
        if self._is_text:
            is_bytes = stored.dtype.kind == "S"
            values = np.char.decode(stored, errors="replace") if is_bytes else stored
            gaps = np.zeros(len(stored), bool)
        elif stored.dtype.kind in "Mm":
            values, gaps = stored.view(np.int64), np.isnat(stored)
            if stored.dtype.kind == "M":
                is_fine = np.datetime_data(stored.dtype)[0] == "ns"
                self._calendar = UNIX._replace(step=1e-9 if is_fine else 1e-6)
                values = stored.astype("M8[ns]" if is_fine else "M8[us]").view(np.int64)
        elif dtypes.kind_of(stored.dtype) in "iuf":
            (values, gaps), self._calendar = Decoder(meaning).numbers(stored), meaning.calendar
            values = self._calendar.ticks(np.where(gaps, 0, values)) if self._calendar else values
        else:
            raise HTTPError(400, f"sel cannot choose by {self._name}, which holds {stored.dtype}")
        self._indexes = np.flatnonzero(~gaps)
        self._values = values[self._indexes]

    def pick(self, label: str) -> int | slice:
        """The index of the nearest value, or the slice of all in a range, with both its ends."""
        if self._is_text:
            first, dots, last = map(str.strip, label.partition(".."))
            if not dots or (self._values == label).any():
                return self._index_of(label)
            start = self._index_of(first) if first else 0
            end = self._index_of(last) if last else len(self._values) - 1
            return slice(min(start, end), max(start, end) + 1)
        if ".." not in label:
            return self._nearest(self._span(label)[0])
        if "..." in label:
            raise HTTPError(400, f"cannot read {label!r:.60}: a range has two dots, as in 1..5")
        return self._between(*map(str.strip, label.split("..", 1)))

    def _span(self, label: str) -> tuple[Any, Any]:
        """The least and the greatest value that a label stands for: a date may be a whole month."""
        if self._calendar:
            # A short number is more likely an index than a year. A URL's plus comes as a space.
            date = re.sub(r"(?<=:[0-9]{2}) (?=[0-9])", "+", label)
            if not re.fullmatch("[0-9]{1,3}", date) and (span := self._calendar.span(date)):
                return span
            how = "write one as 2020-03-01T12:00, or use select"
            raise HTTPError(400, f"{label!r:.40} is no date of {self._name}; {how}")
        if not _NUMBER.fullmatch(text := label.lower().replace("\N{MINUS SIGN}", "-")):
            raise HTTPError(400, f"{label!r:.40} is no number, as {self._name} needs")
        number: Any = float(text.replace(" ", "+"))  # a URL's plus sign comes as a space
        if self._values.dtype.kind == "f":
            with np.errstate(over="ignore"):
                number = self._values.dtype.type(number).item()
        elif text.lstrip("+-").isdecimal():
            number = int(text)
        if not math.isfinite(number):
            raise HTTPError(400, f"{label!r:.40} is too large for {self._name}")
        return number, number

    def _nearest(self, wanted: Any) -> int:
        """Of two that are equally near, it is the greater."""
        values = self._values
        near = [it.max().item() for it in [values[values <= wanted]] if len(it)]
        near += [it.min().item() for it in [values[values >= wanted]] if len(it)]
        if not near:
            raise HTTPError(400, f"{self._name} holds no values")
        return self._index_of(min(reversed(near), key=lambda value: abs(value - wanted)))

    def _index_of(self, value: Any) -> int:
        found = self._indexes[self._values == value]
        if len(found) != 1:
            amount = "several times" if len(found) else "nowhere"
            what = repr(value)[:40] if self._is_text else "the nearest value"
            raise HTTPError(400, f"{what} stands {amount} in {self._name}; use select")
        return int(found[0])

    def _between(self, first: str, last: str) -> slice:
        """The ends may be in either order. An open one is that of the axis, as it is stored."""
        values = self._values
        if first and last:
            spans = [self._span(first), self._span(last)]
            low, high = spans[::-1] if spans[0][0] > spans[1][1] else spans
            is_inside = (values >= low[0]) & (values <= high[1])
        elif first or last:
            least, greatest = self._span(first or last)
            falls = len(values) > 1 and values[0] > values[-1]
            is_inside = values >= least if bool(first) != falls else values <= greatest
        else:
            return slice(None)
        if not len(found := self._indexes[is_inside]):
            return slice(0, 0)
        if found[-1] - found[0] + 1 != len(found):
            raise HTTPError(400, f"{self._name} is not sorted, so this range is in pieces")
        return slice(int(found[0]), int(found[-1]) + 1)
