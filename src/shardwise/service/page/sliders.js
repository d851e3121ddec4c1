// A slider for each axis that a view does not span.

import { clamp, element } from "./dom.js";
import { labelOf } from "./model.js";

/** The index along each axis: as the address says, or else the start, and the middle of a stack. */
export function indexesOf({ axes }, choices) {
  const usual = axes.map(axis => /^z$/i.test(axis.name) ? axis.length >> 1 : 0);
  return (choices.numbers("at", axes.length) ?? usual).map((at, axis) => clamp(Math.floor(at), 0, axes[axis].length - 1));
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
