// From values to pixels.

import { element } from "./dom.js";
import { list } from "./ome.js";

// For channels that have no color of their own, by their number.
const PALETTES = [["ffffff"], ["ff00ff", "00ff00"], ["ff0000", "00ff00", "0000ff", "ff00ff", "ffff00", "00ffff"]];
const GOLDEN = 0.61803398875;

export const rgbOf = hex => hex.match(/../g).map(part => parseInt(part, 16));

/** As six hexadecimal digits: what the text says, or else null. */
export const hexIn = text => String(text).match(/^#?([0-9a-f]{6})$/i)?.[1].toLowerCase() ?? null;

export function channelColor(channel, at, count) {
  const palette = PALETTES[Math.min(count, 3) - 1];
  return hexIn(channel?.color) ?? palette[at % palette.length];
}

const packed = rgba => new Uint32Array(Uint8ClampedArray.from(rgba).buffer)[0];

/** The 256 colors between some at even steps. */
export function table(stops) {
  return Uint32Array.from({ length: 256 }, (_, at) => {
    const place = at / 255 * (stops.length - 1), before = Math.min(Math.floor(place), stops.length - 2);
    return packed([...stops[before].map((low, part) => low + (stops[before + 1][part] - low) * (place - before)), 255]);
  });
}

/** A value's color along a table. A gap is transparent. */
export function shades(colors, [low, high]) {
  const scale = 255 / (high / 2 - low / 2);
  return value => Number.isNaN(value) ? 0 : colors[Math.max(0, Math.min(255, Math.round((value / 2 - low / 2) * scale)))];
}

/** A label's color: the one that the image names, or a hue by its number. The background is transparent. */
export function labelShades(named) {
  const fits = entry => list(entry?.rgba).length === 4, hue = (turn, part) => 255 * Math.min(1, Math.max(0.15, Math.abs((turn * 6 + part) % 6 - 3) - 1));
  const colors = new Map([[0, 0], [NaN, 0], ...list(named).filter(fits).map(entry => [Number(entry["label-value"]), packed(entry.rgba)])]);
  const hues = Uint32Array.from({ length: 1024 }, (_, at) => packed([...[0, 4, 2].map(part => hue(at * GOLDEN % 1, part)), 255]));
  return value => colors.get(value) ?? hues[Math.abs(value) % 1021 | 0];
}

/** A canvas with a pixel for each value. Without `shade`, the values are the parts of colors. */
export function paint({ values, counts: [height, width] }, isTransposed, shade) {
  const image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer), parts = values.length / pixels.length;
  for (let row = 0, at = 0; row < height; row++) {
    for (let column = 0; column < width; column++, at++) {
      const place = isTransposed ? column * height + row : at;
      pixels[at] = shade ? shade(values[place]) : 0xffffffff;
      for (let part = 0; !shade && part < parts; part++) image.data[4 * at + part] = values[place * parts + part];
    }
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
