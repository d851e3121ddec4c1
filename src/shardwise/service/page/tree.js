// The tree of data sets, which opens and folds a level at a time.

import { $, element, report } from "./dom.js";
import { imageOf } from "./ome.js";
import { describe, known } from "./service.js";

const natural = new Intl.Collator(undefined, { numeric: true }).compare;
const items = new Map();

export const join = (path, name) => path ? `${path}/${name}` : name;

/** A web host cannot be listed, but an OME-Zarr image names its levels. */
export function members(node) {
  const names = node.members?.length ? node.members : imageOf(node)?.levels.map(level => level.name);
  return [...names ?? []].sort(natural);
}

export class Tree {
  constructor(top, linkTo) {
    Object.assign(this, { top, linkTo });
    items.clear();
    delete $("tree").dataset.names;
    $("tree").replaceChildren(...top ? [this.#item(top, top)] : []);
  }

  #item(path, name) {
    const list = element("ul", { hidden: true }), link = element("a", { href: this.linkTo(path) }, name);
    const onclick = async () => {
      try {
        if (list.hidden) this.open(await describe(path));
        else this.#fold(path, false);
      } catch (error) {
        report(new Error(`${path}: ${error.message}`));
      }
    };
    const button = element("button", { className: "fold", ariaLabel: `Members of ${name}`, ariaExpanded: "false", onclick });
    button.disabled = Boolean(known(path)?.shape);
    items.set(path, { list, link, button });
    return element("li", {}, element("div", {}, button, link), list);
  }

  #fold(path, open) {
    const item = items.get(path);
    if (item) [item.list.hidden, item.button.ariaExpanded] = [!open, String(open)];
  }

  open(node) {
    const item = items.get(node.path), list = node.path ? item?.list : $("tree"), names = members(node);
    if (list && list.dataset.names !== JSON.stringify(names)) {
      list.dataset.names = JSON.stringify(names);
      list.replaceChildren(...names.map(name => this.#item(join(node.path, name), name)));
      if (node.more) list.append(element("li", { className: "quiet" }, "Too many to list all"));
    }
    if (item) item.button.disabled = !names.length;
    this.#fold(node.path, names.length > 0);
  }

  /** Opens the groups above a path, as far as they can be had, and marks it. */
  async reveal(path, signal) {
    const parts = path.split("/"), above = parts.map((_, depth) => parts.slice(0, depth).join("/"));
    const asked = above.filter(it => it.length >= this.top.length && it !== path)
      .map(it => known(it) ?? describe(it, signal));
    for (const { value } of await Promise.allSettled(asked)) if (value) this.open(value);
    signal.throwIfAborted();
    for (const [other, { link }] of items) link.ariaCurrent = other === path ? "page" : null;
    items.get(path)?.link.scrollIntoView({ block: "nearest" });
  }
}
