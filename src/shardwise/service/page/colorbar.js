// The range and the colors of one layer, and the bar that shows and sets them.

import { MAPS } from "./colormaps.js";
import { channelColor, hexIn, rgbOf, shades, table } from "./colors.js";
import { clamp, digits, element, roundBelow } from "./dom.js";

const MASK_VALUES = 15; // uint8 with no value above this is taken for a mask
const FLAT = 8; // a plane that spans less than this part of the range gets its own
const OWN = "channel color";

/** A number as text, with just enough digits to tell apart the colors of this range. */
function brief(number, [low, high]) {
  if (Number.isInteger(number) && Math.abs(number) < 1e7) return String(number);
  const count = clamp(4 + Math.ceil(Math.log10(Math.abs(number) / (high - low))), 4, 17), short = Number(number.toPrecision(count));
  return Math.abs(short) >= 1e7 || Math.abs(short) < 1e-3 ? short.toExponential() : String(short);
}

/** Round numbers within a range, as many as there is room for. */
function ticksOf(range, areWhole) {
  const [low, high] = range, count = brief(low, range).length + brief(high, range).length > 14 ? 1.5 : 2.5;
  const step = Math.max(roundBelow(high / count - low / count), Number(areWhole)), first = Math.ceil(low / step);
  return Array.from({ length: 8 }, (_, at) => Number(((first + at) * step).toPrecision(15))).filter(it => low <= it && it <= high);
}

const isRange = range => range?.every(Number.isFinite) && range[0] < range[1];

export const windowOf = channel => [[channel?.window?.start, channel?.window?.end]].find(isRange);

/** The range follows the values in sight, until the user or the image sets one. */
export class ColorBar {
  #channel;
  #isNewPlane = false;

  /** `inSight` gives the `summary` of what is shown. With `isOneOfMany`, the channel has a color and no map. */
  constructor(model, choices, { channel, isOneOfMany, inSight, changed }) {
    Object.assign(this, { model, choices, changed });
    const { full } = model, id = name => isOneOfMany ? `${name}${channel}` : name;
    const onchange = () => {
      const range = this.inputs.map(input => input.valueAsNumber);
      this.hint.hidden = isRange(range); // the other number may be about to follow
      if (isRange(range)) this.#choose(range, true);
    };
    this.inputs = ["low", "high"].map(end => element("input", { id: id(end), type: "number", step: "any", ariaLabel: `The ${end} end of the range`, onchange }));
    this.hint = element("span", { id: id("range-hint"), className: "warning", hidden: true }, "The first number must be below the second.");
    this.clipped = element("span", { id: id("clipped"), className: "quiet clipped" });
    this.bar = element("canvas", { id: id("bar"), width: 256, height: 1 });
    this.ticks = element("div", { id: id("ticks"), className: "ticks" });
    const onclick = () => {
      const { count, low, high } = inSight(this.range);
      if (count) this.#choose(this.#around(low, high), false);
    };
    const units = [full.dtype.startsWith("complex") && "magnitude", full.units].filter(Boolean).join(", ");
    this.chooser = isOneOfMany ? this.#colorChooser(channel) : this.#mapChooser();
    this.element = element("div", { className: "row range" },
      this.inputs[0], element("div", { className: "bar" }, this.bar, this.ticks), this.inputs[1], element("span", { id: id("units") }, units),
      element("button", { id: id("fit-range"), title: "Set the range to the values in sight", onclick }, "Auto"), this.chooser, this.hint, this.clipped);
    this.useChannel(channel);
  }

