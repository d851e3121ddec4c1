// Fetching the tiles that are wanted, a few at a time, and keeping the last ones.

import { numbers } from "./service.js";

const AT_ONCE = 4, KEPT_VALUES = 24e6;
const MOST_SPLITS = 100; // of tiles that failed, in search of their sound parts

export class Loader {
  #kept = new Map(); // tiles with their `values`, their `halves` or an `error`
  #running = new Map();
  #wanted = [];
  #splits = 0;

  constructor(changed, signal) {
    this.changed = changed;
    signal.addEventListener("abort", () => this.want([]));
  }

  /** A tile, or the smallest parts that it was split into, whether they have come or not. */
  #leaves(tile) {
    return this.#kept.get(tile.key)?.halves?.flatMap(half => this.#leaves(half)) ?? [tile];
  }

  /** The parts of a tile that have come or failed. */
  parts(tile) {
    return this.#leaves(tile).flatMap(part => this.#kept.get(part.key) ?? []);
  }

  get isBusy() {
    return this.#running.size > 0;
  }

  /** Cancels the requests for all other tiles, so that dragging a slider builds no queue. */
  want(tiles) {
    [this.#wanted, this.#splits] = [tiles, 0];
    const keys = new Set(tiles.flatMap(tile => [tile, ...this.#leaves(tile)]).map(tile => tile.key));
    for (const [key, request] of this.#running) {
      if (!keys.has(key) && this.#running.delete(key)) request.abort();
    }
    let size = 0;
    for (const [key, { values, error }] of [...this.#kept].reverse()) {
      const isSpare = error || (values && (size += values.length) > KEPT_VALUES);
      // Any failure but damage may pass, and is tried again.
      if ((isSpare && !keys.has(key)) || (error && !error.isDamage)) this.#kept.delete(key);
    }
    this.#start();
  }

  #start() {
    const waiting = this.#wanted.flatMap(tile => this.#leaves(tile)).filter(({ key }) => !this.#kept.has(key) && !this.#running.has(key));
    waiting.sort((one, other) => one.depth - other.depth); // large parts first, while splits are left
    for (const tile of waiting.slice(0, AT_ONCE - this.#running.size)) this.#load(tile);
  }

  async #load(tile) {
    const request = new AbortController();
    this.#running.set(tile.key, request);
    try {
      const values = await numbers(tile.level.path, tile.select, request.signal);
      if (values.length % (tile.counts[0] * tile.counts[1]) || !values.length) throw new Error("The array has changed; reload the page.");
      this.#kept.set(tile.key, { ...tile, values });
    } catch (error) {
      if (request.signal.aborted) return;
      // A store fails for whole objects, but damage may lie in one chunk.
      const halves = error.status === 502 && this.#splits < MOST_SPLITS && tile.split(error.isDamage);
      this.#splits += Boolean(halves);
      this.#kept.set(tile.key, halves ? { halves } : { ...tile, error });
    }
    if (request.signal.aborted) return;
    this.#running.delete(tile.key);
    this.#start();
    this.changed();
  }
}
