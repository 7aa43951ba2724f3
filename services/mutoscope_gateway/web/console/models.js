// The choice of a model, its own size and length, and a field for each of its parameters.

import { read } from "./api.js";
import { $, html } from "./dom.js";

let models = [];
let inputs = [];

export async function refresh(signal) {
  const found = (await read("models", { signal })).models;
  if (JSON.stringify(found) === JSON.stringify(models)) return;
  models = found;
  $("model").replaceChildren(...models.map((each) => new Option(each.name, each.name, each.default, each.default)));
  if (!found.some((each) => each.default)) $("model").prepend(new Option("choose one", "", true, true));
  showParams();
}

function showParams() {
  const { params = {}, width, height, frames, fps } = models.find((each) => each.name === $("model").value) ?? {};
  const own = { size: Math.max(width, height), frames, seconds: Number((frames / fps).toFixed(1)) };
  for (const [name, value] of Object.entries(own)) $("ask").elements[name].placeholder = value || "";
  inputs = Object.entries(params).map(([name, schema]) => ({ name, schema, element: input(schema) }));
  $("params").replaceChildren(...inputs.map(({ name, schema, element }) =>
    html("label", { title: schema.description ?? "" }, name, element)));
  $("more").open ||= models.length > 1 || inputs.some(({ schema }) => schema.required);
}

function input(schema) {
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  const usual = schema.default == null ? "" : (typeof schema.default === "string" ? schema.default : JSON.stringify(schema.default));
  const element = choices
    ? html("select", {}, new Option(usual && `${usual} (default)`, ""), choices.map((each) => new Option(each)))
    : html("input", { placeholder: usual });
  if (schema.format === "picture") element.type = "file";
  if (["integer", "number"].includes(schema.type)) {
    const step = schema.type === "integer" ? 1 : "any";
    Object.assign(element, { type: "number", step, min: schema.minimum ?? "", max: schema.maximum ?? "" });
  }
  element.required = schema.required;
  return element;
}

export function addParams(form) {
  const params = {};
  for (const { name, schema, element } of inputs.filter(({ element }) => element.value)) {
    if (schema.format === "picture") form.set(`params.${name}`, element.files[0]);
    else params[name] = schema.type === "string" || schema.enum?.includes(element.value) ? element.value : JSON.parse(element.value);
  }
  form.set("params", JSON.stringify(params));
}

$("model").addEventListener("change", showParams);
