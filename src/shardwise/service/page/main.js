// From the address to what is shown, and the token and sharing around that.

import { Choices, current, linkTo } from "./address.js";
import { showDetails } from "./details.js";
import { $, element, report } from "./dom.js";
import { imageOf, modelOf, parentOf } from "./model.js";
import { PlaneView } from "./plane.js";
import { showSeries, showValue } from "./series.js";
import { access, describe, prefixFor } from "./service.js";
import { Tree, join, members } from "./tree.js";

const GRANT = /^\d+\.(\d+)\.[0-9a-f]+$/, MOST_LINKS = 2000;
let showing = new AbortController(), sharing, tree, choices;

/** A link within the page, which keeps the grant of a shared one. */
const within = path => linkTo(path, new URLSearchParams(access.prefix ? { s: access.prefix.slice(3) } : {}));

function useGrant(path, grant) {
  const depth = grant?.match(GRANT)?.[1], prefix = depth ? `/s/${grant}` : "";
  if (tree && prefix === access.prefix) return;
  Object.assign(access, { prefix, top: depth ? path.split("/").slice(0, depth).join("/") : "" });
  tree = new Tree(access.top, within);
}

/** With nothing chosen, the first thing that has a picture or values. */
async function firstToShow(node, signal) {
  for (let depth = 0; depth < 6 && !imageOf(node) && members(node).length; depth++) {
    const next = await describe(join(node.path, members(node)[0]), signal).catch(() => null);
    if (!next) break;
    node = next;
  }
  return node;
}

function showMembers(node) {
  const names = members(node), count = `${names.length.toLocaleString()}${node.more ? " or more" : ""}`;
  const told = node.unlisted ? "This store cannot be listed. Add a member's name to the address." : `Members: ${count}`;
  const links = names.slice(0, MOST_LINKS).map(name => element("a", { href: within(join(node.path, name)) }, name));
  $("view").replaceChildren(element("p", { className: "quiet" }, told), element("div", { className: "members" }, ...links));
}

async function show(signal) {
  let { path, query } = current(), node;
  useGrant(path, query.get("s"));
  if (!path) {
    node = await firstToShow(await describe("", signal), signal);
    signal.throwIfAborted();
    history.replaceState(null, "", linkTo(path = node.path));
  }
  $("title").textContent = path;
  document.title = path ? `${path} · shardwise` : "shardwise";
  const [found] = await Promise.allSettled([node ?? describe(path, signal), tree.reveal(path, signal)]);
  if (found.reason) throw found.reason;
  tree.open(node = found.value);
  const model = await modelOf(node, query, signal), selected = await showDetails(node, model, signal);
  signal.throwIfAborted();
  choices = new Choices(path, query, signal);
  [$("node").hidden, $("share").hidden] = [false, !path];
  $("whole").checked = false;
  $("widening").hidden = !access.token || Boolean(access.prefix) || !model?.axes.some(axis => axis.hasCoordinates);
  const host = $("view"), shape = model?.full.shape;
  if (!model) showMembers(node);
  else if (shape.includes(0)) host.replaceChildren(element("p", { id: "value" }, "It holds no values."));
  else if (!shape.length) showValue(host, model, selected, signal);
  else if (shape.length > 1 && model.full.has_numbers) new PlaneView(host, model, choices, selected, signal);
  else showSeries(host, model, choices, selected, signal);
}

function browse(isOpen) {
  $("browse").ariaExpanded = String(document.body.classList.toggle("browsing", isOpen));
}

async function refresh() {
  showing.abort();
  const { signal } = showing = new AbortController();
  for (const id of ["node", "share", "sharing", "login"]) $(id).hidden = true;
  $("opening").hidden = false;
  browse(false);
  report(null);
  try {
    await show(signal);
  } catch (error) {
    if (signal.aborted) return;
    $("login").hidden = error.status !== 401;
    const plainly = { 401: access.token && "That token was refused.", 404: "There is no array, group or folder at this path." };
    report(new Error(plainly[error.status] ?? error.message));
  }
  if (!signal.aborted) $("opening").hidden = true;
}

async function share() {
  // The link for an earlier choice may open more than this one, so it must neither stay nor come late.
  sharing?.abort();
  $("link").value = "";
  const signal = AbortSignal.any([showing.signal, (sharing = new AbortController()).signal]);
  try {
    const query = new URLSearchParams(choices.query), path = $("whole").checked ? parentOf(choices.path) : choices.path;
    const prefix = await prefixFor(path, $("expires").value, signal);
    if (prefix) query.set("s", prefix.slice(3));
    $("link").value = new URL(linkTo(choices.path, query), location).href;
    [$("sharing").hidden, $("lasting").hidden] = [false, !prefix || Boolean(access.prefix)];
    $("link").select();
    await navigator.clipboard?.writeText($("link").value).catch(() => {}); // or else it is left selected
  } catch (error) {
    report(error);
  }
}

$("share").onclick = $("expires").onchange = $("whole").onchange = share;
$("browse").onclick = () => browse();
$("tree").onclick = event => event.target.ariaCurrent && browse(false);
$("login").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("token", access.token = $("token").value.trim());
  refresh();
};
addEventListener("hashchange", refresh);
refresh();
