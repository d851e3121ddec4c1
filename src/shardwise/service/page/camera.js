// What part of a plane is in sight, and moving it by mouse, touch and keys. Pairs are [row, column].

import { clamp } from "./dom.js";

const MOST_ZOOM = 64; // pixels for a value, unless the plane is so small that it has more
const LONGEST = 12; // a plane that is this many times as long as it is wide gets stretched
const STEPS = { ArrowUp: [1, 0], ArrowDown: [-1, 0], ArrowLeft: [0, 1], ArrowRight: [0, -1] };

export class Camera {
  /** At a zoom of 1 the whole plane just fits. `middle` is in values. */
  constructor(canvas, size, isFlipped, moved) {
    Object.assign(this, { canvas, size, isFlipped, moved, zoom: 1, middle: size.map(length => length / 2) });
    const pointers = new Map();
    canvas.onpointerdown = event => {
      canvas.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, this.#pixelOf(event));
    };
    canvas.onpointerup = canvas.onpointercancel = event => pointers.delete(event.pointerId);
    canvas.onpointermove = event => {
      const before = pointers.get(event.pointerId), now = this.#pixelOf(event);
      if (!before) return;
      pointers.set(event.pointerId, now);
      const other = [...pointers.values()].find(pixel => pixel !== now);
      const gap = pixel => Math.hypot(pixel[0] - other[0], pixel[1] - other[1]) || 1;
      if (other) this.zoomBy(gap(now) / gap(before), other);
      else this.#pan(now.map((at, side) => at - before[side]));
    };
    canvas.addEventListener("wheel", event => {
      event.preventDefault();
      this.zoomBy(2 ** clamp(-event.deltaY / (event.deltaMode ? 9 : 300), -1, 1), this.#pixelOf(event));
    }, { passive: false });
    canvas.ondblclick = event => this.zoomBy(2, this.#pixelOf(event));
    canvas.onkeydown = event => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (STEPS[event.key]) this.#pan(STEPS[event.key].map(step => step * 80));
      else if ("+=-".includes(event.key)) this.zoomBy(event.key === "-" ? 0.5 : 2);
      else return;
      event.preventDefault();
    };
  }

  get #pixels() {
    return [this.canvas.height, this.canvas.width];
  }

  /** Pixels for a value along each side; negative where the picture is flipped. */
  get scale() {
    const fits = this.#pixels.map((pixels, side) => pixels / this.size[side]);
    const isLong = Math.max(...this.size) > LONGEST * Math.min(...this.size);
    const [rows, columns] = fits.map(fit => this.zoom * (isLong ? fit : Math.min(...fits)));
    return [this.isFlipped ? -rows : rows, columns];
  }

  #pixelOf(event) {
    const box = this.canvas.getBoundingClientRect();
    return [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width]
      .map((share, side) => share * this.#pixels[side]);
  }

  #placeAt(pixel) {
    return pixel.map((at, side) => this.middle[side] + (at - this.#pixels[side] / 2) / this.scale[side]);
  }

  placeOf(event) {
    return this.#placeAt(this.#pixelOf(event));
  }

  pixelAt(place) {
    return place.map((at, side) => (at - this.middle[side]) * this.scale[side] + this.#pixels[side] / 2);
  }

  /** Its corners, and the values that fall on one pixel of a screen of ordinary sharpness. */
  get sight() {
    const halves = this.scale.map((scale, side) => this.#pixels[side] / 2 / Math.abs(scale));
    const [from, to] = [-1, 1].map(sign => halves.map((half, side) => this.middle[side] + sign * half));
    return { from, to, density: this.scale.map(scale => Math.max(1, devicePixelRatio / 1.5) / Math.abs(scale)) };
  }

  place(middle, zoom) {
    const least = Math.min(...this.scale.map(Math.abs)) / this.zoom;
    this.zoom = clamp(zoom, 1, Math.max(1, MOST_ZOOM / least));
    this.middle = middle.map((at, side) => this.zoom === 1 ? this.size[side] / 2 : clamp(at, 0, this.size[side]));
  }

  #pan(pixels) {
    this.place(this.middle.map((at, side) => at - pixels[side] / this.scale[side]), this.zoom);
    this.moved();
  }

  /** What is at that pixel stays there. */
  zoomBy(factor, pixel = this.#pixels.map(length => length / 2)) {
    const fixed = this.#placeAt(pixel);
    this.place(this.middle, this.zoom * factor);
    this.#pan(pixel.map((at, side) => at - this.pixelAt(fixed)[side]));
  }
}
