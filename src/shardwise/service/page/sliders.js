// A slider for each axis that a view does not span.

import { clamp, element } from "./dom.js";
import { labelOf } from "./model.js";

const within = (axes, indexes) => indexes.map((at, axis) => clamp(Math.floor(at), 0, axes[axis].length - 1));

/** The index along each axis that the image names; or else the start, and the middle of a stack. */
export function usualIndexes({ axes }) {
  return within(axes, axes.map(({ usual, name, length }) => Number.isInteger(usual) ? usual : /^z$/i.test(name) ? length >> 1 : 0));
}

export function indexesOf(model, choices) {
  return within(model.axes, choices.numbers("at", model.axes.length) ?? usualIndexes(model));
}

export function slider(axis, value, change, step = 1) {
  const output = element("output", {}, labelOf(axis, value));
  const input = element("input", { type: "range", max: axis.length - 1, step, value, ariaLabel: axis.name });
  input.oninput = () => {
    output.value = labelOf(axis, input.valueAsNumber);
    change(input.valueAsNumber);
  };
  return element("div", { className: "slider" }, axis.name, input, output);
}

/** They change `indexes` in place. */
export function sliders({ axes }, spanned, indexes, choices, changed) {
  return axes.flatMap((axis, at) => spanned.includes(at) || axis.length < 2 ? [] : slider(axis, indexes[at], index => {
    indexes[at] = index;
    choices.set("at", indexes);
    changed(at);
  }));
}
