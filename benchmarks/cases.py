"""The suites: which work is timed, on which data, over which link, beside which peers."""

import itertools
from dataclasses import dataclass, replace

from numpy import s_

from benchmarks.data import Data, boxes, points, whole_chunks
from benchmarks.link import Link

PRODUCT = "shardwise"
NATIVE = ("tensorstore-tuned", "zarrista")
TUNED = (*NATIVE, "zarr-tuned")
# zarrista takes neither steps nor points, works on few objects at once, and keeps no index.
WIDE = ("tensorstore-tuned", "zarr-tuned")


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    data: Data
    action: str
    """"each" (reads in turn), "batch" (one batched read), "points", or "write" (the array)."""
    selections: tuple = (...,)
    place: Link | str = "disk"
    """Or "memory", or "minio"."""
    rivals: tuple[str, ...] = TUNED
    callers: int = 1
    """Threads that share the reads of "each"."""
    tenfold: "Case | None" = None
    """The same with ten times the work, which is then the only rival."""
    traced: bool = False
    """Whether one more run, untimed, records the concurrency limit."""
    default: bool = True

    def __str__(self) -> str:
        count = len(self.selections)
        work = {
            "each": f"{count} reads" if count > 1 else "one read",
            "batch": f"a batch of {count}",
            "points": "scattered points",
            "write": "whole write",
        }[self.action] + f" by {self.callers} callers" * (self.callers > 1)
        if not isinstance(way := self.place, Link):
            return f"{work}; {self.data}; {way}"
        rates = f"{way.stream_rate / 1e6:g} MB/s a stream, {way.link_rate / 1e6:g} in all"
        text = f"{work}; {self.data}; {way.first_byte * 1e3:g} ms, {rates}"
        if way.straggler_share:
            text += f", {way.straggler_share:.0%} wait {way.straggler_wait:g} s more"
        return text + f", 503 past {way.most_in_flight}" * (way.most_in_flight < 1 << 30)


def link(ms: float, stream_mb: float = 80, link_mb: float = 1250, **rest) -> Link:
    """A new connection costs one more delay, unless `connect` says otherwise."""
    settings = {"connect": ms / 1e3} | rest
    return Link(ms / 1e3, stream_rate=stream_mb * 1e6, link_rate=link_mb * 1e6, **settings)


def late(share: float, seconds: float) -> dict:
    return {"straggler_share": share, "straggler_wait": seconds}


CUBE = Data((192, 480, 480), "uint16", (24, 24, 24), (96, 240, 240), "zstd")
BLOSC = Data((128, 512, 512), "uint16", (16, 32, 32), (64, 256, 256), "blosc")
GZIP = Data((4096, 8192), "uint8", (128, 128), (2048, 2048), "gzip", index_location="start")
FLAT = Data((64, 512, 512), "uint16", (16, 64, 64), None, "zstd")
COARSE = Data((128, 512, 512), "float32", (64, 64, 64), (128, 256, 256), "zstd")
SPARSE = Data((256, 512, 512), "uint8", (16, 32, 32), (64, 128, 128), "zstd", "sparse")
ROWS = Data((1 << 20, 16), "float32", (1 << 12, 16), (1 << 19, 16), "none")
DAYS = Data((1200, 64, 96), "float32", (4, 16, 32), (4, 64, 96), "zstd")
ONE_CELL = (s_[:, 30:31, 40:41],)


