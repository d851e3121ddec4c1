// A plane of an array or an image, as a picture to zoom and pan.

import { Camera } from "./camera.js";
import { ColorBar } from "./colors.js";
import { digits, element, extent, report } from "./dom.js";
import { Loader } from "./loader.js";
import { labelOf } from "./model.js";
import { texts } from "./service.js";
import { indexesOf, sliders } from "./sliders.js";
import { Tiling } from "./tiling.js";

const BACKDROP = "#202428";
// The service's limits for one slice, with room to spare.
const SLICE_WORK = 2 ** 30, SLICE_CHUNKS = 4096;

export class PlaneView {
  #tiles = [];
  #earlier = []; // tiles of this plane at another zoom, which show until the right ones come
  #pointing = new AbortController();
  #pointedAt = null;

  /** `selected` is told the array and the selection that are in sight. */
  constructor(host, model, choices, selected, signal) {
    Object.assign(this, { host, model, choices, selected, signal, indexes: indexesOf(model, choices) });
    const chosen = choices.numbers("axes", 2), axes = model.axes;
    const isValid = chosen?.[0] !== chosen?.[1] && chosen.every(axis => axes[axis] && axis !== model.colorAxis);
    this.plane = isValid ? chosen : model.plane;
    this.tiling = new Tiling(model, this.plane, model.colorAxis);
    this.loader = new Loader(() => this.#arrived(), signal);
    this.canvas = element("canvas", { id: "picture", tabIndex: 0, role: "img", ariaLabel: "A plane of the array" });
    const rows = axes[this.plane[0]];
    if (!choices.query.has("flip") && rows.runsNorth) choices.set("flip", 1);
    this.camera = new Camera(this.canvas, this.tiling.size, choices.query.get("flip") === "1", () => this.#moved());
    this.colors = new ColorBar(model, choices, () => this.#extent(), () => this.#draw());
    this.channelAxis = axes.findIndex((axis, at) => axis.isChannel && axis.length > 1 && !this.plane.includes(at));
    this.colors.useChannel(this.indexes[this.channelAxis] ?? null);
    this.#build();
    this.#resize();
    const [row, column, zoom] = choices.numbers("view", 3) ?? [];
    if (zoom) this.camera.place([row, column], zoom);
    else this.#zoomUntilAffordable();
    const observer = new ResizeObserver(() => this.#resize() && this.#update());
    observer.observe(this.canvas);
    signal.addEventListener("abort", () => observer.disconnect());
    this.#update();
  }

  #build() {
    const { model, camera, choices, plane } = this;
    const button = (text, title, factor) => element("button", { title, ariaLabel: title, onclick: () => camera.zoomBy(factor) }, text);
    const zooms = [button("+", "Zoom in", 2), button("−", "Zoom out", 0.5), button("All", "Show all", 0)];
    this.busy = element("span", { id: "busy", className: "busy", role: "status" }, "Loading…");
    this.caption = element("span", { id: "caption" });
    this.pointer = element("span", { id: "pointer" });
    this.note = element("div", { id: "note", className: "quiet" });
    const flip = element("input", { id: "flip", type: "checkbox", checked: camera.isFlipped });
    flip.onchange = () => {
      choices.set("flip", Number(camera.isFlipped = flip.checked));
      this.#point(null);
      this.#draw();
    };
    const rgb = element("input", { id: "rgb", type: "checkbox", checked: model.colorAxis !== null });
    rgb.onchange = () => this.#reopen({ rgb: Number(rgb.checked), axes: null });
    for (const name of ["pointermove", "pointerdown"]) this.canvas.addEventListener(name, event => this.#point(event));
    this.canvas.onpointerleave = event => event.pointerType === "mouse" && this.#point(null);
    this.host.replaceChildren(
      element("div", { className: "stage" }, this.canvas, this.busy, element("div", { className: "zoom" }, ...zooms)),
      element("div", { className: "row" }, this.caption, this.pointer),
      this.note,
      ...model.colorAxis === null ? [this.colors.element] : [],
      ...sliders(model, [...plane, model.colorAxis], this.indexes, choices, axis => this.#stepped(axis)),
      element("div", { className: "row quiet" }, this.#axisChooser("Rows", 0), this.#axisChooser("Columns", 1), element("label", {}, flip, " Flip rows"),
        model.mayHaveColors && element("label", {}, rgb, " Last axis is color")),
    );
  }

  #axisChooser(name, side) {
    const { model, plane } = this;
    const options = model.axes.flatMap((axis, at) => at === model.colorAxis ? [] : new Option(axis.name, at, false, at === plane[side]));
    const onchange = ({ target }) => {
      const other = plane[1 - side] === Number(target.value) ? plane[side] : plane[1 - side];
      this.#reopen({ axes: side ? [other, target.value] : [target.value, other] });
    };
    return element("label", {}, `${name} `, element("select", { id: name.toLowerCase(), onchange }, ...options));
  }

  #reopen(changes) {
    for (const [key, value] of Object.entries({ ...changes, view: null, flip: null })) this.choices.set(key, value);
    this.choices.save();
    dispatchEvent(new Event("hashchange"));
  }

  /** Fits the canvas to its box, unless it is hidden, and tells whether its size has changed. */
  #resize() {
    const { canvas } = this, [width, height] = [canvas.clientWidth, canvas.clientHeight].map(side => Math.round(side * devicePixelRatio));
    return width && height && (width !== canvas.width || height !== canvas.height) && Object.assign(canvas, { width, height });
  }

  /** Where chunks are deep, as in a cube of time series, one plane may cost the whole array. */
  #zoomUntilAffordable() {
    const { camera } = this;
    for (let before = 0; camera.zoom > before && this.tiling.whole(this.indexes, camera.sight).share > 1;) {
      before = camera.zoom;
      camera.place(camera.middle, 2 * before);
      this.isNarrowed = true;
    }
  }

  #moved() {
    const { middle, zoom } = this.camera;
    this.choices.set("view", [...middle.map(at => Number(at.toFixed(2))), Number(zoom.toPrecision(5))]);
    this.isNarrowed = false;
    const loaded = this.#loaded(), keys = new Set(loaded.map(tile => tile.key));
    this.#earlier = [...this.#earlier.filter(tile => !keys.has(tile.key)), ...loaded].slice(-200);
    this.#update();
    this.#point(this.#pointedAt);
  }

