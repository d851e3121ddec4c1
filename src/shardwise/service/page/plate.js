// A plate as a grid of wells, each with a small picture of its first field.

import { windowOf } from "./colorbar.js";
import { channelColor, paint, rgbOf, shades, table } from "./colors.js";
import { element, extent } from "./dom.js";
import { usualChannels } from "./layers.js";
import { modelOf } from "./model.js";
import { fieldsOf, imagesOfWell, list, paths } from "./ome.js";
import { describe, numbers } from "./service.js";
import { usualIndexes } from "./sliders.js";
import { Tiling } from "./tiling.js";

const SIDE = 96, AT_ONCE = 3, MOST_WORK = 64 << 20, MOST_LINES = 100;

export function showPlate(host, node, linkTo, signal) {
  const { plate } = fieldsOf(node), wells = new Set(paths(list(plate.wells).map(well => well?.path)));
  const [rows, columns] = [plate.rows, plate.columns].map((named, part) => {
    const names = [...list(named).map(it => String(it?.name)), ...[...wells].map(path => path.split("/")[part])];
    return [...new Set(names)].filter(Boolean).slice(0, MOST_LINES);
  });
  const waiting = new Set(), ranges = new Map();
  let running = 0;

  // Only the wells in sight are loaded.
  function start() {
    for (const link of waiting) {
      if (running === AT_ONCE || signal.aborted) return;
      waiting.delete(link);
      observer.unobserve(link);
      running++;
      thumbnail(`${node.path}/${link.dataset.well}`, ranges, signal)
        .then(canvas => canvas && link.replaceChildren(canvas), error => Object.assign(link, { className: "well failed", title: error.message }))
        .then(() => start(running--, link.ariaBusy = "false"));
    }
  }
  const observer = new IntersectionObserver(entries => {
    for (const { target, isIntersecting } of entries) waiting[isIntersecting ? "add" : "delete"](target);
    start();
  });
  signal.addEventListener("abort", () => observer.disconnect());

  function cell(row, column) {
    const path = `${row}/${column}`, name = `${row}${column}`;
    if (!wells.has(path)) return element("span", { className: "well empty" });
    const link = element("a", { href: linkTo(`${node.path}/${path}`), className: "well", title: name, ariaLabel: `Well ${name}`, ariaBusy: "true" }, name);
    link.dataset.well = path;
    observer.observe(link);
    return link;
  }
  const head = name => element("span", { className: "quiet" }, name);
  const grid = element("div", { id: "plate" }, head(""), ...columns.map(head), ...rows.flatMap(row => [head(row), ...columns.map(column => cell(row, column))]));
  grid.style.setProperty("--columns", columns.length);
  host.replaceChildren(element("p", { className: "quiet" }, `${plate.name ?? "A plate"}: ${wells.size.toLocaleString()} wells`), grid);
}

/** Null if it would cost too much. Channels without a window get the `ranges` of the first well, so that wells compare. */
async function thumbnail(path, ranges, signal) {
  const [field] = imagesOfWell(await describe(path, signal));
  const model = field && await modelOf(await describe(`${path}/${field}`, signal), new URLSearchParams(), signal);
  if (!model?.full.has_numbers || model.axes.length < 2 || model.colorAxis !== null) return null;
  const { plane, axes, channelAxis, channels } = model, size = plane.map(axis => axes[axis].length), count = axes[channelAxis]?.length ?? 1;
  const sight = { from: [0, 0], to: size, density: size.map(() => Math.max(...size) / SIDE) };
  const tiles = usualChannels(channels, count).map(channel => {
    const indexes = usualIndexes(model).map((index, axis) => axis === channelAxis ? channel : index);
    return { ...new Tiling(model, plane, null).whole(indexes, sight), channel };
  });
  if (tiles[0].work > MOST_WORK) return null;
  const [height, width] = tiles[0].counts, canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { globalCompositeOperation: "lighter" });
  for (const { channel, ...tile } of tiles) {
    const values = await numbers(tile.level.path, tile.select, signal), own = extent([values]);
    if (!ranges.has(channel) && own?.[0] < own?.[1]) ranges.set(channel, own);
    const range = windowOf(channels[channel]) ?? ranges.get(channel) ?? [0, own?.[1] || 1];
    const colors = table([[0, 0, 0], rgbOf(channelColor(channels[channel], channel, count))]);
    context.drawImage(paint({ ...tile, values }, plane[0] > plane[1], shades(colors, range)), 0, 0);
  }
  return canvas;
}

export function fieldChooser(fields, chosen, linkTo) {
  const links = fields.map(name => element("a", { href: linkTo(name), ariaCurrent: name === chosen ? "true" : null }, name));
  return element("div", { id: "fields", className: "members" }, element("span", { className: "quiet" }, "Field"), ...links);
}
