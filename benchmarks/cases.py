"""The suites: which work is timed, on which data, over which link, beside which peers."""

import math
from dataclasses import dataclass, replace
from functools import partial

from numpy import s_

from benchmarks.data import Data, boxes, points, whole_chunks
from benchmarks.link import Link

PRODUCT = "shardwise"
TENSORSTORE = ("tensorstore-tuned", "tensorstore-wide")
NATIVE = (*TENSORSTORE, "zarrista")
TUNED = (*NATIVE, "zarr-tuned")
# zarrista takes neither steps nor points, works on few objects at once, and keeps no index.
GENERAL = (*TENSORSTORE, "zarr-tuned")


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    data: Data
    action: str
    """"each" (reads in turn), "batch" (one batched read), "points", or "write" (the array)."""
    selections: tuple = (...,)
    place: Link | str = "disk"
    """Or "minio"."""
    rivals: tuple[str, ...] = TUNED
    callers: int = 1
    """Threads that share the reads of "each"."""
    beside: tuple = ()
    """Selections that another thread reads again and again meanwhile, untimed."""
    tenfold: "Case | None" = None
    """The same with ten times the work, which is then the only rival."""
    traced: bool = False
    """Whether one more run, untimed, records the concurrency limit."""
    weighed: bool = False
    """Whether the peak of memory is recorded."""
    tls: bool = False
    max_age: float = 0
    through_zarr: bool = False
    """Whether the product is zarr-python with our pipeline."""
    kind: str = ""
    """The kind of work, which is a row of the README's table or of the loop thread's."""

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
        text += f", {way.connect * 1e3:g} ms to connect" + ", TLS" * self.tls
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
SPARSE = Data((256, 512, 512), "uint8", (16, 32, 32), (64, 128, 128), "zstd", sparse=True)
ROWS = Data((1 << 20, 16), "float32", (1 << 12, 16), (1 << 19, 16), "none")
DAYS = Data((1200, 64, 96), "float32", (4, 16, 32), (4, 64, 96), "zstd")
ONE_CELL = (s_[:, 30:31, 40:41],)


def variety() -> list[Case]:
    near, far, fat = link(4, 200, 2500), link(200, 10, 100), link(60, 100, 2500)
    thin, home = link(25, 12, 12), link(70, 8, 30)
    crowded = link(20, most_in_flight=20)
    patches, cubes = boxes(CUBE, 60, (20, 40, 40)), boxes(COARSE, 20, (30, 30, 30))
    return [
        Case("near-patches", CUBE, "batch", patches, near),
        Case("near-volume", BLOSC, "each", place=near),
        Case("near-tiles", GZIP, "each", boxes(GZIP, 20, (300, 300)), near, GENERAL),
        Case("near-rows", ROWS, "each", boxes(ROWS, 25, (1000, 16)), link(8, 150), GENERAL),
        Case("far-patches", CUBE, "batch", patches[:25], far),
        Case("far-unsharded", FLAT, "each", (s_[20:40, 100:400, 100:400],), far, GENERAL),
        Case("fat-volume", COARSE, "each", place=fat),
        Case("fat-sparse", SPARSE, "each", place=link(15, 100, 2500)),
        Case("fat-strided", BLOSC, "each", (s_[::40, ::3, ::100],), fat, GENERAL),
        Case("thin-plane", BLOSC, "each", (s_[:, 200:201, :],), thin),
        Case("thin-series", DAYS, "each", (s_[:600, 30:31, 40:41],), thin, GENERAL),
        Case("thin-points", GZIP, "points", points(GZIP, 200), home, GENERAL),
        Case("thin-rows", ROWS, "batch", boxes(ROWS, 30, (500, 16)), home),
        Case("tail-coarse", COARSE, "batch", cubes, link(15, **late(0.05, 0.3)), GENERAL),
        Case("tail-unsharded", FLAT, "each", place=link(50, **late(0.01, 0.8)), rivals=GENERAL),
        Case("throttle-patches", CUBE, "batch", patches[:20], link(12, most_in_flight=20)),
        Case("beside-scan", DAYS, "each", boxes(DAYS, 8, (1, 8, 8)), crowded, (), beside=(...,)),
        Case("write-many-shards", DAYS, "write", place=link(45, 50, 500), rivals=TENSORSTORE),
        Case("write-thin", FLAT, "write", place=link(20, 15, 30), rivals=GENERAL),
    ]  # fmt: skip


