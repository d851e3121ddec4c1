// The values under the pointer, always from the full size. Where the picture is coarser, the service is asked.

import { digits, element } from "./dom.js";
import { labelOf } from "./model.js";
import { texts } from "./service.js";

const PAUSE = 120; // ms that the pointer must rest before a request

export class Pointer {
  element = element("span", { id: "pointer" });
  #asking = new AbortController();
  #event = null;

  constructor(view) {
    this.view = view;
    for (const name of ["pointermove", "pointerdown"]) view.canvas.addEventListener(name, event => this.point(event));
    view.canvas.onpointerleave = event => event.pointerType === "mouse" && this.point(null);
  }

  /** Without an event, it looks again at the same pixel. */
  async point(event = this.#event) {
    this.#asking.abort();
    this.#event = event;
    const { signal } = this.#asking = new AbortController(), { camera, plane, layers, model: { axes } } = this.view;
    const place = event && camera.placeOf(event);
    this.element.textContent = "";
    if (!place?.every((at, side) => at >= 0 && at < camera.size[side])) return;
    const where = plane.map((axis, side) => `${axes[axis].name} ${labelOf(axes[axis], Math.floor(place[side]))}`).join(", ");
    const shown = layers.all.filter(layer => layer.isOn && layer.indexesAt(place));
    const tell = told => this.element.textContent = `${where}: ${told}`;
    const named = found => shown.map(({ name, source: { full: { units } } }, at) => {
      const value = found[at].includes(null) ? "no data" : found[at].join(", ") + (units && !/ since /.test(units) ? ` ${units}` : "");
      return name ? `${name} ${value}` : value;
    }).join(", ");
    const held = shown.map(layer => layer.valueAt(place))
      .map(it => it && [Number.isNaN(it.value) ? null : it.isFloat32 ? digits(it.value) : it.value]);
    if (held.every(Boolean)) return tell(named(held));
    tell("…");
    await new Promise(resolve => setTimeout(resolve, PAUSE));
    const ask = layer => {
      const select = layer.indexesAt(place).map((index, axis) => axis === layer.source.colorAxis ? ":" : index);
      return texts(layer.source.full.path, select.join(), signal);
    };
    if (signal.aborted) return;
    const told = await Promise.all(shown.map((layer, at) => held[at] ?? ask(layer))).then(named, () => "could not be loaded");
    if (!signal.aborted) tell(told);
  }
}
