// Requests to the service, with the token or with the prefix of a shared link.

import { escaped } from "./address.js";

const ARRAYS = {
  u1: Uint8Array, i1: Int8Array, u2: Uint16Array, i2: Int16Array,
  u4: Uint32Array, i4: Int32Array, f4: Float32Array, f8: Float64Array,
};
// Services under several prefixes of one host must not get each other's tokens.
const TOKEN = `token ${location.pathname}`;
const nodes = new Map();

/** `prefix` is that of a shared link, and `top` the path that it is for. `refused` hears when neither is accepted. */
export const access = { token: sessionStorage.getItem(TOKEN) ?? "", prefix: "", top: "", refused() {} };

/** Forgets all that was seen with the token before. */
export function useToken(token) {
  sessionStorage.setItem(TOKEN, access.token = token);
  nodes.clear();
}

export function url(route, path, prefix = access.prefix) {
  return new URL(`.${prefix}/${route}/${escaped(path)}`, location).href;
}

/** A header holds bytes, and no control character. */
const asHeader = text => String.fromCharCode(...new TextEncoder().encode(text.replace(/\p{Cc}/gu, "\ufffd").slice(0, 2000)));

async function get(address, signal) {
  const { token, prefix } = access, headers = token && !prefix ? { Authorization: `Bearer ${asHeader(token)}` } : {};
  const response = await fetch(address, { signal, headers }).catch(error => {
    throw error.name === "AbortError" ? error : new Error("The service cannot be reached.");
  });
  if (response.ok) return response;
  const told = await response.json().then(body => body.error, () => `HTTP ${response.status}`);
  const message = String(told).replace(/^\/\S*: /, ""); // the route means nothing to a reader
  const error = Object.assign(new Error(message), { status: response.status, isDamage: response.headers.has("X-Damaged") });
  const isRefusal = error.status === 401 || (error.status === 403 && response.headers.has("WWW-Authenticate"));
  if (isRefusal && !signal?.aborted && token === access.token && prefix === access.prefix) access.refused(error);
  throw error;
}

/** What `describe` has told of a node before, if it has. */
export const known = path => nodes.get(path);

export async function describe(path, signal) {
  const { token } = access, node = { attributes: {}, ...await (await get(url("catalog", path), signal)).json(), path };
  if (token === access.token) nodes.set(path, node);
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
