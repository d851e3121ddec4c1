import random

import cftime
import pytest

from shardwise.service.routes.calendars import Calendar

CALENDARS = "standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian"


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize(
    ("units", "low", "high"),
    [
        ("days since 1850-01-01", 0, 90_000),
        ("hours since 1-1-1 00:00:0.0", 15_000_000, 18_000_000),
        ("days since 1582-10-15", -20, 200),
        ("days since 0850-01-01", 0, 365_000),
        ("minutes since 2000-02-28T06:30:00Z", -(10**7), 10**7),
        ("hours since 2000-01-01 00:00:00 -03:30", -(10**5), 10**5),
        ("seconds since 1970-01-01 00:00:00 +00:00", -(10**9), 10**9),
    ],
)
def test_dates_are_those_of_cftime(name, units, low, high):
    calendar = Calendar.of(units, name)
    for value in random.Random(0).sample(range(low, high), 200):
        ours, theirs = calendar.date(value), cftime.num2date(value, units, name).isoformat(" ")
        assert ours + "0000-00-00 00:00:00"[len(ours) :] == theirs


@pytest.mark.parametrize(
    ("units", "name"),
    [
        ("months since 2000-01-01", None),
        ("days since 2000-01-01-02", None),
        ("days since 2000-01-01", "lunar"),
        ("K", None),
    ],
)
def test_what_is_not_known_is_not_guessed(units, name):
    assert Calendar.of(units, name) is None
