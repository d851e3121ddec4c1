// What there is to show of a node: its levels, its axes, and what they are called.

import { describe, known, texts } from "./service.js";

const LABELS_AT_ONCE = 20000, MOST_LABELS = 400000;
const ROWS = /^(y|lat|latitude|rlat)$/i, COLUMNS = /^(x|lon|longitude|rlon)$/i;
const CHANNELS = /^(c|ch|channels?|bands?|rgba?|colou?rs?|samples?)$/i;

const list = value => Array.isArray(value) ? value : value ? [value] : [];
export const parentOf = path => path.slice(0, Math.max(0, path.lastIndexOf("/")));

/** The levels, axes and channels of an OME-Zarr image of any version; null for another node. */
export function imageOf(node) {
  const fields = node?.attributes.ome ?? node?.attributes, [image] = list(fields?.multiscales);
  const levels = list(image?.datasets).filter(level => typeof level?.path === "string").map(level => ({
    name: level.path.replace(/^\.?\//, ""),
    scale: list(level.coordinateTransformations).find(step => step?.type === "scale")?.scale,
  }));
  if (!levels.length) return null;
  const axes = list(image.axes ?? list(image.coordinateSystems)[0]?.axes);
  return { levels, axes: axes.map(axis => axis?.name ? axis : { name: axis }), channels: list(fields.omero?.channels) };
}

/** Null for a group that is no image. The first level is the full size. */
export async function modelOf(node, query, signal) {
  const group = node.shape ? known(parentOf(node.path)) : node;
  let image = imageOf(group), levels = [node];
  if (node.shape) {
    if (!image?.levels.some(level => `${group.path}/${level.name}` === node.path)) image = null;
  } else {
    if (!image) return null;
    const found = await Promise.allSettled(image.levels.map(it => describe(`${node.path}/${it.name}`, signal)));
    if (found[0].reason) throw Object.assign(found[0].reason, { status: null, message: `Its first level: ${found[0].reason.message}` });
    const rank = found[0].value.shape?.length;
    if (!rank) return null;
    levels = found.map(({ value }, at) => ({ ...value, scale: image.levels[at].scale }))
      .filter(level => level.shape?.length === rank);
  }
  const [full] = levels;
  for (const level of levels) level.factors = full.shape.map((_, axis) => factor(full, level, axis));
  const given = image?.axes.length === full.shape.length ? image.axes : [];
  const axes = full.shape.map((length, at) => {
    const name = given[at]?.name ?? full.dimension_names?.[at];
    const isChannel = given[at]?.type === "channel" || CHANNELS.test(name ?? "");
    const channels = isChannel && image?.channels.length === length ? image.channels : null;
    return {
      length, isChannel, channels, isNamed: Boolean(name), name: String(name || `axis ${at}`),
      labels: channels?.map(channel => channel?.label),
    };
  });
  if (node.shape) await Promise.all(axes.map(axis => addCoordinates(axis, node, signal)));
  return { full, levels, axes, ...planeOf(full, axes, Boolean(image), query.get("rgb") !== "0") };
}

/** How much a level is shrunk along an axis: by the scales, or by the shapes if those disagree. */
function factor(full, level, axis) {
  const byShape = full.shape[axis] / level.shape[axis] || 1, byScale = level.scale?.[axis] / full.scale?.[axis];
  return Math.abs(full.shape[axis] / byScale - level.shape[axis]) < 1 && byShape !== 1 ? byScale : byShape;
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
