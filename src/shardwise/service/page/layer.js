// One array, channel or label in a picture: its tiles, and drawing them. Pairs are [row, column].

import { paint } from "./colors.js";
import { Tiling } from "./tiling.js";

export class Layer {
  tiles = [];
  isOn = true;
  /** Its `shade` and `style`, as a color bar has them. Null for values that are colors. */
  colors = null;
  #earlier = []; // tiles of this plane at another zoom, which show until the right ones come

  /**
   * `source` has the `levels` and the `full` size. For a label, it also has the image's axis that each
   * of its own lies `over`, and their `offsets`. `fixed` has the indexes that follow no slider, by axis.
   */
  constructor(view, source, fixed = {}) {
    Object.assign(this, { view, source, fixed, over: source.over ?? source.full.shape.map((_, axis) => axis) });
    this.plane = view.plane.map(axis => this.over.indexOf(axis));
    this.offset = this.plane.map(axis => source.offsets?.[axis] ?? 0);
    this.isTransposed = this.plane[0] > this.plane[1];
    this.tiling = new Tiling(source, this.plane, source.colorAxis ?? null);
  }

  /** Along its own axes, counted in the image's values. */
  get indexes() {
    return this.over.map((axis, own) => (this.fixed[axis] ?? this.view.indexes[axis] ?? 0) - (this.source.offsets?.[own] ?? 0));
  }

  get #sight() {
    const { from, to, density } = this.view.camera.sight, moved = pair => pair.map((at, side) => at - this.offset[side]);
    return { from: moved(from), to: moved(to), density };
  }

  /** The indexes of its full size at a place of the picture, or null if it has none there. */
  indexesAt(place) {
    const { shape, factors } = this.source.full;
    const found = this.indexes.map((index, axis) => {
      const side = this.plane.indexOf(axis);
      return Math.floor((side < 0 ? index : place[side] - this.offset[side]) / factors[axis]);
    });
    return found.every((index, axis) => index >= 0 && index < shape[axis]) ? found : null;
  }

  get whole() {
    return this.tiling.whole(this.indexes, this.#sight);
  }

  /** Finds the tiles in sight. Those of before stay behind them if the plane is the same. */
  update(isSamePlane) {
    const loaded = this.parts.filter(tile => tile.values), keys = new Set(loaded.map(tile => tile.key));
    this.#earlier = isSamePlane && this.isOn ? [...this.#earlier.filter(tile => !keys.has(tile.key)), ...loaded].slice(-200) : [];
    const isThere = this.isOn && this.indexesAt(this.offset);
    Object.assign(this, isThere ? this.tiling.tiles(this.indexes, this.#sight) : { tiles: [], isPartial: false });
  }

  /** What has come of its tiles: parts with `values`, or with an `error`. */
  get parts() {
    return this.tiles.flatMap(tile => this.view.loader.parts(tile));
  }

  /** The extremes of the finite values in sight, and how many lie outside a range. */
  summary([least, most]) {
    const sight = this.#sight;
    let low = Infinity, high = -Infinity, count = 0, below = 0, above = 0;
    for (const { values, counts, from, step } of this.parts.filter(tile => tile.values)) {
      const spans = counts.map((length, side) => [
        Math.max(0, Math.floor((sight.from[side] - from[side]) / step[side])),
        Math.min(length, Math.ceil((sight.to[side] - from[side]) / step[side])),
      ]);
      const [[top, bottom], [left, right]] = this.isTransposed ? spans.reverse() : spans, width = counts[this.isTransposed ? 0 : 1];
      for (let row = top; row < bottom; row++) {
        for (let at = row * width + left; at < row * width + right; at++) {
          const value = values[at];
          if (!Number.isFinite(value)) continue;
          count++;
          if (value < low) low = value;
          if (value > high) high = value;
          if (value < least) below++;
          if (value > most) above++;
        }
      }
    }
    return { low, high, count, below, above };
  }

  /** The value at a place, if a tile has it as the full size does. */
  valueAt(place) {
    const own = place.map((at, side) => at - this.offset[side]), { full, colorAxis = null } = this.source;
    const tile = this.parts.find(it => it.values && it.isExact && own.every((at, side) => at >= it.from[side] && at < it.to[side]));
    if (!tile || !full.numbers_are_exact || colorAxis !== null) return undefined;
    const [row, column] = own.map((at, side) => Math.floor((at - tile.from[side]) / tile.step[side])), [height, width] = tile.counts;
    return { value: tile.values[this.isTransposed ? column * height + row : row * width + column], isFloat32: tile.values instanceof Float32Array };
  }

  /** Where a tile lies on the canvas, and how many of its rows and columns are within the picture. */
  #box(tile) {
    const { camera } = this.view, moved = pair => pair.map((at, side) => at + this.offset[side]);
    const from = moved(tile.from), ends = moved(tile.to).map((at, side) => Math.min(at, camera.size[side]));
    const [[top, left], [bottom, right]] = [from, ends].map(place => camera.pixelAt(place).map(Math.round));
    const [rows, columns] = ends.map((end, side) => Math.min(tile.counts[side], (end - from[side]) / tile.step[side]));
    return { top, left, height: Math.abs(bottom - top), width: right - left, rows, columns };
  }

  /** Replaces what lies under its tiles. Those that failed get `broken` as their fill, if that is given. */
  draw(context, isBusy, broken) {
    const style = `${this.colors?.style} ${this.isTransposed}`;
    if (!isBusy) this.#earlier = [];
    for (const tile of broken ? this.parts.filter(it => it.error) : [...this.#earlier, ...this.parts.filter(it => it.values)]) {
      const { top, left, height, width, rows, columns } = this.#box(tile);
      if (rows <= 0 || columns <= 0) continue;
      context.setTransform(1, 0, 0, this.view.camera.isFlipped ? -1 : 1, left, top);
      if (broken) {
        Object.assign(context, { fillStyle: broken }).fillRect(0, 0, width, height);
        continue;
      }
      if (tile.style !== style) Object.assign(tile, { style, canvas: paint(tile, this.isTransposed, this.colors?.shade) });
      context.clearRect(0, 0, width, height);
      context.drawImage(tile.canvas, 0, 0, columns, rows, 0, 0, width, height);
    }
    context.resetTransform();
  }
}
