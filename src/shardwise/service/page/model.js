// What there is to show of a node: its levels, its axes, and what they are called.

import { factorsOf, imageOf, levelsOf } from "./ome.js";
import { describe, known, texts } from "./service.js";

const LABELS_AT_ONCE = 20000, MOST_LABELS = 400000, MOST_OVERLAID = 64;
const ROWS = /^(y|lat|latitude|rlat)$/i, COLUMNS = /^(x|lon|longitude|rlon)$/i;
const CHANNELS = /^(c|ch|channels?|bands?|rgba?|colou?rs?|samples?)$/i;

export const parentOf = path => path.slice(0, Math.max(0, path.lastIndexOf("/")));

/** Null for a group that is no image. The first level is the full size. */
export async function modelOf(node, query, signal) {
  const group = node.shape ? known(parentOf(node.path)) : node;
  let image = imageOf(group), levels = [node], shrunk = null;
  if (node.shape) {
    const level = image?.levels.find(it => `${group.path}/${it.name}` === node.path);
    if (level) shrunk = at => level.scale?.[at] / image.levels[0].scale?.[at];
    else image = null;
  } else if (!image || !(levels = await levelsOf(node, signal)).length) {
    return null;
  }
  const [full] = levels, rank = full.shape.length;
  for (const level of levels) level.factors = factorsOf(full, level);
  // Before version 0.3, an image had these five axes and did not say so.
  const given = image?.axes.length === rank ? image.axes : image && rank === 5 ? [..."tczyx"].map(name => ({ name })) : [];
  const axes = full.shape.map((length, at) => {
    const name = given[at]?.name ?? full.dimension_names?.[at], size = given[at]?.size * (shrunk?.(at) ?? 1);
    const isChannel = given[at]?.type === "channel" || CHANNELS.test(name ?? "");
    const usual = image?.usual?.[`default${String(name).toUpperCase()}`];
    return { ...given[at], length, size, isChannel, usual, isNamed: Boolean(name), name: String(name || `axis ${at}`) };
  });
  if (node.shape) await Promise.all(axes.map(axis => addCoordinates(axis, node, signal)));
  const plane = planeOf(full, axes, Boolean(image), query.get("rgb") !== "0");
  const at = axes.findIndex((axis, at) => axis.isChannel && axis.length > 1 && at !== plane.colorAxis), count = axes[at]?.length ?? 1;
  const channels = image?.channels.length === count ? image.channels : [];
  if (at >= 0 && channels.length) axes[at].labels = channels.map(channel => channel?.label);
  const mayOverlay = Boolean(image) && !image.label && at >= 0 && count <= MOST_OVERLAID;
  return {
    full, levels, axes, ...plane, isImage: Boolean(image), label: image?.label, channels,
    channelAxis: at < 0 ? null : at, mayOverlay, overlays: mayOverlay && query.get("overlay") !== "0",
  };
}

/** In xarray's data sets, an array with the name of an axis holds its coordinates. */
async function addCoordinates(axis, node, signal) {
  const group = known(parentOf(node.path)), path = `${group?.path}/${axis.name}`;
  const mayExist = axis.isNamed && group && (group.unlisted || group.members?.includes(axis.name));
  if (!mayExist || path === node.path || axis.length > MOST_LABELS) return;
  try {
    const array = await describe(path, signal);
    if (array.shape?.join() !== String(axis.length)) return;
    const starts = Array.from({ length: Math.ceil(axis.length / LABELS_AT_ONCE) }, (_, at) => at * LABELS_AT_ONCE);
    axis.labels = (await Promise.all(starts.map(at => texts(path, `${at}:${at + LABELS_AT_ONCE}`, signal)))).flat();
    axis.hasCoordinates = true;
    if (!array.has_numbers) return;
    axis.units = array.units;
    // A microscope's y rises too, but its first row is the top one.
    const isOnMap = /lat/i.test(axis.name) || /^(k?m$|met|degree)/i.test(array.units) || /projection_y/.test(array.attributes.standard_name);
    axis.runsNorth = ROWS.test(axis.name) && isOnMap && Number(axis.labels[0]) < Number(axis.labels.at(-1));
  } catch {
    signal.throwIfAborted(); // otherwise the axis goes by its indexes
  }
}

/** The axes of a picture's rows and columns, and of its colors if it has its own. */
function planeOf({ dtype }, axes, isImage, wantsColors) {
  const rank = axes.length, last = axes.at(-1);
  const mayHaveColors = rank > 2 && dtype === "uint8" && [3, 4].includes(last.length)
    && (last.isChannel || (!last.isNamed && !isImage && axes.at(-2).length > 4));
  const named = [ROWS, COLUMNS].map(pattern => axes.findIndex(axis => pattern.test(axis.name)));
  const hasColors = mayHaveColors && wantsColors, end = rank - hasColors;
  return { mayHaveColors, plane: named.includes(-1) ? [end - 2, end - 1] : named, colorAxis: hasColors ? rank - 1 : null };
}

/** Its coordinate if it has one; or else the index, in brackets so that it is not taken for one. */
export function labelOf(axis, index) {
  const label = axis.labels?.[index];
  return label ? `${label}${axis.units ? ` ${axis.units}` : ""}` : `[${index}]`;
}
