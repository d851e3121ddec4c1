// From values to pixels, and the color bar that tells how.

import { clamp, digits, element } from "./dom.js";

// Colors at even steps. Lightness rises along the first two, and peaks in the middle of the last.
const MAPS = {
  gray: [[0, 0, 0], [255, 255, 255]],
  ocean: [[36, 12, 80], [46, 84, 148], [30, 146, 142], [112, 200, 92], [250, 234, 60]],
  "blue-red": [[24, 70, 160], [130, 176, 216], [246, 246, 246], [232, 140, 110], [160, 20, 36]],
};

const MASK_VALUES = 15; // uint8 with no value above this is taken for a mask

function table(name) {
  const stops = MAPS[name], colors = new Uint8ClampedArray(256 * 4).fill(255);
  for (let at = 0; at < 256; at++) {
    const place = at / 255 * (stops.length - 1), before = Math.min(Math.floor(place), stops.length - 2);
    colors.set(stops[before].map((low, part) => low + (stops[before + 1][part] - low) * (place - before)), at * 4);
  }
  return colors;
}

/** A number as text, with just enough digits to tell apart the colors of this range. */
function brief(number, [low, high]) {
  if (Number.isInteger(number) && Math.abs(number) < 1e7) return String(number);
  const count = clamp(4 + Math.ceil(Math.log10(Math.abs(number) / (high - low))), 4, 17), short = Number(number.toPrecision(count));
  return Math.abs(short) >= 1e7 || Math.abs(short) < 1e-3 ? short.toExponential() : String(short);
}

/** The range holds from plane to plane. Only another channel has its own. */
export class ColorBar {
  #channel = null;
  #guess = null; // the range, until a plane has shown enough to settle it

  constructor({ full, axes }, choices, fitted, changed) {
    Object.assign(this, { full, choices, changed, channels: axes.find(axis => axis.channels)?.channels });
    const chosen = choices.query.get("colors"), isMeasure = full.units || full.dtype.includes("float");
    const name = Object.hasOwn(MAPS, chosen) ? chosen : isMeasure ? "ocean" : "gray";
    const onchange = () => {
      const range = this.inputs.map(input => input.valueAsNumber), isValid = range[0] < range[1];
      this.hint.hidden = isValid; // the other number may be about to follow
      if (isValid) this.setRange(range);
    };
    this.inputs = ["low", "high"].map(id => element("input", { id, type: "number", step: "any", ariaLabel: `The ${id} end of the range`, onchange }));
    this.hint = element("span", { id: "range-hint", hidden: true }, "The first number must be below the second.");
    this.bar = element("canvas", { id: "bar", width: 256, height: 1 });
    const maps = element("select", { id: "colors", ariaLabel: "Colors" }, ...Object.keys(MAPS).map(it => new Option(it)));
    maps.value = name;
    maps.onchange = () => {
      choices.set("colors", maps.value);
      this.#useMap(maps.value);
      changed();
    };
    const units = [full.dtype.startsWith("complex") && "magnitude", full.units].filter(Boolean).join(", ");
    const fit = element("button", { id: "fit-range", title: "Set the range to the values in sight", onclick: () => this.#fitNow(fitted()) }, "Auto");
    this.element = element("div", { className: "row" },
      this.inputs[0], this.bar, this.inputs[1], element("span", { id: "units" }, units), fit, maps, this.hint);
    this.#useMap(name);
  }

  #useMap(name) {
    const colors = table(name);
    [this.name, this.pixels] = [name, new Uint32Array(colors.buffer)];
    this.bar.getContext("2d").putImageData(new ImageData(colors, 256), 0, 0);
  }

  get #key() {
    return `range${this.#channel ?? ""}`;
  }

  /** `channel` is null if there are none. */
  useChannel(channel) {
    this.#channel = channel;
    this.#guess = null;
    const window = this.channels?.[channel]?.window, usual = this.full.dtype === "bool" ? [0, 1] : null;
    const ranges = [this.choices.numbers(this.#key, 2), [window?.start, window?.end], usual];
    const range = ranges.find(it => it?.every(Number.isFinite) && it[0] < it[1]);
    this.isSet = Boolean(range);
    this.#show(range ?? [0, 1]);
  }

  #show(range) {
    this.range = range;
    this.hint.hidden = true;
    this.inputs.forEach((input, end) => {
      input.value = brief(range[end], range);
      input.style.width = `${Math.max(6, input.value.length) + 5}ch`;
    });
  }

  setRange(range) {
    this.isSet = true;
    this.#show(range);
    this.choices.set(this.#key, range.map(digits));
    this.changed();
  }

  #fitNow(extent) {
    this.isSet ||= Boolean(extent);
    this.fit(extent, true);
  }

  /** Fits the range to the least and greatest value. It stays so if `isFinal` and they differ. */
  fit(extent, isFinal) {
    if (!extent) return;
    const [low, high] = extent, { dtype, attributes } = this.full;
    if (dtype === "uint8" && !this.isSet && !["scale_factor", "add_offset"].some(name => name in attributes)) {
      // A picture is shown as it is, but the few values of a mask would all be black.
      const top = Math.max(high, this.#guess?.[1] ?? 1);
      return top > MASK_VALUES ? this.setRange([0, 255]) : this.#show(this.#guess = [0, top]);
    }
    if (low < high) return isFinal ? this.setRange(extent) : this.#show(extent);
    const margin = dtype.includes("float") && Math.abs(low) / 10;
    const around = margin ? [low - margin, low + margin] : low > 0 ? [0, low] : [low, low ? 0 : 1];
    if (this.isSet) return this.setRange(around);
    this.#show(this.#guess = this.#guess?.[0] <= low && low <= this.#guess[1] ? this.#guess : around);
  }

  /** A canvas with a pixel for each value, transparent for a gap. It is kept until colors change. */
  paint(tile, isTransposed, hasColors) {
    const style = `${this.name} ${this.range} ${isTransposed}`;
    if (tile.style === style) return tile.canvas;
    const { values, counts: [height, width] } = tile, image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer), [low, high] = this.range, colors = this.pixels;
    const parts = values.length / pixels.length, scale = 255 / (high / 2 - low / 2);
    for (let row = 0, at = 0; row < height; row++) {
      for (let column = 0; column < width; column++, at++) {
        const place = isTransposed ? column * height + row : at;
        if (hasColors) {
          pixels[at] = 0xffffffff;
          for (let part = 0; part < parts; part++) image.data[4 * at + part] = values[place * parts + part];
        } else if (!Number.isNaN(values[place])) {
          pixels[at] = colors[Math.max(0, Math.min(255, Math.round((values[place] / 2 - low / 2) * scale)))];
        }
      }
    }
    [tile.style, tile.canvas] = [style, element("canvas", { width, height })];
    tile.canvas.getContext("2d").putImageData(image, 0, 0);
    return tile.canvas;
  }
}
