// Fetching the tiles that are wanted, a few at a time, and keeping the last ones.

import { numbers } from "./service.js";

const AT_ONCE = 4, KEPT_VALUES = 24e6;

export class Loader {
  #kept = new Map();
  #running = new Map();
  #wanted = [];
  error = null;

  constructor(changed, signal) {
    this.changed = changed;
    signal.addEventListener("abort", () => this.want([]));
  }

  /** The tile with its values, if they have come. */
  get(tile) {
    return this.#kept.get(tile.key);
  }

  get isBusy() {
    return this.#running.size > 0;
  }

  /** Cancels the requests for all other tiles, so that dragging a slider builds no queue. */
  want(tiles) {
    [this.#wanted, this.error] = [tiles, null];
    const keys = new Set(tiles.map(tile => tile.key));
    for (const [key, request] of this.#running) {
      if (!keys.has(key) && this.#running.delete(key)) request.abort();
    }
    let size = 0;
    for (const [key, tile] of [...this.#kept].reverse()) {
      if ((size += tile.values.length) > KEPT_VALUES && !keys.has(key)) this.#kept.delete(key);
    }
    this.#start();
  }

  #start() {
    for (const tile of this.error ? [] : this.#wanted) {
      if (this.#running.size === AT_ONCE) return;
      if (!this.#kept.has(tile.key) && !this.#running.has(tile.key)) this.#load(tile);
    }
  }

  async #load(tile) {
    const request = new AbortController();
    this.#running.set(tile.key, request);
    try {
      const values = await numbers(tile.level.path, tile.select, request.signal);
      if (values.length % (tile.counts[0] * tile.counts[1]) || !values.length) throw new Error("The array has changed; reload the page.");
      this.#kept.set(tile.key, { ...tile, values });
    } catch (error) {
      if (!request.signal.aborted) this.error = error;
    }
    if (request.signal.aborted) return;
    this.#running.delete(tile.key);
    this.#start();
    this.changed();
  }
}
