// A node's layout and attributes, and how to reach it from a viewer or from Python.

import { $, element, report } from "./dom.js";
import { isPlate } from "./ome.js";
import { access, prefixFor, url } from "./service.js";

const HOUR = 3600, FRESH = 60_000; // in seconds, and in ms

function facts(node, model) {
  const times = shape => shape.join(" × ") || "one value", array = model?.full;
  const kind = isPlate(node) ? "plate" : node.shape || !model ? node.kind : "multiscale image";
  const found = { Kind: node.zarr_format ? `Zarr v${node.zarr_format} ${kind}` : kind };
  if (array) Object.assign(found, {
    Shape: times(array.shape),
    Axes: model.axes.some(axis => axis.isNamed) && model.axes.map(axis => axis.name).join(", "),
    Levels: !node.shape && String(model.levels.length),
    Type: array.dtype, Units: array.units,
    Chunks: times(array.chunks), Shards: array.shards ? times(array.shards) : "none", "Fill value": array.fill_value,
  });
  return Object.entries(found).filter(([, value]) => value)
    .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
}

/** Returns the function that takes what is in sight: an array, a selection, and whether it is one slice. */
export async function showDetails(node, model, signal) {
  // Viewers and scripts cannot send the token, so their addresses are signed, and signed anew before use.
  let prefix = node.path ? await prefixFor(node.path, HOUR, signal) : "", signedAt = Date.now(), inSight = null;
  const renew = async () => {
    if (!prefix || Date.now() - signedAt < FRESH) return;
    [prefix, signedAt] = [await prefixFor(node.path, HOUR, signal), Date.now()];
    fill();
  };
  const timer = setInterval(() => renew().catch(() => {}), 10 * FRESH);
  signal.addEventListener("abort", () => clearInterval(timer));
  const field = id => element("input", { id, className: "address", readOnly: true, onfocus() {
    this.select();
    renew().then(() => document.activeElement === this && this.select(), report);
  } });
  const [slice, raw, flat] = ["slice", "raw", "flat"].map(field), python = element("pre", { id: "python" });
  const sliceLabel = element("label", {}, "The stored values in sight", slice);
  const onclick = () => {
    signedAt = 0;
    renew().then(() => {
      getSelection().selectAllChildren(python);
      navigator.clipboard?.writeText(python.textContent).catch(() => {}); // or else it is left selected
    }, report);
  };

  function fill() {
    const { path = node.path, select, isOneSlice } = inSight ?? {}, address = JSON.stringify(url("raw", path, prefix));
    const lines = inSight ? [`array = shardwise.open_array(${address})`, `values = array[${select.replaceAll(",", ", ") || "()"}]`] : [`${node.kind} = shardwise.open(${address})`];
    const isText = /^(object|StringDType)/.test(model?.full.dtype); // which .npy cannot hold
    const query = [select && `select=${select}`, isText && "format=json"].filter(Boolean).join("&");
    python.textContent = ["import shardwise", "", ...lines, ""].join("\n");
    [raw.value, flat.value] = ["raw", "flat"].map(route => url(route, node.path, prefix));
    [slice.value, sliceLabel.hidden] = [`${url("slice", path, prefix)}${query && "?"}${query}`, !isOneSlice];
  }

  signal.throwIfAborted();
  fill();
  $("details").replaceChildren(element("dl", { id: "layout" }, ...facts(node, model)));
  if (node.zarr_format) $("details").append(
    element("div", { className: "quiet" }, "Python ", element("button", { id: "copy", onclick }, "Copy")), python,
    sliceLabel,
    element("label", {}, "For a viewer that reads shards", raw),
    element("label", {}, "For one that does not", flat),
    element("p", { className: "quiet", hidden: !prefix || access.prefix }, "These addresses work without the token for an hour."),
    element("details", { id: "attributes", hidden: !Object.keys(node.attributes).length, open: !model },
      element("summary", {}, "Attributes"), element("pre", { id: "json" }, node.attributes_text)),
  );
  return (path, select, isOneSlice) => fill(inSight = { path, select, isOneSlice });
}
