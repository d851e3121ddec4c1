"""Automatic chunk and shard shapes."""

import math

Shape = tuple[int, ...]

AUTO_CHUNK_BYTES = 1 << 20
CHUNKS_PER_SHARD = 1000
# Decoded. Rounding aside, one PUT holds that, as a conditional write needs.
LARGEST_AUTO_SHARD = 2 << 30
TABLE_ROWS_PER_COLUMN = 64
TABLE_LEAST_ROWS = 256  # if fewer rows fit in a chunk, the array is tiled like an image


def auto_chunks(shape: Shape, itemsize: int, chunk_bytes: int) -> Shape:
    values = max(1, chunk_bytes // itemsize)
    return _tile(_room(shape), values, _is_table(shape, values))


def chunks_per_auto_shard(chunks: Shape, itemsize: int) -> int:
    return max(1, min(LARGEST_AUTO_SHARD // (math.prod(chunks) * itemsize), CHUNKS_PER_SHARD))


def auto_shards(shape: Shape, chunks: Shape, chunks_per_shard: int) -> Shape:
    counts = tuple(-(-length // chunk) for length, chunk in zip(_room(shape), chunks))
    return tuple(n * c for n, c in zip(_tile(counts, chunks_per_shard, table=False), chunks))


def chunks_within(shards: Shape, itemsize: int, chunk_bytes: int, shape: Shape = ()) -> Shape:
    """Automatic chunks that divide a given shard. A side of -1 is the whole axis of `shape`."""
    room = tuple(max(1, shape[axis]) if side == -1 else side for axis, side in enumerate(shards))
    wishes = auto_chunks(room, itemsize, chunk_bytes)
    return tuple(
        wish if side == -1 else nearest_divisor(side, wish) for side, wish in zip(shards, wishes)
    )


def _room(shape: Shape) -> Shape:
    """An empty axis is there to be appended to, so it counts as long."""
    return tuple(length or 2**40 for length in shape)


def _is_table(shape: Shape, values: int) -> bool:
    if len(shape) != 2:
        return False
    rows, columns = _room(shape)
    return rows >= TABLE_ROWS_PER_COLUMN * columns and columns * TABLE_LEAST_ROWS <= values


def _tile(shape: Shape, volume: int, table: bool) -> Shape:
    """A box of about that volume, as near a cube as fits, that cuts each axis evenly."""
    sides, left = list(shape), float(volume)
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis])
    for done, axis in enumerate(axes):  # short axes first: the others take up what they leave
        if not (table and axis == 1):
            wish = max(1.0, left ** (1 / (len(axes) - done)))
            sides[axis] = _even_side(shape[axis], wish)
        left /= sides[axis]
    return tuple(sides)


def _even_side(length: int, wish: float) -> int:
    parts = max(1, round(length / wish))
    return -(-length // parts) if parts <= 8 else round(wish)


def nearest_divisor(length: int, wish: int) -> int:
    small = [n for n in range(1, min(math.isqrt(length), 1 << 20) + 1) if length % n == 0]
    return min(small + [length // n for n in small], key=lambda n: abs(math.log(n / wish)))
