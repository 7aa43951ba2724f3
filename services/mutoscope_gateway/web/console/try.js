// Sends one job, and shows its progress and its video.

import { call, events, failure } from "./api.js";
import { $, complain, describe, describeProgress, duration, html, player } from "./dom.js";
import { addParams } from "./models.js";
import { stagesOf, waterfall } from "./waterfall.js";

const SUGGESTIONS = [
  "slow zoom in", "pan to the left", "strong 3D parallax", "ripple like water", "sway gently",
  "dolly zoom", "zoom in while the water ripples",
];
const TYPES = { mp4: "video/mp4", webm: "video/webm", webp: "image/webp", gif: "image/gif" };
const QUICK = "This is a quick video, as the fleet was busy.";
let photo = null;
let running = null;

export { refresh } from "./models.js";

function choose(file) {
  if (!file) return;
  photo = file;
  URL.revokeObjectURL($("preview").src);
  $("preview").src = URL.createObjectURL(file);
  $("drop-hint").textContent = file.name;
}

function showPreview(canShow) {
  $("preview").hidden = !canShow;
  $("drop-hint").hidden = canShow;
}

function setRunning(controller) {
  running = controller;
  $("animate").disabled = Boolean(controller);
  $("cancel").hidden = $("progress").hidden = !controller;
}

function showProgress(progress) {
  $("stage").textContent = describeProgress(progress);
  if (progress.fraction) $("bar").value = progress.fraction;
  else $("bar").removeAttribute("value");
}

function showResult(result) {
  const bytes = Uint8Array.from(atob(result.video), (character) => character.charCodeAt(0));
  const video = player(new Blob([bytes], { type: TYPES[result.format] }));
  const name = `${photo.name.replace(/\.[^.]*$/, "")}-${result.seed}.${result.format}`;
  const { wait_s, total_s } = result.timings;
  const model = result.model_version ? `${result.model} (version ${result.model_version})` : result.model;
  const warnings = result.quality === "quick" ? [QUICK, ...result.warnings] : result.warnings;
  URL.revokeObjectURL($("screen").firstElementChild.src);
  $("screen").replaceChildren(video);
  $("screen").scrollIntoView({ block: "nearest" }); // a video that is out of sight does not play
  $("result").replaceChildren(
    html("div", { class: "row spread" },
      html("span", { class: "dim" }, `${describe(result)}. ${model} took ${duration(total_s)} in ${result.region}, seed ${result.seed}`),
      html("a", { class: "button", href: video.src, download: name }, "Save")),
    ...warnings.map((warning) => html("p", { class: "warning" }, warning)),
    waterfall([{ name: "wait", kind: "wait", from: 0, to: wait_s }, ...stagesOf(result.timings, wait_s)], total_s),
  );
}

async function animate() {
  if (!photo) throw new Error("Choose a photo first.");
  const body = new FormData($("ask"));
  body.set("image", photo);
  addParams(body);
  setRunning(new AbortController());
  showProgress({ stage: "upload" });
  $("result").replaceChildren();
  $("progress").scrollIntoView({ behavior: "smooth", block: "nearest" }); // on a phone it is below
  const headers = { Accept: "text/event-stream" };
  const response = await call("animations", { method: "POST", body, headers, signal: running.signal });
  for await (const [name, data] of events(response)) {
    if (name === "result") return showResult(data);
    if (name === "error") throw failure(data.error);
    showProgress(data);
  }
  throw new Error("The gateway hung up.");
}

$("suggestions").append(
  ...SUGGESTIONS.map((text) => html("button", { type: "button", click: () => ($("prompt").value = text) }, text)),
);
for (const [name, other] of [["seconds", "frames"], ["frames", "seconds"]]) {
  $("ask").elements[name].addEventListener("input", () => ($("ask").elements[other].value = ""));
}
$("preview").addEventListener("load", () => showPreview(true));
$("preview").addEventListener("error", () => showPreview(false)); // HEIC, in most browsers
$("photo").addEventListener("change", () => choose($("photo").files[0]));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  choose(event.dataTransfer.files[0]);
});
$("cancel").addEventListener("click", () => running?.abort()); // hanging up cancels the job
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  complain(null);
  animate()
    .catch((error) => complain(error.name === "AbortError" ? "The job was cancelled." : error.message))
    .finally(() => setRunning(null));
});
