"""The Range parser, against the examples of RFC 9110 and a model that picks bytes one by one."""

import random

import pytest

from shardwise.service.protocol.ranges import MOST_RANGES, Asked, parse_ranges

HUGE = "9" * 5000  # past what `int` converts


def decide(header, size=10000):
    return Asked(parse_ranges(header)).decide(size, '"v"')


@pytest.mark.parametrize(
    ("header", "ranges"),
    [
        ("bytes=0-499", [(0, 500)]),
        ("bytes=-500", [(9500, 10000)]),
        ("bytes=9500-", [(9500, 10000)]),
        ("bytes=0-0,-1", [(0, 1), (9999, 10000)]),
        ("bytes= 0-999, 4500-5499, -1000", [(0, 1000), (4500, 5500), (9000, 10000)]),
        ("bytes=500-700,601-999", [(500, 1000)]),
        ("bytes=20-29,0-9", [(20, 30), (0, 10)]),
        ("bytes=20-29,0-9,25-34", [(20, 35), (0, 10)]),
        ("Bytes=,007-8,,", [(7, 9)]),
        ("bytes=10000-,-0,1-1", [(1, 2)]),
        pytest.param(f"bytes=5-{HUGE}", [(5, 10000)], id="long end"),
        pytest.param(f"bytes=-{HUGE}", [(0, 10000)], id="long suffix"),
        pytest.param("bytes=" + "0-," * MOST_RANGES, [(0, 10000)], id="repeated"),
    ],
)
def test_satisfiable(header, ranges):
    assert decide(header) == (206, ranges)


def test_refused_and_ignored():
    refused = [
        "10000-",
        "-0",
        "5-4",
        "",
        "-",
        "1",
        "a-b",
        "1-2-3",
        "+1-2",
        "1 -2",
        "0-1,x",
        "1_0-20",
    ]
    refused += ["\N{ARABIC-INDIC DIGIT ONE}-5", f"{HUGE}-", f"0-1,{HUGE}9-{HUGE}8"]
    for ranges in [*refused, "0-0," * (MOST_RANGES + 1)]:
        assert decide(f"bytes={ranges}") == (416, []), ranges
    assert decide("items=0-5") == decide("") == decide("bytes=-5", size=0) == (200, [])
    assert decide("bytes=0-", size=0) == (416, [])


def model(header, size):
    """The status, and each satisfiable range as the list of its bytes."""
    unit, _, listed = header.partition("=")
    if unit.lower() != "bytes":
        return 200, []
    picked, suffixed = [], False
    for item in filter(None, (item.strip(" \t") for item in listed.split(","))):
        first, dash, last = item.partition("-")
        if not (dash and (first + last).isascii() and (first + last).isdigit()):
            return 416, []
        if first and last and int(last) < int(first):
            return 416, []
        if first:
            picked.append([n for n in range(size) if int(first) <= n <= int(last or size)])
        else:
            picked.append([n for n in range(size) if size - n <= int(last)])
            suffixed |= int(last) > 0
    picked = [*filter(None, picked)]
    return 206 if picked else 200 if suffixed else 416, picked


def test_fuzz():
    dice, seen = random.Random(9110), set()
    noise = [*"-,= \t\n\x00+.x\N{SUPERSCRIPT TWO}\N{FULLWIDTH DIGIT ONE}\udcff0", "9" * 25, ""]

    def number():
        return dice.choice(["", str(dice.randrange(40)), f"{dice.randrange(40):03}"])

    for _ in range(30_000):
        header = "bytes=" + ",".join(f"{number()}-{number()}" for _ in range(dice.randint(1, 3)))
        for _ in range(dice.choice((0, 0, 1, 3))):
            at = dice.randrange(len(header) + 1)
            header = header[:at] + dice.choice(noise) + header[at + dice.randrange(2) :]
        size = dice.choice((0, 1, 30))
        (status, ranges), (expected, picked) = decide(header, size), model(header, size)
        sent, wanted = [[*range(*r)] for r in ranges], [n for some in picked for n in some]
        assert status == expected, header
        if overlap := len(set(wanted)) < len(wanted):
            assert sorted(n for some in sent for n in some) == sorted(set(wanted)), header
            mentions = [min(map(wanted.index, some)) for some in sent]
            assert mentions == sorted(mentions), header
        else:
            assert sent == picked, header
        seen.add((status, overlap))
    assert len(seen) == 4
