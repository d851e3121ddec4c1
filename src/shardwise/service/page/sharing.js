// The box with a link to what is in sight.

import { linkTo } from "./address.js";
import { $, report } from "./dom.js";
import { parentOf } from "./model.js";
import { access, prefixFor } from "./service.js";

let choices, signing, prefix = null;

function showLink() {
  const query = new URLSearchParams(choices.query);
  if (prefix) query.set("s", prefix.slice(3));
  $("link").value = prefix === null ? "" : new URL(linkTo(choices.path, query), location).href;
}

export function closeSharing() {
  signing?.abort();
  [prefix, $("link").value, $("sharing").hidden, $("whole").checked] = [null, "", true, false];
}

/** From now on the link follows these choices. */
export function shareFrom(next) {
  if (next.path !== choices?.path) closeSharing();
  (choices = next).changed = showLink;
  showLink();
}

async function share() {
  // The link for an earlier choice may open more than this one, so it must neither stay nor come late.
  signing?.abort();
  prefix = null;
  showLink();
  const { signal } = signing = new AbortController();
  try {
    const signed = await prefixFor($("whole").checked ? parentOf(choices.path) : choices.path, $("expires").value, signal);
    signal.throwIfAborted();
    prefix = signed;
    showLink();
    [$("sharing").hidden, $("lasting").hidden] = [false, !prefix || Boolean(access.prefix)];
    $("link").select();
    await navigator.clipboard?.writeText($("link").value).catch(() => {}); // or else it is left selected
  } catch (error) {
    report(error);
  }
}

$("share").onclick = $("expires").onchange = $("whole").onchange = share;
$("unshare").onclick = closeSharing;
$("sharing").onkeydown = event => event.key === "Escape" && closeSharing();