def latency() -> list[Case]:
    reads, batch = whole_chunks(CUBE, 96), boxes(CUBE, 40, (30, 30, 30))
    delays = {ms: link(ms, connect=0.005 * bool(ms)) for ms in (0, 5, 20, 60, 200)}
    many, slow_down = whole_chunks(DAYS, 1200), link(20, most_in_flight=40)
    return [
        *(
            # zarrista needs several round trips for each read, so it has no chance far away.
            Case(f"reads-{ms}ms", CUBE, "each", reads, at, NATIVE if ms <= 20 else TENSORSTORE, 12)
            for ms, at in delays.items()
        ),
        Case("reads-minio", CUBE, "each", reads, "minio", NATIVE, 12),
        *(Case(f"batch-{ms}ms", CUBE, "batch", batch, at, NATIVE) for ms, at in delays.items()),
        Case("batch-minio", CUBE, "batch", batch, "minio", NATIVE),
        Case("limit-open", DAYS, "batch", many, delays[20], TENSORSTORE, traced=True),
        Case("limit-throttled", DAYS, "batch", many, slow_down, TENSORSTORE, traced=True),
    ]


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

    return [
        replace(case, rivals=(), weighed=True, tenfold=replace(more, weighed=True))
        for case, more in zip(at(1), at(10))
    ]


def standard() -> list[Case]:
    """The cases behind the README's table, by its rows."""
    region, near = link(30, connect=0.005), link(2, 400, 2500, connect=0.001)
    wan, throttle = link(100, 12, 125, connect=0.15), replace(region, most_in_flight=48)
    tail = replace(region, **late(0.02, 0.5))

    data = partial(Data, writer="zarr")
    volume = data((256, 1024, 1024), "uint16", (32, 32, 32), (128, 256, 256), "zstd")
    series = data((2048, 128, 128), "float32", (8, 32, 32), (8, 128, 128), "zstd")
    table = data((1 << 24, 4), "float32", (1 << 16, 4), (1 << 24, 4), "none")
    unsharded = data((48, 1024, 1024), "uint8", (1, 128, 128), None, "zstd")
    long = replace(unsharded, shape=(192, 1024, 1024))
    slide = data((8192, 16384), "uint16", (256, 256), (4096, 4096), "gzip")

    patches, crops = whole_chunks(volume, 600), partial(boxes, volume, size=(32, 32, 32), seed=2)
    tiles = tuple(s_[z : z + 1, 128:384, 128:384] for z in range(0, 256, 32))
    plane, point = (s_[130:131, :, :],), (s_[:, 70:71, 70:71],)

    def both_ways(name: str, length: int, chunk: int, shard: int | None, codec: str) -> list[Case]:
        line = data((length,), "uint8", (chunk,), shard and (shard,), codec)
        name = f"{name}-{codec}"
        return [Case(f"{name}-read", line, "each"), Case(f"{name}-write", line, "write")]

    kinds = {
        "Bucket: boxes, planes and browsing": [
            Case("box", volume, "each", (s_[100:164, 220:284, 220:284],), region),
            Case("plane", volume, "each", plane, region),
            Case("wan-plane", volume, "each", plane, wan),
            Case("browse", volume, "each", whole_chunks(volume, 30, (128, 512, 256)), region),
        ],
        "Bucket: hundreds of small reads": [
            Case("series", series, "each", point, region),
            Case("patches", volume, "batch", patches, region),
            Case("crops", volume, "batch", crops(100), region),
            Case("wan-patches", volume, "batch", patches, wan),
            Case("near-patches", volume, "batch", patches, near),
            Case("near-unsharded", unsharded, "each", place=near),
            Case("tls-patches", volume, "batch", patches, region, tls=True),
            Case("tls-series", series, "each", point, region, tls=True),
            Case("tls-long", long, "each", place=region, tls=True),
        ],
        "Bucket: scanning one large shard": [
            Case("scan", table, "each", place=region),
            Case("tls-scan", table, "each", place=region, tls=True),
        ],
        "Bucket: stragglers and throttling": [
            Case("tail-tiles", volume, "each", tiles, tail),
            Case("tail-patches", volume, "batch", patches, tail),
            Case("throttle-series", series, "each", point, throttle),
        ],
        "Bucket: uploads": [
            Case("upload", table, "write", place=region),
            Case("upload-many", series, "write", place=region),
        ],
        "Disk: large reads and writes": [
            Case("local-volume-read", volume, "each"),
            Case("local-volume-write", volume, "write"),
            Case("local-slide-read", slide, "each"),
            *both_ways("large", 10**8, 10**5, 10**7, "none"),
            *both_ways("large", 10**8, 10**5, 10**7, "zstd"),
        ],
        "Disk: small reads": [
            Case("local-patches", volume, "batch", patches),
            Case("local-crops", volume, "each", crops(300)),
        ],
        "Disk: a thousand tiny files": [
            *both_ways("small-flat", 10**6, 1000, None, "none"),
            *both_ways("small-1to1", 10**6, 1000, 1000, "zstd"),
        ],
        "Disk: tiny chunks in one shard": both_ways("small-oneshard", 10**6, 100, 10**6, "none"),
    }
    local, remote = ("zarrs", "tensorstore", "zarrista"), ("tensorstore", *GENERAL)
    return [
        replace(case, kind=kind, rivals=local if case.place == "disk" else remote)
        for kind, cases in kinds.items()
        for case in cases
    ]


