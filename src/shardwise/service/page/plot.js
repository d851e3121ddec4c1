// A line through a row of numbers, broken at gaps.

import { extent } from "./dom.js";

const BOTTOM = 24, TOP = 10, RIGHT = 10;

/** `labelAt` names an index. Returns what gives the index under a pointer. */
export function plot(canvas, values, labelAt) {
  const width = canvas.clientWidth, height = canvas.clientHeight;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d"), [low, high] = extent([values]) ?? [0, 0];
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: "12px system-ui, sans-serif", fillStyle: getComputedStyle(canvas).color, textBaseline: "middle" });
  const shares = low < high ? [0, 0.25, 0.5, 0.75, 1] : [0.5];
  // As many digits as tell the ticks apart.
  const precision = Math.min(17, 3 + Math.max(0, Math.ceil(Math.log10(Math.max(-low, high) / (high - low || Infinity)))));
  const ticks = shares.map(share => String(Number((low * (1 - share) + high * share).toPrecision(low < high ? precision : 7))));
  const left = 10 + Math.max(...ticks.map(text => context.measureText(text).width));
  const across = width - left - RIGHT, up = height - TOP - BOTTOM, last = Math.max(1, values.length - 1);
  const x = index => left + across * index / last, y = share => TOP + up * (1 - share);
  Object.assign(context, { textAlign: "right", strokeStyle: "#8884" });
  shares.forEach((share, at) => {
    context.fillText(ticks[at], left - 6, y(share));
    context.strokeRect(left, y(share), across, 0);
  });
  for (const [align, index] of [["left", 0], ["right", values.length - 1]].slice(0, values.length)) {
    context.textAlign = align;
    context.fillText(labelAt(index), x(index), height - BOTTOM / 2);
  }
  Object.assign(context, { strokeStyle: "#2f7dd1", fillStyle: "#2f7dd1", lineWidth: 1.5, lineJoin: "round" });
  context.beginPath();
  // Many values to a pixel are drawn as their extremes, so that no spike is lost.
  const step = Math.ceil(values.length / (2 * across));
  for (let at = 0, isBroken = true; at < values.length; at += step) {
    const ends = extent([values.subarray(at, at + step)]);
    for (const value of ends ?? []) {
      const point = [x(at), y(low < high ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5)];
      if (isBroken) context.fillRect(point[0] - 1.5, point[1] - 1.5, 3, 3);
      context[isBroken ? "moveTo" : "lineTo"](...point);
      isBroken = false;
    }
    isBroken = !ends;
  }
  context.stroke();
  return event => Math.round((event.offsetX - left) / across * last);
}
