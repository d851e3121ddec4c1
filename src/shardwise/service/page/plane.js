// A plane of an array or an image, as a picture to zoom and pan.

import { Camera } from "./camera.js";
import { element, report, roundBelow } from "./dom.js";
import { Layers } from "./layers.js";
import { Loader } from "./loader.js";
import { labelOf } from "./model.js";
import { Pointer } from "./pointer.js";
import { indexesOf, sliders } from "./sliders.js";

// The service's limits for one slice, with room to spare.
const SLICE_WORK = 2 ** 30, SLICE_CHUNKS = 4096;
const LONGEST_SCALE_BAR = 160; // pixels

export class PlaneView {
  /** `selected` is told the array and the selection that are in sight. */
  constructor(host, model, labels, choices, selected, signal) {
    Object.assign(this, { host, model, choices, selected, signal, indexes: indexesOf(model, choices) });
    const chosen = choices.numbers("axes", 2), axes = model.axes;
    const isValid = chosen?.[0] !== chosen?.[1] && chosen.every(axis => axes[axis] && axis !== model.colorAxis);
    this.plane = isValid ? chosen : model.plane;
    this.loader = new Loader(() => this.#arrived(), signal);
    this.canvas = element("canvas", { id: "picture", tabIndex: 0, role: "img", ariaLabel: "A plane of the array" });
    const rows = axes[this.plane[0]], size = this.plane.map(axis => axes[axis].length);
    if (!choices.query.has("flip") && rows.runsNorth) choices.set("flip", 1);
    this.camera = new Camera(this.canvas, size, choices.query.get("flip") === "1", () => this.#moved());
    this.layers = new Layers(this, labels, () => this.#draw(), () => this.#update(true));
    this.pointer = new Pointer(this);
    this.#build();
    this.#resize();
    const [row, column, zoom] = choices.numbers("view", 3) ?? [];
    if (zoom) this.camera.place([row, column], zoom);
    else this.#zoomUntilAffordable();
    const observer = new ResizeObserver(() => this.#resize() && this.#update(true));
    observer.observe(this.canvas);
    signal.addEventListener("abort", () => observer.disconnect());
    this.#update(true);
  }

  #build() {
    const { model, camera, choices, plane, layers } = this;
    const button = (text, title, factor) => element("button", { title, ariaLabel: title, onclick: () => camera.zoomBy(factor) }, text);
    const zooms = [button("+", "Zoom in", 2), button("−", "Zoom out", 0.5), button("All", "Show all", 0)];
    this.busy = element("span", { id: "busy", className: "busy", role: "status" }, "Loading…");
    this.scaleBar = element("div", { id: "scale", hidden: true });
    this.caption = element("span", { id: "caption" });
    this.note = element("div", { id: "note", className: "quiet" });
    const option = (id, text, checked, change) =>
      element("label", {}, element("input", { id, type: "checkbox", checked, onchange: ({ target }) => change(Number(target.checked)) }), ` ${text}`);
    const flip = value => {
      camera.isFlipped = Boolean(value);
      choices.set("flip", value);
      this.pointer.point(null);
      this.#draw();
    };
    this.host.replaceChildren(
      element("div", { className: "stage" }, this.canvas, this.busy, this.scaleBar, element("div", { className: "zoom" }, ...zooms)),
      element("div", { className: "row" }, this.caption, this.pointer.element),
      this.note,
      ...sliders(model, [...plane, model.colorAxis, layers.overlaid], this.indexes, choices, axis => this.#stepped(axis)),
      element("div", { id: "layers" }, ...layers.controls),
      element("div", { className: "row quiet" }, this.#axisChooser("Rows", 0), this.#axisChooser("Columns", 1),
        option("flip", "Flip rows", camera.isFlipped, flip),
        model.mayOverlay && option("overlay", "Overlay channels", model.overlays, overlay => this.#reopen({ overlay })),
        model.mayHaveColors && option("rgb", "Last axis is color", model.colorAxis !== null, rgb => this.#reopen({ rgb, axes: null, view: null, flip: null }))),
    );
  }

  #axisChooser(name, side) {
    const { model, plane } = this;
    const options = model.axes.flatMap((axis, at) => at === model.colorAxis ? [] : new Option(axis.name, at, false, at === plane[side]));
    const onchange = ({ target }) => {
      const other = plane[1 - side] === Number(target.value) ? plane[side] : plane[1 - side];
      this.#reopen({ axes: side ? [other, target.value] : [target.value, other], view: null, flip: null });
    };
    return element("label", {}, `${name} `, element("select", { id: name.toLowerCase(), onchange }, ...options));
  }

  #reopen(changes) {
    for (const [key, value] of Object.entries(changes)) this.choices.set(key, value);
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
    for (let before = 0; camera.zoom > before && this.layers.channels[0].whole.share > 1;) {
      before = camera.zoom;
      camera.place(camera.middle, 2 * before);
      this.isNarrowed = true;
    }
  }

  #moved() {
    const { middle, zoom } = this.camera;
    this.choices.set("view", [...middle.map(at => Number(at.toFixed(2))), Number(zoom.toPrecision(5))]);
    this.isNarrowed = false;
    this.#update(true);
    this.pointer.point();
  }

  #stepped(axis) {
    this.layers.stepped(axis);
    this.pointer.point(null);
    this.#update(false);
  }

  /** For another plane, the last picture stays, dimmed, until there is something of the new one. */
  #update(isSamePlane) {
    const { all, channels, overlaid } = this.layers, { level, picks, work, chunks } = channels[0].whole;
    for (const layer of all) layer.update(isSamePlane);
    const order = all.flatMap(layer => layer.tiles.map((tile, at) => ({ tile, at }))).sort((one, other) => one.at - other.at);
    this.loader.want(order.map(({ tile }) => tile));
    const select = picks.map((pick, axis) => axis === overlaid ? ":" : pick).join(), count = channels.length;
    this.caption.textContent = `${this.model.levels.length > 1 ? `level ${level.name} ` : ""}[${select}]`;
    const isPartial = this.isNarrowed || all.some(layer => layer.isPartial);
    this.note.textContent = [
      isPartial && "Only a window is loaded, since the whole plane would take too long with these chunks. Drag to move it.",
      ...this.#joinedPlanes(level, picks),
    ].filter(Boolean).join(" ");
    this.selected(level.path, select, work * count <= SLICE_WORK && chunks * count <= SLICE_CHUNKS);
    this.#showScale();
    this.canvas.classList.add("stale");
    this.#arrived(!isSamePlane && this.loader.isBusy && !channels.some(layer => layer.parts.length));
  }

  /** Tells where a level has fewer planes than the slider. */
  #joinedPlanes({ factors }, picks) {
    return this.model.axes.map((axis, at) => {
      if (this.plane.includes(at) || factors[at] <= 1) return null;
      const [first, last] = [Math.ceil(picks[at] * factors[at]), Math.min(Math.ceil((picks[at] + 1) * factors[at]), axis.length) - 1];
      const [from, to, chosen] = [first, Math.max(last, this.indexes[at]), this.indexes[at]].map(index => labelOf(axis, index));
      return `At this zoom, the picture is of a level that joins ${axis.name} ${from} to ${to}. Zoom in to see ${axis.name} ${chosen} alone.`;
    });
  }

  #showScale() {
    const { size, unit } = this.model.axes[this.plane[1]], perPixel = size / (this.camera.scale[1] / devicePixelRatio);
    this.scaleBar.hidden = !(unit && perPixel > 0 && perPixel < Infinity);
    if (this.scaleBar.hidden) return;
    const length = roundBelow(LONGEST_SCALE_BAR * perPixel);
    this.scaleBar.textContent = `${length} ${unit}`;
    this.scaleBar.style.width = `${length / perPixel}px`;
  }

  #arrived(waits = false) {
    if (this.signal.aborted) return;
    const { isBusy } = this.loader, failed = this.layers.all.flatMap(layer => layer.parts).filter(tile => tile.error);
    this.busy.hidden = !isBusy;
    this.canvas.ariaBusy = String(isBusy);
    const others = failed.length > 1 ? ` (${failed.length} parts in all; they are striped)` : "";
    report(failed[0] && new Error(`[${failed[0].select}] could not be loaded: ${failed[0].error.message}${others}`));
    if (waits) return;
    this.layers.follow(!isBusy);
    this.#draw();
  }

  #draw() {
    this.canvas.classList.remove("stale");
    this.layers.draw(this.canvas, this.loader.isBusy);
  }
}
