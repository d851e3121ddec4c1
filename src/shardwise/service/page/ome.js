// What OME-Zarr's metadata says, in any version. All of it may be missing or malformed.

import { describe } from "./service.js";

const MOST_LABELS = 16;
const SYMBOLS = { angstrom: "Å", picometer: "pm", nanometer: "nm", micrometer: "µm", millimeter: "mm", centimeter: "cm", meter: "m", kilometer: "km" };

export const list = value => Array.isArray(value) ? value : value ? [value] : [];
export const fieldsOf = node => node?.attributes.ome ?? node?.attributes ?? {};

/** The relative paths among some, without what would lead elsewhere. */
export const paths = texts => texts.filter(text => typeof text === "string").map(text => text.replace(/^\.?\/|\/$/g, ""))
  .filter(text => text.split("/").every(part => !/^\.{0,2}$/.test(part)));

/** The scale and the translation of a level or an image. */
function placement(owner) {
  const steps = list(owner?.coordinateTransformations).flatMap(step => step?.transformations ?? step);
  return Object.fromEntries(["scale", "translation"].map(type => [type, steps.find(step => step?.type === type)?.[type]]));
}

/** The levels, axes and channels of an image; null for another node. */
export function imageOf(node) {
  const fields = fieldsOf(node), [image] = list(fields.multiscales);
  const levels = list(image?.datasets).flatMap(level => paths([level?.path]).map(name => ({ name, ...placement(level) })));
  if (!levels.length) return null;
  const shared = image.coordinateSystems ? {} : placement(image);
  const axes = list(image.axes ?? list(image.coordinateSystems)[0]?.axes).map((axis, at) => {
    const scale = shared.scale?.[at] ?? 1, { name, type, unit } = axis?.name ? axis : { name: axis };
    return {
      name, type, unit: typeof unit === "string" && (Object.hasOwn(SYMBOLS, unit) ? SYMBOLS[unit] : unit),
      size: levels[0].scale?.[at] * scale, origin: (levels[0].translation?.[at] ?? 0) * scale + (shared.translation?.[at] ?? 0),
    };
  });
  return { levels, axes, channels: list(fields.omero?.channels), usual: fields.omero?.rdefs, label: fields["image-label"] };
}

export const isPlate = node => !node.shape && !imageOf(node) && Array.isArray(fieldsOf(node).plate?.wells);

export const imagesOfWell = node => paths(list(fieldsOf(node).well?.images).map(image => image?.path));

/** An image's arrays, from the full size down. Only the first must be there. */
export async function levelsOf(node, signal) {
  const { levels } = imageOf(node), found = await Promise.allSettled(levels.map(it => describe(`${node.path}/${it.name}`, signal)));
  if (found[0].reason) throw Object.assign(found[0].reason, { status: null, message: `Its first level: ${found[0].reason.message}` });
  const rank = found[0].value.shape?.length;
  return found.map(({ value }, at) => ({ ...value, name: levels[at].name, scale: levels[at].scale })).filter(level => rank && level.shape?.length === rank);
}

/** How much a level is shrunk along each axis: by the scales, or by the shapes if those disagree. */
export function factorsOf(full, level) {
  return full.shape.map((length, axis) => {
    const byShape = length / level.shape[axis] || 1, byScale = level.scale?.[axis] / full.scale?.[axis];
    return Math.abs(length / byScale - level.shape[axis]) < 1 && byShape !== 1 ? byScale : byShape;
  });
}

/** The labels of an image. Each has its `name`, and a `problem` or its levels, with factors in the image's values. */
export async function labelsOf(node, model, signal) {
  if (!model || node.shape || !(node.unlisted || node.members?.includes("labels"))) return [];
  const group = await describe(`${node.path}/labels`, signal).catch(() => null);
  const names = paths(list(fieldsOf(group).labels ?? group?.members)).slice(0, MOST_LABELS);
  return Promise.all(names.map(name => labelAt(`${group.path}/${name}`, model, signal)
    .then(label => ({ ...label, name }), error => ({ name, problem: error.message }))));
}

async function labelAt(path, model, signal) {
  const node = await describe(path, signal), image = imageOf(node), levels = image ? await levelsOf(node, signal) : [];
  const [full] = levels, spare = model.axes.length - full?.shape.length;
  // Axes go by their names, or else from the last one.
  const over = full?.shape.map((_, at) => image.axes[at] ? model.axes.findIndex(axis => axis.name === image.axes[at].name) : at + spare);
  if (!full?.has_numbers || over.some((axis, at) => axis < 0 && full.shape[at] > 1)) throw new Error("its axes are not the image's");
  const places = full.shape.map((length, at) => placeOver(model.axes[over[at]], image.axes[at], length));
  for (const level of levels) level.factors = factorsOf(full, level).map((factor, at) => factor * places[at].factor);
  return { full, levels, over, offsets: places.map(place => place.offset), colors: image.label?.colors };
}

/** A label's voxel along one axis: its length and its start, in voxels of the image. */
function placeOver(theirs, own, length) {
  if (!theirs) return { factor: 1, offset: 0 };
  const factor = own?.size / theirs.size, offset = (own?.origin - theirs.origin) / theirs.size;
  const isMoved = Math.abs(offset) >= Math.max(1, factor) * 0.999;
  // Many tools write no true scale, so a label that has the image's length covers it.
  if (factor > 0 && theirs.type === "space" && (isMoved || (length !== theirs.length && length > 1))) {
    return { factor, offset: isMoved ? Math.round(offset * 1e3) / 1e3 : 0 };
  }
  return { factor: theirs.length / length, offset: 0 };
}
