// A job from Node.js, with the official NATS client and nothing of Mutoscope but schemas/.
//
//   npm ci --prefix examples/node
//   node examples/node/animate.js "$(jq -r .nats_url data/stack.json)" cat.jpg "zoom in" cat.mp4

import { randomUUID } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { extname } from "node:path";
import { jetstream } from "@nats-io/jetstream";
import { Objm } from "@nats-io/obj";
import { connect, createInbox, headers } from "@nats-io/transport-node";

const TIMEOUT_S = 600;
const SPARE_BYTES = 1000; // the headers count towards a message's size

const schema = new URL("../../schemas/asyncapi.json", import.meta.url);
const { channels } = JSON.parse(await readFile(schema));

// This client takes no credentials from a URL, so they are passed beside it.
function join(url) {
  const { host, username, password } = new URL(url);
  const login = { user: decodeURIComponent(username), pass: decodeURIComponent(password) };
  return connect({ servers: host, ...(username && login) });
}

// A file too big for one message goes through the region's object store. A client may not ask
// about the whole account, as `checkAPI` would.
function files(bus, region) {
  return new Objm(jetstream(bus, { checkAPI: false })).open(`mutoscope-files-${region}`);
}

async function animate(bus, region, picture, fields) {
  let body = JSON.stringify({ ...fields, image: picture.toString("base64") });
  if (Buffer.byteLength(body) > bus.info.max_payload - SPARE_BYTES) {
    const { name } = await (await files(bus, region)).putBlob({ name: randomUUID() }, picture);
    body = JSON.stringify({ ...fields, image_ref: name });
  }

  const progress = bus.subscribe(createInbox(), {
    callback: (error, message) => console.error(error?.message ?? message.json().stage),
  });
  const options = { headers: headers(), timeout: (TIMEOUT_S + 5) * 1000 };
  options.headers.set("Mutoscope-Progress-To", progress.getSubject());
  const subject = channels.animate.address.replace("{region}", region);
  const reply = (await bus.request(subject, body, options)).json();
  progress.unsubscribe();

  if (reply.error) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  const video = reply.video_ref
    ? await (await files(bus, region)).getBlob(reply.video_ref)
    : Buffer.from(reply.video, "base64");
  return { ...reply, video };
}

async function main(url, photo, prompt, out) {
  if (!out) throw new Error("Usage: node animate.js NATS_URL PHOTO PROMPT OUT");
  const region = process.env.MUTOSCOPE_REGION ?? "local";
  const picture = await readFile(photo);
  const bus = await join(url);
  try {
    const fields = { prompt, format: extname(out).slice(1), timeout_s: TIMEOUT_S };
    const reply = await animate(bus, region, picture, fields);
    await writeFile(out, reply.video);
    for (const warning of reply.warnings) console.error(warning);
    console.log(`${reply.worker} made ${out} in ${reply.timings.work_s.toFixed(2)} s.`);
  } finally {
    await bus.close();
  }
}

await main(...process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
