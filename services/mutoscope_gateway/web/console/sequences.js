// The store's tables, and one user's timeline.

import { query, read } from "./api.js";
import { ticks, widthOf } from "./charts.js";
import { $, complain, dim, facts, html } from "./dom.js";

const MOST_LANES = 8;
const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString(undefined, { maximumSignificantDigits: 3 })} MB`;

export async function refresh(signal) {
  const { tables } = await read("tables", { signal });
  $("look-up").hidden = !tables.length;
  $("table").replaceChildren(...tables.map(({ table }) => new Option(table, table)));
  $("tables").replaceChildren(...(tables.length ? tables.map(card) : [dim("There is no table yet. `mutoscope events load` makes one.")]));
}

function card({ table, version, users, events, lengths, columns, stored_bytes }) {
  return html("div", { class: "card" },
    html("div", { class: "row spread" }, html("h2", {}, table), html("span", { class: "dim" }, `version ${version}`)),
    facts({
      events: `${events.toLocaleString()}, in ${megabytes(stored_bytes)}`,
      users: users.toLocaleString(),
      lengths: Object.entries(lengths).map(([name, length]) => `${name} ${length.toLocaleString()}`).join(", "),
      columns: Object.entries(columns).map(([name, type]) => `${name} (${type})`).join(", "),
    }));
}

function show({ user, columns, events }) {
  const panel = $("timeline");
  panel.hidden = false;
  panel.replaceChildren(html("h2", {}, user), html("div"));
  if (!events.length) return panel.append(dim("This user has no events."));
  const time = Object.keys(columns).find((name) => columns[name] === "time");
  const names = [time, ...Object.keys(columns).filter((name) => name !== time)];
  const at = (event) => Date.parse(event[time]);
  // The column with the fewest values, such as an action, gives the lanes.
  const [groups = new Map([["events", events]])] = names.slice(1)
    .map((name) => Map.groupBy(events, (event) => cell(event[name]) || "–"))
    .filter(({ size }) => size > 1 && size <= MOST_LANES)
    .sort((a, b) => a.size - b.size);
  const lanes = new Map([...groups].map(([name, members]) => [name, members.map(at)]));
  panel.append(
    ticks(lanes, at(events[0]), at(events.at(-1)), widthOf(panel.lastChild)),
    html("div", { class: "scrolls" }, html("table", {},
      html("tr", {}, names.map((name) => html("th", {}, name))),
      events.toReversed().map((event) => html("tr", {}, names.map((name) => html("td", {}, cell(event[name]))))))));
}

const cell = (value) => (Array.isArray(value) ? value.join(", ") : `${value ?? ""}`);

$("look-up").addEventListener("submit", (event) => {
  event.preventDefault();
  complain(null);
  read(`tables/${encodeURIComponent($("table").value)}/events?${query($("look-up"))}`)
    .then(show)
    .catch((error) => complain(error.message));
});
