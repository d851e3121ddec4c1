// Requests to the service, with the token or with the prefix of a shared link.

import { escaped } from "./address.js";

const ARRAYS = {
  u1: Uint8Array, i1: Int8Array, u2: Uint16Array, i2: Int16Array,
  u4: Uint32Array, i4: Int32Array, f4: Float32Array, f8: Float64Array,
};

/** `prefix` is that of a shared link, and `top` the path that it is for. */
export const access = { token: sessionStorage.getItem("token") ?? "", prefix: "", top: "" };

export function url(route, path, prefix = access.prefix) {
  return new URL(`.${prefix}/${route}/${escaped(path)}`, location).href;
}

async function get(address, signal) {
  const headers = access.token ? { Authorization: `Bearer ${access.token}` } : {};
  const response = await fetch(address, { signal, headers }).catch(error => {
    throw error.name === "AbortError" ? error : new Error("The service cannot be reached.");
  });
  if (response.ok) return response;
  const told = await response.json().then(body => body.error, () => `HTTP ${response.status}`);
  const message = String(told).replace(/^\/\S*: /, ""); // the route means nothing to a reader
  throw Object.assign(new Error(message), { status: response.status });
}

const nodes = new Map();

/** What `describe` has told of a node before, if it has. */
export const known = path => nodes.get(path);

export async function describe(path, signal) {
  const node = { attributes: {}, ...await (await get(url("catalog", path), signal)).json(), path };
  nodes.set(path, node);
  return node;
}

const values = (path, select) => `${url("catalog", path)}?select=${select}`;

/** A selection as a typed array: scaled, with NaN for a gap. */
export async function numbers(path, select, signal) {
  const response = await get(values(path, select), signal);
  return new ARRAYS[response.headers.get("X-Dtype").slice(1)](await response.arrayBuffer());
}

/** A selection as strings: with every digit, dates as dates, and null for a gap. */
export async function texts(path, select, signal) {
  return (await get(`${values(path, select)}&text`, signal)).json();
}

/** A prefix that needs no token. A link's holder cannot get another, and so passes on their own. */
export async function prefixFor(path, seconds, signal) {
  if (access.prefix || !access.token) return access.prefix;
  return (await (await get(`${url("share", path)}?expires=${seconds}`, signal)).json()).prefix;
}
