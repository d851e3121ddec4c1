// The view is in the address, after the "#": a path, and then what was chosen for it.

export const escaped = path => path.split("/").map(encodeURIComponent).join("/");

function unescaped(text) {
  try { return decodeURIComponent(text); } catch { return text; }
}

export function current() {
  const [path, query] = location.hash.slice(1).split("?");
  return { path: unescaped(path).replace(/^\/+|\/+$/g, ""), query: new URLSearchParams(query) };
}

export function linkTo(path, query = new URLSearchParams()) {
  const text = query.toString().replaceAll("%2C", ",");
  return `#${escaped(path)}${text && "?"}${text}`;
}

/** What was chosen for one node. Browsers limit how often the address may change. */
export class Choices {
  #timer;
  changed() {}

  constructor(path, query, signal) {
    Object.assign(this, { path, query, signal });
    for (const event of ["pointerup", "keyup", "change", "beforeunload"]) {
      addEventListener(event, () => this.#timer && this.save(), { signal });
    }
  }

  /** The numbers under that name, or null unless there are exactly `count`. */
  numbers(name, count) {
    const found = this.query.get(name)?.split(",").map(parseFloat);
    return found?.length === count && found.every(Number.isFinite) ? found : null;
  }

  set(name, value) {
    if (value === null) this.query.delete(name);
    else this.query.set(name, value);
    this.changed();
    this.#timer ??= setTimeout(() => this.save(), 350);
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!this.signal.aborted && current().path === this.path) {
      history.replaceState(null, "", linkTo(this.path, this.query));
    }
  }
}