def loops() -> list[Case]:
    """One small read after another."""
    cases = {case.name: case for case in standard()}
    planes = tuple(s_[z : z + 1, :512, :512] for z in range(96, 224))
    times = tuple(s_[t : t + 1] for t in range(512))
    scroll = replace(cases["plane"], selections=planes, rivals=TENSORSTORE, max_age=math.inf)
    steps = replace(cases["series"], selections=times, rivals=TENSORSTORE, max_age=math.inf)
    return [
        replace(scroll, name="scroll", rivals=("tensorstore-fresh",), max_age=0),
        replace(scroll, name="scroll-still"),
        replace(steps, name="steps-still"),
    ]


def pipeline() -> list[Case]:
    """Some standard cases as a program of zarr-python's, beside its other pipelines."""
    cases = {case.name: case for case in standard()}
    remote = ("plane", "series", "patches", "scan", "tail-tiles", "upload")
    # On a link, zarrs takes minutes.
    others = {"zarr-tuned": remote, "zarrs": ("local-volume-read", "local-volume-write")}
    return [
        replace(cases[name], name=f"zarr-{name}", rivals=("zarr-fused", other), through_zarr=True)
        for other, names in others.items()
        for name in names
    ]


def cpu() -> list[Case]:
    """Some standard cases with shardwise alone, for what they cost its loop thread."""
    cases = {case.name: case for case in standard()}
    kinds = {
        "request": ("series", "patches", "tls-patches", "near-unsharded", "upload-many"),
        "GB": ("scan", "tls-scan", "upload"),
    }
    return [
        replace(cases[name], name=f"cpu-{name}", kind=kind, rivals=())
        for kind, names in kinds.items()
        for name in names
    ]


SUITES = {
    suite.__name__: suite for suite in (standard, loops, pipeline, cpu, variety, latency, scaling)
}
