// What is no picture: one value, or a list along the last axis, with a plot if it is of numbers.

import { digits, element, report } from "./dom.js";
import { labelOf } from "./model.js";
import { plot } from "./plot.js";
import { numbers, texts } from "./service.js";
import { indexesOf, slider, sliders } from "./sliders.js";

const ROWS = 100, MOST_PLOTTED = 1 << 20, MOST_CHUNKS = 2048;

const withUnits = ({ units, has_numbers }, text) => text === null ? "no data" : units && has_numbers ? `${text} ${units}` : text;

export async function showValue(host, { full }, selected, signal) {
  const value = element("p", { id: "value" }, "Loading…");
  host.replaceChildren(value);
  selected(full.path, "", true);
  try {
    value.textContent = withUnits(full, (await texts(full.path, "", signal))[0]);
  } catch (error) {
    value.textContent = "";
    report(error);
  }
}

export function showSeries(host, model, choices, selected, signal) {
  const { full, axes } = model, last = axes.length - 1, axis = axes[last], indexes = indexesOf(model, choices);
  const span = full.has_numbers ? Math.min(MOST_PLOTTED, MOST_CHUNKS * full.chunks[last]) : ROWS;
  const canvas = element("canvas", { id: "plot", role: "img", ariaLabel: "A plot of the values" });
  const busy = element("span", { id: "busy", role: "status" }, "Loading…"), table = element("table", { id: "list" });
  const caption = element("span", { id: "caption" }), pointer = element("span", { id: "pointer" });
  let loading, plotted = { values: [] };

  function select(start, count) {
    const stop = Math.min(start + count, axis.length);
    return [...indexes.slice(0, last), start || stop < axis.length ? `${start}:${stop}` : ":"].join();
  }

  function draw() {
    const { start, values } = plotted;
    if (!values.length || !canvas.clientWidth) return canvas.width += 0; // which clears it
    const indexAt = plot(canvas, values, at => labelOf(axis, start + at));
    canvas.onpointermove = canvas.onpointerdown = event => {
      const at = indexAt(event), value = plotted.values[at], about = full.numbers_are_exact ? "" : "about ";
      const text = Number.isNaN(value) ? null : about + (values instanceof Float32Array ? digits(value ?? 0) : value);
      pointer.textContent = value === undefined ? "" : `${axis.name} ${labelOf(axis, start + at)}: ${withUnits(full, text)}`;
    };
  }

  async function load() {
    loading?.abort();
    const own = AbortSignal.any([signal, (loading = new AbortController()).signal]), first = indexes[last];
    const start = full.has_numbers ? first - first % span : first, shown = select(start, span);
    caption.textContent = `${full.dtype.startsWith("complex") ? "magnitude of " : ""}[${shown}]`;
    selected(full.path, shown, true);
    [busy.hidden, table.ariaBusy] = [false, "true"];
    try {
      if (full.has_numbers && plotted.select !== shown) {
        plotted = { values: [] };
        draw();
        plotted = { select: shown, start, values: await numbers(full.path, shown, own) };
        draw();
      }
      table.replaceChildren(...(await texts(full.path, select(first, ROWS), own)).map((text, at) =>
        element("tr", {}, element("th", {}, labelOf(axis, first + at)), element("td", {}, withUnits(full, text)))));
      report(null);
    } catch (error) {
      if (own.aborted) return;
      table.replaceChildren();
      report(new Error(`[${shown}] could not be loaded: ${error.message}`));
    }
    [busy.hidden, table.ariaBusy] = [true, "false"];
  }

  const turn = index => {
    indexes[last] = index;
    choices.set("at", indexes);
    load();
  };
  if (!choices.query.has("at")) indexes[last] = 0;
  host.replaceChildren(
    ...full.has_numbers ? [element("div", { className: "stage" }, canvas)] : [],
    element("div", { className: "row" }, caption, busy, pointer),
    ...sliders(model, [last], indexes, choices, load),
    ...axis.length > ROWS ? [slider({ ...axis, name: "List from" }, indexes[last], turn, ROWS)] : [],
    table,
  );
  const observer = new ResizeObserver(draw);
  observer.observe(canvas);
  signal.addEventListener("abort", () => observer.disconnect());
  load();
}
