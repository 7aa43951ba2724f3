// Small SVG charts. Each is drawn at its container's width, so that its text keeps one size.

import { html, percent, sum, svg } from "./dom.js";

const HEIGHT = 190;
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "middle" }, text);
const frame = (width, height, name, ...parts) =>
  svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name }, ...parts);

export const widthOf = (element) => element.clientWidth || 340;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => unit * step >= value);
}

// `series` maps each field of the samples to its name and class.
export function lines(samples, series, format, spanMs, width) {
  const [left, top, bottom, now] = [54, 10, HEIGHT - 44, samples.at(-1).at];
  const span = Math.min(Math.max(now - samples[0].at, 30_000), spanMs);
  const most = roundUp(Math.max(0.01, ...samples.flatMap((each) => Object.keys(series).map((field) => each[field] ?? 0))));
  const x = (at) => width - 2 - ((width - left) * (now - at)) / span;
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const path = (field) => samples.map((each, i) =>
    each[field] == null ? "" : `${samples[i - 1]?.[field] == null ? "M" : "L"}${x(each.at)} ${y(each[field])}h0`).join("");
  const all = Object.entries(series);
  return [
    frame(width, HEIGHT - 24, all.map(([, [name]]) => name).join(" and "),
      [0, most / 2, most].map((value) => [
        svg("path", { class: "rule", d: `M${left} ${y(value)}H${width}` }),
        label(left - 8, y(value), "end", value ? format(value) : "0"),
      ]),
      label(left, bottom + 13, "start", `${Math.round(span / 1000)} s ago`), label(width, bottom + 13, "end", "now"),
      all.map(([field, [, kind]]) => svg("path", { class: `line ${kind}`, d: path(field) }))),
    html("div", { class: "legend" }, all.map(([, [name, kind]]) => html("span", {}, html("i", { class: kind }), name))),
  ];
}

// Homes on the left, the regions that run their jobs on the right, and a band for each share.
export function flows(rows, width) {
  const names = rows.map((row) => row.region);
  const all = sum(rows, (row) => row.jobs_per_s);
  const weight = (row) => Math.max(all ? row.jobs_per_s / all : 1 / rows.length, 0.01);
  const [gap, top, margin] = [16, 24, Math.min(16 + 7.5 * Math.max(...names.map((name) => name.length)), width / 3)];
  const scale = Math.max(HEIGHT - top - gap * rows.length, 60) / sum(rows, weight);
  const bands = rows.flatMap((row, i) => Object.entries(row.shares).map(([to, share]) => (
    { from: row.region, to, share, size: scale * weight(row) * share, kind: `stage-${(2 * i) % 6 + (i % 6 > 2)}` })));
  const nodes = (side, x, textX, anchor) => {
    let y = top;
    return names.map((name) => {
      const start = y;
      for (const band of bands.filter((each) => each[side] === name)) {
        band[`${side}Y`] = y + band.size / 2;
        y += band.size;
      }
      const size = y - start;
      y += gap;
      return [svg("rect", { class: "node", x, y: start, width: 4, height: size }), label(textX, start + size / 2, anchor, name)];
    });
  };
  const [left, right] = [margin, width - margin];
  const ends = [nodes("from", left - 4, left - 10, "end"), nodes("to", right, right + 10, "start")];
  return frame(width, top + sum(bands, (band) => band.size) + gap * rows.length, "Where each region's jobs go",
    label(left, 8, "end", "from"), label(right, 8, "start", "to"),
    bands.map(({ from, to, share, size, kind, fromY, toY }) => svg("path",
      { class: `band ${kind}`, "stroke-width": Math.max(size, 1), d: `M${left} ${fromY}C${width / 2} ${fromY} ${width / 2} ${toY} ${right} ${toY}` },
      svg("title", {}, `${from} to ${to}: ${percent(share)}`))),
    bands.filter((band) => band.size > 9).map((band) => svg("g", { class: "strong" }, label(left + 6, band.fromY, "start", percent(band.share)))),
    ...ends);
}

// A tick for each event, in its lane.
export function ticks(lanes, first, last, width) {
  const left = Math.min(12 + 7.5 * Math.max(...[...lanes.keys()].map((name) => name.length)), width / 3);
  const x = (at) => left + 2 + ((width - left - 4) * (at - first)) / (last - first || 1);
  const date = (at) => new Date(at).toISOString().slice(0, 16).replace("T", " ");
  const height = 28 * lanes.size;
  return frame(width, height + 20, "The events over time",
    [...lanes].map(([name, times], i) => [
      label(0, 28 * i + 14, "start", name.slice(0, (left - 12) / 7.5 + 0.5)),
      svg("path", { class: "rule", d: `M${left} ${28 * i + 14}H${width}` }),
      svg("path", { class: `line stage-${i % 6}`, d: times.map((at) => `M${x(at)} ${28 * i + 6}v16`).join("") }),
    ]),
    label(left, height + 12, "start", date(first)), label(width, height + 12, "end", date(last)));
}
