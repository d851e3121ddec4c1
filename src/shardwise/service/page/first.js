// What to show when the address names nothing.

import { imageOf, isPlate } from "./ome.js";
import { describe } from "./service.js";
import { join, members } from "./tree.js";

const DEEPEST = 6, MOST_TRIED = 40;
const BOUNDS = /(^|_)(bnds|bounds|vertices)(_|$)/i;

const isImage = node => imageOf(node) || isPlate(node);

/** The first picture below a node, apart from coordinates and their bounds; or else the first array. */
export async function firstToShow(node, signal) {
  for (let depth = 0; depth < DEEPEST && !isImage(node) && members(node).length; depth++) {
    const names = members(node).filter(name => !BOUNDS.test(name)).slice(0, node.path ? MOST_TRIED : 1);
    const asked = await Promise.allSettled(names.map(name => describe(join(node.path, name), signal)));
    const found = asked.map(({ value }) => value).filter(Boolean);
    const helpers = found.flatMap(({ attributes }) => `${attributes.coordinates} ${attributes.bounds}`.split(/\s+/));
    const isPicture = it => it.has_numbers && it.shape.filter(length => length > 1).length > 1 && !helpers.includes(it.path.split("/").at(-1));
    const next = found.find(it => isImage(it) || isPicture(it)) ?? found.find(it => !it.shape) ?? found[0];
    if (!next) break;
    node = next;
  }
  return node;
}
