"""Dates from numbers such as "days since 1850-01-01", in the calendars of climate models too."""

import bisect
import contextlib
import datetime
import itertools
import math
import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardwise.format.dtypes import Array

DAY = 86400
_SECONDS = {"day": DAY, "hour": 3600, "minute": 60, "second": 1.0, "d": DAY, "h": 3600, "s": 1}
_SECONDS |= {"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9}
_DATE = re.compile(
    r"([0-9]{1,4})(?:[-/]([0-9]{1,2})(?:[-/]([0-9]{1,2})"
    r"(?:[ t]+([0-9]{1,2})(?::([0-9]{1,2})(?::([0-9]{1,2}(?:\.[0-9]{0,9})?))?)?)?"
    r" *(?:z|utc|00?(?::?00)?|([+-])([01]?[0-9])(?::?([0-5][0-9]))?)?)?)?"
)
_COMMON = 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31
_LEAP = 31, 29, *_COMMON[2:]
_MONTHS = {
    **dict.fromkeys(("noleap", "365_day"), _COMMON),
    **dict.fromkeys(("all_leap", "366_day"), _LEAP),
    "360_day": (30,) * 12,
    "julian": _LEAP + 3 * _COMMON,
}
_JULIAN = 0, *itertools.accumulate(_MONTHS["julian"])
_JULIAN_SHIFT = 367  # from a Gregorian ordinal to the Julian calendar's count of days
_LAST_DAY = 360 * 100_000 - 1  # so that a year has five digits at most
_REFORM = datetime.date(1582, 10, 15)  # before which the standard calendar is the Julian one
_EPOCH = datetime.date(1970, 1, 1).toordinal() * DAY


class Calendar(NamedTuple):
    step: float
    """The seconds in one unit."""
    origin: Fraction
    """In seconds, on the calendar's own count of days."""
    months: tuple[int, ...] | None
    """The day on which each begins and the last ends, in a cycle of years that repeats."""
    first_day: int

    @classmethod
    def of(cls, units: str, name: object) -> "Calendar | None":
        """Parses the units and the calendar's name. None if either is not known."""
        unit, _, date = map(str.strip, units.lower().partition(" since "))
        name, step = str(name or "standard").lower(), _SECONDS.get(unit, _SECONDS.get(unit[:-1]))
        if name in _MONTHS:
            kind = cls(0, Fraction(), (0, *itertools.accumulate(_MONTHS[name])), 0)
        elif name in ("standard", "gregorian", "proleptic_gregorian"):
            kind = cls(0, Fraction(), None, 1 if name[0] == "p" else _REFORM.toordinal())
        else:
            return None
        period = kind._period(date)
        return kind._replace(step=step, origin=period[0]) if step and period else None

    def _day(self, year: int, month: int, day: int) -> int:
        """Counts the days up to a date. Raises `ValueError` if there is no such date."""
        if self.months:
            cycle, at = divmod(year * 12 + month - 1, len(self.months) - 1)
            if not (1 <= month <= 12 and 1 <= day <= self.months[at + 1] - self.months[at]):
                raise ValueError
            return cycle * self.months[-1] + self.months[at] + day - 1
        days = datetime.date(year, month, day).toordinal()
        if days < self.first_day:  # the leap days that only the Julian calendar has had
            century = (year - (month < 3)) // 100
            days += century - century // 4 - 2
        return days

    def _period(self, text: str) -> tuple[Fraction, Fraction] | None:
        """The seconds at which a year, a month or any shorter time begins and ends."""
        if not (match := _DATE.fullmatch(text.lower())):
            return None
        year, month, day = (int(part or 1) for part in match.groups()[:3])
        time = [(Fraction(it), n) for it, n in zip(match.groups()[3:6], (3600, 60, 1)) if it]
        with contextlib.suppress(ValueError):
            start = Fraction(self._day(year, month, day) * DAY + sum(it * n for it, n in time))
            if match[7] and not (time or " " in text):  # as in 2020-03-01-12
                return None
            if match[7]:
                start -= int(f"{match[7]}60") * (int(match[8]) * 60 + int(match[9] or 0))
            if any(part >= most for (part, _), most in zip(time, (24, 60, 61))):
                return None
            if time:
                digits = len((match[6] or "").partition(".")[2])
                return start, start + Fraction(time[-1][1], 10**digits)
            if match[3]:
                return start, start + DAY
            year, month = divmod(year * 12 + (month if match[2] else 12), 12)
            return start, Fraction(self._day(min(year, 9999), month + 1, 1) * DAY)
        return None

    @property
    def _ticks_a_second(self) -> int:
        return 10**9 if self.step < 1e-6 else 10**6

    def ticks(self, values: Array) -> Array:
        """Counts from the origin in microseconds, or nanoseconds if those are the unit."""
        each = round(self.step * self._ticks_a_second)
        largest = max(-values.min(initial=0).item(), values.max(initial=0).item()) * each
        if values.dtype.kind != "f" and largest < 2**63:
            return values.astype(np.int64) * each
        ticks = np.rint(values.astype(np.float64) * each)
        return ticks.astype(np.int64) if largest < 2**63 else ticks

    def span(self, date: str) -> tuple[int, int] | None:
        """The first and the last tick of a date such as 2020-03. None if there is no such date."""
        if not (period := self._period(date)):
            return None
        first, end = (math.ceil((it - self.origin) * self._ticks_a_second) for it in period)
        return first, max(first, end - 1)

    def datetimes(self, values: Array, gaps: Array) -> Array | None:
        """Converts to `datetime64[ns]`, with NaT for a gap. None if that cannot hold them."""
        dates, ticks = np.full(values.shape, "NaT", "M8[ns]"), self.ticks(values[~gaps])
        if self.months or ticks.dtype.kind == "f":
            return None
        if len(ticks):
            each, least = 10**9 // self._ticks_a_second, int(ticks.min())
            first = least * each + round((self.origin - _EPOCH) * 10**9)
            if not -(2**63) < first <= first + (int(ticks.max()) - least) * each < 2**63:
                return None
            dates[~gaps] = ((ticks - least) * each + first).view(dates.dtype)
        return dates

    def date(self, value: float, whole: bool = False) -> str | None:
        """Spells a date, to the millisecond, and if `whole` with all of its time, as in ISO 8601.

        None for one that the calendar does not reach.
        """
        if not math.isfinite(thousandths := (float(self.origin) + value * self.step) * 1000):
            return None
        days, rest = divmod(round(thousandths), DAY * 1000)
        months = self.months
        if self.first_day > 1 and -1 <= days < self.first_day:  # from the year 1 to the reform
            months, days = _JULIAN, days + _JULIAN_SHIFT
        if months and 0 <= days <= _LAST_DAY:
            cycle, day = divmod(days, months[-1])
            at = bisect.bisect(months, day) - 1
            year, month = divmod(cycle * (len(months) - 1) + at, 12)
            date = f"{year:04}-{month + 1:02}-{day - months[at] + 1:02}"
        elif not months and 1 <= days <= datetime.date.max.toordinal():
            date = datetime.date.fromordinal(days).isoformat()
        else:
            return None
        time = (datetime.datetime.min + datetime.timedelta(milliseconds=rest)).time()
        digits = (
            "milliseconds" if rest % 1000 else "seconds" if rest % 60_000 or whole else "minutes"
        )
        return f"{date}{'T' if whole else ' '}{time.isoformat(digits)}" if rest or whole else date


UNIX = Calendar(1, Fraction(_EPOCH), None, 1)
