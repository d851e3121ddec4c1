// Which parts of which level a view needs, and what they cost the service. Pairs are [row, column].

import { clamp, product } from "./dom.js";

const SIDE = 512, LONGEST_SIDE = 2048; // of a tile, in values
const TILE_WORK = 32 << 20, MOST_CHUNKS_ALONG = 32, MOST_TILES = 600;
// Bytes that a view may have decoded: more if most of them lie in the plane that is shown.
const THIN_WORK = 4 * 2 ** 30, DEEP_WORK = 512 << 20;

export class Tiling {
  constructor(model, plane, colorAxis) {
    Object.assign(this, { model, plane, colorAxis });
  }

  /** The coarsest level with enough detail, for so many values of the full size to a pixel. */
  #grid(density) {
    const along = values => this.plane.map(axis => values[axis]);
    const fits = level => along(level.factors).every((factor, side) => factor <= Math.max(1, density[side]) * 1.5);
    const level = this.model.levels.findLast(fits) ?? this.model.full;
    const factors = along(level.factors), shape = along(level.shape), chunk = along(level.decoded_together);
    const strides = factors.map((factor, side) => 2 ** Math.max(0, Math.floor(Math.log2(density[side] / factor))));
    const colors = this.colorAxis === null ? 1 : Math.ceil(level.shape.at(-1) / level.decoded_together.at(-1));
    const chunkBytes = product(level.decoded_together) * level.itemsize * colors;
    const most = clamp(Math.floor(Math.sqrt(TILE_WORK / chunkBytes)), 1, MOST_CHUNKS_ALONG);
    // Whole chunks, so that none is decoded for two tiles.
    const spans = strides.map((stride, side) => Math.min(
      stride > chunk[side] ? most * stride : clamp(Math.round(SIDE * stride / chunk[side]), 1, most) * chunk[side],
      LONGEST_SIDE * stride,
    ));
    const isThin = chunkBytes <= 8 * product(chunk) * level.itemsize;
    return { level, factors, shape, chunk, strides, spans, chunkBytes, budget: isThin ? THIN_WORK : DEEP_WORK };
  }

  #part(grid, indexes, starts, stops, depth = 0) {
    const { level, strides, chunk, factors, shape } = grid;
    const picks = indexes.map((index, axis) => {
      const side = this.plane.indexOf(axis);
      if (side < 0) return axis === this.colorAxis ? ":" : Math.min(Math.floor(index / level.factors[axis]), level.shape[axis] - 1);
      const span = starts[side] || stops[side] < shape[side] ? `${starts[side]}:${stops[side]}` : ":";
      return strides[side] > 1 ? `${span}:${strides[side]}` : span;
    });
    const counts = strides.map((stride, side) => Math.ceil((stops[side] - starts[side]) / stride));
    const chunks = product(counts.map((count, side) =>
      Math.min(count, Math.ceil(stops[side] / chunk[side]) - Math.floor(starts[side] / chunk[side]))));
    const [from, to, step] = [starts, stops, strides].map(pair => pair.map((at, side) => at * factors[side]));
    const select = picks.join();
    return {
      key: `${level.path}?${select}`, level, picks, select, counts, from, to, step, chunks, depth,
      work: chunks * grid.chunkBytes, isExact: level === this.model.full && product(strides) === 1,
      split: intoChunks => this.#halves(grid, starts, stops, intoChunks)?.map(ends => this.#part(grid, indexes, ...ends, depth + 1)),
    };
  }

  /** The starts and stops of a part's halves: cut between shards or, if need be and allowed, between chunks. */
  #halves({ level, chunk, strides }, starts, stops, intoChunks) {
    const shard = this.plane.map(axis => (level.shards ?? level.chunks)[axis]);
    for (const unit of intoChunks ? [shard, chunk] : [shard]) {
      const lasts = stops.map((stop, side) => stop - 1 - (stop - 1 - starts[side]) % strides[side]);
      const [first, last] = [starts, lasts].map(pair => pair.map((at, side) => Math.floor(at / unit[side])));
      const side = Number(last[1] - first[1] > last[0] - first[0]);
      if (first[side] === last[side]) continue;
      const edge = Math.ceil((first[side] + last[side]) / 2) * unit[side];
      const cut = starts[side] + Math.ceil((edge - starts[side]) / strides[side]) * strides[side];
      return [[starts, stops.with(side, cut)], [starts.with(side, cut), stops]];
    }
  }

  #bounds({ factors, shape }, { from, to }) {
    return [
      from.map((at, side) => clamp(Math.floor(at / factors[side]), 0, shape[side] - 1)),
      to.map((at, side) => clamp(Math.ceil(at / factors[side]), 1, shape[side])),
    ];
  }

  /** All that is in sight as one selection. */
  whole(indexes, sight) {
    const grid = this.#grid(sight.density), part = this.#part(grid, indexes, ...this.#bounds(grid, sight));
    const { from, to } = part, tiles = product(grid.spans.map((span, side) => Math.ceil((to[side] - from[side]) / grid.factors[side] / span)));
    return { ...part, share: Math.max(part.work / grid.budget, tiles / MOST_TILES) };
  }

  /** The tiles in sight, from the middle outwards, as far as the budget goes. */
  tiles(indexes, sight) {
    const grid = this.#grid(sight.density), { spans, shape } = grid, [starts, stops] = this.#bounds(grid, sight);
    const middle = spans.map((span, side) => (starts[side] + stops[side]) / 2 / span);
    const [rows, columns] = spans.map((span, side) => {
      const first = Math.max(Math.floor(starts[side] / span), Math.floor(middle[side]) - 100);
      const end = Math.min(Math.ceil(stops[side] / span), Math.floor(middle[side]) + 100);
      return Array.from({ length: Math.max(0, end - first) }, (_, at) => first + at);
    });
    const distance = place => Math.max(...place.map((at, side) => Math.abs(at + 0.5 - middle[side]) * spans[side] / grid.strides[side]));
    const places = rows.flatMap(row => columns.map(column => [row, column])).sort((a, b) => distance(a) - distance(b));
    const tiles = [];
    let work = 0;
    for (const place of places) {
      const first = place.map((at, side) => at * spans[side]);
      const tile = this.#part(grid, indexes, first, first.map((at, side) => Math.min(at + spans[side], shape[side])));
      if (tiles.length && ((work += tile.work) > 2 * grid.budget || tiles.length === 2 * MOST_TILES)) break;
      tiles.push(tile);
    }
    return { tiles, isPartial: tiles.length < places.length };
  }
}