  #colorChooser(channel) {
    const { choices, model: { channels, axes, channelAxis } } = this;
    const color = hexIn(choices.query.get(`color${channel}`)) ?? channelColor(channels[channel], channel, axes[channelAxis].length);
    const input = element("input", { id: `color${channel}`, type: "color", value: `#${color}`, ariaLabel: "Color" });
    input.oninput = () => this.#recolor(`color${channel}`, input.value.slice(1));
    return input;
  }

  #mapChooser() {
    const { full, channels } = this.model, hasOwn = channels.length === 1 && hexIn(channels[0]?.color);
    const names = [...hasOwn ? [OWN] : [], ...Object.keys(MAPS)], chosen = this.choices.query.get("colors");
    const maps = element("select", { id: "colors", ariaLabel: "Colors" }, ...names.map(it => new Option(it)));
    const isMeasure = !this.model.isImage && (full.units || full.dtype.includes("float"));
    maps.value = names.includes(chosen) ? chosen : hasOwn ? OWN : isMeasure ? "ocean" : "gray";
    maps.onchange = () => this.#recolor("colors", maps.value);
    return maps;
  }

  #recolor(key, value) {
    this.choices.set(key, value);
    this.#show(this.range);
    this.changed();
  }

  #key(name) {
    return `${name}${this.#channel ?? ""}`;
  }

  /** `channel` is null if there are none. */
  useChannel(channel) {
    this.#channel = channel;
    const [chosen, held] = ["range", "held"].map(name => [this.choices.numbers(this.#key(name), 2)].find(isRange));
    const given = chosen ?? (held ? null : windowOf(this.model.channels[channel ?? 0]) ?? (this.model.full.dtype === "bool" && [0, 1]));
    [this.isSet, this.held] = [Boolean(given), held];
    this.#show(given || held || [0, 1]);
  }

  #show(range) {
    const { value } = this.chooser, own = value === OWN ? this.model.channels[0].color : value;
    const colors = table(MAPS[value] ?? [[0, 0, 0], rgbOf(hexIn(own))]), [low, high] = range, { dtype } = this.model.full;
    Object.assign(this, { range, shade: shades(colors, range), style: `${value} ${range}` });
    this.bar.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(colors.buffer), 256), 0, 0);
    this.hint.hidden = true;
    this.inputs.forEach((input, end) => {
      input.value = brief(range[end], range);
      input.style.width = `${Math.max(6, input.value.length) + 4}ch`;
    });
    this.ticks.replaceChildren(...ticksOf(range, /int|bool/.test(dtype) && range.every(Number.isInteger)).map(tick => {
      const label = element("span", {}, brief(tick, range));
      label.style.left = `${(tick / 2 - low / 2) / (high / 2 - low / 2) * 100}%`;
      return label;
    }));
  }

  #keep(range, isSet) {
    Object.assign(this, { isSet, held: isSet ? null : range });
    this.choices.set(this.#key("range"), isSet ? range.map(digits) : null);
    this.choices.set(this.#key("held"), isSet ? null : range.map(String));
    this.#show(range);
  }

  #choose(range, isSet) {
    this.#keep(range, isSet);
    this.changed();
  }

  /** A range for these values, also if they are all alike. */
  #around(low, high) {
    const margin = this.model.full.dtype.includes("float") && Math.abs(low) / 10;
    return low < high ? [low, high] : margin ? [low - margin, low + margin] : low > 0 ? [0, low] : [low, low ? 0 : 1];
  }

  stepped() {
    this.#isNewPlane = true;
  }

  /** Keeps the range while it shows the values well, so that planes can be compared. It is a guess until `isFinal`. */
  follow({ count, low, high }, isFinal) {
    if (this.isSet || !count) return;
    const { held } = this, { dtype, attributes } = this.model.full, fits = held?.[0] <= low && high <= held[1];
    let range = this.#around(low, high);
    if (dtype === "uint8" && !["scale_factor", "add_offset"].some(name => name in attributes)) {
      // A picture is shown as it is, but the few values of a mask would all be black.
      range = fits ? held : high > MASK_VALUES ? [0, 255] : [0, Math.max(1, high)];
    } else if (held && !this.#isNewPlane) {
      range = fits ? held : [Math.min(low, held[0]), Math.max(high, held[1])];
    } else if (fits && (low === high || (high / 2 - low / 2) * FLAT > held[1] / 2 - held[0] / 2)) {
      range = held;
    }
    if (isFinal && range !== held) this.#keep(range, false);
    else if (range !== this.range) this.#show(range);
    this.#isNewPlane &&= !isFinal;
  }

  tellClipping({ count, below, above }) {
    const share = some => some < count / 100 ? "under 1%" : `${Math.floor(100 * some / count)}%`;
    const told = [below && `${share(below)} below`, above && `${share(above)} above`].filter(Boolean).join(", ");
    this.clipped.textContent = told && `Clipped: ${told} the range`;
  }
}