def variety() -> list[Case]:
    near, far, fat = link(4, 200, 2500), link(200, 10, 100), link(60, 100, 2500)
    thin, home = link(25, 12, 12), link(70, 8, 30)
    patches, cubes = boxes(CUBE, 60, (20, 40, 40)), boxes(COARSE, 20, (30, 30, 30))
    return [
        Case("near-patches", CUBE, "batch", patches, near),
        Case("near-volume", BLOSC, "each", place=near),
        Case("near-tiles", GZIP, "each", boxes(GZIP, 20, (300, 300)), near, WIDE),
        Case("near-rows", ROWS, "each", boxes(ROWS, 25, (1000, 16)), link(8, 150), WIDE),
        Case("far-patches", CUBE, "batch", patches[:25], far),
        Case("far-unsharded", FLAT, "each", (s_[20:40, 100:400, 100:400],), far, WIDE),
        Case("fat-volume", COARSE, "each", place=fat),
        Case("fat-sparse", SPARSE, "each", place=link(15, 100, 2500)),
        Case("fat-strided", BLOSC, "each", (s_[::40, ::3, ::100],), fat, WIDE),
        Case("thin-plane", BLOSC, "each", (s_[:, 200:201, :],), thin),
        Case("thin-series", DAYS, "each", (s_[:600, 30:31, 40:41],), thin, WIDE),
        Case("thin-points", GZIP, "points", points(GZIP, 200), home, WIDE),
        Case("thin-rows", ROWS, "batch", boxes(ROWS, 30, (500, 16)), home),
        Case("tail-coarse", COARSE, "batch", cubes, link(15, **late(0.05, 0.3)), WIDE),
        Case("tail-unsharded", FLAT, "each", place=link(50, **late(0.01, 0.8)), rivals=WIDE),
        Case("throttle-patches", CUBE, "batch", patches[:20], link(12, most_in_flight=20)),
        Case("write-many-shards", DAYS, "write", place=link(45, 50, 500), rivals=WIDE[:1]),
        Case("write-thin", FLAT, "write", place=link(20, 15, 30), rivals=WIDE),
    ]  # fmt: skip


def latency() -> list[Case]:
    reads, batch = whole_chunks(CUBE, 96), boxes(CUBE, 40, (30, 30, 30))
    delays = {ms: link(ms, connect=0.005 * bool(ms)) for ms in (0, 5, 20, 60, 200)}
    many, slow_down = whole_chunks(DAYS, 1200), link(20, most_in_flight=40)
    return [
        *(
            # zarrista needs several round trips for each read, so it has no chance far away.
            Case(f"reads-{ms}ms", CUBE, "each", reads, at, NATIVE[: 1 + (ms <= 20)], 12)
            for ms, at in delays.items()
        ),
        Case("reads-minio", CUBE, "each", reads, "minio", NATIVE, 12),
        *(Case(f"batch-{ms}ms", CUBE, "batch", batch, at, NATIVE) for ms, at in delays.items()),
        Case("batch-minio", CUBE, "batch", batch, "minio", NATIVE),
        Case("limit-open", DAYS, "batch", many, delays[20], NATIVE[:1], traced=True),
        Case("limit-throttled", DAYS, "batch", many, slow_down, NATIVE[:1], traced=True),
    ]


def ablation() -> list[Case]:
    tiles = boxes(CUBE, 12, (1, 150, 150))
    rows = [
        ("merging", "merging", BLOSC, "each", (s_[:, :, 200:201], s_[60:90, :, :]), link(30)),
        ("splitting", "splitting", ROWS, "each", (...,), link(30)),
        ("whole-shard", "whole-shard", DAYS, "each", ONE_CELL, link(60)),
        ("limit-far", "limit", DAYS, "each", ONE_CELL, link(150)),
        ("limit-throttled", "limit", DAYS, "each", ONE_CELL, link(20, most_in_flight=24)),
        ("hedging", "hedging", CUBE, "each", tiles, link(15, **late(0.04, 0.3))),
        ("index-cache", "index-cache", CUBE, "each", whole_chunks(CUBE, 24), link(15)),
    ]
    return [Case(name, *rest, (f"no-{switch}",)) for name, switch, *rest in rows]


SMALL_LAYOUTS = {"flat": (1000, None), "1to1": (1000, (1000,)), "oneshard": (100, (10**6,))}


def small() -> list[Case]:
    cases = []
    for layout, codec, place, action in itertools.product(
        SMALL_LAYOUTS, ("none", "gzip"), ("memory", "disk"), ("read", "write")
    ):
        chunk, shards = SMALL_LAYOUTS[layout]
        rivals = ("tensorstore", "zarrista")  # zarr-python is far behind both
        data = Data((10**6,), "uint8", (chunk,), shards, codec, "repeated")
        name = f"{layout}-{codec}-{place}-{action}"
        cases.append(Case(name, data, action.replace("read", "each"), place=place, rivals=rivals))
    return cases