  #stepped(axis) {
    if (axis === this.channelAxis) this.colors.useChannel(this.indexes[axis]);
    this.#earlier = [];
    this.#point(null);
    this.#update(true);
  }

  /** With `waits`, the last picture stays, dimmed, until there is something of the new one. */
  #update(waits = false) {
    const { sight } = this.camera, whole = this.tiling.whole(this.indexes, sight);
    const { tiles, isPartial } = this.tiling.tiles(this.indexes, sight);
    this.loader.want(this.#tiles = tiles);
    const level = this.model.levels.length > 1 ? `level ${whole.level.path.split("/").at(-1)} ` : "";
    this.caption.textContent = `${level}[${whole.select}]`;
    this.note.textContent = isPartial || this.isNarrowed
      ? "Only a window is loaded, since the whole plane would take too long with these chunks. Drag to move it." : "";
    this.selected(whole.level.path, whole.select, whole.work <= SLICE_WORK && whole.chunks <= SLICE_CHUNKS);
    this.canvas.classList.add("stale");
    this.#arrived(waits && !this.#loaded().length);
  }

  #loaded() {
    return this.#tiles.map(tile => this.loader.get(tile)).filter(Boolean);
  }

  #extent() {
    return extent(this.#loaded().map(tile => tile.values));
  }

  #arrived(waits = false) {
    const { isBusy, error } = this.loader;
    this.busy.hidden = !isBusy;
    this.canvas.ariaBusy = String(isBusy);
    report(error && new Error(`${this.caption.textContent} could not be loaded: ${error.message}`));
    if (waits) return;
    if (!isBusy) this.#earlier = [];
    if (!this.colors.isSet) this.colors.fit(this.#extent(), !isBusy && !error);
    this.#draw();
  }

  #draw() {
    const { canvas, camera } = this, context = canvas.getContext("2d");
    canvas.classList.remove("stale");
    context.fillStyle = BACKDROP;
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.imageSmoothingEnabled = false;
    for (const tile of [...this.#earlier, ...this.#loaded()]) {
      const ends = tile.to.map((at, side) => Math.min(at, camera.size[side]));
      const [[top, left], [bottom, right]] = [tile.from, ends].map(place => camera.pixelAt(place).map(Math.round));
      const [rows, columns] = ends.map((end, side) => Math.min(tile.counts[side], (end - tile.from[side]) / tile.step[side]));
      const picture = this.colors.paint(tile, this.plane[0] > this.plane[1], this.model.colorAxis !== null);
      context.setTransform(1, 0, 0, camera.isFlipped ? -1 : 1, left, top);
      context.clearRect(0, 0, right - left, Math.abs(bottom - top));
      context.drawImage(picture, 0, 0, columns, rows, 0, 0, right - left, Math.abs(bottom - top));
    }
    context.resetTransform();
  }

  /** Shows the value under the pointer, always from the full size. Where the picture is coarser, the service is asked. */
  async #point(event) {
    this.#pointing.abort();
    this.#pointedAt = event;
    const { signal } = this.#pointing = new AbortController(), { full, axes, colorAxis } = this.model;
    const place = event && this.camera.placeOf(event).map(Math.floor);
    this.pointer.textContent = "";
    if (!place?.every((at, side) => at >= 0 && at < this.camera.size[side])) return;
    const where = this.plane.map((axis, side) => `${axes[axis].name} ${labelOf(axes[axis], place[side])}`).join(", ");
    const tell = values => {
      const units = full.units && !/ since /.test(full.units) ? ` ${full.units}` : "";
      this.pointer.textContent = `${where}: ${values.includes(null) ? "no data" : values.join(", ") + units}`;
    };
    const tile = this.#loaded().find(it => it.isExact && place.every((at, side) => at >= it.from[side] && at < it.to[side]));
    if (tile && full.numbers_are_exact && colorAxis === null) {
      const [row, column] = place.map((at, side) => at - tile.from[side]), [height, width] = tile.counts;
      const value = tile.values[this.plane[0] > this.plane[1] ? column * height + row : row * width + column];
      return tell([Number.isNaN(value) ? null : tile.values instanceof Float32Array ? digits(value) : value]);
    }
    this.pointer.textContent = `${where}: …`;
    await new Promise(resolve => setTimeout(resolve, 120));
    const select = this.indexes.map((index, axis) => axis === colorAxis ? ":" : place[this.plane.indexOf(axis)] ?? index);
    await texts(full.path, select.join(), signal).then(tell, () => {
      if (!signal.aborted) this.pointer.textContent = `${where}: could not be loaded`;
    });
  }
}
