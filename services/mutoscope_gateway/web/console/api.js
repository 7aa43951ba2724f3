// The gateway's routes, with the key that this tab holds.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set(value) {
    if (value) sessionStorage.setItem("key", value);
    else sessionStorage.removeItem("key");
  },
};

export async function call(path, { headers, ...options } = {}) {
  const response = await fetch(`v1/${path}`, {
    ...options,
    headers: { ...headers, Authorization: `Bearer ${key.get()}` },
  });
  if (response.ok) return response;
  const { error } = await response.json();
  if (response.status === 401) dispatchEvent(new CustomEvent("refused", { detail: error.message }));
  throw failure(error);
}

export function failure({ message, retry_after_s }) {
  return new Error(retry_after_s ? `${message} Try again in ${Math.ceil(retry_after_s)} s.` : message);
}

// A seed or an id may have 64 bits, and a JavaScript number would round it.
const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value,
  );

export const read = async (path, options) => parse(await (await call(path, options)).text());

// EventSource can neither post nor send a key.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let line = "";
  let name = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const [more, ...next] = chunk.value.split("\n");
    line += more;
    for (const start of next) {
      if (line.startsWith("event: ")) name = line.slice(7);
      if (line.startsWith("data: ")) yield [name, parse(line.slice(6))];
      line = start;
    }
  }
}

export function query(form) {
  return new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
}
