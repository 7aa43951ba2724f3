// The ledger's latest jobs, each with a waterfall of its time.

import { call, events, query, read } from "./api.js";
import { $, complain, describe, describeProgress, dim, duration, facts, html, player } from "./dom.js";
import { spansOf, strip, waterfall } from "./waterfall.js";

export const isLive = true;
let rows = new Map();

export async function refresh(signal) {
  const { jobs } = await read(`animations?${query($("job-filter"))}`, { signal });
  const { name } = await read("caller", { signal });
  const watched = jobs.filter((job) => job.status === "running" && job.caller === name && rows.get(job.entry)?.open);
  const progress = new Map(await Promise.all(watched.map(async (job) => [job.entry, await progressOf(job, signal)])));
  // A row stays as it is once its job has ended, so that its text can be selected.
  const fresh = new Map(jobs.map((job) => {
    const old = rows.get(job.entry);
    return [job.entry, old?.dataset.ended ? old : row(job, job.caller === name, old?.open, progress.get(job.entry))];
  }));
  for (const [entry, old] of rows) if (fresh.get(entry) !== old) old.remove();
  rows = fresh;
  const list = $("job-list");
  list.querySelector(":scope > p")?.remove();
  [...rows.values()].forEach((each, i) => list.children[i] === each || list.insertBefore(each, list.children[i] ?? null));
  if (!jobs.length) list.append(dim("No job matches."));
}

const pathOf = (job) => `animations/${encodeURIComponent(job.job_id)}`;

// The first event of the job's stream. A browser has too few connections to keep one for each row.
async function progressOf(job, signal) {
  const done = new AbortController();
  const options = { headers: { Accept: "text/event-stream" }, signal: AbortSignal.any([signal, done.signal]) };
  try {
    for await (const [name, data] of events(await call(pathOf(job), options))) return name === "progress" ? data : null;
  } finally {
    done.abort();
  }
}

function row(job, isOwn, isOpen, progress) {
  const [spans, total] = spansOf(job);
  const sent = new Date(job.created_at);
  const element = html("details", { "data-ended": job.finished_at ?? "" },
    html("summary", {},
      html("span", { class: `pill ${job.warnings.length ? "warned" : job.status}` }, job.error?.code ?? (job.warnings.length ? "warned" : job.status)),
      html("bdi", { class: "prompt" }, job.prompt),
      html("span", { class: "dim who" }, `${job.caller} · ${job.region ?? job.home} · ${sent.toLocaleTimeString()}`),
      strip(spans, total),
      html("span", { class: "took" }, duration(total))),
    html("div", { class: "halves" },
      html("div", {},
        waterfall(spans, total),
        progress && html("p", { class: "doing" }, describeProgress(progress)),
        job.error && html("p", { class: "problem" }, job.error.message),
        job.warnings.map((warning) => html("p", { class: "warning" }, warning)),
        isOwn && action(job)),
      facts({
        "job id": job.job_id, prompt: job.prompt, sent: sent.toLocaleString(),
        kind: `${job.background ? "background" : "interactive"}, ${job.priority} priority`,
        model: job.model, "model version": job.model_version, quality: job.quality,
        video: describe(job), seed: job.seed,
        home: job.home, worker: job.worker, "GPU time": duration(job.gpu_s), trace: job.trace_id,
      })));
  element.open = Boolean(isOpen);
  return element;
}

function action(job) {
  const path = pathOf(job);
  const button = (text, act) =>
    html("button", { class: "quiet", click: ({ target }) => act(target).catch((error) => complain(error.message)) }, text);
  if (!job.finished_at) return button("Cancel", () => call(path, { method: "DELETE" }));
  if (!job.background || job.error) return null;
  return button("Play", async (target) => {
    const video = player(await (await call(`${path}/video`)).blob());
    target.replaceWith(html("div", { class: "screen filled" }, video));
  });
}
