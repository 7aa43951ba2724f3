// A job's time as spans: {name, kind, from, to}, in seconds since it arrived.

import { duration, html } from "./dom.js";

const SUMS = ["wait_s", "work_s", "total_s"];

// The worker gives each stage's length, in order. Rendering and encoding really take turns.
export function stagesOf(timings, from) {
  const stages = Object.entries(timings).filter(([name]) => !SUMS.includes(name));
  return stages.map(([name, seconds], i) => ({
    name: name.replace(/_s$/, ""), kind: `stage-${i % 6}`, from, to: (from += seconds),
  }));
}

export function spansOf(job) {
  const total = Math.max((new Date(job.finished_at ?? Date.now()) - new Date(job.created_at)) / 1000, 0.001);
  const spans = [];
  let at = 0;
  const add = (name, kind, to) => spans.push({ name, kind, from: at, to: (at = Math.max(at, to)) });
  for (const { region, started_s, ended_s, result } of job.attempts) {
    if (started_s == null) {
      add(`${result ?? "wait"} in ${region}`, result ? "bad" : "wait", ended_s ?? total);
      continue;
    }
    add("wait", "wait", started_s);
    if (result === "succeeded") {
      spans.push(...stagesOf(job.timings, at));
      at = spans.at(-1).to;
      add("transfer", "wait", ended_s);
    } else {
      add(`${result ?? "running"} in ${region}`, result ? "bad" : "stage-1", ended_s ?? total);
    }
  }
  if (job.status === "waiting") add("wait", "wait", total);
  else if (!spans.length) add(job.error?.code ?? job.status, job.error ? "bad" : "stage-1", total);
  return [spans, Math.max(total, at)];
}

function bar({ name, kind, from, to }, total) {
  const style = { left: `${(100 * from) / total}%`, width: `${(100 * (to - from)) / total}%` };
  return html("i", { class: kind, style, title: `${name}: ${duration(to - from)}` });
}

export const strip = (spans, total) => html("span", { class: "track" }, spans.map((span) => bar(span, total)));

export const waterfall = (spans, total) =>
  html("div", { class: "waterfall" }, spans.map((span) => [
    html("span", {}, span.name), strip([span], total), html("span", { class: "dim" }, duration(span.to - span.from)),
  ]));
