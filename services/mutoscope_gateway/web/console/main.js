// Signs in, shows one view, and keeps it fresh.

import { key } from "./api.js";
import { $, complain } from "./dom.js";
import * as fleet from "./fleet.js";
import * as jobs from "./jobs.js";
import * as sequences from "./sequences.js";
import * as trying from "./try.js";

const VIEWS = new Map(Object.entries({ try: trying, fleet, jobs, sequences }));
let showing = new AbortController();

async function show(problem) {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const name = VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "try";
  const isSignedIn = Boolean(key.get());
  complain(problem);
  $("sign-in").hidden = isSignedIn;
  $("sign-out").hidden = !isSignedIn;
  for (const each of VIEWS.keys()) $(`view-${each}`).hidden = true;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  const view = VIEWS.get(name);
  while (isSignedIn && !signal.aborted) {
    let hasFailed = false;
    try {
      await view.refresh(signal);
      if (signal.aborted) return;
      $(`view-${name}`).hidden = false;
      complain(null);
    } catch (error) {
      if (signal.aborted) return;
      hasFailed = true;
      complain(error instanceof TypeError ? "The gateway does not answer." : error.message);
    }
    if (!view.isLive && !hasFailed) return;
    await new Promise((wake) => setTimeout(wake, 1000));
  }
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  $("key").value = "";
  show();
});
$("sign-out").addEventListener("click", () => {
  key.set(null);
  location.reload();
});
addEventListener("refused", (event) => {
  key.set(null);
  show(event.detail);
});
addEventListener("hashchange", () => show());
$("job-filter").addEventListener("change", () => show());
$("job-filter").addEventListener("submit", (event) => event.preventDefault());
show();
