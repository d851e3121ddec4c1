// A node's layout and attributes, and how to reach it from a viewer or from Python.

import { $, element } from "./dom.js";
import { access, prefixFor, url } from "./service.js";

const HOUR = 3600;

function facts(node, model) {
  const times = shape => shape.join(" × ") || "one value", array = model?.full;
  const kind = node.shape || !model ? node.kind : "multiscale image";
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
  // Viewers and scripts cannot send the token, so their addresses are signed.
  const prefix = node.path ? await prefixFor(node.path, HOUR, signal) : "";
  const field = (id, name, value = "") =>
    element("label", {}, name, element("input", { id, value, className: "address", readOnly: true, onfocus() { this.select(); } }));
  const slice = field("slice", "The stored values in sight"), python = element("pre", { id: "python" });
  const onclick = () => {
    getSelection().selectAllChildren(python);
    navigator.clipboard?.writeText(python.textContent).catch(() => {}); // or else it is left selected
  };
  const showPython = (path, lines) => {
    python.textContent = ["import shardwise", "", ...lines(JSON.stringify(url("raw", path, prefix))), ""].join("\n");
  };
  showPython(node.path, address => [`${node.kind} = shardwise.open(${address})`]);
  slice.hidden = true;
  $("details").replaceChildren(element("dl", { id: "layout" }, ...facts(node, model)));
  if (node.zarr_format) $("details").append(
    element("div", { className: "quiet" }, "Python ", element("button", { id: "copy", onclick }, "Copy")), python,
    slice,
    field("raw", "For a viewer that reads shards", url("raw", node.path, prefix)),
    field("flat", "For one that does not", url("flat", node.path, prefix)),
    element("p", { className: "quiet", hidden: !prefix || access.prefix }, "These addresses work without the token for an hour."),
    element("details", { id: "attributes", hidden: !Object.keys(node.attributes).length, open: !model },
      element("summary", {}, "Attributes"), element("pre", { id: "json" }, node.attributes_text)),
  );
  return (path, select, isOneSlice) => {
    const isText = /^(object|StringDType)/.test(model.full.dtype); // which .npy cannot hold
    const query = [select && `select=${select}`, isText && "format=json"].filter(Boolean).join("&");
    slice.lastChild.value = `${url("slice", path, prefix)}${query && "?"}${query}`;
    slice.hidden = !isOneSlice;
    showPython(path, address => [`array = shardwise.open_array(${address})`, `values = array[${select.replaceAll(",", ", ") || "()"}]`]);
  };
}
