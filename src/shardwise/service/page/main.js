// From the address to what is shown, and signing in.

import { Choices, current, linkTo } from "./address.js";
import { showDetails } from "./details.js";
import { $, element, report } from "./dom.js";
import { firstToShow } from "./first.js";
import { modelOf } from "./model.js";
import { imagesOfWell, isPlate, labelsOf } from "./ome.js";
import { PlaneView } from "./plane.js";
import { fieldChooser, showPlate } from "./plate.js";
import { showSeries, showValue } from "./series.js";
import { access, describe, known, useToken } from "./service.js";
import { closeSharing, shareFrom } from "./sharing.js";
import { Tree, join, members } from "./tree.js";

const GRANT = /^\d+\.(\d+)\.[0-9a-f]+$/, MOST_LINKS = 2000;
let showing = new AbortController(), tree;

/** A link within the page, which keeps the grant of a shared one. */
const within = (path, choices = {}) => linkTo(path, new URLSearchParams({ ...choices, ...access.prefix && { s: access.prefix.slice(3) } }));

function useGrant(path, grant) {
  const depth = grant?.match(GRANT)?.[1], prefix = depth ? `/s/${grant}` : "";
  if (tree && prefix === access.prefix) return;
  Object.assign(access, { prefix, top: depth ? path.split("/").slice(0, depth).join("/") : "" });
  tree = new Tree(access.top, within);
  closeSharing();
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
  // A well is shown by one of its fields.
  const fields = imagesOfWell(node), field = fields.includes(query.get("field")) ? query.get("field") : fields[0];
  const shown = field ? await describe(join(path, field), signal) : node, model = await modelOf(shown, query, signal);
  const [selected, labels] = await Promise.all([showDetails(node, model, signal), labelsOf(shown, model, signal)]);
  signal.throwIfAborted();
  const choices = new Choices(path, query, signal), host = $("view"), shape = model?.full.shape;
  shareFrom(choices);
  [$("node").hidden, $("share").hidden] = [false, !path];
  $("widening").hidden = !access.token || Boolean(access.prefix) || !model?.axes.some(axis => axis.hasCoordinates);
  if (isPlate(node)) showPlate(host, node, within, signal);
  else if (!model) showMembers(node);
  else if (shape.includes(0)) host.replaceChildren(element("p", { id: "value" }, "It holds no values."));
  else if (!shape.length) showValue(host, model, selected, signal);
  else if (shape.length > 1 && model.full.has_numbers) new PlaneView(host, model, labels, choices, selected, signal);
  else showSeries(host, model, choices, selected, signal);
  if (fields.length > 1) host.prepend(fieldChooser(fields, field, name => within(path, { field: name })));
}

function browse(isOpen) {
  $("browse").ariaExpanded = String(document.body.classList.toggle("browsing", isOpen));
}

function clear() {
  showing.abort();
  for (const id of ["node", "share", "login", "opening"]) $(id).hidden = true;
  browse(false);
  report(null);
}

async function refresh() {
  clear();
  const { signal } = showing = new AbortController();
  $("opening").hidden = false;
  try {
    await show(signal);
  } catch (error) {
    if (signal.aborted) return;
    closeSharing();
    report(error.status === 404 ? new Error("There is no array, group or folder at this path.") : error);
  }
  if (signal.aborted) return;
  $("opening").hidden = true;
  $("account").textContent = access.token ? "Sign out" : "Sign in";
  $("account").hidden = Boolean(access.prefix) || !(access.token || known("")?.takes_tokens);
}

function becomeOther(token) {
  useToken(token);
  [tree, $("title").textContent, document.title] = [null, "", "shardwise"];
  $("tree").replaceChildren();
}

/** Shows the form in place of all that the old token or link has shown. */
function askForToken(reason) {
  clear();
  closeSharing();
  if (access.token && !access.prefix) becomeOther("");
  [$("login").hidden, $("account").hidden] = [false, true];
  report(reason && new Error(reason));
  $("token").select();
}

access.refused = ({ status, message }) =>
  askForToken(status === 403 ? `${message[0].toUpperCase()}${message.slice(1)}. Sign in, or ask for a new one.` : access.token && "That token was refused.");

function startAnew(token, address) {
  becomeOther(token);
  history.replaceState(null, "", address);
  refresh();
}

$("browse").onclick = () => browse();
$("tree").onclick = event => event.target.ariaCurrent && browse(false);
$("account").onclick = () => access.token ? startAnew($("token").value = "", "#") : askForToken();
$("login").onsubmit = event => {
  event.preventDefault();
  const { path, query } = current();
  query.delete("s");
  startAnew($("token").value.trim(), linkTo(path, query));
};
addEventListener("hashchange", refresh);
refresh();
