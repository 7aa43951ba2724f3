// Every element is made here, and a string only ever becomes a text node.

export const $ = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const dim = (text) => html("p", { class: "dim" }, text);

export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null && value !== "");
  return html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

export function complain(message) {
  $("problem").textContent = message ?? "";
  $("problem").hidden = !message;
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(0)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// The time left is an estimate, so it is rounded as a person would round it.
export function describeProgress({ stage, remaining_s: left }) {
  const label = stage === "wait" ? "waiting for a worker" : stage;
  if (left == null) return label;
  let amount = `${(left / 3600).toFixed(1)} h`;
  if (left < 57.5) amount = `${left < 10 ? Math.max(Math.round(left), 1) : 5 * Math.round(left / 5)} s`;
  else if (left < 5400) amount = `${Math.round(left / 60)} min`;
  return `${label}, about ${amount} left`;
}

// What was made or, until there is a video, whatever the job named.
export function describe({ width, height, frames, fps, size, aspect_ratio, seconds, format }) {
  const parts = width
    ? [`${width} × ${height}`, `${frames} frames at ${Number(fps.toFixed(2))} fps`]
    : [size && `${size} px`, aspect_ratio, frames && `${frames} frames`, seconds && `${seconds} s`];
  return [...parts, format].filter(Boolean).join(", ");
}

export const percent = (share) => `${(100 * share).toFixed(0)}%`;
export const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

export function player(blob) {
  const src = URL.createObjectURL(blob);
  if (blob.type.startsWith("image/")) return html("img", { src, alt: "The animation" });
  const video = html("video", { src, autoplay: "", loop: "", controls: "", playsinline: "" });
  video.muted = true;
  return video;
}