def large() -> list[Case]:
    """By default, 1e8 in ten shards in every way, and 1e9 in ten shards in two opposite ways."""
    cases, gigabyte = [], [("none", "repeated", 0), ("zstd", "noisy", 30)]
    for size, shard, *way in itertools.product(
        (8, 9), (7, 8), ("none", "zstd"), ("repeated", "noisy"), (0, 30)
    ):
        codec, content, ms = way
        data = Data((10**size,), "uint8", (10**5,), (10**shard,), codec, content)
        place = link(ms, connect=0.005) if ms else link(0, 1e6, 1e6)
        rivals = NATIVE[:1] if ms else NATIVE  # zarrista uploads few shards at once
        usual = size == shard + 1 and (size == 8 or tuple(way) in gigabyte)
        name = f"1e{size}-in-1e{shard}-{codec}-{content}-{ms}ms"
        cases.append(Case(name, data, "write", place=place, rivals=rivals, default=usual))
    return cases


def scaling() -> list[Case]:
    def at(times: int) -> list[Case]:
        chunks = Data((10**6 * times,), "uint8", (100,), (10**6 * times,), "zstd")
        shards = Data((10**6 * times,), "uint8", (1000,), (5000,), "zstd")
        patches, near = boxes(GZIP, 500 * times, (16, 16)), link(2)
        return [
            Case("chunks-read", chunks, "each"),
            Case("chunks-write", chunks, "write"),
            Case("shards-read", shards, "each"),
            Case("shards-write", shards, "write"),
            Case("shards-remote-read", shards, "each", place=near),
            Case("selections", GZIP, "batch", patches),
            Case("selections-remote", GZIP, "batch", patches, near),
        ]

    return [replace(case, rivals=(), tenfold=more) for case, more in zip(at(1), at(10))]


def standard() -> list[Case]:
    region = link(30, connect=0.005)
    wan, throttle = link(100, 12, 125, connect=0.15), replace(region, most_in_flight=48)
    tail = replace(region, **late(0.02, 0.5))
    volume = Data((256, 1024, 1024), "uint16", (32, 32, 32), (128, 256, 256), "zstd")
    series = Data((2048, 128, 128), "float32", (8, 32, 32), (8, 128, 128), "zstd")
    table = Data((1 << 24, 4), "float32", (1 << 16, 4), (1 << 24, 4), "none")
    patches = whole_chunks(volume, 600)
    tiles = tuple(s_[z : z + 1, 128:384, 128:384] for z in range(0, 256, 32))
    plane, point = (s_[130:131, :, :],), (s_[:, 70:71, 70:71],)
    cases = [
        Case("box", volume, "each", (s_[100:164, 220:284, 220:284],), region),
        Case("plane", volume, "each", plane, region),
        Case("series", series, "each", point, region),
        Case("patches", volume, "batch", patches, region),
        Case("browse", volume, "each", whole_chunks(volume, 30, (128, 512, 256)), region),
        Case("scan", table, "each", place=region),
        Case("upload", table, "write", place=region),
        Case("wan-plane", volume, "each", plane, wan),
        Case("wan-patches", volume, "batch", patches, wan),
        Case("tail-tiles", volume, "each", tiles, tail),
        Case("tail-patches", volume, "batch", patches, tail),
        Case("throttle-series", series, "each", point, throttle),
        Case("local-volume-read", volume, "each"),
        Case("local-volume-write", volume, "write"),
        Case("local-patches", volume, "batch", patches),
        Case("local-browse", volume, "each", patches),
    ]
    lines = {
        f"small-{layout}-{codec}": Data((10**6,), "uint8", (chunk,), shards, codec, "ones")
        for layout, (chunk, shards) in SMALL_LAYOUTS.items()
        for codec in ("none", "gzip")
    }
    for codec in ("none", "zstd"):
        lines[f"large-{codec}"] = Data((10**8,), "uint8", (10**5,), (10**7,), codec)
    for name, data in lines.items():
        cases += [Case(f"{name}-read", data, "each"), Case(f"{name}-write", data, "write")]
    local = ("zarr", "zarr-fused", "zarrs", "tensorstore", "zarrista")
    remote = ("zarr", "tensorstore", *TUNED)
    return [replace(c, rivals=local if c.place == "disk" else remote, default=False) for c in cases]


SUITES = {
    suite.__name__: suite for suite in (standard, variety, latency, ablation, small, large, scaling)
}
