// Regions, workers, the routing table, and the last two minutes of traffic.

import { read } from "./api.js";
import { flows, lines, widthOf } from "./charts.js";
import { $, dim, duration, html, percent, sum } from "./dom.js";

export const isLive = true;
const SPAN_MS = 120_000;
let samples = [];

export async function refresh(signal) {
  const { processes, regions } = await read("fleet", { signal });
  const now = sample(processes.map((each) => each.recent).filter(Boolean));
  samples = [...samples.filter((each) => each.at > now.at - SPAN_MS), now];
  const workers = processes.filter((each) => each.service === "worker");
  const ledgers = processes.map((each) => each.ledger).filter(Boolean);
  const ended = now.served + now.refused + now.failed;
  const figures = {
    "served a second": now.served.toFixed(1),
    "median latency": duration(now.p50),
    refused: ended ? percent(now.refused / ended) : "–",
    failed: ended ? percent(now.failed / ended) : "–",
    "workers busy": `${workers.filter((each) => each.jobs).length} of ${workers.length}`,
    "background jobs": backlog(ledgers),
  };
  $("view-fleet").hidden = false; // so that the charts can measure their room
  $("figures").replaceChildren(...Object.entries(figures).map(([name, value]) =>
    html("div", { class: "card" }, html("strong", {}, value), html("span", { class: "dim" }, name))));
  $("regions").replaceChildren(...[...Map.groupBy(processes, (each) => each.region)].map(([name, members]) =>
    region(name, members, regions.filter((row) => row.region === name))));
  const models = [...Map.groupBy(regions, (row) => row.model)];
  $("flows").replaceChildren(...(models.length
    ? models.flatMap(([model, rows]) => [...(models.length > 1 ? [dim(model)] : []), flows(rows, widthOf($("flows")))])
    : [dim("There is no table, so jobs stay at home.")]));
  const rates = { served: ["served", "stage-2"], refused: ["refused", "bad"] };
  const latency = { p50: ["median", "stage-0"], p95: ["95th percentile", "stage-4"] };
  $("rates").replaceChildren(...lines(samples, rates, (rate) => `${+rate.toPrecision(2)}`, SPAN_MS, widthOf($("rates"))));
  $("latency").replaceChildren(...lines(samples, latency, duration, SPAN_MS, widthOf($("latency"))));
}

// Percentiles cannot be added up, so the fleet's latency is that of its slowest gateway.
function sample(gateways) {
  const rate = (field) => sum(gateways, (each) => each[field] / Math.max(each.window_s, 1));
  const worst = (field) => Math.max(0, ...gateways.map((each) => each[field])) || null;
  return {
    at: Date.now(), served: rate("served"), refused: rate("refused"), failed: rate("failed"),
    p50: worst("p50_s"), p95: worst("p95_s"),
  };
}

function backlog(ledgers) {
  if (!ledgers.some((each) => each.up)) return ledgers.length ? "ledger down" : "no ledger";
  return Math.max(...ledgers.map((each) => each.background)).toLocaleString();
}

function region(name, members, rows) {
  const workers = members.filter((each) => each.service === "worker");
  const router = members.find((each) => each.service === "router");
  const recent = members.map((each) => each.recent).filter(Boolean);
  const { refused, p50 } = sample(recent);
  const trouble = !router ? "no router" : router.state.startsWith("drain") ? router.state : null;
  return html("div", { class: "card region" },
    html("div", { class: "row spread" },
      html("h2", {}, name),
      trouble && html("span", { class: "pill failed" }, trouble),
      html("span", { class: "dim" }, `${router?.jobs ?? 0} waiting · ${duration(p50)} · ${refused.toFixed(1)}/s refused`)),
    html("div", { class: "workers" }, workers.length
      ? workers.map(({ id, state, models }) => html("span", { class: `worker ${state}`, title: `${id}: ${models}` }, state))
      : dim("No workers")),
    rows.filter((row) => row.load != null).map((row) => html("div", { class: "waterfall" },
      rows.length > 1 && html("span", { class: "whole dim" }, row.model),
      meter("own load", row.load), meter("once routed", row.routed_load))));
}

// The track ends at 150%, and its mark is at 100%.
function meter(name, load) {
  const bar = html("i", { class: load >= 1.005 ? "bad" : "stage-2", style: { width: percent(Math.min(load / 1.5, 1)) } });
  return [html("span", {}, name), html("span", { class: "track marked" }, bar), html("span", {}, percent(load))];
}
