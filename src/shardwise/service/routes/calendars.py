"""Dates from numbers such as "days since 1850-01-01", in the calendars of climate models too."""

import bisect
import datetime
import itertools
import math
import re
from typing import NamedTuple

DAY = 86400
_SECONDS = {"day": DAY, "hour": 3600, "minute": 60, "second": 1.0, "d": DAY, "h": 3600, "s": 1}
_SECONDS |= {"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9}
_UNITS = re.compile(
    r"([a-z]+?)s? +since +(\d{1,4})-(\d\d?)-(\d\d?)"
    r"(?:[ t]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)? *(?:z|utc|\+?00?(?::?00)?)?"
)
_COMMON = 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31
_MONTHS = {
    **dict.fromkeys(("noleap", "365_day"), _COMMON),
    **dict.fromkeys(("all_leap", "366_day"), (31, 29, *_COMMON[2:])),
    "360_day": (30,) * 12,
}
_REFORM = datetime.date(1582, 10, 15)  # before which the standard calendar is the Julian one


class Calendar(NamedTuple):
    step: float
    """The seconds in one unit."""
    origin: float
    """In seconds, on the calendar's own count of days."""
    months: tuple[int, ...] | None
    """The day of the year on which each begins and the last ends, if all years are alike."""
    first_day: int

    @classmethod
    def of(cls, units: str, name: object) -> "Calendar | None":
        """Parses the units and the calendar's name. None if either is not known."""
        name, match = str(name or "standard").lower(), _UNITS.fullmatch(units.strip().lower())
        if not match or match[1] not in _SECONDS:
            return None
        year, month, day = map(int, match.groups()[1:4])
        time = sum(float(part or 0) * n for part, n in zip(match.groups()[4:], (3600, 60, 1)))
        if name in _MONTHS and 1 <= month <= 12:
            months = (0, *itertools.accumulate(_MONTHS[name]))
            days = year * months[-1] + months[month - 1] + day - 1
            return cls(_SECONDS[match[1]], days * DAY + time, months, 0)
        if name not in ("standard", "gregorian", "proleptic_gregorian"):
            return None
        try:
            days = datetime.date(year, month, day).toordinal()
        except ValueError:
            return None
        first_day = 1 if name.startswith("proleptic") else _REFORM.toordinal()
        if days < first_day:  # the leap days that only the Julian calendar has had
            century = (year - (month < 3)) // 100
            days += century - century // 4 - 2
        return cls(_SECONDS[match[1]], days * DAY + time, None, first_day)

    def date(self, value: float) -> str | None:
        """Spells a date, to the millisecond. None for one that the calendar does not reach."""
        if not math.isfinite(thousandths := (self.origin + value * self.step) * 1000):
            return None
        days, rest = divmod(round(thousandths), DAY * 1000)
        if not self.first_day <= days <= datetime.date.max.toordinal():
            return None
        if self.months:
            year, day = divmod(days, self.months[-1])
            month = bisect.bisect(self.months, day)
            date = f"{year:04}-{month:02}-{day - self.months[month - 1] + 1:02}"
        else:
            date = datetime.date.fromordinal(days).isoformat()
        time = (datetime.datetime.min + datetime.timedelta(milliseconds=rest)).time()
        digits = "milliseconds" if rest % 1000 else "seconds" if rest % 60_000 else "minutes"
        return f"{date} {time.isoformat(digits)}" if rest else date
